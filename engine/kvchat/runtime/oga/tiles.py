"""Cuts a picture into the tiles that SmolVLM reads, and spells them in its tokens.

This follows transformers' processor, except that a picture is never enlarged to more tiles than
its own pixels fill. After the tiles comes the whole picture, shrunk to the size of one.
"""

from dataclasses import dataclass
from math import ceil
from typing import TYPE_CHECKING

from kvchat.core.images import Image

if TYPE_CHECKING:
    import PIL.Image

MARKER = "<image>"
_FRAME = "<fake_token_around_image>"


@dataclass(frozen=True)
class Tiling:
    side: int
    longest_edge: int
    rows: int
    """How many positions a tile takes."""

    def grid(self, image: Image) -> tuple[int, int]:
        """The columns and rows of tiles. A picture that fits in one has none."""
        if max(image.width, image.height) <= self.side or self.longest_edge <= self.side:
            return 0, 0
        width, height = self._scaled_size(image)
        return ceil(width / self.side), ceil(height / self.side)

    def spell(self, grid: tuple[int, int]) -> str:
        tile, (columns, rows) = MARKER * self.rows, grid
        lines = [
            "".join(f"{_FRAME}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(rows)
        ]
        details = "\n".join(lines) + "\n\n" if lines else ""
        return f"{details}{_FRAME}<global-img>{tile}{_FRAME}"

    def cut(self, image: Image) -> "list[PIL.Image.Image]":
        from PIL.Image import Resampling

        side, (columns, rows) = self.side, self.grid(image)
        pixels = image.pixels()
        if columns:
            pixels = pixels.resize(self._scaled_size(image), Resampling.LANCZOS)
            pixels = pixels.resize((columns * side, rows * side), Resampling.LANCZOS)
        corners = [(x * side, y * side) for y in range(rows) for x in range(columns)]
        tiles = [pixels.crop((left, top, left + side, top + side)) for left, top in corners]
        return [*tiles, pixels.resize((side, side), Resampling.LANCZOS)]

    def _scaled_size(self, image: Image) -> tuple[int, int]:
        """With a longer side of whole tiles, and an even shorter one."""
        longer, shorter = sorted((image.width, image.height), reverse=True)
        edge = min(ceil(longer / self.side) * self.side, self.longest_edge)
        other = max(edge * shorter // longer, 1)
        other += other % 2
        return (edge, other) if image.width >= image.height else (other, edge)
