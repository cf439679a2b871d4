"""What transformers gives, as the independent reference."""

import numpy as np


def tokenizer(folder):
    import transformers

    # Not AutoTokenizer: a family's own class replaces the splitting that tokenizer.json asks for.
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def prompt_ids(folder, messages, **variables):
    encoded = tokenizer(folder).apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, **variables
    )
    return tuple(encoded["input_ids"])


def logits(folder, ids, *, as_q4_0=False):
    """`as_q4_0` first rounds the layers' weights to 16 levels, with a scale for each 32."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        for weight in model.model.layers.parameters() if as_q4_0 else ():
            if weight.ndim == 2:
                blocks = weight.view(-1, 32)
                scales = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
                blocks.copy_((blocks / scales).round().clamp(-8, 7) * scales)
        return model(torch.tensor([ids])).logits[0].numpy()


def mean_kl(reference, other):
    reference, other = (
        rows - np.logaddexp.reduce(rows, axis=1, keepdims=True) for rows in (reference, other)
    )
    return float((np.exp(reference) * (reference - other)).sum(axis=1).mean())
