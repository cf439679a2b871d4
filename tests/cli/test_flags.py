"""What holds for every command alike."""

import re
import shlex
import subprocess
import sys

import pytest
from typer.main import get_command

from kvchat import InputError
from kvchat.cli.app import app
from kvchat.cli.choices import choose
from kvchat.core.errors import missing_extra
from kvchat.core.options import EngineOptions
from kvchat.core.settings import Settings
from support import kvchat
from support.commands import invoke

COMMANDS = get_command(app).commands


def test_help_loads_no_heavy_library():
    done = kvchat("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "model-chat" in done.stdout
    assert not [name for name in ("numpy", "pydantic", "textual") if name in done.stderr]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_that_parses_and_needs_no_checkout(name):
    (example,) = re.findall(f"Example: kvchat {name} (.*)", invoke(name, "--help").stdout)
    COMMANDS[name].make_context(name, shlex.split(example))
    assert "scenarios/" not in example


@pytest.mark.parametrize(
    "name", ["ask", "bench", "bench-vision", "chat", "model-chat", "run", "serve"]
)
def test_the_commands_that_write_replies_share_their_flags(name):
    known = {flag for parameter in COMMANDS[name].params for flag in parameter.opts}
    assert {"-m", "--max-tokens", "--window", "--set", "--precision", "--recipe", "-e"} <= known


@pytest.mark.parametrize("spelling", ["--max-tokens", "--max_tokens"])
@pytest.mark.parametrize("name", ["ask", "bench", "chat", "model-chat", "serve"])
def test_a_flag_is_checked_as_its_setting_is_in_either_spelling(name, spelling):
    with pytest.raises(InputError, match="Setting max_tokens=0"):
        invoke(name, "-m", "./gone", spelling, 0)


def test_pull_takes_its_model_either_way(tiny):
    assert invoke("pull", "-m", tiny()).stdout == invoke("pull", tiny()).stdout != ""


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ("temprature=1", "Did you mean 'temperature'"),
        ("treads=1", "Did you mean 'threads'"),
        ("temprature=", "Did you mean 'temperature'"),
        ("max_tokens=true", "should be a number"),
        ("temperature=False", "should be a number"),
        ("precision=int3", "no precision 'int3'"),
        ("provider=0", "no provider '0'"),
        ("draft_model=false", "a name or a path"),
        ("memory_cache=1GB", "number of bytes"),
        (f"cache_folder={__file__}", "is a file"),
        (f"cache_folder={__file__}/below", "is a file"),
    ],
)
def test_a_bad_pair_is_refused(pair, message):
    with pytest.raises(InputError, match=message):
        choose([pair])


def test_an_empty_value_resets_a_flag_a_pair_and_what_a_file_says():
    pairs = ["cache=false", "cache=", "max_tokens=", "precision=", "thinking=true"]
    choices = choose(pairs, max_tokens=5, precision="int4")
    assert (choices.settings, choices.options) == ({"thinking": True}, {})
    assert choices.overrides({"max_tokens": 9}) == {
        "max_tokens": 9,
        "cache": True,
        "thinking": True,
    }


def test_an_option_that_a_server_ignores_is_pointed_out(capsys):
    choose(["seed=1"], endpoint="http://server.invalid", precision="int4")
    assert "no effect: precision." in capsys.readouterr().err


@pytest.mark.parametrize(("name", "amds"), [("ask", "--max_length"), ("model-chat", "-mpt")])
def test_too_large_a_window_is_refused_but_amds_length_is_lowered_with_a_note(tiny, name, amds):
    def run(*flags):
        return invoke(name, "-m", tiny(), "--max-tokens", 1, *flags, stdin="Hi\n")

    for flags in (["--window", 10**6], ["--set", f"window={10**6}"]):
        with pytest.raises(InputError, match="window is at most"):
            run(*flags)
    assert "note: the window is" in run(amds, 10**6).stderr


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
def test_closed_streams_are_no_traceback_and_no_note_moves_to_stdout():
    def run(rest):
        line = f"{shlex.quote(sys.executable)} -m kvchat {rest}"
        return subprocess.run(line, shell=True, capture_output=True, text=True)

    assert run("report gone >&- <&-").stderr.startswith("error: Can't read gone")
    assert run("pull a -m b 2>&-").stdout == ""


def test_a_missing_extra_names_its_packages():
    assert re.search(r'pip install "fastapi\S+" "uvicorn\S+"$', str(missing_extra("server", "It")))


@pytest.mark.parametrize("name", COMMANDS)
def test_help_names_each_value_in_words(name):
    options = invoke(name, "--help").stdout.partition("Options:")[2]
    assert "--help" in options
    assert not re.findall(r"<[a-z ]+>", options)


@pytest.mark.parametrize("name", ["temperature", "top_p", "threads"])
def test_a_setting_written_as_a_flag_is_pointed_to_set(name):
    flag = "--" + name.replace("_", "-")
    with pytest.raises(InputError, match=f"--set {name}="):
        invoke("ask", flag, 1)
    assert "No such option" in invoke("models", flag, 1).stderr


def test_a_flag_that_lacks_its_value_is_not_pointed_to_set():
    assert "requires an argument" in invoke("ask", "--max-tokens").stderr


def test_an_engine_option_among_settings_is_called_what_it_is():
    with pytest.raises(InputError, match="precision is an engine option"):
        Settings().updated(precision="int4")


@pytest.mark.parametrize(("sets", "loaded"), [([], "int4"), (["--set", "precision="], "int8")])
def test_an_empty_value_undoes_the_configs_precision(sets, loaded, tmp_path, monkeypatch):
    def refuse(model, on_progress, **options):
        raise InputError(f"Asked for {EngineOptions.of(options).precision}.")

    monkeypatch.setattr("kvchat.Worker", refuse)
    (config := tmp_path / "config.json").write_text('{"precision": "int4"}', encoding="utf-8")
    with pytest.raises(InputError, match=f"Asked for {loaded}"):
        invoke("chat", "--config", config, *sets)
