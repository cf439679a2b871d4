"""Times a question about an image, and reports it in the JSON of AMD's vlm_benchmark.py."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from kvchat.bench.memory import peak_memory
from kvchat.bench.passes import Benchmark, Plan
from kvchat.core.images import Image
from kvchat.core.messages import Message
from kvchat.core.request import Request
from kvchat.core.settings import Settings
from kvchat.engine import Engine
from kvchat.prompt.window import WindowFitter
from kvchat.runtime.loading import choose_window
from kvchat.runtime.vision import ImageToken

Size = tuple[int, int]
Result = dict[str, Any]

_STATISTICS: dict[str, Callable[[Any], Any]] = {
    "avg": np.mean,
    "std": np.std,
    "p50": np.median,
    "p90": lambda values: np.percentile(values, 90),
    "p99": lambda values: np.percentile(values, 99),
    "min": np.min,
    "max": np.max,
}


@dataclass(frozen=True)
class VisionPlan:
    image: Path
    prompt: str
    iterations: int
    warmup: int
    settings: Settings


@dataclass(frozen=True)
class _Run:
    size: Size
    prompt: list[int]
    reply: list[int]
    preprocessing_ms: float
    token_ms: list[float]
    """How long each token took. The first includes the image encoder and the prefill."""


class VisionBenchmark:
    def __init__(self, engine: Engine, plan: VisionPlan, note: Callable[[str], None]) -> None:
        self._engine, self._plan, self._note = engine, plan, note
        self._vision = engine.template.seeing()
        self._window = choose_window(engine.runtime.profile, plan.settings.window)
        self._most = plan.settings.max_tokens or self._window

    @property
    def config(self) -> Result:
        engine, plan = self._engine, self._plan
        return {
            "model_path": engine.info.name,
            "model_type": engine.runtime.profile.family,
            "device_type": engine.info.device,
            "execution_provider": engine.options.provider or "follow_config",
            "image_path": str(plan.image),
            "prompt": plan.prompt,
            "max_tokens": self._most,
            "max_length": self._window,
            "num_iterations": plan.iterations,
            "warmup_iterations": plan.warmup,
        }

    def rendered(self) -> str:
        """The prompt as the template writes it."""
        request = self._request(Image.open(self._plan.image))
        return self._engine.template.render(request, request.messages)

    def measure(self, size: Size | None) -> Result:
        runs, total = [], self._plan.warmup + self._plan.iterations
        for count in range(total):
            runs.append(run := self._run(size))
            text = self._engine.template.vocabulary.decode(run.reply)
            self._note(f"Run {count + 1} of {total}: {text}")
        config = self.config | {"image_size": list(run.size)}
        return {"version": 1, "config": config, **_figures(runs[self._plan.warmup :])}

    def _request(self, image: Image) -> Request:
        question = Message("user", self._plan.prompt, images=(image,))
        return Request(messages=(question,), settings=self._plan.settings)

    def _run(self, size: Size | None) -> _Run:
        """Greedy, with no drafts, and with nothing kept from the run before."""
        engine, settings = self._engine, self._plan.settings
        self._vision.forget()
        began = perf_counter()
        image = Image.open(self._plan.image, size=size)
        prompt = WindowFitter(engine.template).fit(self._request(image), self._window).ids
        preprocessing_ms = (perf_counter() - began) * 1000

        plan = Plan(
            generation_length=min(self._most, self._window - len(prompt)),
            repetitions=1,
            warmup=0,
            max_length=self._window,
            reuse_generator=True,
            settings=settings.updated(temperature=0, repetition_penalty=1),
            may_stop=True,
        )
        benchmark = Benchmark(engine, plan, prompt)
        timings = benchmark.cold()
        token_ms = [seconds * 1000 for seconds in (*timings.prompt, *timings.generation)]
        reply = benchmark.generated
        return _Run((image.width, image.height), prompt, reply, preprocessing_ms, token_ms)


def _figures(runs: list[_Run]) -> Result:
    preprocessing = [run.preprocessing_ms for run in runs]
    first = [run.token_ms[0] for run in runs]
    later = [ms for run in runs for ms in run.token_ms[1:]]
    tokens = len(runs[0].prompt)
    seen = sum(isinstance(token, ImageToken) for token in runs[0].prompt)
    generation = _statistics(later, "avg", "std", "p50", "p90")
    peak = peak_memory()
    summary = {
        "token_breakdown": {
            "prompt_tokens": tokens,
            "text_tokens": tokens - seen,
            "image_tokens": seen,
        },
        "preprocessing_ms": _statistics(preprocessing, *_STATISTICS),
        "ttft_ms": _statistics(first, *_STATISTICS),
        "prefill_throughput_tps": {
            name: tokens / ms * 1000 for name, ms in _statistics(first, "avg", "p50").items()
        },
        "token_generation_ms": generation | {"tps_avg": 1000 / generation["avg"] if later else 0.0},
        "total_runs": len(runs),
        "avg_tokens_per_run": sum(len(run.reply) for run in runs) / len(runs),
        "peak_memory_bytes": peak,
        "peak_memory_mb": peak / 2**20,
    }
    raw = {
        "preprocessing_times_ms": preprocessing,
        "ttft_times_ms": first,
        "token_gen_times_ms": later,
    }
    return {"summary": summary, "raw_measurements": raw}


def _statistics(values: list[float], *names: str) -> dict[str, float]:
    return {name: float(_STATISTICS[name](values or [0])) for name in names}


_COLUMNS = (
    "Image size",
    "Prompt tokens",
    "Image tokens",
    "Preprocessing ms",
    "First token ms",
    "Prefill tokens/s",
    "Decode tokens/s",
    "Peak MB",
)


def heading() -> Iterator[str]:
    """Of a Markdown table that also lines up in a terminal."""
    yield _line(*_COLUMNS)
    yield _line(*("-" * (len(column) - 1) + ":" for column in _COLUMNS))


def row(size: str, result: Result) -> str:
    if "error" in result:
        return _line(size, "failed", *[""] * (len(_COLUMNS) - 2))
    summary = result["summary"]
    return _line(
        size,
        str(summary["token_breakdown"]["prompt_tokens"]),
        str(summary["token_breakdown"]["image_tokens"]),
        f"{summary['preprocessing_ms']['avg']:.1f}",
        f"{summary['ttft_ms']['avg']:.1f}",
        f"{summary['prefill_throughput_tps']['avg']:.1f}",
        f"{summary['token_generation_ms']['tps_avg']:.1f}",
        f"{summary['peak_memory_mb']:.0f}",
    )


def _line(*cells: str) -> str:
    padded = (cell.rjust(len(column)) for cell, column in zip(cells, _COLUMNS, strict=True))
    return f"| {' | '.join(padded)} |"
