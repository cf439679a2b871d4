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
from kvchat.runtime.base import Runtime, live_budget
from kvchat.runtime.loading import choose_window, load

_MOST_SLOTS = 32
_MOST_TAKING_TURNS = 4
_USUAL_CHAT = 1024  # tokens


class History:
    """What earlier requests have left for later ones: their KV, and some text beside it."""

    def __init__(self, cache: Cache, template: Template) -> None:
        self.cache = cache
        self.explainer = Explainer(template.vocabulary)
        self.fitter = WindowFitter(template)
        self.summaries = Summaries()
        self._template = template

    def clear(self, chat_id: str | None) -> None:
        """Forget all of it, or one chat's."""
        self.cache.clear(chat_id)
        self.explainer.forget(chat_id)
        self.fitter = WindowFitter(self._template)
        self.summaries = Summaries()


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
            slots=_slots(self.runtime, window, options.slots),
            batches=self.runtime.abilities.batches,
        )
        self._options = options
        self.draft_stats = DraftStats()
        self.draft_model = self._load_draft_model(on_progress)
        self.own_folder = options.cache_folder
        """Where the snapshots of requests that name no folder go."""
        self._histories: dict[Path | None, History] = {}

    def history(self, folder: Path | None = None) -> History:
        """That of the requests which name this cache folder."""
        if folder not in self._histories:
            options, template = self._options, self.text.template
            memory = options.memory_cache
            if memory is None:
                memory = psutil.virtual_memory().total // 8
            place = Path(folder or self.own_folder or home("snapshots"))
            controls = template.vocabulary.control_tokens
            cache = Cache(self.runtime, memory, place, options.disk_cache, controls)
            self._histories[folder] = History(cache, template)
        return self._histories[folder]

    def close_history(self, folder: Path | None) -> None:
        """Lose all of it that isn't on disk."""
        if history := self._histories.pop(folder, None):
            history.cache.close()
        self._forget_images()

    def close_idle(self) -> None:
        """Only in the engine's own cache, since the others hold what they would hold alone."""
        self.history().cache.close_idle()

    def clear(self, chat_id: str | None) -> None:
        for folder in {None, *self._histories}:
            self.history(folder).clear(chat_id)
        self._forget_images()

    def close(self) -> None:
        for folder in list(self._histories):
            self.close_history(folder)

    def _forget_images(self) -> None:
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


def _slots(runtime: Runtime, window: int, wanted: int | None) -> int:
    """How many requests run at once."""
    if not runtime.abilities.snapshots:
        return 1  # Such a device needs its few sequences to keep chats warm.
    tokens = live_budget() // runtime.profile.kv_bytes_per_token
    if runtime.abilities.batches:
        return wanted or max(min(tokens // _USUAL_CHAT, _MOST_SLOTS), 1)
    # Nothing makes these wait for memory, so their whole windows have to fit in twice the budget.
    return max(min(2 * tokens // window, wanted or _MOST_TAKING_TURNS), 1)
