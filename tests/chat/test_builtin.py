import os
import re
from threading import Event

import pytest

from kvchat import InputError, builtin_tools


@pytest.fixture
def root(tmp_path):
    folder = tmp_path / "work"
    (folder / "notes").mkdir(parents=True)
    (folder / "notes" / "trip.txt").write_text("Pack.\r\nFly to Tromsø.\r\n", "utf-16", newline="")
    (folder / "todo.txt").write_text("Book the flight.\n", "utf-8")
    (folder / ".env").write_text("SECRET=1", "utf-8")
    (tmp_path / "work-private").mkdir()
    (tmp_path / "work-private" / "key.txt").write_text("SECRET=2", "utf-8")
    return folder


@pytest.fixture
def call(root):
    tools = {tool.spec.name: tool for tool in builtin_tools(root)}
    return lambda name, **arguments: tools[name].call(arguments, Event())


def link(path, target):
    try:
        path.symlink_to(target, target.is_dir())
    except OSError:
        pytest.skip("This account may not make links.")


def test_files_are_listed_read_and_searched(call, root):
    assert call("list_folder") == "notes/\ntodo.txt"
    assert call("read_file", path="notes/trip.txt") == "Pack.\nFly to Tromsø."
    assert call("read_file", path=str(root / "todo.txt")) == "Book the flight."
    assert call("search_files", text="FL") == (
        "todo.txt:1: Book the flight.\nnotes/trip.txt:2: Fly to Tromsø."
    )
    assert call("search_files", text="fl", path="todo.txt") == "todo.txt:1: Book the flight."


@pytest.mark.parametrize("path", ["../work-private/key.txt", "notes/../..", "../absent", ".env"])
def test_no_path_leaves_the_folder_or_reaches_a_hidden_file(call, root, path):
    for spelling in (path, str(root / path)):
        for tool, more in (("read_file", {}), ("list_folder", {}), ("search_files", {"text": "S"})):
            assert "outside the working folder" in call(tool, path=spelling, **more)


def test_links_are_followed_only_inside_the_folder(call, root):
    link(root / "out", root.parent / "work-private")
    link(root / "key.txt", root.parent / "work-private" / "key.txt")
    link(root / "plain.txt", root / ".env")
    link(root / "notes" / "loop", root)
    link(root / "same.txt", root / "todo.txt")
    for path in ("out/key.txt", "key.txt", "plain.txt"):
        assert "outside the working folder" in call("read_file", path=path)
    assert call("search_files", text="secret").startswith(
        "No line that was searched contains that.\n[skipped: "
    )
    assert call("list_folder") == "notes/\nsame.txt\ntodo.txt"
    assert call("read_file", path="same.txt") == "Book the flight."


def test_a_long_file_is_read_in_pages_that_miss_nothing(call, root):
    lines = [f"line {number}" for number in range(3000)]
    (root / "long.txt").write_text("\n".join(lines), "utf-8")
    read = call("read_file", path="long.txt").split("\n")
    while more := re.match(r"\[clipped: go on with first_line=(\d+)", read[-1]):
        read[-1:] = call("read_file", path="long.txt", first_line=int(more[1])).split("\n")
    assert read == lines
    assert call("search_files", text="line").split("\n")[50].startswith("[clipped")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="Needs named pipes in the file system.")
def test_a_pipe_is_never_opened(call, root):
    os.mkfifo(root / "pipe")
    assert "not a file" in call("read_file", path="pipe")
    assert call("search_files", text="zebra").startswith(
        "No line that was searched contains that.\n[skipped: "
    )


def test_a_missing_root_is_refused(tmp_path):
    with pytest.raises(InputError, match="not a folder"):
        builtin_tools(tmp_path / "absent")


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("17 * 23", "391"),
        (" 0.1 + 0.2", "0.3"),
        ("2 * 3^2 - 1", "17"),
        ("2**100", "1267650600228229401496703205376"),
        ("-7 // 2 + 10 % 4", "-2"),
        ("round(sqrt(2) × pi, 2)", "4.44"),
        ("factorial(5) / max(1, 8)", "15"),
        ("round(5, -10**900)", "0"),
    ],
)
def test_the_calculator_is_right(call, expression, result):
    assert call("calculate", expression=expression) == result


@pytest.mark.parametrize(
    ("expression", "fault"),
    [
        ("9**9**9**9", "too large"),
        ("pow(10**999, 999)", "too large"),
        ("10**999 * 10**999", "too large"),
        ("factorial(10**9)", "too large"),
        ("1e308 * 10", "too large"),
        ("1/0", "no value"),
        ("(-8) ** 0.5", "no value"),
        ("1 << 10**9", "Only numbers"),
        ("'a' * 10**9", "Only numbers"),
        ("1,000 * 2", "Only numbers"),
        ("(1).real", "Only numbers"),
        ("open(1)", "no function 'open'"),
        ("(" * 400 + "1" + ")" * 400, "not an arithmetic expression"),
        ("1+" * 600 + "1", "at most 1,000 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_the_calculator_refuses_what_is_huge_or_not_arithmetic(call, expression, fault):
    assert fault in call("calculate", expression=expression)


def test_a_search_names_the_files_that_it_skipped(call, root):
    (root / "huge.log").write_text("x" * 5_000_000 + "needle", encoding="utf-8")
    (root / "data.bin").write_bytes(b"\0\1\2needle\xff")
    (root / "node_modules").mkdir()
    answer = call("search_files", text="needle")
    assert all(name in answer for name in ("huge.log (over", "data.bin (not text", "node_modules/"))
    assert "No line contains" not in answer
