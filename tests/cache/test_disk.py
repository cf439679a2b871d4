import errno
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from kvchat import Chat, Engine, SetupError
from kvchat.cache import disk
from kvchat.cache.blocks import Block, as_tokens, chain
from kvchat.cache.memory import MemoryStore
from support import kvchat

DOCUMENT = "The lighthouse keeper wrote in his log every night. " * 20


def ask(model, folder, question=DOCUMENT, *, seed=5, **options):
    """One turn on an engine of its own."""
    with Engine(model, cache_folder=folder, **options) as engine:
        return Chat(engine).ask(question, max_tokens=8, temperature=1, seed=seed, verify=True)


def blocks(folder):
    return sorted(folder.rglob("*.kv"))


def test_a_restart_resumes_from_disk_and_seeds_still_decide(tiny, tmp_path):
    first, again, other = (ask(tiny(), tmp_path, seed=seed) for seed in (5, 5, 6))
    assert (again.cache, again.prefilled_tokens, other.cache) == ("disk", 1, "disk")
    assert first.completion_ids == again.completion_ids != other.completion_ids


def test_another_model_or_precision_never_uses_them(tiny, tmp_path):
    ask(tiny(), tmp_path)
    assert ask(tiny("qwen2"), tmp_path).cache == "cold"
    assert ask(tiny(), tmp_path, precision="fp32").cache == "cold"


def test_another_onnx_runtime_never_uses_them(tiny, tmp_path, monkeypatch):
    (libraries := tmp_path / "capi").mkdir()
    found = SimpleNamespace(origin=tmp_path / "__init__.py")
    monkeypatch.setattr("kvchat.runtime.oga.runtime.find_spec", lambda name: found)
    (libraries / "onnxruntime.dll").write_bytes(b"old")
    assert [ask(tiny(), tmp_path).cache for _ in range(2)] == ["cold", "disk"]
    (libraries / "onnxruntime.dll").write_bytes(b"newer")
    assert ask(tiny(), tmp_path).cache == "cold"


def flip_a_bit(path, others):
    data = bytearray(path.read_bytes())
    data[-100] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        lambda path, others: os.truncate(path, 0),
        lambda path, others: os.truncate(path, path.stat().st_size - 4),
        lambda path, others: path.write_bytes(others[0]),
        lambda path, others: path.write_bytes(path.read_bytes()[:540] + others[0][540:]),
        lambda path, others: path.write_bytes(b"KVSNAP\0\2" + path.read_bytes()[8:]),
        lambda path, others: path.write_bytes(b"\xff" * 5000),
    ],
)
def test_a_torn_stale_or_foreign_file_is_rebuilt(tiny, tmp_path, damage):
    ask(tiny("qwen2"), tmp_path / "other")
    others = sorted((path.read_bytes() for path in blocks(tmp_path / "other")), key=len)[::-1]
    expected = ask(tiny(), tmp_path / "own")
    for path in blocks(tmp_path / "own"):
        damage(path, others)
    rebuilt = ask(tiny(), tmp_path / "own")
    assert (rebuilt.cache, rebuilt.completion_ids) == ("cold", expected.completion_ids)
    assert ask(tiny(), tmp_path / "own").prefilled_tokens == 1


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no permission bits")
def test_only_the_owner_can_read_them(tiny, tmp_path):
    ask(tiny(), tmp_path / "snapshots")
    paths = [tmp_path / "snapshots", *(tmp_path / "snapshots").rglob("*")]
    assert len(paths) > 2
    assert all(path.stat().st_mode & 0o077 == 0 for path in paths)


def test_a_full_disk_fails_no_turn_and_leaves_no_scraps(tiny, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    ask(tiny(), None, disk_cache=0)
    monkeypatch.setattr("pathlib.Path.replace", full)
    assert ask(tiny(), tmp_path).completion_tokens == 8
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_folder_that_cannot_be_made_fails_no_turn(tiny, tmp_path):
    with Engine(tiny(), cache_folder=tmp_path / "file" / "snapshots") as engine:
        (tmp_path / "file").touch()
        assert Chat(engine, min_tokens=8, max_tokens=8).ask(DOCUMENT).completion_tokens == 8


def test_the_oldest_go_first_under_the_cap(tiny, tmp_path):
    options = {"disk_cache": 500_000, "precision": "fp32"}
    for word in ("red", "green", "blue", "grey"):
        ask(tiny(), tmp_path, f"{word} " * 250, **options)
    assert sum(path.stat().st_size for path in blocks(tmp_path)) <= 500_000
    assert ask(tiny(), tmp_path, "blue " * 250, **options).reused_ratio > 0.9
    assert ask(tiny(), tmp_path, "red " * 250, **options).reused_ratio < 0.5


def test_processes_share_the_folder_and_the_command_clears_it(tiny, kvchat_home):
    command = ("ask", DOCUMENT, "-m", tiny(), "--max-tokens", 8, "--set", "exact=true", "-v")
    command += ("--set", "disk_cache=99000000")
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda _: kvchat(*command), range(2)))
    runs.append(kvchat(*command))
    assert len({run.stdout for run in runs}) == 1
    assert "(0 reused)" not in runs[-1].stderr
    count = len(blocks(kvchat_home / "snapshots"))
    assert kvchat("cache").stdout.startswith(f"{count} snapshot blocks")
    kvchat("cache", "--clear")
    assert count > 0 == len(blocks(kvchat_home / "snapshots"))


def test_forgetting_a_chat_removes_its_text_and_keeps_the_others(tiny, tmp_path):
    with Engine(tiny(), cache_folder=tmp_path) as engine:
        kept, gone = (Chat(engine, max_tokens=1) for _ in range(2))
        kept.ask("public " * 200)
        gone.ask("secret " * 200)
        engine.clear_cache(gone.id)
        secret = engine.template.vocabulary.encode(" secret")[0].to_bytes(8, "little")
        assert not any(secret in path.read_bytes() for path in blocks(tmp_path))
        assert kept.retry().reused_ratio > 0.9
        assert gone.retry().reused_ratio < 0.2


def test_clearing_does_not_claim_what_it_could_not_delete(tmp_path):
    (tmp_path / ("0" * 32) / "block.kv").mkdir(parents=True)  # Even root can't unlink a folder.
    with pytest.raises(SetupError, match=r"Can't delete .*block\.kv"):
        disk.clear(tmp_path)


def test_a_search_reads_few_files_however_many_chats_begin_alike(tmp_path):
    def key(number):
        return next(chain("root", as_tokens([*range(30), number % 40, number, *range(9)])))

    store, memory = disk.DiskStore(tmp_path, 2**30, (2, 1, 1)), MemoryStore(2**30)
    for number in range(600):
        block = Block(key(number), np.zeros((2, 1, 41, 1), np.float32), "")
        store.add(block)
        memory.add(block)
    store.close()
    fresh = disk.DiskStore(tmp_path, 2**30, (2, 1, 1))
    assert [one.closest(key(599))[0] for one in (fresh, memory)] == [41, 41]
    assert memory.closest(key(777))[0] == 31 >= fresh.closest(key(777))[0] >= 28
    assert len(fresh._headers) < 150
