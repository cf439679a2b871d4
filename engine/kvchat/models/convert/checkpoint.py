"""A folder of safetensors, read one tensor at a time."""

import re
from collections.abc import Callable
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (importing it teaches NumPy bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from kvchat.core.errors import SetupError
from kvchat.core.files import read_json
from kvchat.models.source import weight_files

Floats = NDArray[np.float32]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

# What torch.compile, distributed training and PEFT put into the names of a model that they wrap.
_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|module|base_model\.model|base_layer|_\w+_wrapped_module)\."
)
# Where a model that also reads images keeps its decoder, by the version of transformers.
_TEXT_MODEL = re.compile(r"^(language_model\.model|model\.language_model|model\.text_model)\.")
_VISION = re.compile(r"(model\.)?(vision_tower|vision_model|multi_modal_projector|connector)\.")


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], Floats]


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config: dict[str, Any] = read_json(folder / "config.json")
        self.tensors: dict[str, Tensor] = {}
        for path in weight_files(folder):
            self.tensors |= tensors_in(path)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self.tensors.items()}

    def text_model(self) -> "Checkpoint":
        """Of a model that also reads images: all tensors but those for the images."""
        part = copy(self)
        part.tensors = {name: one for name, one in self.tensors.items() if not _VISION.match(name)}
        return part

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def get(self, name: str) -> Floats | None:
        return self[name] if name in self.tensors else None

    def __getitem__(self, name: str) -> Floats:
        return self.tensors[name].read()


def tensors_in(path: Path) -> dict[str, Tensor]:
    """By the names that they have in the bare model."""
    try:
        with safe_open(path, "numpy") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise SetupError(
            f"{path} is missing or damaged ({error}). Download or copy it again."
        ) from None
    return {
        _bare_name(name): Tensor(tuple(shape), partial(_read, path, name))
        for name, shape in shapes.items()
    }


def _bare_name(name: str) -> str:
    name = _TEXT_MODEL.sub("model.", _WRAPPERS.sub("", name))
    if vision := _VISION.match(name):
        return f"model.{name[vision.start(2) :]}"
    return name.removeprefix("language_model.")


def _read(path: Path, name: str) -> Floats:
    # Opened anew each time: a mapping that stayed open would keep every tensor resident.
    with safe_open(path, "numpy") as file:
        tensor: Floats = file.get_tensor(name).astype(np.float32)
    return tensor
