import subprocess
import sys
import threading

import psutil
import pytest

from kvchat import Chat, Done, InputError, KvchatError, Progress, Regex, Text, Worker, WorkerError
from kvchat.cache import disk
from support import SMALL

EXACT = {"temperature": 0, "seed": 1, "max_tokens": 8}
ENDLESS = {"min_tokens": 4000, "temperature": 0}


@pytest.fixture(scope="module")
def worker(kvchat_home):
    with Worker(SMALL, threads=1) as worker:
        yield worker


def until_text(events):
    return next(event for event in events if isinstance(event, Text))


def test_a_worker_loads_what_an_engine_does(worker, engine):
    assert worker.info == engine.info
    with pytest.raises(InputError, match="no precision 'int3'"):
        Worker(SMALL, precision="int3")


def test_what_cannot_be_pickled_is_refused(worker):
    class Local(Regex):
        pass

    with pytest.raises(InputError, match="can't be sent"):
        Chat(worker).ask("Hi", output=Local("a"))


def test_a_cancel_stops_a_prefill_within_a_pass(worker):
    chat = Chat(worker, chunk_size=128)
    chunks = 0
    for event in chat.stream("one two three " * 1000):
        if isinstance(event, Progress):
            chunks += 1
            chat.cancel()
    assert event.reply.finish == "cancelled"
    assert chunks <= 3


def test_a_late_cancel_does_not_touch_the_next_request(worker):
    first = Chat(worker, **EXACT)
    first.ask("Hi")
    events = Chat(worker, max_tokens=12, min_tokens=12).stream("Tell a tale.")
    until_text(events)
    first.cancel()
    assert [event.reply.finish for event in events if isinstance(event, Done)] == ["length"]


def test_the_cache_can_be_seen_and_cleared(worker):
    chat = Chat(worker, **EXACT)
    reply = chat.ask("Hi")
    assert worker.cache_state().warm_chats[chat.id] >= reply.prompt_tokens
    worker.clear_cache()
    assert chat.ask("Again").cache == "cold"


def test_a_dead_child_is_an_error_and_the_next_request_starts_another(worker, tmp_path):
    worker.reopen_cache(tmp_path)
    chat = Chat(worker)
    events = chat.stream("Tell a tale.", **ENDLESS)
    until_text(events)
    old = worker.pid
    psutil.Process(old).kill()
    with pytest.raises(WorkerError, match="The model's process"):
        list(events)
    assert not worker.alive
    assert chat.messages == []
    assert chat.ask("Hi", **EXACT).text
    assert worker.pid != old
    worker.reopen_cache()
    assert disk.usage(tmp_path).files


def test_what_the_child_prints_stays_out_of_the_protocol(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "os.write(1, b'noise at start')\n"
        "sys.addaudithook(lambda name, _: name == 'pickle.find_class' and os.write(1, b'x'))\n",
        encoding="utf-8",
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    stages = []
    with Worker(SMALL, threads=1, on_progress=lambda progress: stages.append(progress.stage)) as w:
        assert Chat(w).ask("Say it.", output=Regex("ok")).text == "ok"
    assert "load" in stages
    assert not psutil.pid_exists(w.pid)
    with pytest.raises(KvchatError, match="closed"):
        Chat(w).ask("Hi")


def test_the_child_does_not_outlive_a_killed_parent(worker):
    script = (
        "from kvchat import Chat, Text, Worker\n"
        f"worker = Worker({SMALL!r}, threads=1)\n"
        "for event in Chat(worker).stream('Tell a tale.', min_tokens=4000):\n"
        "    if isinstance(event, Text):\n"
        "        print(worker.pid, flush=True)\n"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    assert ended(child)


def ended(process):
    """A container may have no init to reap an orphan, which then stays as a zombie."""
    for _ in range(400):
        try:
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        threading.Event().wait(0.05)
    return False
