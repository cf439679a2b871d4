"""One request on its way through the engine: prompt, cache, prefill, reply."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import perf_counter

from kvchat.cache.blocks import Tokens, as_tokens
from kvchat.cache.cache import Lease, Namespace
from kvchat.cache.explain import CachedTurn
from kvchat.core.events import Event, Progress, Reply, Started
from kvchat.core.request import Request
from kvchat.decoding.decoder import Decoder
from kvchat.decoding.drafts.drafter import Drafter, DraftStats
from kvchat.decoding.drafts.lookup import Lookup
from kvchat.decoding.reply import ReplyWriter
from kvchat.decoding.sampling import Sampler
from kvchat.decoding.stepper import Stepper
from kvchat.engine.job import Claim
from kvchat.engine.loaded import History, LoadedModel
from kvchat.engine.verify import verify
from kvchat.prompt.window import Prompt
from kvchat.runtime.loading import choose_window
from kvchat.runtime.vision import with_placeholders

Emit = Callable[[Event], None]


class Generation:
    def __init__(self, model: LoadedModel, cancel: threading.Event) -> None:
        self._model = model
        self._cancel = cancel
        self._began = perf_counter()

    async def reply(self, request: Request, emit: Emit) -> Reply:
        model, settings = self._model, request.settings
        window = choose_window(model.runtime.profile, settings.window)
        sampler = Sampler.of(settings, model.runtime.profile.sampling)
        if settings.exact is None:
            settings = settings.updated(exact=sampler.greedy or settings.seed is not None)
        exact = bool(settings.exact) and model.runtime.abilities.exact
        adapter = model.runtime.adapter(settings.adapter) if settings.adapter else None

        prompt = await self._prompt(replace(request, settings=settings), window, emit)
        length = len(prompt.ids)
        namespace = Namespace(
            request.scope, exact, adapter, model.runtime.abilities.is_long(length)
        )
        wanted = as_tokens(prompt.ids if settings.cache else [])
        await Claim(length + 1, adapter, partial(self._is_coming, request, wanted, namespace))

        history = model.history(request.cache_folder)
        cache = history.cache
        lease = cache.take(prompt.ids, window, namespace, request.chat_id, reuse=settings.cache)

        def before_pass(computed: int, is_prefill: bool) -> None:
            if is_prefill:
                emit(Progress("prefill", computed, length))
            cache.save_so_far(lease, computed)

        try:
            explanation = history.explainer.explain(request, prompt, lease, cache)
            most = min(settings.max_tokens or window, window - length)
            stepper = Stepper(
                lease.sequence,
                prompt.ids,
                limit=length + most,
                exact=exact,
                chunk_size=settings.chunk_size,
                drafter=self._drafter(prompt, bool(settings.exact)) if settings.draft else None,
                on_pass=before_pass,
            )
            least = settings.min_tokens
            decoder = Decoder(model.text, stepper, sampler, self._cancel, least=least, most=most)
            writer = ReplyWriter(model.text, decoder, request, prompt, emit)
            emit(Started(length, lease.reused, window, prompt.dropped_turns))
            try:
                await writer.write()
                ended = perf_counter()
            finally:
                stepper.settle()
                _save(history, request, prompt, lease, writer.reply.text)

            ttft_ms = ((decoder.first_token_at or ended) - self._began) * 1000
            verification = None
            if settings.verify and len(lease.sequence.tokens) >= length:
                verification = verify(model.runtime, lease.sequence, length, ttft_ms, exact=exact)
        finally:
            cache.release(lease)
        reply = replace(
            writer.reply,
            prompt_tokens=min(stepper.computed, length),
            reused_tokens=lease.reused,
            completion_tokens=decoder.count,
            passes=max(stepper.passes - 1, 0),
            cache=lease.kind,
            explanation=explanation,
            exact=exact,
            dropped_turns=prompt.dropped_turns,
            summarized=prompt.summarized,
            dropped_rounds=prompt.dropped_rounds,
            clipped_results=prompt.clipped_results,
            ttft_ms=ttft_ms,
            total_ms=(ended - self._began) * 1000,
            prompt_ids=tuple(with_placeholders(prompt.ids) if model.runtime.vision else prompt.ids),
            completion_ids=tuple(decoder.written),
            verification=verification,
        )
        if writer.cut_short:
            writer.cut_short.reply = reply
            raise writer.cut_short
        return reply

    async def _prompt(self, request: Request, window: int, emit: Emit) -> Prompt:
        history = self._model.history(request.cache_folder)
        fitter, summaries = history.fitter, history.summaries
        if limit := self._model.runtime.profile.prompt_limit:
            window = min(window, limit + 1)  # A window also holds at least one token of reply.
        prompt = fitter.fit(request, window)
        if not prompt.cuts or request.settings.overflow != "summarize":
            return prompt

        async def summarize(asking: Request) -> Reply:
            return await self.reply(asking, lambda event: None)

        outline = fitter.outline(request, window)
        summary = await summaries.up_to(request, outline, prompt.cuts, summarize, emit)
        return fitter.with_summary(request, window, prompt, summary)

    def _is_coming(self, request: Request, prompt: Tokens, namespace: Namespace) -> bool:
        return self._model.history(request.cache_folder).cache.is_coming(prompt, namespace)

    def _drafter(self, prompt: Prompt, repeatable: bool) -> Drafter:
        model = self._model
        lookup = Lookup(model.text.template.vocabulary, prompt.ids)
        if repeatable and not model.runtime.abilities.exact:
            # Here the length of a pass changes its logits, so it may depend on this request alone.
            return Drafter(DraftStats(timed=False), lookup)
        return Drafter(model.draft_stats, lookup, model.draft_model)


def _save(history: History, request: Request, prompt: Prompt, lease: Lease, answer: str) -> None:
    if request.settings.cache and not lease.revoked:
        history.cache.save(lease, len(prompt.ids), on_disk=prompt.storable_tokens)
        held = as_tokens(lease.sequence.tokens)
        turn = CachedTurn(request, answer, held, lease.namespace, prompt.dropped_turns)
        history.explainer.remember(turn)
