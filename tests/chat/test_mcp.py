import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from threading import Event, Thread

import psutil
import pytest

from kvchat import Chat, InputError, McpServers, SetupError
from support.serving import eventually

EXAMPLE = str(Path(__file__).with_name("mcp_example.py"))
STDIO = {"command": sys.executable, "args": [EXAMPLE]}


def call(servers, tool, /, **arguments):
    return next(one for one in servers.tools if one.spec.name == tool).call(arguments, Event())


@contextmanager
def listening(kind):
    with subprocess.Popen([sys.executable, EXAMPLE, kind], stdout=subprocess.PIPE) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


@pytest.fixture(scope="module")
def servers():
    env = {"GIVEN": "${KVCHAT_TEST_SHARED}", "PORT": 80, "MODE": "${KVCHAT_TEST_UNSET:-quick}"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVCHAT_TEST_SHARED", "shared")
        patch.setenv("KVCHAT_TEST_SECRET", "secret")
        with McpServers({"example": STDIO | {"env": env}}) as started:
            yield started


def test_a_servers_tools_come_with_their_schemas_and_need_approval(servers):
    add = servers.tools[0].spec
    assert (add.name, add.description) == ("add", "Add two numbers.")
    assert add.parameters["required"] == ["a", "b"]
    assert all(tool.needs_approval for tool in servers.tools)


@pytest.mark.parametrize(
    ("approve", "result"),
    [(lambda call: True, "42"), (None, "Error: the user did not approve this call.")],
)
def test_a_chat_runs_a_call_only_once_it_is_approved(servers, scripted, approve, result):
    engine = scripted('<tool_call>[{"name": "add", "arguments": {"a": 2, "b": 40}}]</tool_call>')
    reply = Chat(engine, tools=servers.tools[:1], approve=approve).ask("Add them.")
    assert [made.result for made in reply.tool_calls] == [result]


def test_a_server_sees_only_the_variables_that_it_is_given(servers):
    names = ("GIVEN", "PORT", "MODE", "KVCHAT_TEST_SECRET")
    seen = [call(servers, "variable", name=name) for name in names]
    assert seen == ["shared", "80", "quick", "unset"]


def test_a_tools_failure_and_its_pictures_become_text(servers):
    assert re.fullmatch(r"Error: .*out of stock", call(servers, "refuse"))
    assert call(servers, "picture") == "[image left out]"


def test_a_tool_with_an_unusable_schema_is_left_out_with_the_reason(servers):
    assert "unusable" not in [tool.spec.name for tool in servers.tools]
    (note,) = servers.skipped
    assert "'example'" in note and "'unusable'" in note and "schema is wrong" in note


def test_nothing_that_a_server_prints_reaches_the_terminal():
    program = f"""
from threading import Event, Thread
from kvchat import McpServers
with McpServers({{"example": {STDIO!r}}}) as servers:
    print(servers.tools[0].call({{"a": 1, "b": 2}}, Event()))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert (done.stdout.strip(), done.stderr) == (b"3", b"")


def test_clashing_names_are_told_apart_and_one_death_spares_the_other_server():
    with McpServers({"mcpServers": {"left one": STDIO, "right": STDIO}}) as servers:
        survivor = int(call(servers, "right_pid"))
        assert int(call(servers, "left_one_pid")) != survivor
        assert re.search(r"'left one' failed.*disk on fire", call(servers, "left_one_die"))
        assert "MCP server 'left one'" in call(servers, "left_one_add", a=1, b=2)
        assert call(servers, "right_add", a=1, b=2) == "3"
    assert not psutil.pid_exists(survivor)
    assert "has stopped" in call(servers, "right_add", a=1, b=2)


@pytest.mark.parametrize(("kind", "path"), [("http", "/mcp"), ("sse", "/sse")])
def test_a_server_is_reached_over_http_with_its_headers(kind, path):
    with listening(kind) as url:
        config = {"web": {"type": kind, "url": url + path, "headers": {"X-Team": "blue"}}}
        with McpServers(config, reserved=["add"], call_timeout=1) as servers:
            assert call(servers, "web_add", a=2, b=3) == "5"
            assert call(servers, "hang").startswith("Error:")
            assert call(servers, "header", name="x-team") == "blue"
            assert call(servers, "die").startswith("Error:")
            assert call(servers, "web_add", a=2, b=3).startswith("Error:")


@pytest.mark.parametrize(
    ("entry", "fault"),
    [
        ({"command": "kvchat-no-such-program"}, "didn't start"),
        ({"command": sys.executable, "args": ["-c", "exit('no token')"]}, "last said: no token"),
        ({"command": "${KVCHAT_TEST_UNSET}"}, "KVCHAT_TEST_UNSET is not set"),
    ],
)
def test_a_server_that_cant_start_is_named_with_the_cause(entry, fault):
    with pytest.raises(SetupError, match=f"'broken'.*{fault}"), McpServers({"broken": entry}):
        pass


def test_a_server_that_never_answers_is_given_up_and_ended():
    before = set(psutil.Process().children())
    mute = {"command": sys.executable, "args": ["-c", "import sys; sys.stdin.read()"]}
    with pytest.raises(SetupError, match="no answer"), McpServers({"a": mute}, start_timeout=0.3):
        pass
    assert set(psutil.Process().children()) <= before


def test_nothing_starts_before_entering_nor_if_it_is_disabled(tmp_path):
    marker = {"command": sys.executable, "args": ["-c", "open('ran', 'w')"], "cwd": str(tmp_path)}
    McpServers({"marker": marker}).close()
    with McpServers({"marker": marker | {"disabled": True}}) as servers:
        assert servers.tools == []
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("config", "fault"),
    [
        ([], "mcpServers must be an object"),
        ({"a": "npx"}, "mcpServers.a: This should be an object"),
        ({"a": {"comand": "x"}}, "mcpServers.a needs either a command or a url"),
        ({"a": {"command": "x", "args": "-y"}}, "mcpServers.a.args: This should be a list"),
        ({"a": {"command": "x", "type": "sse"}}, "wrong type"),
        ({"a": {"url": "example.invalid"}}, "must begin with http"),
    ],
)
def test_a_bad_configuration_is_refused_with_its_place(config, fault):
    with pytest.raises(InputError, match=fault):
        McpServers(config)


def test_a_missing_sdk_says_what_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, "kvchat.tools.mcp.connection", raising=False)
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(SetupError, match=r"install.*mcp"), McpServers({"example": STDIO}):
        pass


@pytest.mark.parametrize("how", ["cancel", "time-out"])
def test_a_call_that_is_given_up_tells_the_server_and_admits_what_is_unknown(
    servers, tmp_path, how
):
    receipt, cancel = tmp_path / "receipt", Event()
    pay = next(tool for tool in servers.tools if tool.spec.name == "pay")
    if how == "cancel":
        Thread(target=lambda: (eventually(receipt.exists), cancel.set())).start()
    else:
        pay = replace(pay, timeout=2)
    assert "whether it took effect is unknown" in pay.call({"receipt": str(receipt)}, cancel)
    eventually(lambda: receipt.read_text(encoding="utf-8") == "told to stop")
