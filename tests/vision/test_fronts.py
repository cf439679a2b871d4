"""An image through each command, with the real model."""

import json

import pytest

from kvchat.core.errors import InputError, TurnError
from support import kvchat as run_command
from support.commands import invoke
from support.vision import VLM, square

QUICK = ("-n", 1, "-w", 0, "--max_tokens", 3)


@pytest.fixture
def blue(table, tmp_path):
    square("blue").save(path := tmp_path / "new pic.webp")
    return path


def test_ask_takes_vlm_runs_flags_and_its_default_prompt(blue):
    sizes = ("--image_size", 64, 48, "--max_tokens", 4, "--max_length", 16384)
    done = run_command("ask", "--model_path", VLM, "--image_path", blue, *sizes, "--show_prompt")
    assert done.stdout.strip() and "cut short" in done.stderr
    assert "<image><fake_token_around_image>Describe this image in detail." in done.stderr


def test_a_scenario_shows_an_image_and_follows_it_up_from_the_cache(blue):
    turns = [
        {"user": "What colour is the square?", "images": [blue.name], "expect": {"matches": "lue"}},
        {"user": "Is it round?", "expect": {"reused_tokens": {"min": 80}}},
    ]
    scenario = {"model": VLM, "settings": {"max_tokens": 10}, "turns": turns}
    (file := blue.with_name("s.json")).write_text(json.dumps(scenario), encoding="utf-8")
    done = run_command("run", file)
    assert done.returncode == 0, done.stdout + done.stderr


def test_bench_vision_writes_vlm_benchmarks_json(gemma, blue, tmp_path):
    output, model = tmp_path / "out.json", gemma.runtime.profile.folder
    done = invoke("bench-vision", "-m", model, "-i", blue, *QUICK, "-o", output)
    assert done.stdout.startswith("Device: CPU\n") and "512x512" in done.stdout
    config, summary, raw = map(
        json.loads(output.read_bytes()).get, ("config", "summary", "raw_measurements")
    )
    assert (config["model_type"], config["image_size"]) == ("gemma3", [512, 512])
    assert summary["token_breakdown"] == {
        "prompt_tokens": 81,
        "text_tokens": 17,
        "image_tokens": 64,
    }
    assert list(summary["ttft_ms"]) == ["avg", "std", "p50", "p90", "p99", "min", "max"]
    assert [summary["ttft_ms"]["avg"]] == raw["ttft_times_ms"]
    assert (summary["avg_tokens_per_run"], len(raw["token_gen_times_ms"])) == (3, 2)


def test_a_sweep_goes_on_past_a_failed_size(blue, tmp_path):
    folder = tmp_path / "sweep"
    with pytest.raises(TurnError, match="failed: 0x9"):
        invoke(
            "bench-vision", "-i", blue, *QUICK, "--sizes", "0x9", "64x48", "--output_dir", folder
        )
    results = json.loads((folder / "all_benchmarks_combined.json").read_bytes())["results_by_size"]
    assert "resized" in results["0x9"]["error"]
    assert results["64x48"] == json.loads((folder / "benchmark_64x48.json").read_bytes())
    assert results["64x48"]["config"]["image_size"] == [64, 48]
    assert "64x48" in (folder / "summary.md").read_text(encoding="utf-8")


def test_a_mistyped_size_is_refused(blue):
    with pytest.raises(InputError, match="not '512'"):
        invoke("bench-vision", "-i", blue, "--sizes", "512")


def test_the_figures_never_overwrite_the_image(blue):
    with pytest.raises(InputError, match="already read"):
        invoke("bench-vision", "-i", blue, "-o", blue)
