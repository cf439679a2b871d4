"""Run as a program: what transformers makes of a checkpoint, to check a conversion against.

It takes the checkpoint's folder, and a file for the logits that follow each of the PROMPT's tokens.
"""

import sys
from pathlib import Path

import numpy as np

PROMPT = "The harbour master wrote down each ship that came in, with its cargo and its crew."


def prompt_ids(folder: Path) -> list[int]:
    from tokenizers import Tokenizer

    ids: list[int] = (
        Tokenizer.from_buffer((folder / "tokenizer.json").read_bytes()).encode(PROMPT).ids
    )
    return ids


def main(folder: Path, output: Path) -> None:
    import torch
    import transformers

    # In the type that it is stored in, it takes half the memory, and is close enough.
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype="auto",
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    if missing := report["missing_keys"]:
        sys.exit(f"it lacks the tensor {min(missing)}, which would be filled at random")
    if unused := report["unexpected_keys"]:
        sys.exit(f"it has the tensor {min(unused)}, which would go unused")
    with torch.no_grad():
        logits = model(torch.tensor([prompt_ids(folder)])).logits[0]
    np.save(output, logits.float().numpy())


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
