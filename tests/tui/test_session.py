import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import PIL.Image
import pytest
from tokenizers import Tokenizer

from kvchat import Engine, InputError, ToolCall, TurnError
from kvchat.cache import disk
from kvchat.chat.conversation import Setup
from kvchat.chat.saved import ChatStore
from kvchat.constraints import OutputSpec
from kvchat.scenario.loader import load
from kvchat.scenario.runner import Runner
from kvchat_tui.app.colors import DARK
from kvchat_tui.app.draft import DraftReader
from kvchat_tui.app.transcript.markdown import MarkdownLines
from kvchat_tui.session.attachments import mentions, question_from
from kvchat_tui.session.token_counter import TokenCounter
from support import ROOT, SMALL, kvchat
from support.chatting import Puppet, Recorder

SHORT = Setup(settings={"max_tokens": 6, "seed": 1, "temperature": 0})


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_retry_edit_undo_and_fork_cost_only_what_changed(engine):
    chat = Recorder(engine, defaults=SHORT)
    first, _ = chat("Remember this: " + "red green blue " * 30, "Name a colour.")
    chat("/cache")
    assert "Turn 1: " in chat.said[-1]  # The second turn only extended the first.
    assert chat("/retry")[-1].figures.prefilled_tokens <= 2
    for lines in (["/edit 2 Name a fruit."], ["/undo", "Name a city."], ["/fork 1", "A dog?"]):
        turns = chat(*lines)
        assert len(turns) == 2
        assert turns[-1].figures.reused_tokens >= first.figures.prompt_tokens


def test_commands_shape_the_next_request_and_outlast_a_restart():
    puppet = Puppet()
    Path("s.json").write_text('{"type": "boolean"}', encoding="utf-16")
    chat = Recorder(puppet)
    chat("/system Be brief.", "/set top_k=3 seed=2", "/set seed=", "/schema s.json", "a")
    chat("/regex [0-9]+", "b", '/grammar start: "x"', "c", "/free", "/tools on", "//d")
    chat("/choice yes | no")
    resumed = Recorder(puppet, resume=chat.session.conversation.id)
    resumed("e", "/new", f"/resume {chat.session.conversation.id}")
    kept = "replies held to a choice (/free), its own system text (/system), top_k=3 (/set)"
    assert resumed.warnings == [f"This chat goes on with {kept}, tools on (/tools)."] * 2
    kinds = [type(request.output).__name__ for request in puppet.requests]
    assert kinds == ["JsonSchema", "Regex", "Grammar", "NoneType", "Choice"]
    first, *_, last = puppet.requests
    assert (last.chat_id, last.today) == (first.chat_id, first.today)
    assert last.settings.given() == {"top_k": 3}
    assert last.tools and not first.tools
    assert [last.messages[n].content for n in (0, -3)] == ["Be brief.", "/d"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("/rety", "Did you mean 'retry'"),
        ("/set temprature=1", "Did you mean 'temperature'"),
        ("/regex (", "regex can't be used"),
        ("/schema nowhere.json", "Can't read"),
        ("/edit 9 x", "turns 1 to 1"),
        ("/tools on nope", "no tool 'nope'"),
        ("/export x.pdf", ".md"),
        ("/resume nothing", "No saved chat"),
        ("@gone.png", "no image gone.png"),
    ],
)
def test_a_bad_line_names_its_cause_and_changes_nothing(line, cause):
    chat = Recorder(Puppet())
    chat("hi")
    before = chat.session.conversation
    with pytest.raises(InputError, match=cause):
        chat(line)
    assert chat.session.conversation == before


def test_a_failed_retry_keeps_the_old_answer():
    chat = Recorder(Puppet(["old"], ["new", TurnError("no")]))
    with pytest.raises(TurnError):
        chat("hi", "/retry")
    assert [turn.answer for turn in chat()] == ["old"]


def test_two_windows_on_one_chat_each_keep_their_turns():
    one = Recorder(Puppet())
    one("shared")
    two = Recorder(Puppet(), resume=one.session.conversation.id)
    one("left")
    two("right")
    one("left again")
    store = ChatStore()
    chats = [store.log(chat.id).load()[0] for chat in store.search()]
    assert sorted([turn.typed for turn in chat.turns] for chat in chats) == [
        ["shared", "left", "left again"],
        ["shared", "right"],
    ]
    assert "Another window" in two.warnings[0]


@pytest.mark.parametrize("more", [[], ["three"]])
def test_a_disk_that_refuses_is_reported_once_and_made_up_for(more):
    Path("chats").touch()  # Unlike a read-only folder, this stops root too.
    chat = Recorder(Puppet(), store=ChatStore(Path("chats")))
    chat("one", "two")
    assert len(chat.warnings) == 1 and "Can't save" in chat.warnings[0]
    Path("chats").unlink()
    chat(*more)
    chat.session.close()
    assert [listed.turns for listed in chat.session.store.search()] == [2 + len(more)]


def test_an_exported_scenario_replays_to_the_same_replies(engine):
    turns = Recorder(engine, defaults=SHORT)(
        "/system Be brief.", "Hi", "/regex [0-9]{2}", "A number?", "/export chat.json"
    )
    (scenario,) = load(Path("chat.json"))
    with Runner(engine) as runner:
        records = list(runner.play(scenario))
    assert [record.text for record in records] == [turn.answer for turn in turns]


def test_exports_hold_tool_rounds_and_images_and_overwrite_nothing():
    PIL.Image.new("RGB", (4, 4)).save("a.png")
    chat = Recorder(Puppet(), defaults=Setup(builtin_tools=True))
    name = chat.session.toolbox.active(chat.session.conversation.setup)[0].spec.name
    Recorder(Puppet([ToolCall(name, {}, "1")], ["Done."]), defaults=Setup(builtin_tools=True))(
        "@a.png Look.", "/export c.json", "/export c.md"
    )
    assert load(Path("c.json"))
    (turn,) = json.loads(Path("c.json").read_bytes())["turns"]
    assert turn["rounds"][0]["tool_calls"][0]["name"] == name
    assert f"![]({turn['images'][0]})" in Path("c.md").read_text(encoding="utf-8")
    with pytest.raises(InputError, match="exists already"):
        chat("x", "/export c.md")


def test_a_mention_attaches_a_file_and_other_at_signs_stay_text():
    Path("my notes.txt").write_text("ZORVIK", encoding="utf-16")
    message, missing = question_from("Ask @alice about @my notes.txt, `@my notes.txt` and @b.txt")
    assert message.content == (
        "File my notes.txt:\nZORVIK\n\nAsk @alice about my notes.txt, `@my notes.txt` and @b.txt"
    )
    assert missing == ["b.txt"]
    assert [one.name for one in mentions(r'@"C:\data\new pic.png"')] == [r"C:\data\new pic.png"]


@pytest.mark.parametrize(
    ("typed", "read"),
    [
        ("@a.png @a.png Which is red?", "Which is red?"),
        ("Which is red? @a.png @a.png", "Which is red?"),
        ("Compare @a.png with @a.png", "Compare a.png with a.png"),
    ],
)
def test_an_images_name_is_read_only_as_part_of_a_sentence(typed, read):
    PIL.Image.new("RGB", (4, 4)).save("a.png")
    message, _ = question_from(typed)
    assert (message.content, len(message.images)) == (read, 2)


def test_a_draft_with_an_image_is_marked_as_an_estimate(engine):
    PIL.Image.new("RGB", (4, 4)).save("a.png")
    Path("a.txt").write_text("Hi", encoding="utf-8")
    reader, file = DraftReader(), engine.info.tokenizer_file
    drafts = (reader.read(text, file, DARK) for text in ("@a.txt Hm?", "@a.png Hm?"))
    assert [draft.count.exact for draft in drafts] == [True, False]


def test_the_meter_counts_as_the_tokenizer_does_or_marks_an_estimate(engine):
    file = engine.info.tokenizer_file
    meter, oracle = TokenCounter(file), Tokenizer.from_file(str(file))
    for text in (
        "It's 2024,  12 o'clock\n\n  1.",
        "鰯 🦩 ñ",
        (ROOT / "LICENSE").read_text("utf-8"),
    ):
        assert str(meter.count(text)) == str(len(oracle.encode(text, add_special_tokens=False)))
    assert str(TokenCounter(Path("none.json")).count("12345678")) == "~2"


def test_markdown_looks_the_same_streamed_as_whole():
    pieces = [
        "# H",
        "1. a",
        "2. b",
        "- c",
        "  - d",
        "",
        "",
        "```py",
        "```",
        "> q",
        "|a|b|",
        "|-|-|",
    ]
    pieces += ["<div>x</div>", "---", "    code", "**bold** 東京 " * 5]
    chance = random.Random(6)
    for _ in range(40):
        source = "\n".join(chance.choices(pieces, k=10))
        streamed = MarkdownLines(30, DARK)
        for end in range(0, len(source), 3):
            streamed.of(source[:end])
        whole = MarkdownLines(30, DARK).of(source)
        assert [line.text for line in streamed.of(source)] == [line.text for line in whole], source
        assert max(line.cell_length for line in whole) <= 30


@pytest.mark.parametrize(
    "source", ["*" * 3000 + "ZORVIK" + "*" * 3000, ">" * 3000 + " ZORVIK", "<ZORVIK a=1>"]
)
def test_no_markdown_hides_text_or_overflows_the_stack(source):
    assert "ZORVIK" in "".join(line.text for line in MarkdownLines(30, DARK).of(source))


def test_plain_chat_survives_kill_resumes_warm_and_deletes_its_snapshots(engine):
    flags = ["chat", "-m", SMALL, "--set", "threads=1"]
    with subprocess.Popen(
        [sys.executable, "-m", "kvchat", *flags], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as first:
        first.stdin.write(b"/regex ok\nSay ok.\n/regex [a-z ]{3000}\nA long tale.\n")
        first.stdin.flush()
        assert [first.stdout.readline() for _ in range(3)][1].strip() == b"ok"
        first.stdout.read(1)
        first.kill()

    lines = "/regex ✓ 東京\r\nSay it.\r\n/nope\r\n"
    cp1252 = {"PYTHONIOENCODING": "cp1252"}
    done = kvchat(*flags, "--continue", stdin=lines.encode("utf-16"), env=cp1252)
    assert (done.returncode, done.stdout.splitlines()[1:]) == (2, ["✓ 東京"])
    assert "not answered: A long tale." in done.stderr and "held to a regex" in done.stderr
    store = ChatStore()
    chat, _ = store.log(store.latest()).load()
    assert [turn.answer for turn in chat.turns] == ["ok", "✓ 東京"]
    assert chat.turns[-1].figures.cache == "disk"
    assert disk.usage().files
    store.delete(chat.id)
    assert (disk.usage().files, store.search()) == (0, [])


def test_plain_chat_needs_no_readline_and_asks_before_a_tool_runs(monkeypatch, capsys):
    from kvchat_tui.plain import PlainFront

    answers = iter([r"C:\data\new pic.png", "/quit", "y", ""])
    monkeypatch.setitem(sys.modules, "readline", None)
    monkeypatch.setattr("builtins.input", lambda prompt: next(answers))
    with Path(os.devnull).open(encoding="utf-8") as nothing:
        monkeypatch.setattr(sys, "stdin", nothing)
        monkeypatch.setattr(nothing, "isatty", lambda: True)
        front, session = PlainFront(), Recorder(Puppet()).session
    session.front = front
    assert front.serve(session) == 0
    assert capsys.readouterr().out == "re: C:\\data\\new pic.png\n"
    assert [front.confirm("Run it?", "{}") for _ in range(2)] == [True, False]


@pytest.mark.parametrize("ending", ["/delete", "/new"])
def test_nothing_is_left_of_a_chat_whose_only_turn_was_undone(tiny, ending):
    with Engine(tiny(), precision="fp32") as engine:
        chat = Recorder(engine, defaults=SHORT)
        chat("My secret is ZORVIK.", "/undo", ending)
        assert engine.cache_state().memory_bytes == 0
    assert (disk.usage().files, ChatStore().search()) == (0, [])


def test_renaming_an_old_chat_does_not_make_it_the_last_one_used():
    chat = Recorder(Puppet())
    chat("old")
    old = chat.session.store.log(chat.session.conversation.id).path
    os.utime(old, (1e9, 1e9))
    chat("/new", "new")
    last = chat.session.conversation.id
    chat.session.rename(old.stem, "Renamed")
    chat(f"/resume {old.stem}", "/rename Again")
    assert ChatStore().latest() == last


def test_the_tools_flag_wins_over_a_saved_switch():
    puppet = Puppet()
    chat = Recorder(puppet)
    chat("/tools off", "a")
    Recorder(puppet, resume=chat.session.conversation.id, flags=Setup(builtin_tools=True))("b")
    assert [len(request.tools) for request in puppet.requests] == [0, 4]


def test_an_approval_shows_hidden_characters_as_escapes():
    chat = Recorder(Puppet())
    chat.confirm = lambda question, detail: chat.said.append(detail)
    chat.session._approve(ToolCall("f", {"to": "é\u202eb\U000e0041\u3164 c"}))
    assert r"é\u202eb\U000e0041\u3164 c" in chat.said[0]


def test_an_attachment_in_a_code_page_gets_a_note():
    Path("a.txt").write_text("café", encoding="cp1252")
    chat = Recorder(Puppet())
    chat("@a.txt")
    chat.session.close()
    assert "a.txt is not UTF-8, and was read as cp1252" in chat.warnings[0]


def test_a_chat_of_the_first_release_opens_whole_and_goes_on(tmp_path):
    store = ChatStore(shutil.copytree(ROOT / "tests/fixtures/0.1.0/chats", tmp_path / "chats"))
    Recorder(Puppet(["no"]), store=store, resume=store.find("Sums"))("More?")
    chat, faults = store.log(store.latest()).load()
    seen, summed, chosen, killed, new = chat.turns
    assert (faults, chat.setup.system, chat.setup.settings) == ([], "Be brief.", {"seed": 1})
    assert (seen.typed, seen.messages[1].reasoning) == ("@red.png What is this, Zoë?", "Hm.")
    assert seen.question.images[0].pixels().getpixel((0, 0)) == (255, 0, 0)
    assert (seen.figures.passes, seen.figures.cache_reason) == (3, "the rest is new")
    assert (summed.result_of(1, 0), summed.answer) == ("42", "It is 42.")
    assert chosen.output == chat.setup.output == new.output == OutputSpec("choice", ["yes", "no"])
    assert (killed.messages[1].tool_calls[0].arguments, killed.result_of(1, 0)) == (
        {"expression": "1+1"},
        "2",
    )


@pytest.mark.parametrize(
    "text",
    [
        "2*3*4 = 24",
        "SELECT COUNT(*), MAX(*) FROM t",
        "__init__.py and _x_",
        r"C:\Users\_me\*.txt or \\host",
        "src/**/*.py, *.md and *args, **kwargs",
        "table[i](x) &amp; a*(b)*c",
        "1) first",
    ],
)
def test_markdown_loses_no_character_of_sums_paths_and_code(text):
    assert [line.text for line in MarkdownLines(60, DARK).of(text)] == [text]


def test_markdown_still_has_emphasis_and_keeps_every_cell():
    source = "**Bold**, *it*.\n\n|Op|Does|\n|-|-|\n|`a || b`|or|\n|x|y|extra|"
    lines = [" ".join(line.text.split()) for line in MarkdownLines(60, DARK).of(source)]
    assert (lines[0], *lines[-2:]) == ("Bold, it.", "a || b or", "x y extra")


def test_a_long_code_block_is_drawn_only_where_it_grows():
    code = "```python\n" + "".join(f"x{n} = {n}\n" for n in range(600))
    drawn = MarkdownLines(40, DARK)
    before, after = drawn.of(code), drawn.of(code + "y = 1")
    assert [line.text.strip("▏ ") for line in after] == [*code.split("\n")[1:-1], "y = 1"]
    assert sum(old is new for old, new in zip(before, after, strict=False)) >= 560
