"""The devices that kvchat can choose for OGA, and which models fit which."""

from dataclasses import dataclass, field

from kvchat.core.errors import SetupError
from kvchat.core.options import EngineOptions
from kvchat.models.ryzenai import HYBRID


@dataclass(frozen=True)
class Provider:
    name: str
    """As genai_config.json spells it."""
    device: str
    """As a loaded model reports it."""
    advice: str
    builds_as: str = ""
    """The target for OGA's builder."""
    options: dict[str, str] = field(default_factory=dict)


_SWAP = "pip uninstall onnxruntime-genai onnxruntime, then pip install"
ACCELERATORS = {
    "cuda": Provider(
        "cuda", "CUDA", f"It needs an NVIDIA GPU and: {_SWAP} onnxruntime-genai-cuda", "cuda"
    ),
    "dml": Provider(
        "DML", "DirectML", f"It needs Windows and: {_SWAP} onnxruntime-genai-directml", "dml"
    ),
    "ryzenai": Provider(
        "RyzenAI",
        "RyzenAI",
        "It needs AMD's Ryzen AI Software with its wheel, onnxruntime-genai-directml-ryzenai, "
        "and the provider's library in the working directory or at RYZENAI_EP_PATH",
    ),
    "amdgpu": Provider(
        "AMDGPU",
        "AMDGPU",
        "It needs AMD's HIP execution provider package, with the OGA wheel that comes in it",
        "dml",  # The builder has no target for it; this one gives a half-precision GPU graph.
        {"profile": "hip"},
    ),
}


def check_format(name: str, options: EngineOptions, ready: bool) -> None:
    """Refuse a model of the wrong format. `ready` means an OGA model, and not safetensors."""
    if ready and options.uses_transformers:
        raise SetupError(
            f"{name} is an OGA model, and recipe {options.recipe} needs safetensors. "
            "Choose an oga recipe, or name the checkpoint that it was made from."
        )
    if not ready and options.provider == "ryzenai":
        raise _not_amds(name)


def check_kind(name: str, options: EngineOptions, kind: str | None) -> None:
    """Refuse to mix AMD's models, whose operators only its provider has, with anything else."""
    if kind is None:
        if options.provider == "ryzenai":
            raise _not_amds(name)
        return
    fitting = "oga-hybrid" if kind == HYBRID else "oga-npu"
    if options.provider not in (None, "ryzenai") or options.recipe not in (None, fitting):
        raise SetupError(
            f"{name} is a Ryzen AI {kind} model, which can't run with "
            f"{options.recipe or options.provider}. Choose recipe {fitting}, or another model."
        )


def _not_amds(name: str) -> SetupError:
    return SetupError(
        f"The RyzenAI provider runs only AMD's pre-quantised models, and {name} is not one. "
        "Choose a hybrid or NPU model from huggingface.co/amd, or recipe oga-cpu or oga-igpu."
    )
