"""The versions of libraries that sweeper works with. A command may run in a Python that pip has not checked."""

import re
from importlib import metadata

from sweeper.errors import BadInput

OLDEST = {"torch": "2.11", "transformers": "4.57.1", "peft": "0.18", "accelerate": "1.3"}
FIRST_UNSUPPORTED = {"transformers": "6"}
NEWEST_TESTED = "5.27.1"  # of transformers


def require_supported() -> None:
    for library, oldest in OLDEST.items():
        found = next((each.version for each in metadata.distributions(name=library)), None)
        beyond = FIRST_UNSUPPORTED.get(library)
        if found and (_numbers(found) < _numbers(oldest) or (beyond and _numbers(found) >= _numbers(beyond))):
            needed = f"{library}>={oldest}" + (f",<{beyond}" if beyond else "")
            raise BadInput(f"sweeper needs {needed}, and this Python has {found}. Run: pip install '{needed}'")


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version.partition("+")[0])[:3]]
