import json

import pytest

from kvchat import Engine, InputError
from kvchat.bench.passes import Benchmark, Plan, filler_prompt
from support.commands import invoke


def test_the_report_has_model_benchmarks_labels_for_each_length(tiny, tmp_path):
    flags = ("-l", "20,100", "-g", 4, "-r", 3, "-w", 2, "-v", "-o", tmp_path / "out.json")
    done = invoke("bench", "-i", tiny(), *flags)
    for label in (
        "Batch size: 1, prompt tokens: 100, tokens to generate: 4\n",
        "Prompt processing (time to first token):\n\tavg (us): ",
        "Token generation:\n\tavg (us): ",
        "Token sampling:\n\tavg (us): ",
        "E2E generation (entire generation loop):\n\tavg (ms): ",
        "Peak working set size (bytes): ",
    ):
        assert label in done.stdout
    assert "Run 5 of 5" in done.stderr
    short, long = json.loads((tmp_path / "out.json").read_bytes())["results"]
    assert (short["prompt_processing"]["n"], short["token_generation"]["n"]) == (3, 9)
    assert long["warm_first_token"]["reused_tokens"] == 84


def test_a_prompt_is_text_a_file_or_random_tokens(tiny, tmp_path):
    (tmp_path / "p.txt").write_text("red fox", "utf-8-sig")

    def notes(*flags):
        return invoke("bench", "-i", tiny(), "-g", 1, "-r", 1, "-v", *flags).stderr

    assert "Prompt: red fox\n" in notes("--prompt", "red fox")
    assert "Prompt: red fox\n" in notes("--prompt_file", tmp_path / "p.txt")
    assert "harbour" in notes() and "harbour" not in notes("--use_random_tokens")
    with pytest.raises(InputError, match="need 17"):
        notes("-ml", 16)
    with pytest.raises(InputError, match="need 18"):
        notes("--set", "window=16", "--set", "max_tokens=2")


@pytest.mark.parametrize("recipe", ["oga-cpu", "hf-cpu"])
def test_a_batch_and_a_reused_generator_write_what_a_plain_run_does(tiny, recipe):
    with Engine(tiny(), precision="fp32", recipe=recipe, disable="snapshots") as engine:
        opened, real_open, runs = [], engine.runtime.open, []
        engine.runtime.open = lambda window: opened.append(window) or real_open(window)
        for change in ({}, {"batch_size": 3}, {"reuse_generator": True, "max_length": 99}):
            plan = Plan(generation_length=5, repetitions=1, **change)
            benchmark = Benchmark(engine, plan, filler_prompt(engine, 20, random=False))
            benchmark.cold()
            runs.append(benchmark.generated)
    assert runs[0] == runs[1] == runs[2] and len(runs[0]) == 5
    assert opened == [25, 25, 99]
