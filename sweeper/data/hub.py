"""A data set on the Hugging Face Hub, streamed."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from sweeper.data.sources import Place
from sweeper.errors import BadInput

HUB = "hub:"
MAX_ROWS = 100_000  # a Hub data set can run to terabytes


def read_hub(name: str, subset: str | None, split: str) -> Iterator[tuple[Place, Any]]:
    try:
        import datasets
    except ImportError as error:
        raise BadInput(f"{name} needs the `datasets` package. Install it with: pip install 'sweeper[hub]'") from error
    try:
        records = datasets.load_dataset(name.removeprefix(HUB), subset, split=split, streaming=True)
        for number, record in enumerate(islice(records, MAX_ROWS), start=1):
            yield Place(name, number, "row"), record
    except Exception as error:  # the library passes on the errors of every format and file system that it uses
        chosen = f"data.split={split}" + (f", data.subset={subset}" if subset else "")
        raise BadInput(f"{name} ({chosen}) cannot be read: {error or type(error).__name__}") from error
