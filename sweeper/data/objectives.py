"""Recognises data for objectives other than next-token prediction on text, which would otherwise pass for a chat."""

import re
from collections.abc import Collection
from typing import Any

TUNE = "To measure your own trainer on it: sweeper tune -- COMMAND"
CHOSEN = re.compile(r"(^|_)chosen(_|$)|^preferred_")
REJECTED = re.compile(r"(^|_)rejected(_|$)|^non_?preferred_")
MEDIA = re.compile(r"(image|video|audio)(s|_paths?|_files?|_urls?)?|pixel_values|input_features")
VERDICTS = ("label", "kto_tag")
YES_OR_NO = ("true", "false", "1", "0", "1.0", "0.0")


def is_telling(name: str) -> bool:
    """Whether a column of this name can show another objective."""
    return bool(CHOSEN.search(name) or REJECTED.search(name) or MEDIA.fullmatch(name)) or name in VERDICTS


def from_names(names: Collection[str]) -> str | None:
    """Describe the data, if having these columns shows that it is for another objective."""
    chosen, rejected = (next(filter(pattern.search, names), None) for pattern in (CHOSEN, REJECTED))
    if chosen and rejected:
        return f"preference pairs (`{chosen}` and `{rejected}`), as for DPO or a reward model"
    media = next(filter(MEDIA.fullmatch, names), None)
    if media:
        return f"images, video or sound (`{media}`)"
    if "completions" in names and "labels" in names:
        return "labelled steps (`completions` and `labels`), as for a process reward model"
    return None


def from_verdict(values: dict[str, Any]) -> str | None:
    """Describe the data, if a column calls the answer good or bad. Learning all answers would learn the bad ones."""
    name = next((name for name in VERDICTS if str(values.get(name)).strip().lower() in YES_OR_NO), None)
    return name and f"answers that are marked as good or bad (`{name}`), as for KTO"


def refusal(what: str) -> str:
    return f"holds {what}, but the built-in workload is supervised fine-tuning on text.\n{TUNE}"
