"""Importing the functions and classes that a config names."""

import pkgutil
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from sweeper.errors import BadInput, summary

WHERE = "It must be installed, on PYTHONPATH, or under the folder that the sweep is started in."


def resolve(name: str) -> Callable[..., Any]:
    try:
        found = pkgutil.resolve_name(name)
    except Exception as error:  # importing runs the user's code, which can raise anything
        hint = f"\n{WHERE}" if isinstance(error, ModuleNotFoundError) else ""
        raise BadInput(f"'{name}' cannot be imported: {summary(error)}{hint}") from error
    if not callable(found):
        raise BadInput(f"'{name}' is not a function. Name one as package.module.function.")
    return found


def require_package(name: str) -> None:
    """Check that the top-level package exists, without running its code, which may need a GPU."""
    if not (package_of(name).isidentifier() and find_spec(package_of(name))):
        raise BadInput(f"'{name}' cannot be imported: there is no module '{package_of(name)}'.\n{WHERE}")


def package_of(name: str) -> str:
    return name.replace(":", ".").partition(".")[0]
