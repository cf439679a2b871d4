"""Images for a ready multimodal model, through OGA's own processor.

OGA encodes images in a generator's first pass only, and ignores a later one in silence.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from kvchat.core.errors import TurnError
from kvchat.core.images import Image
from kvchat.models.profile import Profile
from kvchat.runtime.base import Abilities, Adapter
from kvchat.runtime.oga.sequence import OgaSequence, reported
from kvchat.runtime.vision import ImageToken, images_end, with_placeholders

_QWEN = "<|vision_start|><|image_pad|><|vision_end|>"
# What each of OGA's processors looks for in a prompt. Phi's are numbered.
MARKERS = {
    "gemma3": "<start_of_image>",
    "gemma4": "<|image|>",
    "phi3v": "<|image_1|>",
    "phi4mm": "<|image_1|>",
    "qwen2_5_vl": _QWEN,
    "qwen3_vl": _QWEN,
    "qwen3_5": _QWEN,
    "fara": _QWEN,
    "lfm2_vl": "<image>",
    "mistral3": "[IMG]",
}


class Processor:
    def __init__(self, profile: Profile, process: Callable[[str, list[bytes]], Any]) -> None:
        """`process` takes a prompt and PNG files, and returns OGA's named tensors."""
        self.marker = MARKERS[profile.family]
        self._process = process
        self._bos = profile.config["model"].get("bos_token_id")
        self._spellings: dict[tuple[int, int], list[int]] = {}
        self.inputs = lru_cache(1)(self._inputs)  # A new image is spelled, and then at once fed.

    def spell(self, image: Image) -> list[int]:
        if (size := (image.width, image.height)) not in self._spellings:
            with reported():
                ids = self.inputs(image)["input_ids"].as_numpy()[0].tolist()
            self._spellings[size] = ids[1:] if ids[0] == self._bos else ids
        return self._spellings[size]

    def forget(self) -> None:
        self._spellings.clear()
        self.inputs.cache_clear()

    def _inputs(self, *images: Image) -> Any:
        markers = (self.marker.replace("1", str(n + 1)) for n in range(len(images)))
        return self._process("".join(markers), [image.png for image in images])


class ProcessedSequence(OgaSequence):
    def __init__(
        self,
        new_generator: Callable[[int, Adapter | None], Any],
        profile: Profile,
        abilities: Abilities,
        window: int,
        processor: Processor,
    ) -> None:
        super().__init__(new_generator, profile, abilities, window)
        self._processor = processor

    def pass_end(self, tokens: list[int], wanted: int) -> int:
        end = 0 if self.tokens else images_end(tokens)
        if end > (limit := self.abilities.chunk_limit or end):
            raise TurnError(
                f"The last image ends at token {end:,}, and this model takes images only within "
                f"its first {limit:,}. Start a new chat for it."
            )
        return max(wanted, end)

    def reserve(self, length: int) -> None:
        if self._held and not self.tokens:
            self.close()  # Rewinding to the start doesn't make OGA take images again.
        super().reserve(length)

    def _append(self, tokens: list[int], *, at: int) -> None:
        images = [
            token.image for token in tokens if isinstance(token, ImageToken) and not token.row
        ]
        if not images:
            super()._append(tokens, at=at)
            return
        assert not self._held, "the cache rebuilds a sequence that is to get an image"
        # The processor's own ids would let a user's text become control tokens.
        inputs = self._processor.inputs(*images)
        inputs["input_ids"] = np.array([with_placeholders(tokens)], np.int32)
        if "token_type_ids" in inputs:
            kinds = [isinstance(token, ImageToken) for token in tokens]
            inputs["token_type_ids"] = np.array([kinds], np.int32)
        self._generator.set_inputs(inputs)
        self._held = len(tokens)
