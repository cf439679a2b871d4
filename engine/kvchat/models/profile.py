"""What a model's files say about it, before anything is loaded."""

from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvchat.core.errors import InputError, SetupError
from kvchat.core.files import read_json
from kvchat.models import ryzenai
from kvchat.models.control_names import CONTROLLED_GRAPH, TRAITS
from kvchat.models.providers import ACCELERATORS
from kvchat.models.source import GENAI_CONFIG

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_NEVER_REWIND = ("lfm2", "phi3v", "decoder-pipeline")


def optional_json(path: Path) -> dict[str, Any]:
    try:
        value = read_json(path) if path.exists() else {}
    except InputError as error:
        raise SetupError(f"A model's file is damaged. {error}") from None
    if not isinstance(value, dict):
        raise SetupError(f"{path} is damaged: it holds no JSON object.")
    return value


@dataclass(frozen=True)
class Profile:
    folder: Path
    config: dict[str, Any]
    """genai_config.json, whole."""
    context: int
    """The largest window that really works."""
    vocabulary: int
    layers: int
    kv_heads: int
    head_size: int
    prompt_limit: int | None = None
    kv_type: str = "float32"
    """On the CPU."""
    pairs_rows: bool = True
    """Whether a linear layer may round the last of an odd number of rows differently."""
    folds: bool = False
    """Whether the batched graph can fold a short pass. See runtime/oga/packing.py."""

    @classmethod
    def read(cls, folder: Path) -> "Profile":
        config = read_json(folder / GENAI_CONFIG)
        try:
            model, decoder = config["model"], config["model"]["decoder"]
            profile = cls(
                folder,
                config,
                context=int(model["context_length"]),
                vocabulary=int(model["vocab_size"]),
                layers=int(decoder["num_hidden_layers"]),
                kv_heads=int(decoder["num_key_value_heads"]),
                head_size=int(decoder["head_size"]),
                prompt_limit=ryzenai.prompt_limit(optional_json(folder / "rai_config.json")),
                **optional_json(folder / TRAITS),
            )
            amd = profile.amd
        except KeyError as key:
            raise SetupError(f"{folder / GENAI_CONFIG} is incomplete: it lacks {key}.") from None
        except (AttributeError, TypeError, ValueError) as error:
            raise SetupError(f"A config in {folder} has a malformed value: {error}.") from None
        if amd and amd.kind != ryzenai.HYBRID:  # Its context_length is only the checkpoint's.
            return replace(profile, context=amd.window)
        return profile

    def on(self, provider: str | None) -> "Profile":
        """As if the config named only this provider, with any options that it has for it."""
        if provider is None:
            return self
        if provider == "cpu":
            return self._with([])
        chosen = ACCELERATORS[provider]
        return self._with([{chosen.name: chosen.options | self.providers.get(provider, {})}])

    def chunked(self) -> "Profile":
        """A hybrid model as AMD has it configured for a long context. Any other stays as it is."""
        amd = self.amd
        if amd is None or amd.window >= self.context:
            return self
        options = self.providers["ryzenai"] | {ryzenai.CHUNK_OPTION: "1"}
        return self._with([{"RyzenAI": options}], chunk_size=ryzenai.CHUNK_SIZE)

    def _with(self, providers: list[dict[str, Any]], **search: Any) -> "Profile":
        config = deepcopy(self.config)
        config["model"]["decoder"].setdefault("session_options", {})["provider_options"] = providers
        config["search"] = self.search | search
        return replace(self, config=config)

    @property
    def family(self) -> str:
        return str(self.config["model"].get("type", ""))

    @property
    def multimodal(self) -> bool:
        """Whether OGA runs it as a pipeline of an image encoder, an embedding and a decoder."""
        return "vision" in self.config["model"]

    @property
    def decoder(self) -> dict[str, Any]:
        return dict(self.config["model"]["decoder"])

    @property
    def search(self) -> dict[str, Any]:
        return dict(self.config.get("search", {}))

    @property
    def providers(self) -> dict[str, dict[str, str]]:
        """Each provider other than the CPU, by its name in lower case, with its options."""
        listed = self.decoder.get("session_options", {}).get("provider_options", ())
        named = {name.lower(): options for entry in listed for name, options in entry.items()}
        return {name: options for name, options in named.items() if name != "cpu"}

    @property
    def amd(self) -> ryzenai.RyzenAi | None:
        if (options := self.providers.get("ryzenai")) is None:
            return None
        return ryzenai.RyzenAi.of(options, self.search, self.context)

    @property
    def usual_window(self) -> int:
        """The largest window that needs no change to how the model is loaded."""
        return amd.window if (amd := self.amd) else self.context

    @property
    def kv_bytes_per_token(self) -> int:
        is_half = self.providers or self.kv_type == "float16"  # as on every accelerator
        width = 2 if is_half else 4
        return 2 * self.layers * self.kv_heads * self.head_size * width

    def kv_shape(self, positions: int) -> tuple[int, int, int, int]:
        return 2 * self.layers, self.kv_heads, positions, self.head_size

    @property
    def rewinds(self) -> bool:
        """False where OGA would throw, or would leave a recurrent state wrong in silence."""
        inputs = " ".join(self.decoder.get("inputs", ()))
        stateful = "conv" in inputs or "recurrent" in inputs or "sliding_window" in self.decoder
        mixed = any("attention" not in kind or "linear" in kind for kind in self._layer_types)
        # Of OGA's multimodal pipelines, only this one is known to rewind correctly.
        known = self.family == "gemma3" and self._shares_buffer and not self.providers
        piped = self.multimodal and not known
        return not (stateful or mixed or piped or self.family in _NEVER_REWIND)

    @property
    def rope_switch(self) -> int | None:
        """The length past which long RoPE encodes every position differently, early ones too."""
        config = optional_json(self.folder / "config.json")
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        if config:
            kind = rope.get("rope_type", rope.get("type"))
            is_phi = config.get("model_type") == "phi3"  # which once called it YaRN
            switches = kind in ("longrope", "su") or (is_phi and kind == "yarn")
        else:
            switches = self.family.startswith("phi")
        length = (rope | config).get("original_max_position_embeddings", 4096)
        # The remedy is a first pass beyond the switch, which a prefill limit may rule out.
        reach = min(self.context, amd.prefill_limit if (amd := self.amd) else self.context)
        return length if switches and length < reach else None

    @property
    def has_experts(self) -> bool:
        """An expert may get a single row of a pass, and so round as a single-token pass does."""
        config = optional_json(self.folder / "config.json")
        if config.get("num_local_experts") == 0:  # A dense Granite has its big sibling's family.
            return False
        return self.family == "gptoss" or "moe" in self.family or "experts" in " ".join(config)

    @property
    def controllable(self) -> bool:
        """Whether the graph could take the inputs for snapshots and drafts."""
        shared = self._shares_buffer
        alone = "filename" in self.decoder and "embedding" not in self.config["model"]
        return shared and alone and self.rewinds and not self.providers and not self.rope_switch

    @property
    def controlled(self) -> bool:
        return not self.providers and (self.folder / CONTROLLED_GRAPH).exists()

    @property
    def eos_ids(self) -> set[int]:
        given = (source.get("eos_token_id") for source in (self.config["model"], self._generation))
        lists = (ids if isinstance(ids, list) else [ids] for ids in given if ids is not None)
        return {token for ids in lists for token in ids}

    @property
    def sampling(self) -> dict[str, Any]:
        """The sampling that the model's makers chose."""
        own = self._generation | self.search
        chosen = {name: own[name] for name in _SAMPLING if own.get(name) is not None}
        return chosen | {"temperature": self.temperature(bool(own.get("do_sample")), None)}

    def temperature(self, do_sample: bool | None, given: float | None) -> float | None:
        """What other tools' pair of options comes to. None leaves the choice to the model."""
        if do_sample and given is None:
            own = (self._generation | self.search).get("temperature")
            return 1.0 if own is None else float(own)
        return 0.0 if do_sample is False else given

    @property
    def _shares_buffer(self) -> bool:
        return bool(self.search.get("past_present_share_buffer"))

    @property
    def _generation(self) -> dict[str, Any]:
        return optional_json(self.folder / "generation_config.json")

    @property
    def _layer_types(self) -> list[str]:
        listed = self.decoder.get("layer_types")
        return list(listed or optional_json(self.folder / "config.json").get("layer_types") or ())
