"""Finding tokens, keys and passwords, and keeping them out of what sweeper writes and prints.

In a record that has to run again, each is replaced by a placeholder, and a `Vault` keeps its value. In any other text
it is blanked. This module imports only the standard library, as the hook does.
"""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from sweeper.errors import BadInput

PLACEHOLDER = re.compile(r"@secret\d+@")
SHORTEST = 8  # a shorter value is blanked only where it follows its name, since it could match ordinary text
WORD = re.compile(r"[a-z_]+")  # which a record may well hold for another reason
RANDOM_TEXT = re.compile(r"[A-Za-z\d]{20}|(?=[A-Za-z]*\d)[A-Za-z\d]{12}")  # no word or name: too long, or with digits

VARIABLE = re.compile(r"TOKEN(?!IZER)|SECRET|PASSW|CREDENTIAL|_KEY|APIKEY|JWT", re.IGNORECASE)
# The last word of an argument's name, in snake case.
SECRET_NAME = re.compile(
    r"(token|secret|passw(or)?d|passphrase|credentials?|apikey|jwt|cookie|signature)$"
    r"|(^|_)(pass|pwd|pat|auth|authorization|bearer|sig|(api|access|secret|private|account|license|wandb)_key)$"
)
MODELS_TOKEN = re.compile(
    r"(^|_)(pad|padding|[be]os|eo[dt]|unk|sep|cls|mask|special|start|end|stop|image|video|audio|placeholder|initializer"
    r"|instance|class|modifier|per|first|last|next|new)_token$"
)
NO_SECRET = re.compile(
    r"true|false|none|null|yes|no|auto|[01]|--?[a-z][\w-]*(=.*)?|[$<`].*|\*+|.*@secret\d+.*", re.I | re.S
)

_VALUE = r"""(?P<quote>["']?)(?:(?:Bearer|Basic) )?(?P<value>(?<=["'])[^"'\n]+|[^\s"'&,;(){}\[\]]+)"""
_FLAG = r"(?<!\S)--?(?P<name>[\w.-]+)"
_KEY = r"(?<![\w.-])(?P<name>[\w.-]+)"
AFTER_NAME = [re.compile(rf"(?={_FLAG}\s+{_VALUE})"), re.compile(rf"""(?={_KEY}(?:=|["']: ?|(?<=ion): ){_VALUE})""")]
URL_PASSWORD = re.compile(r"://[^/:@\s]*:(?P<value>[^/\s]+)@")
KNOWN_FORM = (
    r"(?<![A-Za-z\d])(?P<value>(?:hf|api_org|gh[pousr])_[A-Za-z\d]{20,}|(?:github_pat_|wandb_v1_|glpat-|xox[a-z]-)[\w-]{20,}"
    r"|sk-(?=[\w-]*[A-Za-z\d]{12})[\w-]{20,}|A[KS]IA[A-Z\d]{16}|AIza[\w-]{35}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,})"
)
BY_FORM = [URL_PASSWORD, re.compile(r"https?://(?P<value>[\w.-]{16,})@"), re.compile(KNOWN_FORM)]

_remembered: set[str] = set()  # the secrets of every vault that this process has seen


@dataclass
class Vault:
    """The values of the placeholders in some records."""

    values: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _remembered.update(self.values.values())

    def hide(self, node: Any) -> Any:
        """A copy of some text, or of lists and dictionaries of it, with a placeholder for each secret."""
        _mapped(node, self._hide_by_name_or_form)  # to learn those that also stand elsewhere, without their names
        known = [value for value in self.values.values() if len(value) >= SHORTEST and not WORD.fullmatch(value)]
        known += [value for _, value in of_environment() if RANDOM_TEXT.search(value)]
        known.sort(key=len, reverse=True)
        without_known = _mapped(node, lambda text, _: _replaced(text, known, self._placeholder))
        return _mapped(without_known, self._hide_by_name_or_form)

    def reveal(self, node: Any) -> Any:
        def value(match: re.Match[str]) -> str:
            if match[0] not in self.values:
                raise BadInput(
                    f"{match[0]} stands for a secret, and the folder's secrets.json is missing or someone else's. "
                    "Type the command again, with the secret in its place."
                )
            return self.values[match[0]]

        return _mapped(node, lambda text, _: PLACEHOLDER.sub(value, text))

    def _hide_by_name_or_form(self, text: str, name: str) -> str:
        flag, equals, rest = text.partition("=")
        if is_secret(name, text):
            return self._placeholder(text)
        if flag.startswith("-") and equals and is_secret(flag, rest):  # one argument, whatever characters it has
            return f"{flag}={self._placeholder(rest)}"
        return _without_secrets(text, self._placeholder)

    def _placeholder(self, secret: str) -> str:
        _remembered.add(secret)
        known = next((name for name, value in self.values.items() if value == secret), None)
        name = known or f"@secret{len(self.values) + 1}@"
        self.values[name] = secret
        return name


def is_secret(name: str, value: str) -> bool:
    """Whether this value of an argument or a key is one. A path only says where a secret is."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", "_", name).lower()
    is_named = SECRET_NAME.search(name) and not MODELS_TOKEN.search(name)
    is_random_key = re.search(r"(^|_)key$", name) and RANDOM_TEXT.search(value)
    return bool(value and (is_named or is_random_key)) and not (NO_SECRET.fullmatch(value) or os.path.lexists(value))


def of_environment() -> list[tuple[str, str]]:
    """The environment's secrets, each as a variable's name and the secret in it."""
    found = [(name, value) for name, value in os.environ.items() if VARIABLE.search(name)]
    found += [(name, password) for name, value in os.environ.items() for password in URL_PASSWORD.findall(value)]
    return [(name, value) for name, value in found if len(value) >= SHORTEST and not os.path.lexists(value)]


def known_secrets() -> list[str]:
    """The secrets of the environment and of the vaults that are long enough to look for. The longest comes first."""
    values = {*_remembered, *(value for _, value in of_environment())}
    return sorted((value for value in values if len(value) >= SHORTEST), key=len, reverse=True)


def redact(text: str) -> str:
    """Text from elsewhere, such as an error's message, with its secrets blanked."""
    return _without_secrets(_replaced(text, known_secrets(), _blank), _blank)


def _blank(secret: str) -> str:
    return "*" * SHORTEST


def _replaced(text: str, secrets: list[str], stand_in: Callable[[str], str]) -> str:
    for secret in secrets:
        if secret in text:
            text = text.replace(secret, stand_in(secret))
    return text


def _without_secrets(text: str, stand_in: Callable[[str], str]) -> str:
    parts = []
    end = 0
    for start, stop in sorted(_spans(text), key=lambda span: (span[0], -span[1])):
        if start >= end:
            parts += [text[end:start], stand_in(text[start:stop])]
            end = stop
    return "".join([*parts, text[end:]])


def _spans(text: str) -> Iterator[tuple[int, int]]:
    """Where the text has a secret that shows by the name before it, or by its own form."""
    for pattern in AFTER_NAME:
        yield from (match.span("value") for match in pattern.finditer(text) if is_secret(match["name"], match["value"]))
    for pattern in BY_FORM:
        yield from (match.span("value") for match in pattern.finditer(text) if not NO_SECRET.fullmatch(match["value"]))


def _mapped(node: Any, change: Callable[[str, str], str], name: str = "") -> Any:
    """`change` gets each text with its name: its key in a dictionary, or the flag before it in a command."""
    if isinstance(node, str):
        return change(node, name)
    if isinstance(node, dict):
        return {key: _mapped(value, change, str(key)) for key, value in node.items()}
    if isinstance(node, list | tuple):
        flags = [each if isinstance(each, str) and re.fullmatch(r"-[\w.-]+", each) else "" for each in node]
        return [_mapped(each, change, flag) for each, flag in zip(node, ["", *flags], strict=False)]
    return node
