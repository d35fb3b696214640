"""The time that chat templates print. All processes of a sweep must see the same, or each would find other tokens."""

from datetime import datetime

TEMPLATES = "transformers.utils.chat_template_utils"  # whose `datetime` they ask


def stopped_at(moment: datetime) -> type[datetime]:
    return type("Stopped", (datetime,), {"now": staticmethod(lambda: moment)})
