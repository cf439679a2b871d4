import re
from dataclasses import fields

import pytest

from kvchat import Settings
from kvchat.core.options import EngineOptions
from support import ROOT, SMALL

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for example in examples(page):
        quick = re.sub(r"HuggingFaceTB/SmolLM2-[\w.]+-Instruct", SMALL, example)
        exec(compile(quick, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_setting_and_option_is_documented():
    text = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")
    names = [*Settings.model_fields, *(field.name for field in fields(EngineOptions))]
    assert [name for name in names if f"`{name}`" not in text] == []
