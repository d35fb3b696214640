"""deterministic=true: the same bits from every run."""

import os


def before_torch() -> None:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # read once, as cuBLAS starts


def apply(deterministic: bool) -> list[str]:
    import torch

    if deterministic or torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(deterministic)
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = deterministic, False
    return [
        "deterministic: torch's deterministic algorithms, a fixed cuBLAS workspace, no cuDNN tuning"
    ] * deterministic


def refused(error: Exception) -> bool:
    return "does not have a deterministic implementation" in str(error)
