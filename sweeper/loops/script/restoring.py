"""Putting a trainer back as the script made it, so that one start of the command can serve several cells."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from sweeper.kernels import generators
from sweeper.loops.script import setups
from sweeper.loops.trainer import stock
from sweeper.loops.trainer.steps import models_of, shards
from sweeper.models.edits import Edits, own_objects
from sweeper.runtime import process
from sweeper.shadow import switches
from sweeper.shadow.copying import uncompiled
from sweeper.shadow.room import held_bytes


def is_possible(trainer: Any) -> bool:
    """Whether all the state that `train()` changes is the libraries', and of kinds that can be put back."""
    is_stock = not (any(stock.users_code(trainer)) or trainer.optimizer or trainer.lr_scheduler or trainer.model_init)
    compiles = trainer.args.torch_compile or uncompiled(trainer.model) is not trainer.model
    is_placed = not any(weight.is_meta for model in models_of(trainer) for weight in model.parameters())
    return is_stock and is_placed and not (compiles or shards(trainer))


class Snapshot:
    """The state of a trainer that has not begun to train."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        models = torch.nn.ModuleList(models_of(trainer))
        changing = [*(weight for weight in models.parameters() if weight.requires_grad), *models.buffers()]
        self._owners = [*own_objects(models), trainer, trainer.args, trainer.accelerator, trainer.callback_handler]
        self._owners += filter(None, [trainer.accelerator.scaler])
        self._forms = {tensor: (tensor.device, tensor.dtype) for tensor in (*models.parameters(), *models.buffers())}
        self._values = {tensor: tensor.detach().to("cpu", copy=True) for tensor in changing}
        self._checksum = setups.checksum_of(trainer)
        self._held_bytes = held_bytes(trainer.args.device)

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """The block of a cell."""
        device = self.trainer.args.device
        with Edits(self._owners) as edits, switches.kept(), process.as_if_new(), generators.forked(device):
            yield
        edits.revert()
        torch.compiler.set_stance("default")
        self.trainer.accelerator.free_memory()
        for tensor, (place, dtype) in self._forms.items():
            tensor.grad = None
            tensor.data = self._values.get(tensor, tensor.data).to(place, dtype, copy=tensor in self._values)

    def is_as_before(self) -> bool:
        """It is not, for one, after a cell has rounded frozen weights to 16 bits."""
        return process.gives_memory_back(self._held_bytes) and setups.checksum_of(self.trainer) == self._checksum
