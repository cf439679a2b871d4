"""Images for kvchat's own graph, in which an id past the vocabulary names a row of a table."""

from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvchat.core.files import read_json
from kvchat.core.images import Image
from kvchat.models import control_names as names
from kvchat.models.profile import Profile
from kvchat.runtime.vision import ImageToken

_REMEMBERED_IMAGES = 64


class FeatureTable:
    def __init__(self, profile: Profile, threads: int) -> None:
        self._profile, self._threads = profile, threads
        self._layout = read_json(profile.folder / names.IMAGE_LAYOUT)
        self._features = lru_cache(_REMEMBERED_IMAGES)(self._encode)
        self.marker: str = self._layout["marker"]
        self.rows = np.zeros((profile.context, profile.decoder["hidden_size"]), np.float32)
        """Every generator reads this array. It holds the image rows of one pass at a time."""

    def spell(self, image: Image) -> list[int]:
        return list(self._layout["tokens"])

    def forget(self) -> None:
        self._features.cache_clear()

    def stage(self, tokens: list[int]) -> list[int]:
        """Fill the table for a pass, and return the ids to feed."""
        ids = list(tokens)
        for at, token in enumerate(tokens):
            if isinstance(token, ImageToken):
                self.rows[at] = self._features(token.image)[token.row]
                ids[at] = self._profile.vocabulary + at
        return ids

    def _encode(self, image: Image) -> NDArray[np.float32]:
        from PIL.Image import Resampling

        side, mean, deviation = (self._layout[key] for key in ("side", "mean", "deviation"))
        levels = np.asarray(image.pixels().resize((side, side), Resampling.LANCZOS))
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
