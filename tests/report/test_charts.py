"""The page's charts and table, in a real browser."""

from itertools import pairwise

import pytest
from browser import opened

from sweeper.report import outputs

LONG = "attention=cudnn batching=packed fusion=triton checkpointing=partial budget=12k kernels=liger-all"


def boxes(locator):
    return locator.evaluate_all("all => all.map(each => each.getBoundingClientRect().toJSON())")


@pytest.mark.parametrize(("width", "spread"), [(1280, 1.001), (360, 1.5)])
@pytest.mark.slow
def test_the_page_has_loss_curves_and_distinct_ticks_and_fits(report, tmp_path, width, spread):
    (workload,) = report.workloads
    winner = next(row for row in workload.cells if row.roles == ["candidate"] and row.errors)
    workload.winner, winner.label, winner.reason = winner.id, LONG, None
    workload.cell(workload.baseline).reason = "model.layers.20.self_attn.q_proj.lora_A.default.weight is off; " * 3
    winner.losses, workload.cell(workload.baseline).losses = [3.0, 2.5, 2.25], [3.0, 2.5, 2.0, 1.5]
    for errors in filter(None, (row.errors for row in workload.cells)):
        errors.by_layer = {str(layer): 3e-7 * spread**layer for layer in range(36)}
    (path := tmp_path / "page.html").write_text(outputs.render_page("report.html", report=report))

    with opened(path, width) as page:
        drawn = page.locator(".losses .js-plotly-plot").evaluate("plot => plot.data.map(each => [each.name, each.y])")
        assert drawn == [["baseline", [3, 2.5, 2, 1.5]], ["winner", [3, 2.5, 2.25]]]
        assert page.locator(".losses .scatterlayer .point").count() == 7
        for chart in page.locator(".chart").all():
            ticks = chart.locator(".ytick text").all_text_contents()
            assert len(ticks) == len(set(ticks)) > 2
        assert all(one["right"] < other["left"] for one, other in pairwise(boxes(page.locator(".errors .xtick text"))))

        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert max(box["right"] for box in boxes(page.locator("td, .legendtext"))) <= width
        assert max(box["height"] for box in boxes(page.locator("tr"))) < 400
        assert min(box["width"] for box in boxes(page.locator(".nsewdrag"))) > width / 2  # the plotting areas
