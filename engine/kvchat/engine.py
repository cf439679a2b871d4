"""Serves requests in this process: prompt, cache, prefill, reply."""

from collections.abc import Generator
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Event as Flag
from time import perf_counter
from typing import Any, Self

import psutil

from kvchat.backend import CacheState, ModelInfo
from kvchat.cache.blocks import as_tokens
from kvchat.cache.cache import Cache
from kvchat.cache.explain import Explainer, Trail
from kvchat.decoding.draft_model import DraftModel
from kvchat.decoding.drafts import Drafter, Guesser
from kvchat.decoding.grammar.matcher import Matchers
from kvchat.decoding.lookup import Lookup
from kvchat.decoding.pen import Language, Pen
from kvchat.decoding.reply import ReplyWriter
from kvchat.decoding.sampling import Sampler
from kvchat.decoding.stepper import Stepper
from kvchat.decoding.verify import verify
from kvchat.errors import InputError, LengthError, SetupError
from kvchat.events import Done, Event, OnProgress, Progress, Reply, Started
from kvchat.files import home
from kvchat.options import DEFAULT_MODEL, EngineOptions
from kvchat.prompt.summary import Summaries
from kvchat.prompt.template import Template
from kvchat.prompt.window import Fitter, Prompt
from kvchat.request import Request
from kvchat.runtime.loading import choose_window, load
from kvchat.runtime.vision import with_placeholders
from kvchat.turnstile import Turnstile


class Engine:
    """A loaded model and its cache. It answers one request at a time; other threads wait."""

    def __init__(
        self,
        model: str | Path = DEFAULT_MODEL,
        *,
        on_progress: OnProgress = lambda progress: None,
        **options: Any,
    ) -> None:
        """`model` is a hub id or a folder. See EngineOptions for the other keywords."""
        self.options = EngineOptions.of(options)
        stored, self.runtime = load(model, self.options, on_progress)
        profile = self.runtime.profile
        self.template = Template(profile.folder, self.runtime.vision)
        stop_tokens = frozenset(profile.eos_ids | self.template.stop_tokens)
        matchers = Matchers(self.template.vocabulary, profile.vocabulary, stop_tokens)
        self.language = Language(self.template, matchers, stop_tokens, self.runtime.device)
        self.info = ModelInfo(
            name=stored.name,
            device=self.runtime.device,
            precision=stored.precision,
            window=choose_window(profile, None),
            max_window=profile.context,
            kv_bytes_per_token=profile.kv_bytes_per_token,
            tokenizer_file=profile.folder / "tokenizer.json",
        )
        self._sampling = profile.sampling
        self._drafter = Drafter(self._load_guesser(on_progress))
        self._fitter = Fitter(self.template)
        self._summaries = Summaries()
        self._explainer = Explainer(self.template.vocabulary)
        self._turnstile = Turnstile()
        self._cache = self._open_cache(self.options.cache_folder)

    def generate(
        self, request: Request, cancel: Flag | None = None
    ) -> Generator[Event, None, None]:
        """Stream one reply. See Backend for the contract."""
        cancel = cancel or Flag()
        return self._turnstile.admit(partial(self._reply, request, cancel), cancel)

    def _reply(self, request: Request, cancel: Flag) -> Generator[Event, None, None]:
        began = perf_counter()
        settings = request.settings
        window = choose_window(self.runtime.profile, settings.window)
        exact = settings.seed is not None if settings.exact is None else settings.exact
        exact = exact and self.runtime.abilities.exact
        adapter = self.runtime.adapter(settings.adapter) if settings.adapter else None

        prompt = yield from self._prompt(request, window, cancel)
        length = len(prompt.ids)
        lease = self._cache.take(
            prompt.ids,
            window,
            exact=exact,
            reuse=settings.cache,
            adapter=adapter,
            owner=request.chat_id,
        )
        explanation = self._explainer.explain(
            request, as_tokens(prompt.ids), prompt.dropped_turns, lease
        )

        self._drafter.begin(prompt.ids)
        most = min(settings.max_tokens or window, window - length)
        stepper = Stepper(
            lease.sequence,
            prompt.ids,
            limit=length + most,
            exact=exact,
            chunk_size=settings.chunk_size,
            drafter=self._drafter if settings.draft else None,
        )
        sampler = Sampler.of(settings, self._sampling)
        pen = Pen(self.language, stepper, sampler, cancel, least=settings.min_tokens, most=most)
        writer = ReplyWriter(self.language, pen, request, prompt)
        cut_short = None
        try:
            yield Started(length, lease.reused, window, prompt.dropped_turns)
            for done in stepper.prefill():
                yield Progress("prefill", done, length)
                if cancel.is_set():
                    break
            yield from writer.write()
            if not stepper.passes and not cancel.is_set():
                stepper.logits()  # A grammar forced every token, so the prompt hasn't run yet.
        except LengthError as error:
            cut_short = error
        finally:
            ended = perf_counter()
            stepper.settle()
            if settings.cache:
                self._cache.save(lease, request.chat_id)
                held = as_tokens(lease.sequence.tokens)
                trail = Trail(request, writer.text, held, lease.space, prompt.dropped_turns)
                self._explainer.remember(trail)

        ttft_ms = ((pen.first_token_at or ended) - began) * 1000
        checked = settings.verify and stepper.computed >= length
        reply = Reply(
            text=writer.text,
            reasoning=writer.reasoning,
            value=writer.value,
            finish=writer.finish,
            closed_paths=writer.closed_paths,
            tool_calls=writer.calls,
            prompt_tokens=min(stepper.computed, length),
            reused_tokens=lease.reused,
            completion_tokens=pen.count,
            passes=max(stepper.passes - 1, 0),
            cache=lease.kind,
            explanation=explanation,
            dropped_turns=prompt.dropped_turns,
            ttft_ms=ttft_ms,
            total_ms=(ended - began) * 1000,
            prompt_ids=tuple(with_placeholders(prompt.ids) if self.runtime.vision else prompt.ids),
            completion_ids=tuple(pen.written),
            verification=verify(self.runtime, lease.sequence, length, ttft_ms, exact=exact)
            if checked
            else None,
        )
        if cut_short:
            cut_short.reply = reply
            raise cut_short
        yield Done(reply)

    def _prompt(
        self, request: Request, window: int, cancel: Flag
    ) -> Generator[Event, None, Prompt]:
        window = min(window, (self.runtime.profile.prompt_limit or window) + 1)
        prompt = self._fitter.fit(request, window)
        if not prompt.cuts or request.settings.overflow != "summarize":
            return prompt
        generate = partial(self._reply, cancel=cancel)
        outline = self._fitter.outline(request, window)
        summary = yield from self._summaries.up_to(request, outline, prompt.cuts, generate)
        return self._fitter.with_summary(request, window, prompt, summary)

    def cache_state(self) -> CacheState:
        with self._turnstile.idle(only_reading=True):
            cache, memory = self._cache, self._cache.memory
            latest = {trail.request.chat_id: trail for trail in self._explainer.trails}
            warm = {chat: cache.warm_length(old.tokens, old.space) for chat, old in latest.items()}
            tokens = memory.bytes // self.runtime.profile.kv_bytes_per_token
            return CacheState(cache.live_tokens, tokens, memory.bytes, memory.budget, warm)

    def clear_cache(self, chat_id: str | None = None) -> None:
        """Forget what is cached, on disk too: everything, or what one chat stored."""
        with self._turnstile.idle():
            self._cache.clear(chat_id)
            self._forget(chat_id)

    def reopen_cache(self, folder: str | Path | None = None) -> None:
        """Lose all that isn't on disk, as a restart would, and go on with this snapshot folder."""
        with self._turnstile.idle():
            self._cache.close()
            self._cache = self._open_cache(folder or self.options.cache_folder)
            self._forget(None)

    def close(self) -> None:
        """Finish writing snapshots, and free the cache."""
        self._turnstile.close()
        self._cache.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _forget(self, chat_id: str | None) -> None:
        self._explainer.forget(chat_id)
        self._summaries = Summaries()
        if self.runtime.vision:
            self.runtime.vision.forget()

    def _open_cache(self, folder: str | Path | None) -> Cache:
        memory = self.options.memory_cache
        memory = psutil.virtual_memory().total // 8 if memory is None else memory
        return Cache(
            self.runtime, memory, Path(folder or home("snapshots")), self.options.disk_cache
        )

    def _load_guesser(self, on_progress: OnProgress) -> Guesser:
        if self.options.draft_model is None:
            return Lookup(self.template.vocabulary)
        if not self.runtime.abilities.drafts:
            raise SetupError(f"{self.info.name} can't check drafts on {self.info.device}.")
        # A second pool of spinning threads would take the cores from the first.
        stored, runtime = load(
            self.options.draft_model, replace(self.options, threads=1), on_progress
        )
        theirs = Template(stored.folder).vocabulary
        if not theirs.same_as(self.template.vocabulary) or not runtime.abilities.rewind:
            raise InputError(
                f"{stored.name} can't draft for {self.info.name}: "
                "a draft model has the same tokenizer, and can rewind."
            )
        return DraftModel(theirs, runtime, self.runtime.profile.context)
