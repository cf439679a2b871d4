"""What all the requests of one engine share."""

from dataclasses import replace
from pathlib import Path

import psutil

from kvchat.cache.cache import Cache
from kvchat.cache.explain import Explainer
from kvchat.core.backend import ModelInfo
from kvchat.core.errors import InputError, SetupError
from kvchat.core.events import OnProgress
from kvchat.core.files import home
from kvchat.core.options import EngineOptions
from kvchat.decoding.decoder import TextModel
from kvchat.decoding.drafts.draft_model import DraftModel
from kvchat.decoding.drafts.drafter import DraftStats
from kvchat.decoding.grammar.matcher import Matchers
from kvchat.prompt.summary import Summaries
from kvchat.prompt.template import Template
from kvchat.prompt.window import WindowFitter
from kvchat.runtime.loading import choose_window, load

_MOST_SLOTS = 4


class LoadedModel:
    def __init__(self, model: str | Path, options: EngineOptions, on_progress: OnProgress) -> None:
        stored, self.runtime = load(model, options, on_progress)
        profile = self.runtime.profile
        template = Template(profile.folder, self.runtime.vision)
        stop_tokens = frozenset(profile.eos_ids | template.stop_tokens)
        matchers = Matchers(template.vocabulary, profile.vocabulary, stop_tokens)
        self.text = TextModel(template, matchers, stop_tokens, self.runtime.device)
        window = choose_window(profile, None)
        self.info = ModelInfo(
            name=stored.name,
            device=self.runtime.device,
            precision=stored.precision,
            window=window,
            max_window=profile.context,
            kv_bytes_per_token=profile.kv_bytes_per_token,
            tokenizer_file=profile.folder / "tokenizer.json",
            reads_images=self.runtime.vision is not None,
        )
        # Full windows of all that run may take half of the memory. A device that has no snapshots
        # needs its few sequences to keep chats warm, so it runs one request at a time.
        affordable = psutil.virtual_memory().total // 2 // (window * profile.kv_bytes_per_token)
        self.slots = max(min(affordable, _MOST_SLOTS), 1) if self.runtime.abilities.snapshots else 1
        self._options = options
        self.draft_stats = DraftStats()
        self.draft_model = self._load_draft_model(on_progress)
        self.explainer = Explainer(template.vocabulary)
        self.open_cache(None)

    def open_cache(self, folder: str | Path | None) -> None:
        options = self._options
        memory = options.memory_cache
        if memory is None:
            memory = psutil.virtual_memory().total // 8
        folder = Path(folder or options.cache_folder or home("snapshots"))
        controls = self.text.template.vocabulary.control_tokens
        self.cache = Cache(self.runtime, memory, folder, options.disk_cache, controls)
        self.forget(None)

    def forget(self, chat_id: str | None) -> None:
        """Drop the text that is kept beside the cache: all of it, or one chat's."""
        self.explainer.forget(chat_id)
        self.fitter = WindowFitter(self.text.template)
        self.summaries = Summaries()
        if self.runtime.vision:
            self.runtime.vision.forget()

    def _load_draft_model(self, on_progress: OnProgress) -> DraftModel | None:
        options, info = self._options, self.info
        if options.draft_model is None:
            return None
        if not self.runtime.abilities.drafts:
            raise SetupError(f"{info.name} can't check drafts on {info.device}.")
        # A second pool of spinning threads would take the cores from the first.
        stored, runtime = load(options.draft_model, replace(options, threads=1), on_progress)
        theirs = Template(stored.folder).vocabulary
        if not theirs.same_as(self.text.template.vocabulary) or not runtime.abilities.rewind:
            raise InputError(
                f"{stored.name} can't draft for {info.name}: "
                "a draft model has the same tokenizer, and can rewind."
            )
        return DraftModel(runtime, self.runtime.profile.context)
