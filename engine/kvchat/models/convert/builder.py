"""OGA's own model builder, for the checkpoints that kvchat doesn't convert itself."""

import os
import re
import subprocess
import sys
from importlib.metadata import packages_distributions, version
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from kvchat.core.errors import SetupError, missing_extra
from kvchat.core.files import read_json

# The builder has neither eight bits nor full precision for DirectML.
_FOR_DIRECTML = {"int8": "int4", "fp32": "fp16"}
# The builder of 0.14 fails on the first, and gives wrong logits in silence for the second.
NEED_A_NEW_BUILDER = ("gemma3_text", "gpt_oss")


def check_installed(reason: str) -> None:
    if not all(map(find_spec, ("torch", "transformers", "onnx"))):
        raise missing_extra("torch", f"{reason}, so converting it")


def build(checkpoint: Path, folder: Path, precision: str, target: str, reason: str) -> str:
    """Convert into `folder`, and return the precision that the builder gave."""
    check_installed(reason)
    family = read_json(checkpoint / "config.json").get("model_type")
    if family in NEED_A_NEW_BUILDER and is_old():
        raise SetupError(
            f"Converting a {family} model needs OGA 0.18 or later. "
            "Upgrade onnxruntime-genai, or choose a ready OGA model or recipe hf-cpu."
        )
    if target == "dml":
        precision = _FOR_DIRECTML.get(precision, precision)
    failure = _run(checkpoint, folder, precision, target)
    if "invalid choice: 'int8'" in failure:  # Older builders have four bits and no eight.
        raise SetupError(
            f"{reason}, and this version of OGA's builder can't convert to int8. "
            "Choose --precision int4 or fp32, or upgrade onnxruntime-genai."
        )
    if failure:
        raise SetupError(f"{reason}, and OGA's builder failed on it: {failure}")
    return precision


def save_reference(checkpoint: Path, file: Path, reason: str) -> None:
    """Refuse a checkpoint that transformers doesn't load whole, since the builder would take it."""
    check_installed(reason)
    if failure := _run_module("kvchat.models.convert.reference", str(checkpoint), str(file)):
        raise SetupError(f"The checkpoint in {checkpoint} can't be converted: {failure}")


def is_old() -> bool:
    wheels = packages_distributions().get("onnxruntime_genai", ())  # AMD's has another name.
    return any([*map(int, re.findall(r"\d+", version(name)))] < [0, 18] for name in wheels)


def _run(checkpoint: Path, folder: Path, precision: str, target: str) -> str:
    with TemporaryDirectory(dir=folder) as scratch:
        flags = ["-i", str(checkpoint), "-o", str(folder), "-c", scratch]
        flags += ["-p", precision, "-e", target, "--extra_options"]
        # A windowed cache can't be rewound, and code in a model's folder is never run.
        flags += ["hf_token=false", "hf_remote=false", "windowed_kv_cache=false"]
        return _run_module("onnxruntime_genai.models.builder", *flags)


def _run_module(module: str, *arguments: str) -> str:
    """The last line of its error, or nothing."""
    # A process of its own: the Python entry changes between versions, and the memory comes back.
    quiet = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "PYTHONIOENCODING": "utf-8"}
    done = subprocess.run(
        [sys.executable, "-P", "-m", module, *arguments],
        env=os.environ | quiet,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode == 0:
        return ""
    lines = done.stderr.strip().splitlines()
    return lines[-1] if done.returncode > 0 and lines else "it was killed; is memory short?"
