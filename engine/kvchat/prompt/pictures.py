"""Puts each image's tokens where the template wrote its marker."""

from collections.abc import Sequence
from statistics import mode

from kvchat.core.errors import InputError
from kvchat.core.images import Image
from kvchat.prompt.vocabulary import Vocabulary
from kvchat.runtime.vision import ImageToken, Vision


def encode_with_images(
    text: str, images: Sequence[Image], vocabulary: Vocabulary, vision: Vision
) -> list[int]:
    waiting, *pieces = text.split(vision.marker)
    if len(pieces) != len(images):
        raise InputError(
            f"This model's template shows {len(pieces)} of the conversation's {len(images)} "
            "images. Attach images to the user's messages only."
        )
    ids: list[int] = []
    for image, piece in zip(images, pieces, strict=True):
        spelling = vision.spell(image)
        placeholder = mode(spelling)
        start, stop = spelling.index(placeholder), len(spelling) - spelling[::-1].index(placeholder)
        # The frame is encoded with the text around it: Gemma's blank lines merge with that text's.
        ids += vocabulary.encode(waiting + vocabulary.decode(spelling[:start]))
        ids += [ImageToken(image, row, token) for row, token in enumerate(spelling[start:stop])]
        waiting = vocabulary.decode(spelling[stop:]) + piece
    return ids + vocabulary.encode(waiting)
