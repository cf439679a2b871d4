"""Runs a safetensors checkpoint as it is, with transformers."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from kvchat.core.errors import InputError, SetupError, TurnError
from kvchat.core.options import EngineOptions
from kvchat.models.profile import Profile
from kvchat.models.store import fingerprint
from kvchat.runtime.base import KV, Abilities, Adapter, Batch, Feed, Logits, Runtime, Sequence

_NO_ADAPTERS = "Adapters need an OGA model that was made for them, and an oga recipe."


class TorchRuntime(Runtime):
    vision = None

    def __init__(self, folder: Path, options: EngineOptions) -> None:
        if options.adapters:
            raise InputError(_NO_ADAPTERS)
        if options.threads:
            torch.set_num_threads(options.threads)
        self._model = _load(folder, options.provider or "cpu")
        self.profile = _profile(folder, self._model.config.get_text_config())
        self.device = f"{self._model.device.type.upper()} (transformers)"
        lacking = [] if self.profile.rewinds else ["rewind"]
        if not lacking and (self.profile.rope_switch or not self._holds_plain_kv()):
            lacking = ["snapshots"]
        # Never exact: PyTorch chooses kernels by the number of rows, and they round differently.
        self.abilities = Abilities(
            drafts=True, snapshots=True, rope_switch=self.profile.rope_switch
        ).without([*options.disable, *lacking])
        made_by = (transformers.__version__, torch.__version__, platform.node(), self.device)
        self.identity = repr((str(folder), fingerprint(folder), *made_by))

    def open(self, window: int) -> Sequence:
        return TorchSequence(self._model, self.abilities, window)

    def open_batch(self, size: int, window: int, adapter: Adapter | None) -> Batch:
        cache = None

        def feed(rows: list[list[int]]) -> Logits:
            nonlocal cache
            logits, cache = _forward(self._model, rows, cache, keep=1)
            return logits[:, 0]

        return feed

    def adapter(self, name: str) -> Adapter:
        raise InputError(_NO_ADAPTERS)

    def _holds_plain_kv(self) -> bool:
        """Some families share layers' KV or compress it, which a snapshot has no form for."""
        _, cache = _forward(self._model, [[0]], transformers.DynamicCache(), keep=1)
        shapes = [tuple(part.shape) for part in _parts(cache) if part is not None]
        profile = self.profile
        return shapes == [(1, profile.kv_heads, 1, profile.head_size)] * 2 * profile.layers


class TorchSequence(Sequence):
    def __init__(self, model: Any, abilities: Abilities, window: int) -> None:
        super().__init__(abilities, window)
        self._model = model
        self._cache: Any = None
        self._written: list[KV] = []  # Each append copies the whole cache, so these wait for one.
        self._held = 0  # Tokens in the cache and waiting, of which `self.tokens` is a prefix.

    def close(self) -> None:
        super().close()
        self._cache, self._written, self._held = None, [], 0

    def read(self, start: int, stop: int) -> KV:
        self._settle()
        spans = [part[0, :, start:stop] for part in _parts(self._cache)]
        kv: KV = torch.stack(spans).float().cpu().numpy()
        return kv

    def write(self, tokens: list[int], kv: KV) -> None:
        if self._held != len(self.tokens) or not self.tokens:
            self._settle()
        self._written.append(kv)
        self.tokens += tokens
        self._held += len(tokens)

    def _run(self, feed: Feed) -> Logits:
        tokens = feed.tokens
        if min(tokens) < 0 or max(tokens) >= self._model.get_input_embeddings().num_embeddings:
            raise InputError("The prompt has a token that this model's vocabulary lacks.")
        self._settle()
        logits, self._cache = _forward(self._model, [tokens], self._cache, keep=feed.rows)
        self._held += len(tokens)
        return logits[0]  # type: ignore[no-any-return]

    def _settle(self) -> None:
        """Make the cache hold exactly `self.tokens`."""
        if not self.tokens:
            # Made without the config, it keeps what a sliding window has passed, and can rewind.
            self._cache = transformers.DynamicCache() if self.abilities.rewind else None
            self._written, self._held = [], 0
        if self._written:
            kv = torch.from_numpy(np.concatenate(self._written, axis=2))
            kv, self._written = kv.to(self._model.device, self._model.dtype), []
            for layer, pair in enumerate(kv.split(2)):
                self._cache.update(pair[:1], pair[1:], layer)
        if excess := self._held - len(self.tokens):
            self._cache.crop(-excess)
            self._held -= excess


def check_device(provider: str | None) -> None:
    if provider == "cuda" and not torch.cuda.is_available():
        raise SetupError(
            f"Recipe hf-dgpu needs a GPU, and PyTorch {torch.__version__} finds none. Install "
            "its CUDA or ROCm build from pytorch.org, or choose recipe hf-cpu."
        )


def _load(folder: Path, device: str) -> Any:
    dtype = torch.float32 if device == "cpu" else "auto"
    try:
        with _quiet():
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                folder,
                dtype=dtype,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
        model = model.to(device)
    except Exception as error:  # Each library underneath has errors of its own.
        cause = str(error).partition("\nModel type should be")[0]  # Hundreds of names follow.
        raise SetupError(f"transformers can't load the model in {folder}: {cause}") from None
    if missing := report["missing_keys"]:  # The library would fill them with random numbers.
        raise SetupError(f"The checkpoint in {folder} lacks the tensor {min(missing)}.")
    return model


@contextmanager
def _quiet() -> Iterator[None]:
    """The engine never prints, but the caller's own use of the library may."""
    logging = transformers.utils.logging
    bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if bars:
            logging.enable_progress_bar()


def _profile(folder: Path, config: Any) -> Profile:
    heads = config.num_attention_heads
    model = {"type": config.model_type, "eos_token_id": config.eos_token_id, "decoder": {}}
    return Profile(
        folder,
        {"model": model},
        context=getattr(config, "max_position_embeddings", 2048),
        vocabulary=config.vocab_size,
        layers=config.num_hidden_layers,
        kv_heads=getattr(config, "num_key_value_heads", None) or heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // heads,
    )


def _forward(model: Any, rows: list[list[int]], cache: Any, keep: int) -> tuple[Logits, Any]:
    # Within version 5, the library renamed the cache in both arguments and results.
    name = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
    try:
        with torch.no_grad():
            ids = torch.tensor(rows, device=model.device)
            result = model(ids, use_cache=True, logits_to_keep=keep, **{name: cache})
    except RuntimeError as error:
        raise TurnError(f"PyTorch failed: {error}") from None
    return result.logits[:, -keep:].float().cpu().contiguous().numpy(), result[name]


def _parts(cache: Any) -> list[Any]:
    return [part for layer in cache.layers for part in (layer.keys, layer.values)]
