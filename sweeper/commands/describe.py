"""Describe the configuration without running anything: the option groups in --help, --cfg and --info."""

from sweeper.config import WORKLOAD_KEYS
from sweeper.errors import BadInput
from sweeper.options.setup import SETUP_GROUPS
from sweeper.plan.presets import ConfigFlags, Presets
from sweeper.redaction import Vault


def describe_groups(flags: ConfigFlags) -> str:
    presets = Presets(flags.config_dir, flags.config_path)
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


def show_config(overrides: list[str], flags: ConfigFlags, part: str, package: str | None, resolve: bool) -> int:
    """Print the composed config, or one package of it; for a grid, that of its first point."""
    from omegaconf import OmegaConf  # OmegaConf and Hydra are too slow to import for --help

    from sweeper.plan.command_line import reading
    from sweeper.plan.composer import explained

    with reading(overrides, flags) as line, explained():
        config = line.composer.whole(line.first_point)
        absent = object()
        keys = [str(key) for key in config if part == "all" or (key == "hydra") == (part == "hydra")]
        shown = OmegaConf.masked_copy(config, keys)
        if package and package != "_global_":
            shown = OmegaConf.select(shown, package, default=absent)
            if shown is absent:
                raise BadInput(f"--cfg {part} has no package '{package}'.")
            if not OmegaConf.is_config(shown):
                print(Vault().hide({package: shown})[package])
                return 0
            print(f"# @package {package}")
        hidden = Vault().hide(OmegaConf.to_container(shown, resolve=resolve, enum_to_str=True))
        print(OmegaConf.to_yaml(hidden), end="")
    return 0


def show_info(overrides: list[str], flags: ConfigFlags, topic: str) -> int:
    """Print Hydra's own account of the composition; for a grid, of its first point."""
    from sweeper.plan.command_line import reading

    with reading(Vault().hide(overrides), flags) as line:
        line.composer.show_info(topic, line.first_point)
    return 0
