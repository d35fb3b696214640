"""torch's own `checkpoint`. The hook imports this early, since ms-swift and Unsloth replace it with a reentrant one."""

from torch.utils.checkpoint import checkpoint

__all__ = ["checkpoint"]
