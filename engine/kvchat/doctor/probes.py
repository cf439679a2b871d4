"""Experiments on a loaded model. Each tries one thing that the cache relies on."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing

import numpy as np

from kvchat.chat.chat import Chat
from kvchat.core.errors import SetupError
from kvchat.doctor.finding import Verdict
from kvchat.engine import Engine
from kvchat.runtime.base import Feed, Logits, Sequence

Outcome = tuple[Verdict, str]
_WINDOW = 256
_TEXTS = (
    "Ada keeps her notes in a green folder, which lies on the third shelf beside a brass lamp. ",
    "Twelve ships left the harbour at dawn, and only seven of them came back before the storm. ",
    "Question: where does Ada keep her notes, and what stands next to them? Answer: she keeps",
)
# Rounding moves logits a little, and other text a lot. A fault lies nearer to other text.
_NOISE_SHARE = 0.5


def provider(engine: Engine) -> Outcome:
    return "ok", f"{engine.info.device}; precision {engine.info.precision}"


def window(engine: Engine) -> Outcome:
    profile, chunk = engine.runtime.profile, engine.runtime.abilities.chunk_limit
    parts = [f"{engine.info.window:,} tokens by default, at most {profile.context:,}"]
    parts += [f"{chunk:,} in one pass"] if chunk else []
    parts += [f"{profile.prompt_limit:,} in a prompt"] if profile.prompt_limit else []
    return "ok", "; ".join(parts)


def kv_size(engine: Engine) -> Outcome:
    size = engine.runtime.profile.kv_bytes_per_token
    total = size * (engine.info.window or 0) / 2**20
    return "ok", f"{size:,} bytes a token, {total:,.0f} MB for the default window"


def nan(engine: Engine) -> Outcome:
    opening, _, question = _samples(engine)
    with _sequence(engine) as sequence:
        for step, tokens in enumerate([opening, *([token] for token in question)]):
            if not np.isfinite(sequence.feed(tokens)).all():
                return "wrong", f"NaN or infinite logits at step {step + 1}"
    return "ok", f"none in a prefill and {len(question)} steps"


def template(engine: Engine) -> Outcome:
    chat = Chat(engine, "Be brief.", window=_WINDOW, max_tokens=1, temperature=0)
    try:
        first = chat.ask("Hello.").prompt_ids or ()
    except SetupError as error:
        return "absent", str(error)
    second = chat.ask("Again.").prompt_ids or ()
    manner = "only appends" if second[: len(first)] == first else "rewrites history, at some cost"
    return "ok", f"{manner}; tool calls in the {engine.template.dialect.name} format"


def eos(engine: Engine) -> Outcome:
    stops, decode = engine.model.text.stop_tokens, engine.template.vocabulary.decode
    if not stops:
        return "wrong", "neither the config nor the template names an end token"
    named = ", ".join(f"{token} {decode([token])!r}" for token in sorted(stops))
    omitted = sorted(stops - engine.runtime.profile.eos_ids)
    return "ok", named + (f"; the config omits {omitted}, which kvchat adds" if omitted else "")


def second_append(engine: Engine) -> Outcome:
    if not engine.runtime.abilities.append:
        return "absent", "each turn runs its whole prompt"
    opening, other, question = _samples(engine)
    appended = _cold(engine, opening, question)
    return _compare(appended, _cold(engine, opening + question), _cold(engine, other + question))


def rewind(engine: Engine) -> Outcome:
    """Both runs have the same passes, so whatever differs is a trace of what was undone."""
    if not engine.runtime.abilities.rewind:
        return "absent", "an edit or a retry runs the whole prompt"
    opening, other, question = _samples(engine)
    with _sequence(engine) as sequence:
        sequence.feed(opening, exact=True), sequence.feed(other, exact=True)
        sequence.truncate(len(opening))
        rewound = sequence.feed(question, exact=True)
    return _compare(
        rewound, _cold(engine, opening, question), _cold(engine, opening, other, question)
    )


def snapshots(engine: Engine) -> Outcome:
    if not engine.runtime.abilities.snapshots:
        return "absent", "a few chats stay live instead, and none survives a restart"
    opening, other, question = _samples(engine)
    with _sequence(engine) as source, _sequence(engine) as copy:
        source.feed(opening)
        copy.write(opening, source.read(0, len(opening)))
        return _compare(copy.feed(question), source.feed(question), _cold(engine, other, question))


def exactness(engine: Engine) -> Outcome:
    if not engine.runtime.abilities.exact:
        return "absent", "warm and cold replies may differ by rounding"
    tokens = [token for sample in _samples(engine) for token in sample]
    whole = _cold(engine, tokens)
    for cuts in ((1, 4), (5, 22), (17, len(tokens) - 1)):
        passes = (tokens[: cuts[0]], tokens[cuts[0] : cuts[1]], tokens[cuts[1] :])
        if not np.array_equal(_cold(engine, *passes), whole):
            return "wrong", "bits depend on how a prompt is divided. Use: --set exact=false"
    return "ok", "the same bits for four ways to divide a prompt"


def batching(engine: Engine) -> Outcome:
    if not engine.runtime.abilities.batches:
        return "absent", f"requests take turns, {engine.info.slots} at a time"
    samples = _samples(engine)
    with ExitStack() as stack:
        sequences = [stack.enter_context(_sequence(engine)) for _ in samples]
        for span in (slice(-1), slice(-1, None)):  # A long pass, and then a short one.
            pairs = zip(sequences, samples, strict=True)
            shared = engine.runtime.run([Feed(one, text[span], exact=True) for one, text in pairs])
    for logits, sample in zip(shared, samples, strict=True):
        if isinstance(logits, Exception):
            raise logits
        if not np.array_equal(logits, _cold(engine, sample)):
            return "wrong", "bits depend on what shares a pass. Use: --set slots=1"
    return "ok", f"up to {engine.info.slots} requests in a pass, each with the bits of a lone run"


PROBES: dict[str, Callable[[Engine], Outcome]] = {
    "provider": provider,
    "window": window,
    "KV": kv_size,
    "EOS": eos,
    "NaN": nan,
    "template": template,
    "second append": second_append,
    "rewind": rewind,
    "snapshots": snapshots,
    "exactness": exactness,
    "batching": batching,
}


def _samples(engine: Engine) -> list[list[int]]:
    return [engine.template.vocabulary.encode(text) for text in _TEXTS]


def _sequence(engine: Engine) -> AbstractContextManager[Sequence]:
    size = min(_WINDOW, engine.runtime.profile.context)
    return closing(engine.runtime.open(size))


def _cold(engine: Engine, *passes: list[int]) -> Logits:
    """The last logits of a fresh sequence that runs these passes."""
    with _sequence(engine) as sequence:
        return [sequence.feed(tokens, exact=True) for tokens in passes][-1]


def _compare(seen: Logits, right: Logits, other_text: Logits) -> Outcome:
    if np.array_equal(seen, right):
        return "ok", "the same bits as a fresh run"
    error, scale = (float(np.std(logits - right)) for logits in (seen, other_text))
    detail = f"logits are {error:.2g} from a fresh run's; other text moves them by {scale:.2g}"
    return "ok" if error < _NOISE_SHARE * scale else "wrong", detail
