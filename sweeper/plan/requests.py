"""Composing a command line into workloads, each with its baseline and candidates."""

import math
from dataclasses import dataclass, fields, replace
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

from sweeper.config import Settings, Workload
from sweeper.errors import BadInput, unknown
from sweeper.options.plugin import Plugin
from sweeper.options.setup import SETUP_GROUPS, Setup
from sweeper.plan import layouts
from sweeper.plan.composer import Composed, Composer, Config, NamedSetup, Search
from sweeper.plan.grid import Override, axes
from sweeper.plan.presets import OFF
from sweeper.records import Choice, Move, Request, SearchSpace, files, group_of

T = TypeVar("T", Workload, Setup, Settings)


@dataclass
class Asked:
    requests: list[Request]
    settings: Settings
    folder: Path
    dated: bool  # named by the clock, and so meant to be new


def grid(arguments: list[str], composer: Composer) -> dict[str, list[Override]]:
    """The command line's axes, on top of those that its experiment gives as hydra.sweeper.params."""
    typed = axes(arguments, composer.presets)
    params = composer.raw(for_hydra([words[0] for words in typed.values()])).hydra.sweeper.params or {}
    return axes([f"{key}={value}" for key, value in params.items()], composer.presets) | typed


def read(arguments: list[str], composer: Composer) -> Asked:
    found = grid(arguments, composer)
    first = for_hydra([words[0] for words in found.values()])
    config = composer.compose(first).config
    typed = {key: [word.value for word in words] for key, words in found.items()}
    if config.search.moves and (more := layouts.on_given_devices(typed)):
        return read([*arguments, *more], composer)
    if config.command:
        raise BadInput("`command` is no key to set. To tune a command of your own: sweeper tune -- COMMAND")
    named: dict[str | None, NamedSetup] = {**config.setups} or {None: NamedSetup()}  # type: ignore[dict-item]
    count = math.prod(map(len, found.values())) * len(named)
    if count > config.max_cells:
        raise BadInput(f"The grid has {count:,} cells, past the limit of {config.max_cells}. Raise max_cells.")
    uses = {name: _words_of(name, named, found, composer) for name in named}

    # The baseline is composed separately: a setting meant for the candidates must not leak into it.
    extra = config.baseline.keys() - (groups := (*SETUP_GROUPS, *composer.presets.plugins))
    if extra:
        raise unknown("key", f"baseline.{min(extra)}", [f"baseline.{group}" for group in groups])
    baseline = _baseline(config, found, composer)
    space = _search_space(config.search, composer)
    requests: dict[str, Request] = {}
    points: dict[str, list[Override]] = {}
    for index, point in enumerate(product(*found.values())):
        for name, use in uses.items():
            words = [*point, *use]
            composed = composer.compose(for_hydra(words))
            workload = part(composed.config, Workload)
            key = files.digest(workload)
            if key not in requests:
                requests[key] = Request(workload, _workload_words(composed, words), baseline, [], space)
                requests[key].on_cpu = _for_cpu(config, words, composer)
                points[key] = [word for word in words if word.scope != "setup"]
            choice = replace(_choice(composed, words, composer), name=name, when=named[name].when, point=index)
            _require_condition_in(requests[key], choice)
            requests[key].candidates.append(choice)

    apart = [
        request
        for key, main in requests.items()
        for name, control in config.controls.items()
        for request in _add_control(main, points[key], name, control, composer)
    ]
    return Asked([*requests.values(), *apart], part(config, Settings), *composer.sweep_dir(first))


def _require_condition_in(request: Request, choice: Choice) -> None:
    earlier = [other.name for other in request.candidates if other.point == choice.point]
    if choice.when and choice.when.equivalent not in earlier:
        raise BadInput(
            f"The condition of {choice.name} names {choice.when.equivalent}, which trains another workload. "
            "when.equivalent can name only a setup of the same workload."
        )


def _baseline(config: Config, found: dict[str, list[Override]], composer: Composer) -> Choice:
    overrides = [f"{group}={option}" for group, option in config.baseline.items() if option]
    if config.baseline.get("parallel"):  # only cells with as many GPUs can be ranked against it
        overrides += map(str, found.get("parallel.processes", [])[:1])
    baseline = choose(overrides, composer, "the baseline")
    if config.knobs:  # an experiment's own values are the plain ones
        baseline.setup.knobs = composer.compose(for_hydra(found.get("experiment", [])[:1])).config.knobs
    return baseline


def _for_cpu(config: Config, words: list[Override], composer: Composer) -> Workload | None:
    """The workload scaled down by `on_cpu`, if there is such. What the user typed still holds."""
    smaller = _single(config.on_cpu, composer, "on_cpu", scopes=("workload",))
    if not smaller:
        return None
    typed = {word.key for word in words}
    if "model" in typed:
        smaller = [word for word in smaller if not word.key.startswith("model.")]
    return part(composer.compose(for_hydra([*words, *(w for w in smaller if w.key not in typed)])).config, Workload)


def _add_control(
    main: Request, point: list[Override], name: str, control: NamedSetup, composer: Composer
) -> list[Request]:
    """Add a control to `main`. One that changes the workload needs its own reference, so is returned as a request."""
    if control.when:
        raise BadInput(f"The control {name} has a condition, but controls always run. Remove its `when`.")
    own = _single(control.use, composer, f"the control {name}", scopes=("setup", "workload"))
    words = list({word.key: word for word in (*point, *own)}.values())
    composed = composer.compose(for_hydra(words))
    choice = replace(_choice(composed, words, composer), name=name)
    workload = part(composed.config, Workload)
    if workload == main.workload:
        main.controls.append(choice)
        return []
    request = Request(workload, _workload_words(composed, words), main.baseline, [], controls=[choice])
    request.control_of, request.on_cpu = " ".join(main.overrides), _for_cpu(composed.config, words, composer)
    return [request]


def choose(overrides: list[str], composer: Composer, owner: str) -> Choice:
    """The default setup with these overrides, and nothing else."""
    words = _single(overrides, composer, owner)
    # The default setup has no knobs, so Hydra must add even those that the experiment defines.
    added = [replace(word, prefix=word.prefix or "++") if word.key.startswith("knobs.") else word for word in words]
    return _choice(composer.compose(for_hydra(added)), words, composer)


def _search_space(search: Search, composer: Composer) -> SearchSpace | None:
    def move(text: str) -> Move:
        overrides = text.split()
        groups = list(dict.fromkeys(map(group_of, overrides)))
        if len(groups) == len(overrides) and composer.presets.need_no_composing(overrides):
            return Move(groups, Choice.plain().with_named(*overrides))  # Hydra would take seconds over all moves
        return Move(groups, choose(overrides, composer, "search.moves"))

    if not search.moves:
        return None
    budgets = sorted((move(f"budget={size}") for size in search.budgets), key=lambda m: m.choice.setup.budget_tokens)
    if ["memory"] in search.moves and not budgets:
        raise BadInput("The move `memory` needs search.budgets.")
    presets = composer.presets
    own = [[f"{group}={name}"] for group in presets.plugins for name in presets.groups[group] if name != OFF]
    moves = [each for texts in search.moves for each in (own if texts == ["plugins"] else [texts])]
    parsed: list[Any] = ["memory" if texts == ["memory"] else list(map(move, texts)) for texts in moves]
    return SearchSpace(parsed, budgets, search.minutes, [list(map(move, texts)) for texts in search.savers])


def part(config: Config, kind: type[T]) -> T:
    return kind(**{field.name: getattr(config, field.name) for field in fields(kind)})


def for_hydra(words: list[Override]) -> list[str]:
    return [override for word in words for override in word.for_hydra]


def _single(
    overrides: list[str], composer: Composer, owner: str, scopes: tuple[str, ...] = ("setup",)
) -> list[Override]:
    found = axes(overrides, composer.presets)
    for key, words in found.items():
        if len(words) > 1 or words[0].scope not in scopes:
            raise BadInput(f"{key} in {owner}: only a single value of a {' or '.join(scopes)} key can stand there.")
    return [words[0] for words in found.values()]


def _words_of(
    name: str | None, named: dict[str | None, NamedSetup], found: dict[str, list[Override]], composer: Composer
) -> list[Override]:
    words = _single(named[name].use, composer, f"the setup {name}", scopes=("setup", "workload"))
    clash = next((word.key for word in words if word.key in found), None)
    if clash:
        raise BadInput(f"The setup {name} sets {clash} itself, so {found[clash][0]} would do nothing.")
    earlier = [str(other) for other in named][: list(named).index(name)]
    when = named[name].when
    if when and when.equivalent not in earlier:
        raise unknown(f"earlier setup in the condition of {name}:", when.equivalent, earlier)
    return words


def _choice(composed: Composed, words: list[Override], composer: Composer) -> Choice:
    typed = {word.key: word.value for word in words}
    groups = (*SETUP_GROUPS, *composer.presets.plugins)
    options = {group: typed.get(group, composed.options[group]) for group in groups}
    plugins = {group: Plugin(values) for group, values in composed.config.plugins.items() if "_target_" in values}
    for group in composed.config.plugins.keys() - plugins.keys():
        if typed.get(group) != OFF:
            raise BadInput(f"A key of {group} is set, but no option of it. Add {group}=NAME to the command.")
        words = [word for word in words if not word.key.startswith(f"{group}.")]  # as for a grid over none and others
    if options["kernels"] == "custom" and not composed.config.kernels.patch:
        raise BadInput("kernels.patch must be set: add kernels.patch=package.module.function to the command.")
    if options["parallel"] == "none":  # so that parallel=none,ddp can be swept with a count
        composed.config.parallel.processes = 1
        words = [word for word in words if word.key != "parallel.processes"]
    words = [word for word in words if str(word) != "deterministic=false"]  # the same cell as without it
    singles = [str(word) for word in words if word.scope == "setup" and word.key not in groups]
    setup = replace(part(composed.config, Setup), plugins=plugins)
    return Choice(setup, [f"{group}={name}" for group, name in options.items()] + singles)


def _workload_words(composed: Composed, words: list[Override]) -> list[str]:
    usual = {group: f"{group}={composed.options[group]}" for group in ("model", "data", "adapter")}
    if composed.config.own_task:
        usual = {"task._target_": f"task._target_={composed.config.own_task}"}
    return list((usual | {word.key: str(word) for word in words if word.scope == "workload"}).values())
