"""The YAML options of each group. Needs no Hydra, so that --help is instant."""

from dataclasses import dataclass
from pathlib import Path

import yaml

from sweeper.errors import BadInput
from sweeper.options.named import CONF
from sweeper.options.setup import SETUP_GROUPS

# Options that mean nothing without a further key.
NEED_MORE = {"model": "pretrained", "data": "file", "kernels": "custom"}
# What a group takes besides its options.
FREE_VALUES = {"model": ["ORG/NAME", "FOLDER"], "data": ["FILE"], "budget": ["NUMBER"]}

OFF = "none"  # an option of every plugin's group, which needs no file


@dataclass
class ConfigFlags:
    """Where the user's own YAML is, by Hydra's three flags."""

    config_dir: str | None = None
    config_path: str | None = None
    config_name: str | None = None


class Presets:
    def __init__(self, *config_dirs: str | None) -> None:
        given = list(filter(None, config_dirs))
        missing = next((each for each in given if not Path(each).is_dir()), None)
        if missing:
            raise BadInput(f"--config-dir {missing} is not a folder.")
        self.folders = [
            path for path in dict.fromkeys(Path(each).resolve() for each in given) if path != CONF.resolve()
        ]
        files: dict[Path, Path] = {}  # by group and name
        self.groups: dict[str, list[str]] = {}
        plugins = set()
        for root in (CONF, *self.folders):
            # Shorter numbers first: 2k before 12k.
            for path in sorted(root.glob("*/*.yaml"), key=lambda p: (p.stem[0].isdigit() and len(p.stem), p.stem)):
                first = files.setdefault(path.relative_to(root), path)
                if first != path:
                    if first.read_bytes() == path.read_bytes():  # as in a copy of our folder
                        continue
                    hider = "a built-in option" if CONF in first.parents else first
                    raise BadInput(f"{path} has the name of {hider}, which would hide it. Rename it.")
                self.groups.setdefault(path.parent.name, []).append(path.stem)
                if not (CONF / path.parent.name).is_dir() and _names_a_class(path):
                    plugins.add(path.parent.name)
        self.plugins = sorted(plugins)  # the user's own groups of a setup
        for group in self.plugins:
            self.groups[group] = list(dict.fromkeys([OFF, *self.groups[group]]))

    def standalone(self, group: str) -> list[str]:
        """The options that need no further key."""
        return [option for option in self.groups[group] if option != NEED_MORE.get(group)]

    def need_no_composing(self, overrides: list[str]) -> bool:
        """Whether they only name built-in options of a setup, which `Choice.with_named` can read without Hydra."""
        pairs = (override.partition("=") for override in overrides)
        return not self.plugins and all(
            group in SETUP_GROUPS and name in self.standalone(group) and (CONF / group / f"{name}.yaml").is_file()
            for group, _, name in pairs
        )

    def choices(self, group: str) -> list[str]:
        """What to tell a user that they can type."""
        return self.standalone(group) + FREE_VALUES[group] if group in FREE_VALUES else self.groups[group]


def _names_a_class(path: Path) -> bool:
    try:
        content = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise BadInput(f"{path} is not valid YAML: {error}") from error
    return isinstance(content, dict) and "_target_" in content
