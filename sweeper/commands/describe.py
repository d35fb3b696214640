"""Describe the configuration without running anything: the option groups in --help, and --cfg."""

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


def show_config(overrides: list[str], config_dir: str | None, part: str, resolve: bool) -> int:
    """Print the composed config; for a grid, that of its first point."""
    from omegaconf import OmegaConf  # OmegaConf and Hydra are too slow to import for --help

    from sweeper.plan import requests
    from sweeper.plan.composer import composing
    from sweeper.plan.explain import explained

    with composing(config_dir) as composer:
        first = requests.for_hydra([words[0] for words in requests.grid(overrides, composer).values()])
        config = composer.raw(first)
        keys = [str(key) for key in config if part == "all" or (key == "hydra") == (part == "hydra")]
        with explained():
            print(OmegaConf.to_yaml(OmegaConf.masked_copy(config, keys), resolve=resolve), end="")
    return 0
