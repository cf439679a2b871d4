import json
import subprocess
import sys
from contextlib import chdir

import pytest

from kvchat import InputError
from kvchat.cache import disk
from kvchat.prompt.vocabulary import Vocabulary
from support import SMALL, kvchat
from support.commands import invoke
from support.snapshots import stored_text

SCHEMA = {"type": "object", "properties": {"sender": {"type": "string"}}, "required": ["sender"]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_pipe_gets_nothing_but_the_value(tmp_path, encoding):
    (schema := tmp_path / "s.json").write_text(json.dumps(SCHEMA), encoding=encoding)
    mail = "From: Zoë\r\n\r\nSee you on Monday.\r\n".encode(encoding)
    done = kvchat("ask", "-m", SMALL, "--schema", schema, "--show-prompt", "-v", stdin=mail)
    assert done.returncode == 0
    assert json.loads(done.stdout)["sender"]
    assert "user\nFrom: Zoë\n\nSee you on Monday.\n\n" in done.stderr


def test_a_windows_code_page_loses_no_character(tiny):
    done = kvchat(
        "ask", "Go", "-m", tiny(), "--choice", "✓ 東京", env={"PYTHONIOENCODING": "cp1252"}
    )
    assert done.stdout == "✓ 東京\n"


def test_a_failed_turn_prints_nothing_and_exits_with_1(tiny):
    done = kvchat("ask", "Go", "-m", tiny(), "--regex", "[a-z]{500}", "--max-tokens", 3)
    assert (done.returncode, done.stdout) == (1, "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Hi", "--regex", "[a-"], "unclosed character class"),
        (["Hi", "--schema", "missing.json"], "missing.json"),
        (["Hi", "--regex", "a", "--choice", "b"], "only one"),
        (["Hi", "--schema", "empty"], "empty is empty"),
        (["Hi", "--grammar", "empty"], "empty is empty"),
        (["Hi", "-f", "empty"], "empty is empty"),
        ([], "nothing to answer"),
    ],
)
def test_bad_input_is_refused_before_any_model_is_looked_for(arguments, message, tmp_path):
    (tmp_path / "empty").write_bytes(b"\xef\xbb\xbf\r\n")
    with chdir(tmp_path), pytest.raises(InputError, match=message):
        invoke("ask", "-m", "no such model", *arguments)


def test_a_closed_pipe_is_no_traceback(tiny):
    command = [sys.executable, "-m", "kvchat", "ask", "Go", "-m", str(tiny())]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    with subprocess.Popen(command, **pipes) as process:
        assert process.stdout.read(1)
        process.stdout.close()
        assert b"Traceback" not in process.stderr.read()


def test_raw_applies_no_template_and_stops_at_the_length():
    done = invoke("ask", "1, 2, 3, 4,", "--raw", "-l", 20, "-m", SMALL, "-v")
    assert done.stdout == " 5, 6, 7,\n"
    assert "11 prompt tokens (0 reused), 9 generated" in done.stderr


def test_typed_and_piped_text_stays_off_the_disk_but_an_attached_file_is_kept(tiny, tmp_path):
    asking = ("ask", "-m", tiny(), "--max-tokens", 1, "-v")
    kvchat(*asking, "ZORVIK", stdin="secret " * 99)
    assert not disk.usage().files

    (file := tmp_path / "notes.txt").write_text("public " * 99, encoding="utf-8")
    kvchat(*asking, "-f", file, "ZORVIK")
    assert "(0 reused)" not in kvchat(*asking, "-f", file, "Another question.").stderr
    stored = stored_text(Vocabulary(tiny() / "tokenizer.json", ""))
    assert "public" in stored and "ZOR" not in stored


def test_input_in_a_code_page_gets_a_note_and_can_be_named(tiny):
    asking = ("ask", "-m", tiny(), "--max-tokens", 1, "--show-prompt")
    data = "Größe".encode("cp850")
    assert (
        "note: The input is not UTF-8, and was read as cp1252" in kvchat(*asking, stdin=data).stderr
    )
    assert "Größe" in kvchat(*asking, "--encoding", "cp850", stdin=data).stderr
