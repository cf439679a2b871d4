"""Tiny random checkpoints, made by transformers, with SmolLM2's tokenizer."""

import json
import shutil
from functools import cache
from pathlib import Path

from tokenizers import AddedToken, Tokenizer

from kvchat import Chat, Message, Request, Settings
from kvchat.core.events import final_reply
from kvchat.models.convert import builder
from kvchat.models.source import download
from support import SMALL

_COMMON = {
    "vocab_size": 49216,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
_FAMILIES = {
    "mistral": {"sliding_window": None},
    "qwen3": {"head_dim": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "phi3": {
        "original_max_position_embeddings": 32,
        "rope_parameters": {
            "rope_type": "longrope",
            "type": "longrope",
            "rope_theta": 10000.0,
            "short_factor": [1.0] * 8,
            "long_factor": [4.0] * 8,
        },
    },
    "gemma3_text": {
        "head_dim": 16,
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "gpt_oss": {
        "head_dim": 16,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 8,
        "max_position_embeddings": 131072,
    },
}


def make_tiny(folder, family, *, template=None, special=(), added=(), shards=False, **changes):
    """`special` and `added` extend the vocabulary; other keywords change the config."""
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(
        family, **_COMMON | _FAMILIES.get(family, {}) | changes
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:  # Gains start at one and biases at zero, which would hide faults.
                weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder, max_shard_size="10MB" if shards else "1GB")

    original = download(SMALL, lambda progress: None)
    shutil.copyfile(original / "tokenizer_config.json", folder / "tokenizer_config.json")
    tokenizer = Tokenizer.from_file(str(original / "tokenizer.json"))
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in added])
    tokenizer.save(str(folder / "tokenizer.json"))
    if template is not None:
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return folder


def make_ready(checkpoint, folder, provider=None, search=None, **model):
    """The checkpoint as somebody would publish it for OGA, with these changes to its config."""
    shutil.copytree(_built(checkpoint), folder)

    def change(config):
        config["model"] |= model
        config["search"] |= search or {}
        listed = [provider] if provider else []
        config["model"]["decoder"]["session_options"]["provider_options"] = listed

    edit_json(folder / "genai_config.json", change)
    return folder


@cache
def _built(checkpoint):
    folder = checkpoint.with_name(f"{checkpoint.name}-built")
    folder.mkdir()
    builder.build(checkpoint, folder, "fp32", "cpu", "A test needs this")
    shutil.copyfile(checkpoint / "tokenizer.json", folder / "tokenizer.json")
    return folder


def reference(checkpoint):
    """The oracle: transformers' own model."""
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)


def agrees(model, reply):
    """Whether each token of a greedy reply is the one that the oracle gives with no cache."""
    import torch

    ids = list(reply.prompt_ids)
    for token in reply.completion_ids:
        with torch.no_grad():
            logits = model(torch.tensor([ids]), use_cache=False, logits_to_keep=1).logits[0, -1]
        if logits[token] < logits.max() - 1e-4:
            return False
        ids.append(token)
    return bool(reply.completion_ids)


def edited_conversation(engine, **settings):
    """The replies through two appends, a retry, an edit of turn 2, and a short new chat."""
    settings = {"max_tokens": 4, "temperature": 0, "chunk_size": 16} | settings
    chat = Chat(engine, "Hi.", **settings)
    replies = [chat.ask(question) for question in ("One?", "And what is two?", "Three?")]
    replies.append(chat.retry())
    chat.messages[2] = Message("user", "And what is seven?")
    replies.append(chat.ask("Four?"))
    return [*replies, Chat(engine, "Hi.", **settings).ask("Five?")]


def check_both_sides_of_the_switch(engine, checkpoint):
    """For a model whose long RoPE switches after 32 tokens."""
    model, settings = reference(checkpoint), Settings(max_tokens=4, temperature=0, chunk_size=8)
    prompts = (tuple(range(100, 100 + length)) for length in (20, 31, 50, 32, 33, 28, 60))
    replies = [final_reply(engine.generate(Request(raw=ids, settings=settings))) for ids in prompts]
    assert [agrees(model, reply) for reply in replies] == [True] * 7
    assert replies[1].reused_tokens == 20
    assert "long RoPE" in replies[3].cache_reason


def edit_json(path: Path, change):
    value = json.loads(path.read_text(encoding="utf-8"))
    change(value)
    path.write_text(json.dumps(value), encoding="utf-8")
