"""Errors in a config, put in the user's terms."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import yaml
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from sweeper.errors import BadInput, unknown


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except msgspec.ValidationError as error:
        problem, _, key = str(error).partition(" - at `$.")
        raise BadInput(f"Bad value for {key.rstrip('`')}: {problem.replace('`', '')}.") from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        raise _explain(error) from error


def _explain(error: Exception) -> BadInput:
    cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
    if isinstance(cause, MissingMandatoryValue):
        return BadInput(f"{cause.full_key} must be set: add {cause.full_key}=... to the command.")
    if not isinstance(cause, OmegaConfBaseException):
        return BadInput(str(error).split("\nConfig search path")[0].strip())
    key, problem = str(cause.full_key), str(cause).splitlines()[0]
    parent = getattr(cause, "parent_node", None)
    if isinstance(parent, DictConfig) and re.match(r"Key '.*' (is )?not in", problem):
        prefix = key[: key.rfind(".") + 1]
        return unknown("key", key, [f"{prefix}{name!s}" for name in parent if name != "hydra"])
    if "subclass of NamedSetup" in problem:  # Hydra cannot add one key by key
        return BadInput(f"Give {key} whole, under setups or controls: \"+setups={{{key}:{{use:['kernels=liger']}}}}\".")
    return BadInput(f"Bad value for {key}: {problem}.")


def refuse_strangers(given: Any, known: Any, prefix: str = "") -> None:
    """Hydra lets `+key=value` add anything, and a misspelt key would then do nothing."""
    if isinstance(given, dict) and isinstance(known, dict):
        for key, value in given.items():
            if key not in known:
                raise unknown("key", f"{prefix}{key}", [f"{prefix}{name}" for name in known])
            refuse_strangers(value, known[key], f"{prefix}{key}.")
