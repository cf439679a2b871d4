"""A benchmark's figures, as JSON and in the words of OGA's model_benchmark, which people parse."""

from collections.abc import Iterator
from statistics import fmean, median, stdev
from typing import Any

from kvchat.bench.memory import peak_memory
from kvchat.bench.passes import Plan, Timings, Warm

_SECTIONS = {
    "prompt_processing": "Prompt processing (time to first token):",
    "token_generation": "Token generation:",
    "token_sampling": "Token sampling:",
    "e2e_generation": "E2E generation (entire generation loop):",
    "warm_first_token": "Warm first token (prompt cached but for its end):",
}
_LABELS = {
    "avg_us": "avg (us)",
    "avg_ms": "avg (ms)",
    "avg_tokens_per_second": "avg (tokens/s)",
    "p50_us": "p50 (us)",
    "p50_ms": "p50 (ms)",
    "stddev_us": "stddev (us)",
    "stddev_ms": "stddev (ms)",
    "reused_tokens": "reused tokens",
    "cold_over_warm": "cold / warm",
}


def summarize(plan: Plan, prompt_tokens: int, cold: Timings, warm: Warm | None) -> dict[str, Any]:
    batch = plan.batch_size
    result = {
        "batch_size": batch,
        "prompt_tokens": prompt_tokens,
        "tokens_to_generate": plan.generation_length,
        "prompt_processing": _statistics(cold.prompt, "us", batch * prompt_tokens),
        "token_generation": _statistics(cold.generation, "us", batch),
        "token_sampling": _statistics(cold.sampling, "us", batch),
        "e2e_generation": _statistics(cold.whole, "ms"),
        "peak_working_set_bytes": peak_memory(),
    }
    if warm:
        result["warm_first_token"] = _statistics(warm.seconds, "ms") | {
            "reused_tokens": warm.reused_tokens,
            "cold_over_warm": fmean(cold.prompt) / fmean(warm.seconds),
        }
    return result


def lines(result: dict[str, Any]) -> Iterator[str]:
    yield (
        f"Batch size: {result['batch_size']}, prompt tokens: {result['prompt_tokens']}, "
        f"tokens to generate: {result['tokens_to_generate']}"
    )
    for key, heading in _SECTIONS.items():
        if key in result:
            yield heading
            for name, value in result[key].items():
                shown = f"{value:.2f}" if isinstance(value, float) else value
                yield f"\t{_LABELS.get(name, name) + ':':16}{shown}"
        if key == "e2e_generation":
            yield f"Peak working set size (bytes): {result['peak_working_set_bytes']}"


def _statistics(seconds: list[float], unit: str, tokens: int = 0) -> dict[str, float]:
    """`tokens` is how many each measurement covers, where a rate is wanted."""
    if not seconds:
        return {"n": 0}
    values = [value * {"us": 1e6, "ms": 1e3}[unit] for value in seconds]
    return {
        f"avg_{unit}": fmean(values),
        **({"avg_tokens_per_second": tokens / fmean(seconds)} if tokens else {}),
        f"p50_{unit}": median(values),
        f"stddev_{unit}": stdev(values) if len(values) > 1 else 0.0,
        "n": len(values),
    }
