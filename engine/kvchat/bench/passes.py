"""Times the prefill, the decode steps and the sampling of a plain generation loop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import cycle, islice
from time import perf_counter

import numpy as np

from kvchat.core.errors import InputError, TurnError
from kvchat.core.events import final_reply
from kvchat.core.request import Request
from kvchat.core.settings import Settings
from kvchat.decoding.sampling import Sampler
from kvchat.decoding.stepper import Stepper
from kvchat.engine import Engine
from kvchat.runtime.base import Batch, Logits, Sequence, run_alone
from kvchat.runtime.loading import choose_window

_FILLER = "The harbour master wrote down each ship that came in, with its cargo and its crew. "
_NEW_TOKENS_WHEN_WARM = 16


@dataclass(frozen=True)
class Plan:
    batch_size: int = 1
    generation_length: int = 128
    repetitions: int = 5
    warmup: int = 1
    max_length: int | None = None
    """Tokens of KV to allocate. None is what the prompt and the generation need."""
    reuse_generator: bool = False
    settings: Settings = field(default_factory=Settings)
    may_stop: bool = False
    """Whether the model may end its reply before `generation_length`."""


@dataclass(frozen=True)
class Timings:
    """Each list holds seconds."""

    prompt: list[float] = field(default_factory=list)
    generation: list[float] = field(default_factory=list)
    sampling: list[float] = field(default_factory=list)
    whole: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Warm:
    """The first token of a prompt that the cache has seen, but for its end."""

    seconds: list[float]
    reused_tokens: int


def filler_prompt(engine: Engine, length: int, *, random: bool) -> list[int]:
    choose_window(engine.runtime.profile, length)
    vocabulary = engine.template.vocabulary
    if not random:
        return list(islice(cycle(vocabulary.encode(_FILLER)), length))
    size = min(vocabulary.size, engine.runtime.profile.vocabulary)
    ordinary = np.setdiff1d(np.arange(size), list(vocabulary.controls.values()))
    return list(map(int, np.random.default_rng(0).choice(ordinary, length)))


class Benchmark:
    def __init__(self, engine: Engine, plan: Plan, prompt: list[int]) -> None:
        self._engine, self._plan, self._prompt = engine, plan, prompt
        needed = len(prompt) + plan.generation_length
        if not prompt:
            raise InputError("There is nothing to measure: the prompt is empty.")
        if plan.max_length and plan.max_length < needed:
            raise InputError(
                f"--max_length is {plan.max_length:,}, but prompt and generation need {needed:,}."
            )
        if plan.reuse_generator and plan.batch_size > 1:
            raise InputError("--reuse_generator works only with a batch size of 1.")
        profile = engine.runtime.profile
        self._window = choose_window(profile, max(plan.max_length or needed, 16))
        self._sampler = Sampler.of(plan.settings, profile.sampling)
        adapter = plan.settings.adapter
        self._adapter = engine.runtime.adapter(adapter) if adapter else None
        self._stop_tokens = list(engine.model.text.stop_tokens)
        self._kept: Sequence | None = None
        self.generated: list[int] = []
        """The first row's tokens, from the latest run."""

    def cold(self, on_run: Callable[[int], None] = lambda count: None) -> Timings:
        timings = Timings()
        try:
            for count in range(self._plan.warmup + self._plan.repetitions):
                on_run(count)
                self._run(timings if count >= self._plan.warmup else Timings())
        finally:
            if self._kept:
                self._kept.close()
        return timings

    def warm(self) -> Warm:
        """Through the engine, as a chat's next turn would go, with a new ending each time."""
        settings = self._plan.settings.updated(max_tokens=1, window=self._window)
        new = min(_NEW_TOKENS_WHEN_WARM, (len(self._prompt) + 1) // 2)
        prompts = (
            (*self._prompt[:-new], *[100 + count] * new)
            for count in range(self._plan.repetitions + 1)
        )
        requests = (Request(raw=ids, settings=settings, chat_id="bench") for ids in prompts)
        _, *replies = (final_reply(self._engine.generate(request)) for request in requests)
        self._engine.clear_cache("bench")
        return Warm([reply.ttft_ms / 1000 for reply in replies], replies[-1].reused_tokens or 0)

    def _run(self, timings: Timings) -> None:
        rows = [list(self._prompt) for _ in range(self._plan.batch_size)]
        with _timed(timings.whole):
            feed = self._open()
            for step in range(self._plan.generation_length):
                with _timed(timings.generation if step else timings.prompt):
                    logits = feed([row[-1:] for row in rows] if step else rows)
                    with _timed(timings.sampling):
                        self._sample(logits, rows)
                if rows[0][-1] in self._stop_tokens:
                    break
        self.generated = rows[0][len(self._prompt) :]

    def _sample(self, logits: Logits, rows: list[list[int]]) -> None:
        if not np.isfinite(logits.max()):
            raise TurnError("The model gave NaN or infinite logits. Check it with: kvchat doctor")
        if not self._plan.may_stop:
            logits[:, self._stop_tokens] = -np.inf
        for scores, row in zip(logits, rows, strict=True):
            row.append(self._sampler.pick(scores, row))

    def _open(self) -> Batch:
        runtime, plan = self._engine.runtime, self._plan
        if plan.batch_size > 1:
            return runtime.open_batch(plan.batch_size, self._window, self._adapter)
        sequence = self._kept or runtime.open(self._window)
        self._kept = sequence if plan.reuse_generator else None
        sequence.truncate(0)
        sequence.adapt(self._adapter)
        sequence.allocate(self._window)
        stepper = Stepper(sequence, [], limit=self._window, chunk_size=plan.settings.chunk_size)

        def feed(rows: list[list[int]]) -> Logits:
            stepper.tokens += rows[0]
            return run_alone(stepper.logits())[np.newaxis]

        return feed


@contextmanager
def _timed(seconds: list[float]) -> Iterator[None]:
    began = perf_counter()
    yield
    seconds.append(perf_counter() - began)
