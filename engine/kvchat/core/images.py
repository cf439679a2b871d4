"""An image in a conversation. It is known by its pixels, never by its file's name."""

import hashlib
import io
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Union

from kvchat.core.errors import InputError
from kvchat.core.files import MAX_FILE_BYTES

if TYPE_CHECKING:
    import PIL.Image

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")
MAX_PIXELS = 120_000_000
ImageSource = Union["Image", str, Path, bytes, "PIL.Image.Image"]


@dataclass(frozen=True)
class Image:
    """Upright 8-bit RGB as a PNG, which is the one form that OGA reads safely."""

    png: bytes = field(repr=False, compare=False)
    digest: str
    width: int
    height: int
    name: str = field(default="", compare=False)

    @classmethod
    def open(
        cls, source: ImageSource, *, name: str = "", size: tuple[int, int] | None = None
    ) -> "Image":
        """Read a path, a file's bytes or a Pillow image, and resize it if a size is given."""
        if isinstance(source, Image):
            return cls.open(source.png, name=source.name, size=size) if size else source
        label = str(source) if isinstance(source, str | Path) else name or "The image"
        name = name or (Path(source).name if isinstance(source, str | Path) else "")
        if size and not (min(size) > 0 and size[0] * size[1] <= MAX_PIXELS):
            raise InputError(f"An image can't be resized to {size[0]} by {size[1]} pixels.")
        pixels = _decode(source, label)
        pixels = pixels.resize(size) if size else pixels
        pixels.info.clear()
        pixels.save(png := io.BytesIO(), "PNG", compress_level=1)
        digest = hashlib.sha256(repr(pixels.size).encode() + pixels.tobytes()).hexdigest()
        return cls(png.getvalue(), digest, pixels.width, pixels.height, name)

    def pixels(self) -> "PIL.Image.Image":
        return _decode(self.png, self.name)


def _decode(source: "str | Path | bytes | PIL.Image.Image", label: str) -> "PIL.Image.Image":
    import PIL.Image
    import PIL.ImageOps

    too_large = InputError(f"{label} has more than the limit of {MAX_PIXELS:,} pixels.")
    try:
        with warnings.catch_warnings(action="ignore"):  # Pillow's own limit on size is lower.
            if not isinstance(source, PIL.Image.Image):
                source = PIL.Image.open(io.BytesIO(_read(source, label)), formats=FORMATS)
            if source.width * source.height > MAX_PIXELS:
                raise too_large
            if not source.width * source.height:
                raise InputError(f"{label} has no pixels.")
            return _as_rgb(PIL.ImageOps.exif_transpose(source))
    except PIL.Image.DecompressionBombError:
        raise too_large from None
    except PIL.UnidentifiedImageError:
        raise InputError(f"{label} is not an image in any of: {', '.join(FORMATS)}.") from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError) as error:
        raise InputError(
            f"Can't read {label}: {getattr(error, 'strerror', '') or error}."
        ) from None


def _read(source: str | Path | bytes, label: str) -> bytes:
    limit = 4 * MAX_FILE_BYTES
    if not isinstance(source, bytes):
        with Path(source).open("rb") as file:
            source = file.read(limit + 1)
    if len(source) > limit:
        raise InputError(f"{label} is larger than the limit of {limit // 2**20} MB.")
    return source


def _as_eight_bits(grey: "PIL.Image.Image") -> "PIL.Image.Image":
    """Pillow would clip deep grey, and not scale it. Only 16 bits have a white of their own."""
    import numpy as np
    import PIL.Image

    levels = np.nan_to_num(np.array(grey, np.float32), copy=False, posinf=0)
    peak = float(levels.max())
    whites = [65535] if grey.mode.startswith("I;16") else [1, 255, 65535, 2**31]
    levels *= 255 / next((white for white in whites if peak <= white), peak)
    return PIL.Image.fromarray(levels.clip(0, 255).round().astype(np.uint8))


def _as_rgb(image: "PIL.Image.Image") -> "PIL.Image.Image":
    import PIL.Image

    if image.mode[0] in "IF":
        image = _as_eight_bits(image)
    if not image.has_transparency_data:
        return image.convert("RGB")
    paper = PIL.Image.new("RGBA", image.size, "white")
    return PIL.Image.alpha_composite(paper, image.convert("RGBA")).convert("RGB")
