"""What every backend promises: Engine, Worker and Remote each pass all of this."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import zip_longest

import pytest

from kvchat import (
    Chat,
    Done,
    Engine,
    InputError,
    KvchatError,
    LengthError,
    Message,
    Regex,
    Remote,
    Request,
    Settings,
    Started,
    Text,
    WindowError,
    Worker,
)
from kvchat.core.events import final_reply
from support import SMALL
from support.serving import serving

KINDS = ["engine", "worker", "remote"]
ENDLESS = {"min_tokens": 4000, "max_tokens": 4000}
PERSON = {"properties": {"name": {"type": "string"}}, "required": ["name"]}


def opened(stack, kind, model, **options):
    local = stack.enter_context((Worker if kind == "worker" else Engine)(model, **options))
    if kind != "remote":
        return local
    return stack.enter_context(Remote(stack.enter_context(serving(local))))


@pytest.fixture(scope="module", params=KINDS)
def backend(request, kvchat_home):
    with ExitStack() as stack:
        yield opened(stack, request.param, SMALL, threads=1, disk_cache=0)


def asking(text, **settings):
    return Request(
        (Message("user", text),), Settings(temperature=0, **{"max_tokens": 12} | settings)
    )


def until_text(events):
    return next(event for event in events if isinstance(event, Text))


def test_a_stream_starts_tells_its_text_and_ends_in_done(backend):
    first, *between, last = backend.generate(asking("Name a colour."))
    assert isinstance(first, Started) and isinstance(last, Done)
    assert "".join(event.text for event in between if isinstance(event, Text)) == last.reply.text
    assert (last.reply.prompt_tokens, last.reply.exact) == (first.prompt_tokens, True)


@pytest.mark.parametrize("output", [None, Regex("[0-9]{3}"), PERSON])
def test_a_greedy_reply_is_the_one_that_an_engine_gives_alone(backend, engine, output):
    ours, theirs = (
        Chat(one, temperature=0, max_tokens=40).ask("I am Ada. Who am I?", output=output)
        for one in (backend, engine)
    )
    assert (ours.completion_ids, ours.value) == (theirs.completion_ids, theirs.value)


def test_the_next_turn_reuses_the_last(backend):
    chat = Chat(backend, temperature=0, max_tokens=6)
    first = chat.ask("Name a fruit.")
    assert chat.ask("Another.").reused_tokens >= first.prompt_tokens


def test_errors_arrive_as_themselves_and_the_backend_goes_on(backend):
    with pytest.raises(WindowError):
        Chat(backend, window=32, overflow="error").ask("word " * 200)
    with pytest.raises(InputError, match="token ids"):
        final_reply(backend.generate(Request(raw=(-1,))))
    with pytest.raises(LengthError, match="Raise max_tokens") as cut:
        Chat(backend, max_tokens=3).ask("Count.", output=Regex("[0-9]{40}"))
    assert len(cut.value.reply.text) == 3
    assert final_reply(backend.generate(asking("Hi"))).text


def test_a_cancel_ends_a_reply_with_what_it_has(backend):
    events = backend.generate(asking("Tell a tale.", **ENDLESS), cancel := threading.Event())
    begun = until_text(events).text
    cancel.set()
    reply = final_reply(events)
    assert (reply.finish, reply.text.startswith(begun)) == ("cancelled", True)
    early = final_reply(backend.generate(asking("Hi"), cancel))
    assert (early.finish, early.text) == ("cancelled", "")


def test_streams_that_are_closed_or_left_unread_keep_nobody_waiting(backend):
    for _ in range(6):
        until_text(closed := backend.generate(asking("Tell a tale.", **ENDLESS)))
        closed.close()
    unread = [backend.generate(asking(f"Count to {number}.", max_tokens=5)) for number in range(6)]
    for events in unread:
        next(events)
    assert final_reply(backend.generate(asking("Hi"))).text
    assert all(final_reply(events).text for events in unread)


def test_two_streams_that_one_thread_reads_in_turn_both_go_on(backend):
    requests = [asking("Name a colour."), asking("Count to nine.")]
    alone = [final_reply(backend.generate(request)).text for request in requests]
    rows = list(zip_longest(*map(backend.generate, requests)))
    streams = (filter(None, events) for events in zip(*rows, strict=True))
    assert [list(events)[-1].reply.text for events in streams] == alone


def test_threads_each_get_their_own_answer(backend):
    def ask(word):
        return Chat(backend).ask("Say it.", output=Regex(word + "[.!]")).text[:-1]

    words = ["ant", "bee", "cat", "dog", "eel", "fox"]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, words)) == words


def test_the_cache_can_be_read_and_cleared_in_mid_stream(backend):
    if isinstance(backend, Remote):
        pytest.skip("A server's cache is out of reach.")
    request = asking("Count to nine.")
    alone = final_reply(backend.generate(request)).text
    until_text(events := backend.generate(request))
    assert backend.cache_state().live_tokens
    backend.clear_cache()
    assert final_reply(events).text == alone
    assert backend.cache_state().memory_bytes == 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_closed_backend_says_so(kind, tiny):
    with ExitStack() as stack:
        backend = opened(stack, kind, tiny(), precision="fp32")
    backend.close()
    with pytest.raises(KvchatError, match="closed"):
        Chat(backend).ask("Hi")
