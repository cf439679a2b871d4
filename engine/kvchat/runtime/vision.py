"""How an image takes its place among tokens.

Its positions get ids far beyond any vocabulary, made from its digest. Whatever compares tokens
then tells one image from another, with no code of its own.
"""

from collections.abc import Iterable
from typing import Protocol, Self

from kvchat.core.images import Image

FIRST_IMAGE_ID = 2**62


class ImageToken(int):
    """One position of an image. It carries what a runtime needs to compute that position."""

    image: Image
    row: int
    placeholder: int
    """The model's own token for this position, which is the same for every image."""

    def __new__(cls, image: Image, row: int, placeholder: int) -> Self:
        token = super().__new__(cls, FIRST_IMAGE_ID + int(image.digest, 16) % FIRST_IMAGE_ID)
        token.image, token.row, token.placeholder = image, row, placeholder
        return token


class Vision(Protocol):
    marker: str
    """What stands for an image in a rendered prompt."""

    def spell(self, image: Image) -> list[int]:
        """The model's own tokens for the marker: a run of placeholders, and what frames it."""

    def forget(self) -> None:
        """Drop what was computed for earlier images."""


def with_placeholders(tokens: Iterable[int]) -> list[int]:
    """The tokens as the model's own tools would show them."""
    return [token.placeholder if isinstance(token, ImageToken) else token for token in tokens]


def images_end(tokens: list[int]) -> int:
    """The position after the last image, or 0 if there is none."""
    return max((at for at, token in enumerate(tokens, 1) if token >= FIRST_IMAGE_ID), default=0)
