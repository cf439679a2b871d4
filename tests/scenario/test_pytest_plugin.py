import os
import subprocess
import sys

PLUGIN = "kvchat.pytest_plugin.plugin"


def pytest_in(folder, *arguments):
    """With no other plugin of the environment's, since they are slow to load."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", PLUGIN, *map(str, arguments)]
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONIOENCODING": "utf-8"}
    return subprocess.run(
        command, cwd=folder, env=env, capture_output=True, encoding="utf-8"
    ).stdout


def test_scenarios_are_tests_and_spread_over_workers(write, tiny, tmp_path):
    failing = {"name": "bad", "turns": [{"id": "x", "user": "a", "expect": {"cache": "disk"}}]}
    write([{"turns": ["a"]}, {"turns": ["b"]}, failing], "scenarios/suite.json")
    options = [f"--kvchat-model={tiny()}", "--kvchat-set=max_tokens=2", "--kvchat-verify"]
    shown = pytest_in(tmp_path, "-p", "xdist.plugin", "-n", 2, *options)
    assert "1 failed, 2 passed" in shown
    assert 'turn x: cache: expected "disk", saw "cold"' in shown


def test_only_files_that_are_meant_for_kvchat_are_collected(write, tmp_path):
    write({"turns": ["a"]}, "tests/scenarios/deep/one.json")
    write([{"prompt": "a"}], "tests/two.scenario.json")
    write('{"turns": ["a",]}', "tests/scenarios/broken.json")
    write({"turns": ["left", "right"]}, "tests/fixtures/maze.json")
    write({"turns": [{"player": 1}]}, "tests/scenarios/game.json")
    write({"messages": [{"role": "user", "content": "a"}]}, "request.json")
    write("// not JSON", "tsconfig.json")
    shown = pytest_in(tmp_path, "--collect-only")
    assert "2 tests collected, 1 error" in shown
    assert all(words in shown for words in ("one.json::one", "::two", "broken.json, line 1"))
    assert "1 test collected" in pytest_in(tmp_path, "--collect-only", "request.json")


def test_the_plugin_imports_nothing_heavy():
    heavy = "{'numpy', 'pydantic', 'typer', 'onnxruntime_genai'}"
    check = f"import sys, {PLUGIN}; sys.exit(len({heavy} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
