"""Describe the configuration without running anything: the option groups in --help, and --cfg."""

from sweeper.config import WORKLOAD_KEYS
from sweeper.options.setup import SETUP_GROUPS
from sweeper.plan.presets import Presets


def describe_groups(config_dir: str | None) -> str:
    presets = Presets(config_dir)
    sections = {
        "the workload, each with its own winner": [group for group in WORKLOAD_KEYS if group in presets.groups],
        "the setups to compare": [*SETUP_GROUPS, *presets.plugins],
        "the sweep": sorted(presets.groups.keys() - {*WORKLOAD_KEYS, *SETUP_GROUPS, *presets.plugins}),
    }
    lines = []
    for heading, groups in sections.items():
        lines += ["", f"{heading}:"]
        for group in groups:
            key = f"+{group}=" if group == "experiment" else f"{group}="
            lines.append(f"  {key:<16}{', '.join(presets.choices(group))}")
    return "\n".join(lines)


def show_config(overrides: list[str], config_dir: str | None, part: str, resolve: bool) -> int:
    """Print the composed config; for a grid, that of its first point."""
    from omegaconf import OmegaConf  # OmegaConf and Hydra are too slow to import for --help

    from sweeper.plan import requests
    from sweeper.plan.composer import composing, explained

    with composing(config_dir) as composer:
        first = requests.for_hydra([words[0] for words in requests.grid(overrides, composer).values()])
        config = composer.whole(first)
        keys = [str(key) for key in config if part == "all" or (key == "hydra") == (part == "hydra")]
        with explained():
            print(OmegaConf.to_yaml(OmegaConf.masked_copy(config, keys), resolve=resolve), end="")
    return 0
