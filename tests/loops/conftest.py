import pytest
from lab import Lab

TUNED = "batching=packed", "fusion=all", "checkpointing=partial", "budget=250"


@pytest.fixture(scope="session")
def tuned(tmp_path_factory):
    """A folder whose winner is the tuned setup, and six examples."""
    lab = Lab(tmp_path_factory.mktemp("tuned"))
    workload = lab.sweep(*TUNED, *(f"baseline.{word}" for word in TUNED))
    steps = lab.folder.read_steps(workload.id)
    return lab.folder.path, steps.check[:3] + steps.later[:3]
