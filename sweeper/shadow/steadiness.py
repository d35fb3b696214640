"""Comparing the model with its shadow only at the first and the last of the batches that are merged."""

from sweeper.shadow.shadow import Shadow


class Steadiness:
    """A comparison takes milliseconds, which is more than all else in a later batch's call.

    Only a library's code comes between merged batches. Once a whole group has shown that it leaves the model alone,
    the batches in the middle are not compared. If the last then shows a change, the group must be run again.
    """

    def __init__(self, shadow: Shadow) -> None:
        self.shadow = shadow
        self._is_steady: bool | None = None  # None until a whole group has been seen
        self._has_skipped = False  # a comparison in the present group

    def refresh(self, index: int, count: int) -> bool:
        """Bring the shadow up to date for a call in one of `count` batches. Returns whether it was taken to be so."""
        live = self.shadow.live
        if self._is_steady and live and 0 < index < count - 1:
            self._has_skipped = True
            return True
        changes = live and live.mirror.changes
        self.shadow.refresh()
        if index and not (live and live is self.shadow.live and live.mirror.changes == changes):
            self._is_steady = False
        elif self._is_steady is None and index == count - 1 > 1:
            self._is_steady = True
        return False

    def finish(self) -> bool:
        """Call after a group's last batch. Returns whether no change can have been missed in it."""
        has_skipped = self._has_skipped
        self._has_skipped = False
        return bool(self._is_steady) or not has_skipped
