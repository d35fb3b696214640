"""Composing many similar configs quickly: Hydra merges each choice of options once, and values are set on a copy."""

import re
from collections.abc import Callable
from copy import deepcopy

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig

from sweeper.options.named import CONF
from sweeper.plan.presets import Presets

Compose = Callable[[list[str]], DictConfig]
Known = dict[tuple[str, ...], DictConfig]  # by overrides


def composed(overrides: list[str], whole: Compose, presets: Presets, known: Known) -> DictConfig:
    """What `whole` composes, but that Hydra's record of the command line lacks the overrides that only set a value.

    Hydra also merges all options first, and sets values last. The merge is nine tenths of its time.
    """
    key = tuple(overrides)
    if key not in known:
        choices = [word for word in overrides if not _sets_a_value(word, presets)]
        # A dict that is given to a group's key is a value too, and the order of values matters.
        if len(choices) == len(overrides) or any("{" in word for word in choices):
            known[key] = whole(overrides)
        else:
            values = OverridesParser.create().parse_overrides([word for word in overrides if word not in choices])
            config = deepcopy(composed(choices, whole, presets, known))
            ConfigLoaderImpl._apply_overrides_to_config(values, config)
            known[key] = config
    return known[key]


def _sets_a_value(override: str, presets: Presets) -> bool:
    match = re.match(r"[+~]*([\w.]+)(=|$)", override)
    if not match or (match[1].startswith("hydra") and match[1] != "hydra.sweep.dir"):
        return False
    return not any((root / match[1]).is_dir() for root in (CONF, *presets.folders))
