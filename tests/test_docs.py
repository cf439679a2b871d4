"""The manual's examples run, its links lead somewhere, and its references match the code."""

import json
import re
import shlex
import shutil
from dataclasses import fields

import PIL.Image
import pytest

import kvchat
from kvchat import Chat, Reply, Settings
from kvchat.chat.saved.schema import SavedFigures
from kvchat.core.options import EngineOptions
from kvchat.scenario.loader import load
from kvchat.scenario.record import Record
from kvchat_tui.config import Config
from support import ROOT, SMALL, kvchat as run, reference
from support.adapters import make_adaptable, matrices, save_adapter
from support.commands import invoke
from support.serving import serving

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
# These never end, need other programs, or take minutes. Their own tests run them, and here only
# their flags are checked.
ONLY_PARSED = re.compile(r"kvchat (serve|bench|run scenarios )|--remove")
MEANT_TO_FAIL = "--set cache=false"
PARTS = ["story", "moral"]
SCHEMA = {"properties": {key: {"type": "string"} for key in PARTS}, "required": PARTS}
FILES = {
    "hello.json": json.dumps({"model": SMALL, "settings": {"max_tokens": 8}, "turns": ["Hi"]}),
    "mail.txt": "Please send two lamps.",
    "order.json": json.dumps({"properties": {"count": {"type": "integer"}}, "required": ["count"]}),
    "story.json": json.dumps(SCHEMA),
    "sums.lark": 'start: /[0-9]/ "+" /[0-9]/',
    "shop.py": "def price(item: str) -> int:\n    return 3\n",
}


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)
    return [code for language, code in found if language in languages]


def commands(page):
    lines = [line for code in blocks(page, "sh") for line in code.replace("\\\n", "").splitlines()]
    lines += [line[2:] for code in blocks(page, "console") for line in re.findall(r"\$ .*", code)]
    return [line for line in lines if re.search(r"(^|\| )kvchat ", line)]


def pages_with(find):
    return pytest.mark.parametrize("page", list(filter(find, PAGES)), ids=lambda page: page.name)


@pytest.fixture
def desk(page, tmp_path, monkeypatch):
    """A working folder with the files that the examples name."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "scenarios", "scenarios")
    shutil.copy(ROOT / "tests" / "chat" / "mcp_example.py", "notes_server.py")
    for name in ("warm.jsonl", "cold.jsonl"):
        shutil.copy(ROOT / "tests" / "fixtures" / "0.1.0" / "results.jsonl", name)
    PIL.Image.new("RGB", (64, 64), "red").save("photo.jpg")
    shown = re.findall(r"as `(\w+\.json)`.*?```json\n(.*?)```", page.read_text("utf-8"), re.S)
    for name, text in [*FILES.items(), *shown]:
        (tmp_path / name).write_text(text, encoding="utf-8")
    return tmp_path


@pages_with(lambda page: blocks(page, "python"))
def test_the_python_examples_run(page, desk, tiny, engine):
    namespace = {"__name__": "example"}
    for example in blocks(page, "python"):
        if "my-lora-model" in example:
            make_adaptable(tiny(), desk / "my-lora-model")
            (desk / "tuned").mkdir()
            save_adapter(desk / "tuned" / "poet.onnx_adapter", matrices(2))
        quick = re.sub(r"HuggingFaceTB/SmolLM2-[\w.]+-Instruct", SMALL, example)
        quick = quick.replace('"python"', "__import__('sys').executable")
        with serving(engine, settings=Settings(max_tokens=8)) as url:
            quick = quick.replace("http://127.0.0.1:8000/v1", url)
            exec(compile(quick, page.name, "exec"), namespace)


@pages_with(commands)
def test_the_commands_run(page, desk, engine):
    with serving(engine) as url:
        for line in commands(page):
            line = re.sub(r"http://localhost:\d+(/v1)?", url, line).replace("my-model", SMALL)
            stdin, words = redirected(shlex.split(line, comments=True))
            if ONLY_PARSED.search(line):
                assert invoke(*words, "--help").exit_code == 0, line
                continue
            if words[0] in ("chat", "ask") and not {"-m", "-i", "--endpoint"} & set(words):
                words += ["-m", SMALL]
            if words[0] in ("chat", "ask", "model-chat") and "--max-tokens" not in words:
                words += ["--max-tokens", "40"]
            done = run(*words, stdin=stdin, cwd=desk)
            assert done.returncode == (MEANT_TO_FAIL in line), f"{line}\n{done.stdout}{done.stderr}"


def redirected(words):
    """What a command line gives kvchat on stdin, and kvchat's own arguments."""
    stdin = words[1].replace(r"\n", "\n") if words[0] == "printf" else ""
    words = words[words.index("kvchat") + 1 :]
    if words[0] in ("chat", "model-chat"):
        stdin = stdin or "Hello.\n"
    if "<" in words:
        stdin, words = FILES[words[words.index("<") + 1]], words[: words.index("<")]
    return stdin, words


@pages_with(lambda page: blocks(page, "json"))
def test_the_json_examples_are_read(page, desk):
    for example in blocks(page, "json"):
        value, path = json.loads(example), desk / "example.json"
        path.write_text(json.dumps({"turns": [value]} if "user" in value else value), "utf-8")
        if "theme" in value:
            assert Config.load(path).theme == value["theme"]
        elif "properties" in value:
            assert kvchat.JsonSchema(value).complete
        else:
            assert load(path)[0].steps


@pages_with(bool)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_generated_pages_are_up_to_date():
    for path, text in reference.generated().items():
        assert path.read_text("utf-8") == text, "Run tests/support/reference.py"


def named_in(*pages):
    text = "".join((ROOT / "docs" / page).read_text("utf-8") for page in pages)
    return {word for code in re.findall(r"`([^`\n]+)`", text) for word in re.findall(r"\w+", code)}


def test_the_python_page_describes_the_whole_api():
    names = {*kvchat.__all__, *Settings.model_fields}
    names |= {field.name for field in fields(EngineOptions)}
    names |= {name for name in vars(Chat) if name[0] != "_"} - {"pending", "recover"}
    assert names - named_in("python.md") == set()


def test_each_figure_of_a_reply_is_described_and_stored():
    figures = {field.name for field in fields(Reply)}
    assert figures | set(Record.model_fields) - {"fatal"} <= named_in("python.md", "reports.md")
    assert figures - set(Record.model_fields) == {"explanation", "call_refused"}
    content = {"text", "reasoning", "value", "tool_calls", "prompt_ids", "completion_ids"}
    assert figures - content == set(SavedFigures.model_fields)


def test_the_architecture_names_real_files_and_every_folder():
    package, text = (
        ROOT / "engine" / "kvchat",
        (ROOT / "docs" / "architecture.md").read_text("utf-8"),
    )
    paths = set(re.findall(r"`(\w+/[\w/]+\.py)`", text))
    assert {path for path in paths if not (package / path).exists()} == set()
    assert all(f"`{path.parent.name}/`" in text for path in package.glob("*/__init__.py"))
