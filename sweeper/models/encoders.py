"""What encoders such as BERT need in order to run on one packed row."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, update_wrapper
from typing import Any
from unittest.mock import patch

from sweeper.kernels.varlen import BOUNDS


def count_positions_as_its_own(backbone: Any) -> None:
    """RoBERTa and its kin count positions from past their padding's id, unless they are given some."""
    embeddings = getattr(backbone, "embeddings", None)
    last_unused = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    if last_unused is not None:
        shifted = partial(_with_offset, last_unused + 1, backbone.forward)
        backbone.forward = update_wrapper(shifted, backbone.forward, updated=())


def _with_offset(offset: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if BOUNDS in kwargs and "position_ids" in kwargs:
        kwargs["position_ids"] = kwargs["position_ids"] + offset
    return forward(*args, **kwargs)


def without_pooler(backbone: Any) -> AbstractContextManager[Any]:
    """The block of a packed pass. A pooler reads each row's first token, and so must wait until the rows are back."""
    return patch.dict(backbone._modules, pooler=None) if backbone._modules.get("pooler") else nullcontext()


def pooled(backbone: Any, outputs: Any) -> Any:
    """The outputs of a pass `without_pooler`, with the pooler's added."""
    pooler = backbone._modules.get("pooler")
    return type(outputs)(**outputs, pooler_output=pooler(outputs[0])) if pooler else outputs
