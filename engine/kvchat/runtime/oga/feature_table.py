"""Images for kvchat's own graph, in which an id past the vocabulary names a row of a table."""

from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from kvchat.core.files import read_json
from kvchat.core.images import Image
from kvchat.models import control_names as names
from kvchat.models.profile import Profile
from kvchat.runtime.oga.tiles import MARKER, Tiling
from kvchat.runtime.vision import ImageToken, with_placeholders

_REMEMBERED_TILES = 256


class FeatureTable:
    marker = MARKER

    def __init__(self, profile: Profile, threads: int) -> None:
        self._profile, self._threads = profile, threads
        self._layout = layout = read_json(profile.folder / names.IMAGE_LAYOUT)
        self._tiling = Tiling(layout["side"], layout["longest_edge"], layout["rows"])
        self._tiles = lru_cache(1)(self._tiling.cut)
        self._features = lru_cache(_REMEMBERED_TILES)(self._encode)
        self._spelling = cache(self._spell)
        self.rows = np.zeros((profile.context, profile.decoder["hidden_size"]), np.float32)
        """Every generator reads this array. It holds the image rows of one pass at a time."""

    def spell(self, image: Image) -> list[int]:
        return list(self._spelling(self._tiling.grid(image))[0])

    def forget(self) -> None:
        self._tiles.cache_clear()
        self._features.cache_clear()

    def stage(self, tokens: list[int]) -> list[int]:
        """Fill the table for a pass, and return the ids to feed."""
        ids = with_placeholders(tokens)
        for at, token in enumerate(tokens):
            if not isinstance(token, ImageToken):
                continue
            # The words between two tiles are image tokens too, but have no features.
            if place := self._spelling(self._tiling.grid(token.image))[1].get(token.row):
                tile, row = place
                self.rows[at] = self._features(token.image, tile)[row]
                ids[at] = self._profile.vocabulary + at
        return ids

    def _spell(self, grid: tuple[int, int]) -> tuple[list[int], dict[int, tuple[int, int]]]:
        """An image's tokens, and each placeholder's tile and row by its offset from the first."""
        tokenizer = Tokenizer.from_buffer((self._profile.folder / "tokenizer.json").read_bytes())
        ids = tokenizer.encode(self._tiling.spell(grid), add_special_tokens=False).ids
        placeholder = tokenizer.token_to_id(MARKER)
        places = [at for at, token in enumerate(ids) if token == placeholder]
        rows = self._tiling.rows
        return ids, {at - places[0]: divmod(number, rows) for number, at in enumerate(places)}

    def _encode(self, image: Image, tile: int) -> NDArray[np.float32]:
        mean, deviation = self._layout["mean"], self._layout["deviation"]
        levels = np.asarray(self._tiles(image)[tile])
        pixels = ((levels / 255 - mean) / deviation).astype(np.float32).transpose(2, 0, 1)
        features: NDArray[np.float32] = self._encoder.run(
            None, {"pixel_values": pixels[np.newaxis]}
        )[0][0]
        return features

    @cached_property
    def _encoder(self) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self._threads, 4
        # Its idle threads would otherwise spin on the cores that the decoder needs next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        path = self._profile.folder / names.IMAGE_ENCODER
        return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
