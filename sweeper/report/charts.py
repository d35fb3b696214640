"""The HTML charts, as plain Plotly dictionaries: Plotly's Python classes take seconds to validate them."""

import math
from html import escape
from typing import Any

from sweeper.records import CellReport, WorkloadReport
from sweeper.records.report import WorkloadChange
from sweeper.report import wording

Figure = dict[str, Any]

GREEN, BLUE, RED, GREY = "#1a7f37", "#3b6fb6", "#cf222e", "#6e7781"
MARKERS = {
    "winner": {"color": GREEN, "symbol": "star", "size": 20},
    "baseline": {"color": GREY, "symbol": "square", "size": 11},
    "equivalent": {"color": BLUE, "size": 10},
    "different": {"color": RED, "symbol": "x", "size": 10},
    "provisional": {"color": BLUE, "symbol": "circle-open", "size": 10},
    "unchecked": {"color": GREY, "symbol": "circle-open", "size": 10},
}
MOST_DECADE_TICKS = 10
MOST_STEP_TICKS = 12
FARTHEST_LIMIT = 4  # times the largest peak; past it, a linear axis would squeeze every cell into its corner


def speed_against_memory(workload: WorkloadReport) -> Figure:
    groups: dict[str, list[CellReport]] = {}
    timed = [row for row in workload.cells if row.tokens_per_s and row.peak_memory_gb]
    for row in timed:
        groups.setdefault(_kind(row, workload), []).append(row)
    traces = [
        {
            "name": wording.winners_word(workload) if kind == "winner" else kind,
            "mode": "markers+text",
            "marker": MARKERS[kind],
            "x": [row.peak_memory_gb for row in rows],
            "y": [row.tokens_per_s for row in rows],
            "text": [_text(row.name or "") for row in rows],
            "textposition": "top center",
            "hovertext": [_text(row.label) for row in rows],
            "hovertemplate": "%{hovertext}<br>%{y:,.0f} per second, %{x:.3g} GB<extra></extra>",
            "cliponaxis": False,
        }
        for kind, rows in groups.items()
    ]
    layout = _layout("peak memory (GB)", _text(f"{workload.unit}/s"))
    layout["yaxis"] |= {"rangemode": "tozero", "tickformat": ",.6~r"}
    limit = workload.memory_limit_gb
    if limit and timed:
        peaks = [row.peak_memory_gb or 0 for row in timed]
        line = {"color": RED, "dash": "dash", "width": 1.5}
        vertical = {"type": "line", "x0": limit, "x1": limit, "y0": 0, "y1": 1, "yref": "paper", "line": line}
        layout["shapes"] = [vertical | {"name": f"limit, {limit:.3g} GB", "showlegend": True}]
        layout["xaxis"]["range"] = [0, 1.08 * max(limit, *peaks)]
        if limit > FARTHEST_LIMIT * max(peaks):
            ends = [math.log10(min(peaks) / 1.5), math.log10(limit * 1.3)]
            layout["xaxis"] |= {"type": "log", "range": ends, "dtick": "D2", "minorloglabels": "complete"}
    return {"data": traces, "layout": layout}


def _kind(row: CellReport, workload: WorkloadReport) -> str:
    if row.id == workload.winner:
        return "winner"
    if row.id == workload.baseline:
        return "baseline"
    return "provisional" if row.provisional else row.verdict


def error_by_layer(workload: WorkloadReport) -> Figure:
    """One trace per cell, in the order of `with_errors`. The page chooses which to draw."""
    cells = with_errors(workload)
    traces = [
        {
            "name": _text(row.label),
            "mode": "lines+markers",
            "x": list(map(_text, row.errors.by_layer)),
            "y": [float(f"{error:.3g}") for error in row.errors.by_layer.values()],
            "line": {"color": "#000", "dash": "dot", "width": 3} if "yardstick" in row.roles else {"width": 1.5},
            "marker": {"size": 4},
            "meta": "yardstick" in row.roles,
        }
        for row in cells
        if row.errors
    ]
    layout = _layout("layer", "relative gradient error")
    layout["xaxis"] |= {"type": "category", "tickangle": 0}
    layout["yaxis"] |= _decades([error for row in cells if row.errors for error in row.errors.by_layer.values()])
    return {"data": traces, "layout": layout}


def _decades(values: list[float]) -> Figure:
    """A log axis over whole decades. Within a narrower range, ticks of one digit would repeat."""
    exponents = [math.log10(value) for value in values if 0 < value < math.inf] or [0]
    low = math.floor(min(exponents))
    high = math.floor(max(exponents)) + 1
    ticks = "D2" if high - low <= 2 else math.ceil((high - low) / MOST_DECADE_TICKS)  # D2: at 1, 2 and 5
    return {
        "type": "log",
        "range": [low - 0.05, high + 0.05],
        "dtick": ticks,
        "tickformat": ".0e",
        "minorloglabels": "complete",
    }


def loss_curves(workload: WorkloadReport) -> Figure:
    """The losses of the baseline and the winner over their timed steps. It has no trace if neither has any."""
    cells = {workload.baseline: "baseline"} | ({workload.winner: "winner"} if workload.winner else {})
    lines = {"baseline": {"color": GREY, "width": 5}, "winner": {"color": GREEN, "width": 2}}  # one covers the other
    traces = [
        {
            "name": "winner: the baseline" if cell_id == workload.winner == workload.baseline else kind,
            "mode": "lines+markers",
            "x": list(range(1, len(losses) + 1)),
            "y": losses,
            "line": lines[kind],
            "marker": {"size": 9 if kind == "baseline" else 5},
        }
        for cell_id, kind in cells.items()
        if (losses := workload.cell(cell_id).losses)
    ]
    layout = _layout("timed step", "loss")
    layout.update(hovermode="x unified", height=320)
    layout["xaxis"]["dtick"] = math.ceil(max(1, *(len(workload.cell(each).losses) for each in cells)) / MOST_STEP_TICKS)
    return {"data": traces, "layout": layout}


def with_errors(workload: WorkloadReport) -> list[CellReport]:
    """The cells with a non-zero gradient error, since zero cannot be drawn on a log scale."""
    return [row for row in workload.cells if row.errors and row.errors.grad]


def speed_changes(workload: WorkloadChange) -> Figure:
    cells = [(c, c.speed_ratio, c.speed_interval) for c in workload.cells if c.speed_ratio and c.speed_interval]
    trace = {
        "mode": "markers",
        "x": [ratio - 1 for _, ratio, _ in cells],
        "y": [_text(cell.label) for cell, _, _ in cells],
        "marker": {"color": [RED if cell.regression else BLUE for cell, _, _ in cells], "size": 10},
        "error_x": {
            "array": [high - ratio for _, ratio, (_, high) in cells],
            "arrayminus": [ratio - low for _, ratio, (low, _) in cells],
            "color": GREY,
        },
        "hovertext": [_text(wording.change_row(cell)[2]) for cell, _, _ in cells],
        "hoverinfo": "text",
    }
    layout = _layout("change in tokens/s", "")
    layout.update(showlegend=False, height=110 + 28 * len(cells))
    layout["xaxis"] |= {"tickformat": "+.2~%", "rangemode": "tozero", "zeroline": True}
    layout["yaxis"] |= {"type": "category", "autorange": "reversed"}
    return {"data": [trace], "layout": layout}


def _layout(x: str, y: str) -> Figure:
    return {
        "xaxis": {"title": {"text": x}, "zeroline": False, "automargin": True},
        "yaxis": {"title": {"text": y}, "automargin": True},
        "legend": {"orientation": "h", "y": 1.02, "yanchor": "bottom"},
        "showlegend": True,
        "margin": {"t": 30, "r": 20, "b": 50},
        "font": {"family": "system-ui, sans-serif"},
        "height": 420,
    }


def _text(words: str) -> str:
    """Escape a label, since Plotly interprets HTML tags in it, including links."""
    return escape(words, quote=False)
