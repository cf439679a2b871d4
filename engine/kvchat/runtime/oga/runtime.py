"""Loads a model into ONNX Runtime GenAI."""

import json
import os
import platform
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from weakref import WeakSet, proxy

import numpy as np
import psutil

from kvchat.core.errors import SetupError, TurnError, too_little_memory
from kvchat.core.options import EngineOptions
from kvchat.models import control_names as names
from kvchat.models.profile import Profile
from kvchat.models.providers import ACCELERATORS, Provider
from kvchat.models.store import GRAPH_VERSION, fingerprint
from kvchat.runtime.base import Abilities, Adapter, Batch, Feed, Logits, Runtime, Sequence
from kvchat.runtime.oga.adapters import AdapterFiles
from kvchat.runtime.oga.feature_table import FeatureTable
from kvchat.runtime.oga.pool import Pool, PooledSequence
from kvchat.runtime.oga.processor import MARKERS, ProcessedSequence, Processor
from kvchat.runtime.oga.sequence import OgaSequence, force_step, lacks_memory, reported
from kvchat.runtime.oga.slots import Slots

# Read once, when the library loads; its own call to switch telemetry off comes too late.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime_genai as og

_SINGLE_APPEND_DEVICES = ("DML", "DirectML", "QNN", "QnnWithSharedMemory")
# OGA's own search only ever picks the one token that it is left, so it must add nothing.
_NEUTRAL_SEARCH = {"do_sample": False, "min_length": 0, "repetition_penalty": 1.0, "num_beams": 1}


class OgaRuntime(Runtime):
    _model: Any
    _adapters: Any
    _processor: Any = None

    def __init__(self, profile: Profile, options: EngineOptions) -> None:
        self._options = options
        self._files = AdapterFiles(profile.folder, options.adapters)
        self._sequences: WeakSet[Sequence] = WeakSet()
        self.vision = self._open_vision(profile)
        self._table = self.vision if isinstance(self.vision, FeatureTable) else None
        profile = profile.on(options.provider)
        self._load(profile.chunked() if options.long_context else profile)
        # With no cycle of references, the weights are freed as soon as the runtime is dropped.
        new_slots = partial(OgaRuntime._new_slots, proxy(self))
        self.pool = Pool(new_slots, profile, self._table, batches=self.abilities.batches)
        made_by = (GRAPH_VERSION, og.__version__, _kernels(), platform.node(), self.device)
        self.identity = repr((str(profile.folder), fingerprint(profile.folder), *made_by))

    def open(self, window: int) -> Sequence:
        self._allow(window)
        if self.abilities.snapshots:
            return PooledSequence(self.pool, self.abilities, window)
        shape = (self.profile, self.abilities, window)
        sequence = (
            ProcessedSequence(self._new_generator, *shape, self.vision)
            if isinstance(self.vision, Processor)
            else OgaSequence(self._new_generator, *shape, self._table)
        )
        self._sequences.add(sequence)
        return sequence

    def run(self, feeds: list[Feed]) -> list[Logits | Exception]:
        return self.pool.run(feeds) if self.abilities.batches else super().run(feeds)

    def has_room(self, length: int = 0, adapter: Adapter | None = None) -> bool:
        return not self.abilities.batches or self.pool.has_room(length, adapter)

    def trim(self) -> None:
        self.pool.trim()

    def open_batch(self, size: int, window: int, adapter: Adapter | None) -> Batch:
        assert not self.abilities.snapshots, "OGA's own batch needs the plain graph"
        self._allow(window)
        with reported():
            generator = self._new_generator(window, adapter, size)

        def feed(rows: list[list[int]]) -> Logits:
            with reported():
                if not generator.token_count():
                    generator.append_tokens(np.array(rows, np.int32))
                elif not force_step(generator, [token for (token,) in rows]):
                    raise TurnError("OGA ended the batch early.")
                logits: Logits = generator.get_logits()[:, 0]
                return logits

        return feed

    def adapter(self, name: str) -> Adapter:
        adapter = self._files.get(name)
        self._load_adapter(adapter)
        return adapter

    def _open_vision(self, profile: Profile) -> FeatureTable | Processor | None:
        if (profile.folder / names.IMAGE_LAYOUT).exists():
            return FeatureTable(profile, self._options.threads or physical_cores())
        known = profile.multimodal and profile.family in MARKERS
        return Processor(profile, self._process) if known else None

    def _process(self, prompt: str, pngs: list[bytes]) -> Any:
        self._processor = self._processor or self._model.create_multimodal_processor()
        return self._processor(prompt, images=og.Images.open_bytes(*pngs))

    def _allow(self, window: int) -> None:
        """A hybrid model's chunked context is a provider option, so it takes a new session."""
        if window > self.profile.usual_window:
            for sequence in self._sequences:
                sequence.close()
            self._model = self._adapters = self._processor = None  # It may not fit twice.
            self._load(self.profile.chunked())
            for sequence in self._sequences:
                sequence.abilities = self.abilities

    def _load(self, profile: Profile) -> None:
        wanted = ACCELERATORS.get(next(iter(profile.providers), "cpu"))
        controlled = profile.controlled and not self._options.disable
        try:
            self._model, graph = _load_best_graph(profile, self._options.threads, controlled)
        except (RuntimeError, MemoryError) as error:
            raise _unloadable(profile, wanted, error) from None
        device = self._model.device_type
        if wanted and device.lower() not in (wanted.device.lower(), wanted.name.lower()):
            raise _unavailable(wanted, f"OGA put it on the {device} instead")
        self._adapters = og.Adapters(self._model)
        self._loaded: set[Adapter] = set()
        self.profile = profile
        # Some providers keep their KV in main memory, and OGA then calls the device a CPU.
        self.device: str = next(iter(profile.providers), device) if device == "CPU" else device
        if amd := profile.amd:
            self.device += f" ({amd.kind})"
        self.abilities = Abilities(
            drafts=controlled,
            snapshots=controlled,
            exact=controlled and not profile.has_experts,
            batches=graph == names.BATCHED_GRAPH,
            late_images=not profile.multimodal,
            chunk_limit=amd.prefill_limit if amd else None,
            rope_switch=profile.rope_switch,
        ).without([*self._options.disable, *self._lacking(device)])

    def _lacking(self, device: str) -> list[str]:
        if device in _SINGLE_APPEND_DEVICES or (device == "AMDGPU" and not self._appends_twice()):
            return ["append"]
        return [] if self.profile.rewinds else ["rewind"]

    def _appends_twice(self) -> bool:
        """With AMD's HIP provider that depends on the build, and only trying tells."""
        try:
            generator = self._new_generator(64, None)
            for _ in range(2):
                generator.append_tokens(np.zeros(2, np.int32))
        except RuntimeError:
            return False
        return True

    def _load_adapter(self, adapter: Adapter) -> None:
        if adapter not in self._loaded:
            try:
                self._adapters.load(str(adapter.path), adapter.path.stem)
            except RuntimeError as error:
                raise SetupError(f"OGA can't load the adapter {adapter.path}: {error}") from None
            self._loaded.add(adapter)

    def _new_generator(self, capacity: int, adapter: Adapter | None, batch: int = 1) -> Any:
        needed = batch * capacity * self.profile.kv_bytes_per_token
        if self.device == "CPU" and needed > psutil.virtual_memory().available:
            raise MemoryError(f"{batch * capacity:,} tokens need {needed / 2**20:,.0f} MB of KV")
        params = og.GeneratorParams(self._model)
        params.set_search_options(max_length=capacity, batch_size=batch, **_NEUTRAL_SEARCH)
        generator = og.Generator(self._model, params)
        if self._table:
            generator.set_model_input(names.FEATURES, self._table.rows)
        if adapter:
            self._load_adapter(adapter)
            generator.set_active_adapter(self._adapters, adapter.path.stem)
        return generator

    def _new_slots(self, count: int, capacity: int, adapter: Adapter | None) -> Slots:
        generator = self._new_generator(capacity, adapter, count)
        return Slots(generator, self.profile, count, capacity, batched=self.abilities.batches)


def check_provider(name: str | None) -> None:
    """Refuse what this build of OGA is known to lack, before a long download or conversion."""
    built_in = {"cuda": og.is_cuda_available, "dml": og.is_dml_available}
    if name in built_in and not built_in[name]():
        raise _unavailable(ACCELERATORS[name], "the installed OGA was built without it")


def _unloadable(profile: Profile, wanted: Provider | None, error: Exception) -> SetupError:
    if lacks_memory(error):
        return too_little_memory(f"load the model in {profile.folder}")
    if "multiple hard links" in str(error):
        return SetupError(
            f"ONNX Runtime refuses the weights in {profile.folder}, since they have a second hard "
            "link, such as backup tools make. Replace the file with a copy of itself."
        )
    if wanted:
        return _unavailable(wanted, str(error))
    return SetupError(f"OGA can't load the model in {profile.folder}: {error}")


def _unavailable(provider: Provider, cause: str) -> SetupError:
    return SetupError(
        f"Can't run the model on {provider.device}: {cause.strip().rstrip('.')}.\n"
        f"{provider.advice}. To check the install, run: kvchat doctor"
    )


def _load_best_graph(
    profile: Profile, threads: int | None, controlled: bool
) -> tuple[Any, str | None]:
    """OGA's model, and which of kvchat's graphs it has. None is the one that the config names."""
    if controlled and (profile.folder / names.BATCHED_GRAPH).exists():
        with suppress(RuntimeError):  # Only trying tells which ONNX Runtime this OGA has loaded.
            return og.Model(_configure(profile, threads, names.BATCHED_GRAPH)), names.BATCHED_GRAPH
    graph = names.CONTROLLED_GRAPH if controlled else None
    return og.Model(_configure(profile, threads, graph)), graph


def _configure(profile: Profile, threads: int | None, graph: str | None) -> Any:
    """The model's config with every change made in memory; its file is never edited."""
    session: dict[str, Any] = {"intra_op_num_threads": threads or physical_cores()}
    session["log_severity_level"] = 4  # Failures come back as exceptions.
    decoder: dict[str, Any] = {"session_options": session}
    if _saturates(profile):
        session["session.x64quantprecision"] = "1"  # Makes the weights unsigned as they load.
        graph = graph and names.SATURATING + graph
    # With a real pad id, an append that ends in it returns an earlier position's logits.
    pad = -(2**20) if profile.multimodal else -1  # Phi-3's images have small negative ids.
    overlay: dict[str, Any] = {"model": {"pad_token_id": pad, "decoder": decoder}}
    if graph:
        decoder["filename"] = graph
        session["enable_mem_pattern"] = False  # It would plan each pass like the first one.
        overlay["model"] |= {"vocab_size": 1, "eos_token_id": 0}  # Its own logits are a dummy.
        overlay["model"]["context_length"] = profile.context + 2  # With room for padding.
        overlay["search"] = {"top_k": 1}
    if chunk_size := profile.search.get("chunk_size"):
        overlay.setdefault("search", {})["chunk_size"] = chunk_size
    config = og.Config(str(profile.folder))
    config.overlay(json.dumps(overlay))
    # An overlay only adds to the list of providers, and activates none.
    if all(name in ACCELERATORS for name in profile.providers):
        config.clear_providers()
        for name, options in profile.providers.items():
            config.append_provider(ACCELERATORS[name].name)
            for key, value in options.items():
                if isinstance(value, str):  # Anything else is a device filter, which OGA keeps.
                    config.set_provider_option(ACCELERATORS[name].name, key, value)
    return config


def physical_cores() -> int:
    """OGA's default is half the logical cores, which is too few wherever they aren't paired."""
    cores = psutil.cpu_count(logical=False) or 1
    process = psutil.Process()
    return min(cores, len(process.cpu_affinity())) if hasattr(process, "cpu_affinity") else cores


def _kernels() -> str:
    """Changes with the installed ONNX Runtime, as the last bits of its results do."""
    package = find_spec("onnxruntime")  # Its wheels have several names, and importing it is slow.
    return fingerprint(Path(package.origin).with_name("capi")) if package and package.origin else ""


def _saturates(profile: Profile) -> bool:
    probe = profile.folder / names.SATURATION_PROBE
    if not probe.exists():
        return False
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(str(probe), options, ["CPUExecutionProvider"])
    return not session.run(None, {"rows": np.full((2, 64), 255, np.uint8)})[0].all()
