"""JUnit XML: a suite for each scenario, and a case for each turn."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from xml.etree import ElementTree

from kvchat.core.terminal import printable
from kvchat.scenario.record import Record
from kvchat.scenario.script import Scenario

_NOT_XML = {0xFFFE: "\ufffd", 0xFFFF: "\ufffd"}


def junit(
    scenarios: Sequence[Scenario], records: Sequence[Record], stopped: Mapping[str, str]
) -> str:
    """`stopped` says why a scenario ended early. A turn that never ran is an error, not a pass."""
    played = defaultdict(list)
    for record in records:
        played[record.scenario].append(record)
    root = ElementTree.Element("testsuites", name="kvchat")
    for scenario in scenarios:
        suite = _add(root, "testsuite", name=scenario.name, file=scenario.path)
        for record in played[scenario.name]:
            _add_case(suite, record)
        why = stopped.get(scenario.name, "The run was interrupted.")
        for turn in scenario.turns[len(played[scenario.name]) :]:
            case = _add(suite, "testcase", classname=scenario.name, name=turn.label, time=0)
            _add(case, "error", message=f"Not run: {why}")
        _count(suite)
    _count(root)
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return document.decode()


def _add_case(suite: ElementTree.Element, record: Record) -> None:
    seconds = f"{(record.total_ms or 0) / 1000:.3f}"
    case = _add(suite, "testcase", classname=record.scenario, name=record.turn, time=seconds)
    if record.notes:
        properties = _add(case, "properties")
        for note in record.notes:
            _add(properties, "property", name="note", value=note)
    if problems := record.problems:
        kind = "error" if record.error else "failure"
        _add(case, kind, "\n".join(problems), message=problems[0])
    _add(case, "system-out", record.text)
    if record.notes:
        _add(case, "system-err", "\n".join(record.notes))


def _count(element: ElementTree.Element) -> None:
    for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
        element.set(attribute, str(len(element.findall(f".//{tag}"))))
    seconds = sum(float(case.attrib["time"]) for case in element.iter("testcase"))
    element.set("time", f"{seconds:.3f}")


def _add(
    parent: ElementTree.Element, tag: str, text: str = "", **attributes: object
) -> ElementTree.Element:
    legal = {name: _legal(value) for name, value in attributes.items()}
    element = ElementTree.SubElement(parent, tag, legal)
    element.text = _legal(text)
    return element


def _legal(text: object) -> str:
    """XML can't hold control characters, even escaped."""
    return printable(str(text)).translate(_NOT_XML)
