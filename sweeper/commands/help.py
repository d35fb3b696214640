"""The part of --help that lists each group's options."""

from sweeper.config.workload import WORKLOAD_KEYS
from sweeper.plan.options import Options
from sweeper.records.config.setup import SETUP_GROUPS


def describe_groups(config_dir: str | None) -> str:
    options = Options(config_dir)
    sections = {
        "the workload, each with its own winner": [group for group in WORKLOAD_KEYS if group in options.groups],
        "the setups to compare": list(SETUP_GROUPS),
        "the sweep": sorted(options.groups.keys() - {*WORKLOAD_KEYS, *SETUP_GROUPS}),
    }
    lines = []
    for heading, groups in sections.items():
        lines += ["", f"{heading}:"]
        for group in groups:
            key = f"+{group}=" if group == "experiment" else f"{group}="
            lines.append(f"  {key:<16}{', '.join(options.choices(group))}")
    return "\n".join(lines)
