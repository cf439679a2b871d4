import errno
import os
import random
import sys
from contextlib import suppress
from dataclasses import replace

import PIL.Image
import pytest

from kvchat import Image, InputError, Message, Reply, SetupError, ToolCall, Turn
from kvchat.chat.conversation import Conversation, Setup
from kvchat.chat.saved import ChatStore
from kvchat.chat.saved.format import decode
from kvchat.constraints import OutputSpec
from kvchat_tui.config import Config


def turn(text, **question):
    call = Message("assistant", "", "hm", (ToolCall("f", {"x": [1, "é"]}, "1"),))
    rest = (
        call,
        Message("tool", "2", call_id="1"),
        Message("assistant", "✓ 東京 \ud83e\u2028\x00"),
    )
    messages = (Message("user", text, **question), *rest)
    return Turn(
        text, messages, Reply(prompt_tokens=9, cache="cold"), output=OutputSpec("regex", "a+")
    )


def saved(*turns):
    chat = Conversation(Setup(system="Be brief.", settings={"seed": 1}), turns)
    log = ChatStore().log(chat.id)
    assert log.save(chat)
    return chat, log


def reopened(chat):
    return ChatStore().log(chat.id).load()


def test_every_change_reads_back_as_it_was():
    chat, log = saved(turn("a"), turn("b"), turn("c"))
    for turns in (chat.turns[:1], (chat.turns[0], turn("d")), (turn("e"),)):
        chat = replace(chat, turns=turns)
        log.save(chat)
        assert reopened(chat) == (chat, [])


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no mode bits")
def test_only_the_owner_can_read_a_chat():
    _, log = saved(turn("a", images=(Image.open(PIL.Image.new("RGB", (2, 2))),)))
    paths = [log.path.parent, *log.path.parent.rglob("*")]
    assert len(paths) >= 4 and not any(path.stat().st_mode & 0o077 for path in paths)


def test_an_image_outlives_its_file_and_a_damaged_copy_is_never_used(tmp_path):
    PIL.Image.new("RGB", (3, 3), "red").save(original := tmp_path / "red.png")
    chat, log = saved(turn("a", images=(Image.open(original),)))
    original.unlink()
    assert reopened(chat)[0].turns[0].question.images[0].pixels().getpixel((0, 0)) == (255, 0, 0)
    (copy,) = log.path.with_suffix("").iterdir()
    copy.write_bytes(copy.read_bytes()[:-9])
    damaged, faults = reopened(chat)
    assert damaged.turns[0].question.images == () and "red.png" in faults[0]


@pytest.mark.parametrize(("cut", "kept"), [(1, "ab"), (2, "a"), (90, "a")])
def test_a_torn_last_line_costs_only_itself(cut, kept):
    chat, log = saved(turn("a"), turn("b"))
    log.path.write_bytes(log.path.read_bytes()[:-cut])
    chat, _ = log.load()
    log.save(replace(chat, turns=(*chat.turns, turn("c"))))
    chat, faults = reopened(chat)
    assert ("".join(one.typed for one in chat.turns), faults) == (kept + "c", [])


def full(descriptor):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_first_save_on_a_full_disk_leaves_no_file_and_no_image(monkeypatch):
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(SetupError, match="No space left"):
        saved(turn("a", images=(Image.open(PIL.Image.new("RGB", (2, 2))),)))
    assert not list(ChatStore().folder.glob("[!.]*"))


def test_a_full_disk_leaves_the_file_whole_and_the_next_save_catches_up(monkeypatch):
    chat, log = saved(turn("a"))
    longer = replace(chat, turns=(*chat.turns, turn("b")))
    with monkeypatch.context() as patch, pytest.raises(SetupError, match="No space left"):
        patch.setattr(os, "fsync", full)
        log.save(longer)
    assert reopened(chat) == (chat, [])
    assert log.save(longer) and reopened(chat) == (longer, [])


def test_an_editors_bom_and_line_ends_do_no_harm_and_a_newer_format_is_named():
    chat, log = saved(turn("a"))
    clean = log.path.read_bytes()
    log.path.write_bytes(b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n\r\n"))
    assert reopened(chat) == (chat, [])
    log.path.write_bytes(clean.replace(b'"kvchat_chat": 1', b'"kvchat_chat": 2'))
    with pytest.raises(InputError, match="format 2"):
        reopened(chat)


def test_fuzz_damage_to_a_line_never_costs_another():
    chat, log = saved(turn("a"), turn("b"), turn("c"))
    lines = log.path.read_bytes().splitlines(keepends=True)
    junk = [b"", b"\x00", b"\xff", b"\n", b'"', b"null", b"[" * 3000, b"1e999", b"{}", b"9" * 5000]
    chance = random.Random(11)
    for _ in range(1500):
        damaged, target = list(lines), chance.choice([0, 2])
        start = chance.randrange(len(lines[target]) - 1)
        rest = lines[target][start + chance.randrange(12) : -1]
        damaged[target] = lines[target][:start] + chance.choice(junk) + rest + b"\n"
        with suppress(*[InputError] * (target == 0)):
            turns = decode(b"".join(damaged), log.path).conversation.turns
            assert (turns[0], turns[-1]) == (chat.turns[0], chat.turns[-1])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_the_config_reads_alike_however_it_was_saved(tmp_path, encoding):
    text = '\r\n{\r\n"System": "Sé breve",\r\n"mcp_servers": {"a": {"command": "x"}}}\r\n'
    (path := tmp_path / "config.json").write_bytes(text.encode(encoding))
    config = Config.load(path)
    assert (config.system, list(config.mcp_servers)) == ("Sé breve", ["a"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"sytem": "x"}', "Did you mean 'system'"),
        ('{"settings": {"top_k": -1}}', "top_k=-1"),
        ('{"model": 3}', "model: This should be text"),
        ('{"model": "x",\n}', "line [12], column"),
        ("[]", "should hold an object"),
    ],
)
def test_a_bad_config_names_its_fault(tmp_path, text, cause):
    (path := tmp_path / "config.json").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=cause):
        Config.load(path)
