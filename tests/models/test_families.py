"""Each family that kvchat converts, as a tiny random model, against transformers."""

import dataclasses

import numpy as np
import pytest

from kvchat import Chat, Engine
from kvchat.models.convert import families
from kvchat.models.convert.config import Config, UnsupportedError
from kvchat.runtime.base import Feed
from support import oracle
from support.tiny import agrees, check_both_sides_of_the_switch, edited_conversation, reference

IDS = np.random.default_rng(0).integers(20, 40_000, 80).tolist()
TRAINED = {"original_max_position_embeddings": 32, "rope_theta": 500.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 128.0} | TRAINED
LONG = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
GRANITE = {
    "embedding_multiplier": 12,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.3,
    "logits_scaling": 4,
}
DENSE = GRANITE | {
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "shared_intermediate_size": 96,
}
GEMMA_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4},
}
MINISTRAL_ROPE = YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 0.5}
NEW = {
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "granite 3": ("granite", GRANITE),
    "granite 4": ("granitemoehybrid", DENSE | {"position_embedding_type": "rope"}),
    "gemma 3": ("gemma3_text", {"rope_parameters": GEMMA_ROPE, "query_pre_attn_scalar": 24}),
    "phi-3": ("phi3", {"sliding_window": 20}),
    "phi-4-mini": (
        "phi3",
        {"hidden_size": 128, "rope_parameters": LONG | {"partial_rotary_factor": 0.5}},
    ),
    "ministral 3": ("ministral3", {"head_dim": 16, "rope_parameters": MINISTRAL_ROPE}),
    "mistral with a window": ("mistral", {"sliding_window": 9}),
    "qwen3 with YaRN": ("qwen3", {"rope_parameters": YARN}),
}
OTHERS = {
    "llama": ("llama", {}),
    "biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3 | TRAINED, "shards": True}),
    "linear": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}},
    ),
    "odd sizes": ("llama", {"hidden_size": 72, "head_dim": 48, "intermediate_size": 100}),
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", {}),
    "granite 4 without RoPE": ("granitemoehybrid", DENSE),
}


def all_logits(engine, ids):
    """In two passes, so that the second reads what the first cached."""
    sequence, half = engine.runtime.open(1024), len(ids) // 2
    sequence.is_long = engine.runtime.abilities.is_long(len(ids))
    return np.concatenate([sequence.feed(part, len(part)) for part in (ids[:half], ids[half:])])


@pytest.mark.parametrize("name", NEW | OTHERS)
def test_logits_are_those_of_transformers(tiny, name):
    family, changes = (NEW | OTHERS)[name]
    folder = tiny(family, **changes)
    with Engine(folder, precision="fp32") as exact, Engine(folder) as quantised:
        for ids in (IDS[:30], IDS):
            expected = oracle.logits(folder, ids)
            assert np.abs(all_logits(exact, ids) - expected).max() < 2e-3
            assert oracle.mean_kl(expected, all_logits(quantised, ids)) < 0.05


@pytest.mark.parametrize("name", NEW)
@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_any_division_into_shared_passes_gives_the_same_bits(tiny, name, precision):
    family, changes = NEW[name]
    with Engine(tiny(family, **changes), precision=precision) as engine:
        runtime, ids = engine.runtime, IDS * 8
        whole, divided, other = (runtime.open(1024) for _ in range(3))
        whole.is_long = divided.is_long = runtime.abilities.is_long(len(ids))
        expected = whole.feed(ids, exact=True)
        for size in [1, 2, 3, 17, 33, 1, 5, 129, 1, 1, 300, 1, 145, 1]:
            piece = ids[len(divided.tokens) :][:size]
            logits, _ = runtime.run([Feed(divided, piece, exact=True), Feed(other, [7])])
        assert divided.tokens == ids and np.array_equal(logits, expected)


@pytest.mark.parametrize("name", NEW)
@pytest.mark.parametrize("disable", [(), "snapshots"])
def test_an_edited_chat_is_warm_and_right(tiny, name, disable):
    family, changes = NEW[name]
    folder = tiny(family, **changes)
    with Engine(folder, precision="fp32", disable=disable) as engine:
        replies = edited_conversation(engine, verify=True)
    model = reference(folder)
    assert [agrees(model, reply) and reply.verification.ok for reply in replies] == [True] * 6
    assert replies[3].reused_tokens > 0 and replies[3].exact == (not disable)


@pytest.mark.parametrize("disable", [(), "snapshots"])
def test_long_rope_is_right_on_both_sides_of_its_switch(tiny, disable):
    with Engine(tiny("phi3"), precision="fp32", disable=disable) as engine:
        check_both_sides_of_the_switch(engine, tiny("phi3"))


def test_a_snapshot_is_used_only_on_its_own_side_of_the_switch(tiny):
    with Engine(tiny("phi3"), precision="fp32") as engine:
        long, short = (Chat(engine, "Hi.", max_tokens=2, temperature=0) for _ in range(2))
        long.ask("word " * 80), short.ask("word")
        back = long.ask("And?", verify=True)
    assert back.cache == "restore" and back.reused_tokens > 80 and back.verification.ok


INERT = {"attention_dropout", "embd_pdrop", "resid_pdrop", "initializer_range", "use_cache"}
INERT |= {"pad_token_id", "bos_token_id", "eos_token_id", "pretraining_tp", "vocab_size"}
INERT |= {"output_router_logits", "router_aux_loss_coef", "time_step_limit"}


@pytest.mark.parametrize("name", [*NEW, "llama", "qwen2"])
def test_every_key_of_transformers_config_is_read_or_refused(tiny, name):
    import transformers

    family, changes = (NEW | OTHERS)[name]
    theirs = transformers.AutoConfig.from_pretrained(tiny(family, **changes))
    values = theirs.to_dict()
    config = Config(values, families.FAMILIES[family].DEFAULTS)
    families.FAMILIES[family].describe(config)
    common = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    own = {field.name for field in dataclasses.fields(theirs)} - common - INERT
    assert len(own) > 8
    for key in own & config.unread.keys():
        with pytest.raises(UnsupportedError, match=key):
            families.describe(values | {key: 30})


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4.0}}, "dynamic"),
        ({"rope_scaling": {"type": "linear", "factor": 4.0, "twist": 2}}, "twist"),
        ({"quantization_config": {"bits": 4}}, "quantization"),
        ({"model_type": "granitemoehybrid"}, "experts"),
        ({"embedding_multiplier": 12}, "embedding_multiplier"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "custom model code"),
    ],
)
def test_a_feature_that_is_not_implemented_is_never_converted(tiny, change, named):
    from kvchat.core.files import read_json

    with pytest.raises(UnsupportedError, match=named):
        families.describe(read_json(tiny() / "config.json") | change)
