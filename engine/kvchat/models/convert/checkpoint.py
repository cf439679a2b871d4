"""A folder of safetensors, read one tensor at a time."""

from copy import copy
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (importing it teaches NumPy bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from kvchat.core.errors import SetupError
from kvchat.core.files import read_json
from kvchat.models.source import weight_files

Floats = NDArray[np.float32]


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config: dict[str, Any] = read_json(folder / "config.json")
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._files: dict[str, tuple[Path, str]] = {}  # With the name that a tensor has there.
        for path in weight_files(folder):
            try:
                with safe_open(path, "numpy") as file:
                    for name in file.keys():  # noqa: SIM118  (it is not a dict)
                        self._files[name] = (path, name)
                        self.shapes[name] = tuple(file.get_slice(name).get_shape())
            except (SafetensorError, OSError) as error:
                raise SetupError(
                    f"{path} is missing or damaged ({error}). Download or copy it again."
                ) from None

    def part(self, config: dict[str, Any], prefixes: dict[str, str]) -> "Checkpoint":
        """The tensors whose names begin with one of `prefixes`, renamed to begin with its value."""
        names = {
            new + name.removeprefix(old): name
            for old, new in prefixes.items()
            for name in self._files
            if name.startswith(old)
        }
        part = copy(self)
        part.config = config
        part.shapes = {new: self.shapes[old] for new, old in names.items()}
        part._files = {new: self._files[old] for new, old in names.items()}
        return part

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def get(self, name: str) -> Floats | None:
        return self[name] if name in self._files else None

    def __getitem__(self, name: str) -> Floats:
        # Opened anew each time: a mapping that stayed open would keep every tensor resident.
        path, stored_as = self._files[name]
        with safe_open(path, "numpy") as file:
            tensor: Floats = file.get_tensor(stored_as).astype(np.float32)
        return tensor
