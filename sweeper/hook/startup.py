"""What the hook does as a Python process starts: it waits for torch and for transformers' Trainer to be imported."""

import os
import random
import signal
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache, partial, wraps
from importlib import import_module
from pathlib import Path
from typing import Any

from sweeper import clock
from sweeper.errors import BadInput, summary
from sweeper.guard import redirect
from sweeper.hook import OBSTACLE, TORCH, WORLD_SIZE, CellRun, RealRun, current_order
from sweeper.hook.imports import ImportWatcher
from sweeper.redaction import redact


def install() -> None:
    order = current_order()
    if not order:
        return
    callbacks: dict[str, Callable[[Any], object]] = {
        "torch": partial(_on_torch, order),
        "torch.utils.checkpoint": lambda _: import_module("sweeper.kernels.recomputing"),
        "transformers.training_args": partial(_on_arguments, order),
        "transformers.trainer": partial(_on_trainer, order),
    }
    if isinstance(order, CellRun):
        if order.redirection:
            callbacks |= redirect.install(*order.redirection.split(os.pathsep))
        else:
            redirect.copy_where_rename_fails()
        sys.excepthook = partial(_on_exception, order, sys.excepthook)
        if "LOCAL_RANK" in os.environ:
            _choose_ranks(order)
        if order.devices is not None:
            _pin("CUDA_VISIBLE_DEVICES", order.devices)
        callbacks["torch.distributed.launcher.api"] = _on_launcher
        random.seed(order.seed)  # most scripts draw an adapter's or a head's weights before the trainer seeds
        callbacks["numpy.random"] = lambda module: module.seed(order.seed)
        stopped = clock.stopped_at(datetime.fromisoformat(order.template_time))
        callbacks[clock.TEMPLATES] = lambda module: setattr(module, "datetime", stopped)
        os.open(order.marker, os.O_RDONLY)
    for name in callbacks.keys() & sys.modules.keys():
        callbacks.pop(name)(sys.modules[name])
    sys.meta_path.insert(0, ImportWatcher(callbacks))


def _on_exception(order: CellRun, own: Callable[..., Any], kind: Any, error: BaseException, trace: Any) -> None:
    """Only this process knows the secrets that the script has loaded, as from a .env file."""
    with suppress(FileExistsError), order.error.open("x") as file:  # a launcher's own error comes after its rank's
        file.write(redact(summary(error)))
    own(kind, error, trace)


def _choose_ranks(order: CellRun) -> None:
    """In a cell of one rank, a launcher's first runs as a world of its own, and the others sleep."""
    os.environ.setdefault(WORLD_SIZE, os.environ.get("WORLD_SIZE", "1"))
    if order.ranks > 1:
        return
    while int(os.environ["LOCAL_RANK"]) > 0:
        signal.pause()
    if order.census:
        with suppress(FileExistsError), Path(order.census).open("x") as census:  # its children see a world of one
            census.write(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")


def _pin(name: str, value: str) -> None:
    """Hold a variable at this value. A script or a launcher that chose its GPU would put all cells on that one."""
    kind: Any = type(os.environ)
    own_set = kind.__setitem__
    kind.__setitem__ = lambda environ, key, given: own_set(environ, key, value if key == name else given)
    os.environ[name] = value


def _on_launcher(module: Any) -> None:
    """Keep torchrun to this node, on a free port: a cell has no other nodes, and several cells run at once."""
    own_launch = module.launch_agent

    def launch_agent(config: Any, *args: Any, **keywords: Any) -> Any:
        os.environ[WORLD_SIZE] = str(config.max_nodes * config.nproc_per_node)
        alone = replace(config, min_nodes=1, max_nodes=1, max_restarts=0, local_addr="127.0.0.1")
        alone.rdzv_backend = "c10d"
        alone.rdzv_endpoint = "127.0.0.1:0"
        alone.rdzv_configs = {}
        alone.run_id = uuid.uuid4().hex
        return own_launch(alone, *args, **keywords)

    module.launch_agent = launch_agent


@cache
def _takeover(order: RealRun | CellRun) -> Any:
    """The object that carries out the order. Its module is imported late, since it needs our dependencies."""
    if isinstance(order, CellRun):
        return import_module("sweeper.loops.script.cell_run").takeover(order)
    try:
        import_module("sweeper.versions").require_supported()
        return import_module("sweeper.loops.script.real_run").takeover(order)
    except ModuleNotFoundError as error:
        return _WithoutDependencies(f"{sys.executable} lacks the package {error.name}. Install sweeper there", order)
    except BadInput as error:
        return _WithoutDependencies(str(error), order)


@dataclass
class _WithoutDependencies:
    """A real run's stage in a Python that lacks our dependencies, or their versions. It is named only if it trains."""

    cause: str
    order: RealRun

    def _nothing(self, *_: Any) -> None:
        pass

    after_torch = before_arguments = before_init = _nothing

    def train(self, trainer: Any, own_train: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        print(f"sweeper: the winner cannot be applied: {self.cause}.", file=sys.stderr)
        self.order.note(OBSTACLE, self.cause)
        if self.order.strict:
            raise SystemExit(2)
        return own_train(*args, **keywords)


def _on_torch(order: RealRun | CellRun, torch: Any) -> None:
    if isinstance(order, CellRun):
        torch.manual_seed(order.seed)
    else:
        order.note(TORCH)
    _takeover(order).after_torch()


def _on_arguments(order: RealRun | CellRun, module: Any) -> None:
    own_post_init = module.TrainingArguments.__post_init__

    @wraps(own_post_init)
    def __post_init__(self: Any) -> None:
        _takeover(order).before_arguments(self)
        own_post_init(self)

    module.TrainingArguments.__post_init__ = __post_init__


def _on_trainer(order: RealRun | CellRun, module: Any) -> None:
    """Wrap the two methods of the base class that every trainer goes through, whatever its own signatures."""
    own_init = module.Trainer.__init__
    own_train = module.Trainer.train
    takeover = _takeover(order)

    @wraps(own_init)
    def __init__(self: Any, model: Any = None, args: Any = None, *more: Any, **keywords: Any) -> None:
        args = module.TrainingArguments("tmp_trainer") if args is None else args  # as Trainer would
        takeover.before_init(self, args)
        own_init(self, model, args, *more, **keywords)

    @wraps(own_train)
    def train(self: Any, *args: Any, **keywords: Any) -> Any:
        return takeover.train(self, partial(own_train, self), *args, **keywords)

    module.Trainer.__init__ = __init__
    module.Trainer.train = train
