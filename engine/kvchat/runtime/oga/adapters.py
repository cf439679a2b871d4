"""The LoRA files that an OGA model can be given, by name."""

from collections.abc import Iterable
from hashlib import file_digest
from pathlib import Path

from kvchat.core.errors import InputError, suggest
from kvchat.runtime.base import Adapter

_ENDING = ".onnx_adapter"


class AdapterFiles:
    def __init__(self, folder: Path, others: Iterable[str | Path]) -> None:
        """Those in the model's folder, and others from anywhere."""
        self._paths: dict[str, Path] = {}
        self._opened: dict[str, Adapter] = {}
        for path in [*folder.glob(f"*{_ENDING}"), *(Path(file).expanduser() for file in others)]:
            if not path.is_file() or path.suffix != _ENDING:
                raise InputError(f"{path} is not an adapter: that is a file ending in {_ENDING}.")
            if not self._paths.setdefault(path.stem, path.absolute()).samefile(path):
                raise InputError(f"Two adapters are named '{path.stem}'. Rename one.")

    def get(self, name: str) -> Adapter:
        if name not in self._paths:
            raise InputError(f"This model has no adapter '{name}'. {suggest(name, self._paths)}")
        if name not in self._opened:
            with self._paths[name].open("rb") as file:
                checksum = file_digest(file, "sha256").hexdigest()
            self._opened[name] = Adapter(self._paths[name], checksum)
        return self._opened[name]
