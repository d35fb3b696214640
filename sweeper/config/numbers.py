"""The ranges that numbers are held to when a config is read."""

from typing import Annotated

from msgspec import Meta

Count = Annotated[int, Meta(gt=0)]
Whole = Annotated[int, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0)]
NonNegative = Annotated[float, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, lt=1)]
