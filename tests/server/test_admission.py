"""Many clients at once, and clients that leave."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import openai
import psutil
import pytest

from kvchat import (
    Chat,
    Done,
    Engine,
    ModelInfo,
    Remote,
    Reply,
    Started,
    Text,
    TurnError,
    Worker,
    WorkerError,
)
from kvchat.server import policy
from kvchat.worker import watchdog
from support import SMALL
from support.serving import eventually, serving


class Stalling:
    """Answers "now" at once, fails on "fail", and otherwise writes nothing until cancelled."""

    info = ModelInfo("stalling", "cpu")

    def __init__(self):
        self.begun, self.cancelled = [], threading.Event()

    def generate(self, request, cancel):
        self.begun.append(prompt := request.messages[-1].content)
        yield Started(1, 0, 16, 0)
        if prompt == "fail":
            yield Text("Half")
            raise TurnError("The device fell over.")
        if prompt != "now" and cancel.wait(60):
            self.cancelled.set()
        yield Done(Reply())


def send(url, prompt=None, stream=False):
    connection = HTTPConnection(urlsplit(url).netloc, timeout=60)
    if prompt is None:
        connection.request("GET", "/health")
    else:
        body = {"messages": [{"role": "user", "content": prompt}], "stream": stream}
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
    return connection


def requests(url):
    with closing(send(url)) as connection:
        return json.load(connection.getresponse())["requests"]


@pytest.mark.parametrize("stream", [False, True])
def test_the_queue_is_bounded_and_leaving_frees_a_place_and_cancels_the_work(stream):
    backend = Stalling()
    with serving(backend, queue=1) as url:
        running = send(url, "running", stream)
        eventually(lambda: backend.begun)
        waiting = send(url, "waiting", stream)
        eventually(lambda: len(backend.begun) == requests(url) == 2)
        with closing(send(url, "surplus", stream)) as surplus:
            refusal = surplus.getresponse()
            assert (refusal.status, refusal.headers["Retry-After"]) == (429, "1")

        waiting.close()
        eventually(lambda: requests(url) == 1)
        with closing(send(url, "now", stream)) as patient:
            running.close()
            assert patient.getresponse().status == 200
        eventually(backend.cancelled.is_set)
        assert backend.begun == ["running", "waiting", "now"]
        eventually(lambda: requests(url) == 0)


def test_stopping_the_server_cancels_the_running_reply():
    backend = Stalling()
    with serving(backend) as url:
        client = send(url, "running")
        eventually(lambda: backend.begun)
    eventually(backend.cancelled.is_set)
    client.close()


def test_remote_cancels_even_while_the_server_is_silent():
    backend = Stalling()
    with serving(backend) as url, Remote(url) as remote, ThreadPoolExecutor() as pool:
        chat = Chat(remote)
        reply = pool.submit(chat.ask, "running")
        eventually(lambda: backend.begun)
        chat.cancel()
        assert reply.result().finish == "cancelled"
        eventually(backend.cancelled.is_set)


def test_a_failure_in_mid_stream_reaches_the_client():
    with serving(Stalling()) as url, openai.OpenAI(base_url=url, api_key="unused") as client:
        messages = [{"role": "user", "content": "fail"}]
        with pytest.raises(openai.APIError, match="fell over"):
            list(client.chat.completions.create(model="default", messages=messages, stream=True))


def test_eight_chats_stay_right_and_warm_while_some_clients_leave():
    def converse(backend, number, *, leaves=False):
        chat = Chat(backend, f"Agent {number} here.", max_tokens=6, temperature=0, exact=True)
        replies = [chat.ask(f"My number is {number}.")]
        if leaves:
            with closing(
                chat.fork().stream("Tell a tale.", max_tokens=500, min_tokens=500)
            ) as tale:
                next(event for event in tale if isinstance(event, Text))
        return [*replies, chat.ask("What is my number?")]

    budget = 48 * 2**20
    with Engine(SMALL, memory_cache=budget, disk_cache=0) as engine:
        with serving(engine) as url, Remote(url) as remote, ThreadPoolExecutor(8) as pool:
            chats = list(pool.map(lambda n: converse(remote, n, leaves=n % 3 == 0), range(8)))
        assert 0 < engine.cache_state().memory_bytes <= budget
        for number, (first, second) in enumerate(chats):
            engine.clear_cache()
            assert [first.text, second.text] == [one.text for one in converse(engine, number)]
            assert second.reused_tokens >= first.prompt_tokens


def test_clients_that_send_half_a_body_keep_nobody_out_and_time_out(monkeypatch):
    monkeypatch.setattr(policy, "SILENCE_SECONDS", 2)
    with serving(Stalling(), queue=1) as url, ExitStack() as connections:
        slow = [HTTPConnection(urlsplit(url).netloc, timeout=60) for _ in range(17)]
        for connection in map(connections.enter_context, map(closing, slow)):
            connection.request("POST", "/v1/chat/completions", "{", {"Content-Length": "99"})
        with closing(send(url, "now")) as patient:
            assert patient.getresponse().status == 200
        assert {connection.getresponse().status for connection in slow} == {408}


def test_large_bodies_that_fill_the_budget_keep_no_small_one_out(monkeypatch):
    monkeypatch.setattr(policy, "MAX_UNREAD_BYTES", 10)
    with serving(Stalling()) as url:
        for prompt, status in (("x" * policy.SMALL_BYTES, 429), ("now", 200)):
            with closing(send(url, prompt)) as connection:
                assert connection.getresponse().status == status


def test_a_request_that_was_waiting_outlives_the_models_process():
    class DyingOnce(Stalling):
        def generate(self, request, cancel):
            if not self.begun:
                self.begun.append("lost")
                raise WorkerError("It ended.")
            yield from super().generate(request, cancel)

    with serving(DyingOnce()) as url, closing(send(url, "now")) as connection:
        assert connection.getresponse().status == 200


def test_health_tells_of_a_stuck_worker_and_has_it_replaced(tiny, monkeypatch):
    def health():
        with closing(send(url)) as connection:
            response = connection.getresponse()
            return response.status, json.load(response)["status"]

    monkeypatch.setattr(watchdog, "_IDLE_UNTIL_STALLED", 1)
    monkeypatch.setattr(watchdog, "_IDLE_UNTIL_STUCK", 3)
    with Worker(tiny(), precision="fp32") as worker, serving(worker) as url:
        assert health() == (200, "ok")
        psutil.Process(stuck := worker.pid).suspend()
        eventually(lambda: health() == (503, "stalled"))
        with pytest.raises(WorkerError, match="was stuck"):
            Chat(worker).ask("Hi")
        eventually(lambda: health() == (200, "ok"))
        assert worker.pid != stuck
