"""What a reader must know before trusting a workload's table. Each warning names a remedy."""

from collections.abc import Iterator

from sweeper.judge.evidence import Evidence
from sweeper.records.report import CellReport
from sweeper.records.results import Speed

# Only past both of these is a slow first pass more than noise.
NEW_SHAPE_RATIO = 1.25
NEW_SHAPE_SECONDS = 0.5


def warnings(evidence: Evidence, rows: list[CellReport], baseline: CellReport, qualifies: bool) -> Iterator[str]:
    if not qualifies and baseline.status != "pending":
        yield (
            f"THE BASELINE CANNOT STAY: {baseline.reason}. The winner is chosen among the other cells; "
            "baseline.<group>=<option> sets another baseline."
        )
    if len(devices := {row.device for row in rows if row.tokens_per_s}) > 1:
        yield (
            f"Cells were timed on different devices ({', '.join(sorted(map(str, devices)))}), and only those on "
            "one are ranked. Keep to one kind with CUDA_VISIBLE_DEVICES or launcher.constraint."
        )
    stacks = [result.machine.versions for result in evidence.results.values() if result.machine]
    if mixed := sorted({name for stack in stacks for name in stack if stack[name] != stacks[0].get(name)}):
        yield f"Cells ran with different versions of {', '.join(mixed)}. Give every node the same environment."
    for row in rows:
        if result := evidence.results.get(row.id):
            yield from (f"{row.label}: {warning}" for warning in result.warnings)
            if result.speed and row.verdict == "equivalent" and _new_shapes_keep_costing(result.speed):
                yield (
                    f"{row.label}: new shapes keep costing time, so on fresh data expect nearer "
                    f"{row.first_pass_tokens_per_s:,.0f} tokens/s. Raise timing.steps to see whether it settles."
                )


def _new_shapes_keep_costing(speed: Speed) -> bool:
    """Whether even the later steps of the first pass were slow."""
    later = len(speed.first_pass_s) // 2
    first, settled = sum(speed.first_pass_s[later:]), max(sum(one[later:]) for one in speed.passes_s)
    return later > 0 and first > max(NEW_SHAPE_RATIO * settled, settled + NEW_SHAPE_SECONDS)
