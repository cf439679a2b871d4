"""Remote against kvchat's own server, with the engine as oracle, and against stand-ins."""

import json
import random
import socket
import sys
from contextlib import contextmanager, suppress
from dataclasses import replace

import pytest
from fastapi import FastAPI, Request as Http, Response

from kvchat import (
    Chat,
    Choice,
    Grammar,
    InputError,
    KvchatError,
    Message,
    OutputError,
    Regex,
    Remote,
    Request,
    Settings,
    SetupError,
    Started,
    Tool,
    TurnError,
    WindowError,
)
from kvchat.core.events import final_reply
from support.serving import hosting, serving

PERSON = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}


def weather(city: str) -> str:
    """The forecast."""
    return f"Rain in {city}."


def delta(finish=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish}]}


def calling(**function):
    return delta(tool_calls=[{"index": 0, "id": "c1", "function": function}])


class Peer:
    """Stands in for another server: it says what it is told to, and keeps what it was sent."""

    def __init__(self):
        self.app = FastAPI()
        self.app.add_route("/{path:path}", self._answer, ["GET", "POST"])
        self.reset()

    def reset(self):
        self.models, self.owner = ["one"], "someone"
        self.replies, self.paths, self.headers, self.body = [], [], [], None

    async def _answer(self, http: Http):
        self.paths.append(http.url.path)
        self.headers.append(dict(http.headers))
        if http.method == "GET":
            models = [{"id": name, "owned_by": self.owner} for name in self.models]
            return Response(json.dumps({"data": models}), media_type="application/json")
        self.body = await http.json()
        reply = self.replies.pop(0) if self.replies else [delta("stop", content="7")]
        if isinstance(reply, Response):
            return reply
        frames = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in reply)
        return Response(frames, media_type="text/event-stream")

    @contextmanager
    def chat(self, *replies, **options):
        self.replies = list(replies)
        with Remote(self.url) as remote:
            yield Chat(remote, **options)


@pytest.fixture(scope="module")
def _peer():
    peer = Peer()
    with hosting(peer.app) as peer.url:
        yield peer


@pytest.fixture
def peer(_peer):
    _peer.reset()
    return _peer


def test_through_kvchats_server_every_reply_and_figure_equals_the_engines(engine):
    def converse(backend):
        engine.clear_cache()
        chat = Chat(backend, "Be brief.", temperature=0, exact=True, max_tokens=12, window=128)
        outputs = [None, PERSON, Regex("[0-9]{3}"), Choice(["a", "b"]), Grammar('start: "ok"'), int]
        replies = [chat.ask("I am Ada, and 36.", output=output) for output in outputs]
        raw = Request(raw=(504, 3575), settings=Settings(max_tokens=3, seed=1))
        replies.append(final_reply(backend.generate(raw)))
        # The clock sets the drafts, and a server shares only whole messages.
        varying = ("ttft_ms", "total_ms", "passes", "explanation", "reused_tokens", "cache")
        return [replace(reply, **dict.fromkeys(varying)) for reply in replies]

    with serving(engine) as url, Remote(url) as remote:
        served = converse(remote)
        assert (remote.info.name, remote.info.window) == (engine.info.name, engine.info.window)
        assert isinstance(next(Chat(remote, max_tokens=1).stream("Hi")), Started)
        with pytest.raises(WindowError, match="window of 16"):
            Chat(remote, window=16).ask("Hi")
        with pytest.raises(InputError, match="token ids"):
            final_reply(remote.generate(Request(raw=(-1,))))
        with pytest.raises(OutputError):
            Chat(remote, max_tokens=1).ask("Hi", output=Regex("[0-9]{40}"))
    assert served == converse(engine)
    assert any(reply.dropped_turns for reply in served)


def test_the_reason_for_a_miss_never_quotes_another_clients_prompt(engine):
    with serving(engine) as url, Remote(url) as remote:
        Chat(remote, max_tokens=1).ask("The crate is labelled ZORVIK.")
        reason = Chat(remote, max_tokens=1).ask("The crate is labelled X.").cache_reason
    assert "message 1 (user) differs" in reason and "VIK" not in reason


def test_reuse_comes_from_cached_tokens_and_what_isnt_reported_is_none(peer):
    usage = {"prompt_tokens": 10, "prompt_tokens_details": {"cached_tokens": 8}}
    said = [delta(reasoning="Hm."), delta(content="Hel"), delta("length", content="lo")]
    with peer.chat([*said, {"choices": [], "usage": usage}], said) as chat:
        told, untold = chat.ask("Hi"), chat.ask("Hi")
    assert (told.reasoning, told.text, told.finish) == ("Hm.", "Hello", "length")
    assert told.reused_ratio == 0.8
    assert {told.cache, told.passes, untold.reused_tokens, untold.prompt_tokens} == {None}


def test_a_call_that_arrives_in_pieces_runs_and_its_result_goes_back(peer):
    pieces = [calling(name="weather"), calling(arguments='{"city": '), calling(arguments='"Oslo"}')]
    with peer.chat([*pieces, delta("tool_calls")], tools=[weather]) as chat:
        chat.ask("Rain?")
    result = {"role": "tool", "content": "Rain in Oslo.", "tool_call_id": "c1"}
    assert peer.body["messages"][-1] == result


@pytest.mark.parametrize(
    ("owner", "options", "sent"),
    [
        ("someone", {"top_k": 0, "exact": True, "seed": 0}, {"seed": 0}),
        ("llamacpp", {"repetition_penalty": 1.5}, {"repeat_penalty": 1.5}),
        ("llamacpp", {"cache": False}, {"cache_prompt": False}),
        ("llamacpp", {"min_tokens": 4, "max_tokens": 4}, {"max_tokens": 4, "ignore_eos": True}),
        ("llamacpp", {"output": ["7", "8"]}, {"grammar": 'root ::= "7" | "8"'}),
        ("vllm", {"output": Regex(r"\d")}, {"structured_outputs": {"regex": r"\d"}}),
        ("sglang", {"thinking": False}, {"chat_template_kwargs": {"enable_thinking": False}}),
    ],
)
def test_each_kind_of_server_gets_its_own_words_and_no_others(peer, owner, options, sent):
    peer.owner = owner
    with peer.chat() as chat:
        chat.ask("Hi", **options)
    always = {"model", "messages", "stream", "stream_options"}
    assert {name: peer.body[name] for name in peer.body.keys() - always} == sent


@pytest.mark.parametrize(
    "options", [{"top_k": 5}, {"cache": False}, {"adapter": "poet"}, {"output": Regex("a")}]
)
def test_what_a_server_has_no_words_for_is_refused_before_sending(peer, options):
    with peer.chat() as chat, pytest.raises(KvchatError, match="This endpoint"):
        chat.ask("Hi", **options)
    assert peer.body is None


@pytest.mark.parametrize(
    ("reply", "options", "cause"),
    [
        ([delta("stop", content="{}")], {"output": PERSON}, "required"),
        ([delta("stop", content="12")], {"output": Regex(r"\d{3}")}, "doesn't match"),
        ([delta("length", content="1")], {"output": Regex(r"\d+")}, "max_tokens"),
        ([delta("stop", content="No.")], {"tool_choice": "required"}, "had to call"),
        ([calling(name="weather", arguments="{"), delta("stop")], {}, "malformed"),
        ([calling(name="weather", arguments="{}"), delta("stop")], {}, "required"),
        ([calling(name="erase"), delta("stop")], {}, "not offered"),
        ([delta("stop") | {"usage": {"prompt_tokens": 99}}], {"window": 64}, "window of 64"),
        ([delta(content="Hal")], {}, "broke off"),
        ([{"choices": 3}], {}, "OpenAI's format"),
        ([{"error": {"message": "Out of memory."}}], {}, "Out of memory"),
        (Response("Bad gateway", 502), {}, "Bad gateway"),
    ],
)
def test_a_servers_bad_answer_fails_the_turn_with_the_cause(peer, reply, options, cause):
    peer.owner = "vllm"
    with peer.chat(reply, tools=[weather]) as chat, pytest.raises(TurnError, match=cause):
        chat.ask("Hi", **options)


def test_any_stream_from_a_server_ends_in_text_or_a_turn_error(peer, monkeypatch):
    chance, junk = random.Random(3), [None, True, -1, 0.5, "", "{", [], [[]], ["a"], {}, {"a": 1}]

    def damaged(value):
        if chance.random() < 0.04:
            return chance.choice(junk)
        if isinstance(value, dict):
            return {key: damaged(item) for key, item in value.items()}
        return list(map(damaged, value)) if isinstance(value, list) else value

    chunks = [
        {"kvchat": {"progress": {"stage": "prefill"}, "reply": {"passes": 1}}},
        delta(reasoning="Hm.", content="Well."),
        calling(name="weather", arguments='{"city": "Oslo"}'),
        delta("tool_calls") | {"usage": {"prompt_tokens": 9, "prompt_tokens_details": {}}},
    ]
    request = Request((Message("user", "Rain?"),), tools=(Tool.of(weather).spec,))
    answered = 0
    with Remote(peer.url) as remote:
        monkeypatch.setattr(remote._endpoint, "stream", lambda *_: (damaged(c) for c in chunks))
        for _ in range(500):
            with suppress(TurnError):
                for event in remote.generate(request):
                    assert isinstance(getattr(event, "text", ""), str)
                answered += 1
    assert 50 < answered < 450


def test_nothing_meant_for_another_server_is_sent(peer, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "secret")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Token: secret\nAuthorization: Bearer secret")
    monkeypatch.setenv("KVCHAT_ENDPOINT_KEYS", f"https://far.example=secret {peer.url}/x=secret")
    with peer.chat() as chat:
        chat.ask("Hi")
    assert len(peer.headers) == 2
    assert "secret" not in str(peer.headers) and "authorization" not in str(peer.headers)


def test_a_key_goes_to_its_endpoint_and_follows_no_redirect_or_proxy(peer, monkeypatch):
    other = Peer()
    with hosting(other.app) as elsewhere:
        monkeypatch.setenv("KVCHAT_ENDPOINT_KEYS", f"{peer.url.removesuffix('v1')}=a2V5==")
        monkeypatch.setenv("http_proxy", elsewhere.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        moved = Response(status_code=307, headers={"Location": f"{elsewhere}/chat/completions"})
        with peer.chat(moved) as chat, pytest.raises(SetupError, match="redirects"):
            chat.ask("Hi")
    assert {headers["authorization"] for headers in peer.headers} == {"Bearer a2V5=="}
    assert other.paths == []


def test_among_several_models_one_must_be_named(peer):
    peer.models = ["one", "two"]
    with pytest.raises(InputError, match="one, two"):
        Remote(peer.url)
    with Remote(peer.url, "two") as remote:
        Chat(remote).ask("Hi")
    assert peer.body["model"] == "two"


@pytest.mark.parametrize("url", ["localhost:8000", "http://[", "http://a:b@host.example", ""])
def test_a_malformed_url_is_refused(url):
    with pytest.raises(InputError, match="An endpoint is a URL"):
        Remote(url)


def test_a_server_that_is_down_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as ours:
        url = f"http://127.0.0.1:{ours.getsockname()[1]}"
    with pytest.raises(SetupError, match="Is the server up"):
        Remote(url)


def test_a_missing_client_says_what_to_install(peer, monkeypatch):
    monkeypatch.delitem(sys.modules, "kvchat.remote.endpoint", raising=False)
    monkeypatch.setitem(sys.modules, "openai", None)
    with pytest.raises(SetupError, match=r"pip install.*openai"):
        Remote(peer.url)
