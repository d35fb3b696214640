"""Proving that a framework's override of a trainer's method only calls its base class's, as the trainer is set up."""

import ast
import inspect
import textwrap
from functools import cache
from types import CodeType
from typing import Any


def only_delegates(method: Any, name: str, trainer: Any) -> bool:
    """Whether it gets to `return super().name(...)`, with its own arguments, through nothing but tests of switches."""
    definition = _definition_of(method.__code__) if inspect.isfunction(method) else None
    arguments = _passed_on(definition.args) if definition else None
    if not definition or arguments is None:
        return False
    own_name = definition.args.args[0].arg
    statements = definition.body[1:] if ast.get_docstring(definition) else definition.body
    while statements and isinstance(branch := statements[0], ast.If):
        is_on = _setting(ast.unparse(branch.test), own_name, trainer)
        if not isinstance(is_on, bool):
            return False
        statements = [*(branch.body if is_on else branch.orelse), *statements[1:]]
    return bool(statements) and ast.unparse(statements[0]) == f"return super().{name}({arguments})"


@cache
def _definition_of(code: CodeType) -> ast.FunctionDef | None:
    try:
        found = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError):
        return None
    return found if isinstance(found, ast.FunctionDef) else None


def _passed_on(parameters: ast.arguments) -> str | None:
    """The call's arguments that hand on all parameters but `self`. None if a default could differ from the base's."""
    if parameters.defaults or parameters.kwonlyargs or parameters.posonlyargs or not parameters.args:
        return None
    words = [each.arg for each in parameters.args[1:]]
    words += [f"*{parameters.vararg.arg}"] if parameters.vararg else []
    words += [f"**{parameters.kwarg.arg}"] if parameters.kwarg else []
    return ", ".join(words)


def _setting(expression: str, own_name: str, trainer: Any) -> object:
    """The value of an expression such as `self.args.flag`, if that runs no code. Otherwise something but a bool."""
    first, *names = expression.split(".")
    value = trainer if first == own_name else None
    for name in names:
        value = inspect.getattr_static(value, name, None)
    return value
