"""Composing the command line of `sweeper tune`, whose workload is a user's command."""

import shlex
from collections.abc import Sequence

import msgspec

from sweeper.config import Workload
from sweeper.errors import BadInput
from sweeper.options.prefix import WITH_DROPOUT
from sweeper.plan import requests
from sweeper.plan.composer import Composer
from sweeper.plan.grid import Override, axes
from sweeper.records import group_of

SEARCH = "+experiment=auto"
WORKLOAD_KEYS = ("seed", "opened_std")  # the only ones that the command does not decide
DECIDED = {  # the other keys that cannot be set, and why
    "baseline": "the baseline is the command as it is written",
    "trainer": "the command has its own trainer",
    "parallel": "the command's launcher starts its processes",
    "knobs": "knobs are keywords of a Task",
}


def read_tuning(arguments: list[str], command: Sequence[str], composer: Composer) -> requests.Asked:
    """Search, unless the arguments name an option of a setup or an experiment."""
    typed = [words[0] for words in axes(arguments, composer.presets).values() if words[0].key != WITH_DROPOUT]
    chosen = any(word.scope == "setup" or group_of(word.key) in ("experiment", "setups") for word in typed)
    arguments = arguments if chosen else [SEARCH, *arguments]
    for words in requests.grid(arguments, composer).values():
        _require_open(words[0])
    asked = requests.read(arguments, composer)
    for request in asked.requests:
        if request.control_of:
            raise BadInput("A control cannot change the workload of a command.")
        if any(choice.setup.trainer.active or choice.setup.parallel.active for choice in request.choices):
            raise BadInput("A setup names `trainer` or `parallel`, which the command decides.")
        kept = {key: getattr(request.workload, key) for key in WORKLOAD_KEYS}
        # As a folder's record reads back, with its floats as floats: `resume` must come to the same id.
        fields = msgspec.to_builtins(Workload(**kept, command=list(command)))
        request.workload = msgspec.convert(fields, Workload)
        request.on_cpu = None
        request.overrides = [shlex.join(command), *(word for word in request.overrides if group_of(word) in kept)]
    return asked


def _require_open(word: Override) -> None:
    why = DECIDED.get(group := group_of(word.key))
    if word.scope == "workload" and group not in WORKLOAD_KEYS:
        why = "the command decides what is trained"
    if why:
        raise BadInput(f"{word.key} cannot be set with `tune`: {why}.")
