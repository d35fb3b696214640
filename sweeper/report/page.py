"""The pages: each is one file, which needs no network."""

import shlex
from importlib import resources

from jinja2 import Environment, PackageLoader, StrictUndefined

from sweeper.records.comparison import Comparison
from sweeper.records.report import Report
from sweeper.report import charts, wording


def of_report(report: Report) -> str:
    return _render("report.html", report=report)


def of_comparison(comparison: Comparison) -> str:
    return _render("comparison.html", comparison=comparison)


def _render(template: str, **values: object) -> str:
    loader = PackageLoader("sweeper.report")
    jinja = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    jinja.filters["command"] = shlex.join
    plotly = resources.files("plotly").joinpath("package_data/plotly.min.js").read_text(encoding="utf-8")
    return jinja.get_template(template).render(plotly=plotly, charts=charts, wording=wording, **values)
