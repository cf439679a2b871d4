"""One web page for any number of runs. It has no script, and loads nothing."""

from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from kvchat.core.terminal import printable
from kvchat.scenario.expect import show
from kvchat.scenario.report.chart import HEIGHT, WIDTH, chart
from kvchat.scenario.report.compare import Run, line_up, summary
from kvchat.scenario.report.totals import count, duration, share


def page(runs: Sequence[Run]) -> str:
    templates = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"count": count, "duration": duration, "share": share, "show": show}
    scenarios = line_up(runs)
    rows = [row for group in scenarios.values() for row in group]
    charts = [
        chart("Time to first token, by turn", rows, "ttft_ms", duration),
        chart("Share of the prompt reused, by turn", rows, "reused_ratio", share, top=1),
    ]
    html = templates.get_template("page.html").render(
        runs=runs,
        summary=summary(runs),
        charts=filter(None, charts),
        scenarios=scenarios,
        turns=len(rows),
        failed=sum(not record.passed for run in runs for record in run.records),
        width=WIDTH,
        height=HEIGHT,
    )
    return printable(html)
