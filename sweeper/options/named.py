"""The built-in options by their names, read from conf/ without Hydra, which is slow to import."""

from functools import cache
from pathlib import Path

import msgspec

from sweeper.options.base import Option
from sweeper.options.setup import SETUP_GROUPS, Setup

PACKAGE = Path(__file__).parents[1]
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"  # a wheel, or a checkout


def named(group: str, name: str) -> Option:
    fields = msgspec.yaml.decode((CONF / group / f"{name}.yaml").read_bytes())
    return msgspec.convert(fields or {}, type(Setup().options[group]))


@cache
def default_names() -> dict[str, str]:
    """The name of each group's default option."""
    entries = msgspec.yaml.decode((CONF / "config.yaml").read_bytes())["defaults"]
    names = {group: name for entry in entries if isinstance(entry, dict) for group, name in entry.items()}
    return {group: names[group] for group in SETUP_GROUPS}
