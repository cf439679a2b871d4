"""What reaches OGA for each provider and kind of AMD model. The passes then run on the CPU."""

import json

import pytest

from kvchat import Chat, Engine, InputError, Request, Settings, SetupError, WindowError
from kvchat.core.events import Progress
from kvchat.runtime.oga import runtime as oga
from support.tiny import agrees, edited_conversation, make_ready, reference

LIMIT = {"hybrid_opt_max_seq_length": "4096"}
NPU = LIMIT | {"hybrid_opt_token_backend": "npu"}
HYBRID = LIMIT | {"external_data_file": "model_jit.pb.bin"}
TOKEN_FUSION = NPU | {"hybrid_opt_chunk_context": "1"}
FULL_FUSION = NPU | {"max_length_for_kv_cache": "4096"}


@pytest.fixture
def amd(tiny, tmp_path):
    def make(options, **search):
        provider = {"RyzenAI": options}
        return make_ready(tiny(), tmp_path / "amd", provider, search, context_length=32768)

    return make


@pytest.fixture
def loads(monkeypatch):
    """Poses as any device, and lists the config of each load. OGA's parser sees every change."""
    configs = []

    class Config(oga.og.Config):
        def overlay(self, text):
            super().overlay(text)
            self.search = json.loads(text).get("search", {})

        def clear_providers(self):
            super().clear_providers()
            self.providers = {}

        def append_provider(self, name):
            super().append_provider(name)
            self.providers[name] = {}

        def set_provider_option(self, name, key, value):
            super().set_provider_option(name, key, value)
            self.providers[name][key] = value

    real = oga.og.Config

    class Model(oga.og.Model):
        def __init__(self, config):
            configs.append(config)
            real.clear_providers(config)
            super().__init__(config)

        @property
        def device_type(self):
            name = next(iter(configs[-1].providers), "CPU")
            return {"DML": "DirectML", "cuda": "CUDA"}.get(name, name)

    monkeypatch.setattr(oga.og, "Config", Config)
    monkeypatch.setattr(oga.og, "Model", Model)
    monkeypatch.setattr(oga.og, "is_dml_available", lambda: True)
    monkeypatch.setattr(oga.og, "is_cuda_available", lambda: True)
    return configs


def raw(engine, length, **settings):
    request = Request(raw=(7,) * length, settings=Settings(max_tokens=1, **settings))
    return list(engine.generate(request))


@pytest.mark.parametrize(
    ("options", "search", "recipe", "expected"),
    [
        (HYBRID, {}, "oga-hybrid", ("hybrid", 4096, 32768)),
        (TOKEN_FUSION, {"max_length": 16384}, "oga-npu", ("NPU Token Fusion", 16384, 16384)),
        (FULL_FUSION, {}, None, ("NPU Full Fusion", 4096, 4096)),
    ],
)
def test_each_kind_gets_its_real_window_and_prefill_limit(
    amd, loads, options, search, recipe, expected
):
    with Engine(amd(options, **search), recipe=recipe) as engine:
        kind, window, most = expected
        assert engine.info.device == f"RyzenAI ({kind})"
        assert (engine.info.window, engine.info.max_window) == (window, most)
        assert engine.runtime.abilities.chunk_limit == 4096
        with pytest.raises(InputError, match=f"at most {most:,}"):
            raw(engine, 5, window=most + 1)
    assert [config.providers for config in loads] == [{"RyzenAI": options}]


def test_a_long_window_switches_on_a_hybrids_chunked_context_in_memory(amd, loads):
    folder = amd(HYBRID)
    saved = (folder / "genai_config.json").read_bytes()
    with Engine(folder) as engine:
        raw(engine, 5)
        assert len(loads) == 1
        raw(engine, 5, window=8192), raw(engine, 5, window=16384), raw(engine, 5)
        assert engine.runtime.abilities.chunk_limit == 2048
    _, long = loads
    assert long.providers == {"RyzenAI": HYBRID | {"hybrid_opt_chunk_context": "1"}}
    assert long.search == {"chunk_size": 2048}
    assert (folder / "genai_config.json").read_bytes() == saved


def test_a_hybrid_can_be_loaded_chunked_from_the_start(amd, loads):
    with Engine(amd(HYBRID), long_context=True) as engine:
        raw(engine, 5, window=8192)
    assert [config.search for config in loads] == [{"chunk_size": 2048}]


def test_no_pass_is_longer_than_the_prefill_limit(amd, loads):
    with Engine(amd(TOKEN_FUSION | {"hybrid_opt_max_seq_length": "40"})) as engine:
        events = raw(engine, 100, chunk_size=1000)
    assert [event.done for event in events if isinstance(event, Progress)] == [0, 40, 80]


@pytest.mark.parametrize("limit", [64, {"1.10.0": 64, "1.9.0": 16}])
def test_rai_configs_prompt_limit_holds(amd, loads, limit):
    folder = amd(FULL_FUSION)
    (folder / "rai_config.json").write_text(json.dumps({"max_prompt_length": limit}), "utf-8")
    with Engine(folder) as engine:
        assert raw(engine, 64)[-1].reply.prompt_tokens == 64
        with pytest.raises(WindowError, match="at most 64"):
            raw(engine, 65)


@pytest.mark.parametrize(
    ("options", "providers", "device", "appends"),
    [
        ({"provider": "hip"}, {"AMDGPU": {"profile": "hip"}}, "AMDGPU", True),
        ({"recipe": "oga-igpu"}, {"DML": {}}, "DirectML", False),
        ({"provider": "follow_config"}, {"cuda": {"enable_cuda_graph": "0"}}, "CUDA", True),
        ({"provider": "CPU"}, {}, "CPU", True),
    ],
)
def test_the_chosen_provider_replaces_the_configs(
    tiny, tmp_path, loads, options, providers, device, appends
):
    folder = make_ready(tiny(), tmp_path / "model", {"cuda": {"enable_cuda_graph": "0"}})
    with Engine(folder, threads=1, **options) as engine:
        assert (engine.info.device, engine.runtime.abilities.append) == (device, appends)
        replies = edited_conversation(engine)
    assert loads[0].providers == providers
    oracle = reference(tiny())
    assert all(agrees(oracle, reply) for reply in replies)


def test_a_hip_build_that_refuses_a_second_append_is_found_out(tiny, tmp_path, loads, monkeypatch):
    class Generator(oga.og.Generator):
        def append_tokens(self, tokens):
            if self.token_count():
                raise RuntimeError("Continuous decoding is not supported")
            super().append_tokens(tokens)

    monkeypatch.setattr(oga.og, "Generator", Generator)
    with Engine(make_ready(tiny(), tmp_path / "model"), provider="amdgpu") as engine:
        chat = Chat(engine, max_tokens=3)
        chat.ask("One?")
        assert "can't append" in chat.ask("Two?").cache_reason


def test_a_provider_that_oga_swaps_for_the_cpu_is_refused(tiny, tmp_path, loads, monkeypatch):
    monkeypatch.setattr(oga.og.Model, "device_type", "CPU")
    with pytest.raises(SetupError, match="on the CPU instead"):
        Engine(make_ready(tiny(), tmp_path / "model"), provider="amdgpu")


@pytest.mark.skipif(oga.og.is_cuda_available() or oga.og.is_dml_available(), reason="has a GPU")
@pytest.mark.parametrize(
    ("provider", "advice"),
    [
        ("cuda", "onnxruntime-genai-cuda"),
        ("dml", "onnxruntime-genai-directml"),
        ("amdgpu", "HIP execution provider"),
        ("ryzenai", "onnxruntime-genai-directml-ryzenai"),
    ],
)
def test_a_missing_provider_says_what_to_install(tiny, amd, tmp_path, provider, advice):
    folder = amd(HYBRID) if provider == "ryzenai" else make_ready(tiny(), tmp_path / "model")
    with pytest.raises(SetupError, match=advice):
        Engine(folder, provider=provider)


def test_a_recipe_that_does_not_fit_says_what_to_choose(tiny, amd, tmp_path):
    hybrid, plain = amd(HYBRID), make_ready(tiny(), tmp_path / "model")
    for model, recipe, advice in [
        (tiny(), "oga-npu", "pre-quantised"),
        (plain, "oga-hybrid", "pre-quantised"),
        (plain, "hf-cpu", "needs safetensors"),
        (hybrid, "oga-npu", "Choose recipe oga-hybrid"),
        (hybrid, "oga-cpu", "Choose recipe oga-hybrid"),
    ]:
        with pytest.raises(SetupError, match=advice):
            Engine(model, recipe=recipe)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "oga-hybird"}, "Did you mean 'oga-hybrid'"),
        ({"provider": "tpu"}, "no provider 'tpu'"),
        ({"recipe": "oga-npu", "provider": "cpu"}, "runs on ryzenai, not cpu"),
        ({"disable": "rewnd"}, "Did you mean 'rewind'"),
    ],
)
def test_a_bad_option_is_refused_before_any_model_is_looked_for(options, message):
    with pytest.raises(InputError, match=message):
        Engine("no such model", **options)
