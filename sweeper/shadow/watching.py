"""Finding what has changed in some modules and configs, quickly enough to ask at every call of a model."""

from collections.abc import Collection, Iterable
from enum import Enum
from itertools import chain, compress, count
from operator import is_not
from typing import Any

from torch import nn

from sweeper.models import edits
from sweeper.models.edits import Edit, Place
from sweeper.shadow.copying import HOOK_TABLES, is_mirrored_container, same_objects

CONTAINERS = (nn.ModuleDict, nn.ModuleList, nn.ParameterDict)  # which are never called
MEMBER_TABLES = ("_modules", "_parameters", "_buffers")
Whole = Enum("Whole", "contents")  # ends the place of an edit to a list or a set, which has no key


class Watch:
    """Compares attributes, children, weights and hooks by identity. It does not read the values of tensors."""

    def __init__(self, owners: Iterable[Any]) -> None:
        by_class: dict[type, list[Any]] = {}  # switching an adapter changes all modules of a few classes, and no others
        for owner in owners:
            by_class.setdefault(type(owner), []).append(owner)
        self._groups = list(map(_Group, by_class.values()))

    def changes(self) -> list[Edit]:
        """What has changed since the last call."""
        return [edit for group in self._groups for edit in group.changes()]


class _Group:
    def __init__(self, owners: Iterable[Any]) -> None:
        self._records = [_Record(owner) for owner in owners]
        self._seen: list[Any]
        self._gather()

    def changes(self) -> list[Edit]:
        if not any(self._empty) and list(chain.from_iterable(self._dicts)) == self._keys:
            present = list(chain.from_iterable(self._views))
            if same_objects(present, self._seen):
                return []
            switched = self._switched_flags(present)
            if switched:
                return switched
        found: list[Edit] = []
        for record in self._records:
            if not (same_objects(record.contents(), record.seen) and record.has_same_keys()):
                found += record.update()
        self._gather()
        return found

    def _switched_flags(self, present: list[Any]) -> list[Edit]:
        """The edits, if all are to boolean attributes. A preference trainer makes hundreds for each of its batches."""
        if list(map(len, self._views)) != self._lengths:
            return []
        indices = list(compress(count(), map(is_not, present, self._seen)))
        flags = [self._flags.get(index) for index in indices]
        if not all(flag and type(vars(flag[0].owner).get(flag[1])) is bool for flag in flags):
            return []
        self._seen = present
        return [record.switch(name, place) for record, name, place in filter(None, flags)]

    def _gather(self) -> None:
        tables = [table for record in self._records for table in record.tables.values()]
        self._empty = [table for table in tables if not table]  # most are, and this is the quickest test of them
        self._views = [view for record in self._records for view in record.views.values() if view]
        self._dicts = [table for table in tables if table and isinstance(table, dict)]
        self._keys = list(chain.from_iterable(self._dicts))
        self._lengths = list(map(len, self._views))
        self._seen = []
        self._flags: dict[int, tuple[_Record, str, int]] = {}  # by index in `_seen`: its name, and its record's index
        for record in self._records:
            for place, (name, value) in enumerate(record.copies.get((), {}).items()):  # the attributes come first
                if type(value) is bool:
                    self._flags[len(self._seen) + place] = record, name, place
            self._seen += record.seen


class _Record:
    """One owner's tables, and what they held."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.tables: dict[Place, Any] = {}
        self.copies: dict[Place, Any] = {}
        self.views: dict[Place, Collection[Any]] = {}
        for place, table in _tables(owner).items():
            self._add(place, table)
        self.seen = self.contents()

    def update(self) -> list[Edit]:
        """Returns what has changed, and takes that as the new state."""
        found = []
        for place, table in self.tables.items():
            before = self.copies[place]
            if not (table or before):
                continue
            if isinstance(table, dict):
                changed = [
                    Edit(self.owner, (*place, key), was, now) for key, was, now in edits.differences(before, table)
                ]
            elif not same_objects(list(before), list(table)):
                changed = [Edit(self.owner, (*place, Whole.contents), before, table.copy())]
            else:
                continue
            found += changed
            self.copies[place] = table.copy()  # even without a change, its keys may be in another order
        for edit in found:
            if len(edit.place) == 1:  # an attribute, which may hold another table now
                self.tables.pop(edit.place, None)
                self.views.pop(edit.place, None)
                if _is_table(self.owner, edit.place[0], edit.after):
                    self._add(edit.place, edit.after)
        self.seen = self.contents()
        return found

    def switch(self, name: str, place: int) -> Edit:
        """Take in that this boolean attribute has changed. `place` is its index in `seen`."""
        value = vars(self.owner)[name]
        self.copies[()][name] = self.seen[place] = value
        return Edit(self.owner, (name,), not value, value)

    def has_same_keys(self) -> bool:
        """One key may have given way to another with the same value."""
        tables = (place for place, table in self.tables.items() if table and isinstance(table, dict))
        return all(list(self.tables[place]) == list(self.copies[place]) for place in tables)

    def contents(self) -> list[Any]:
        return list(chain.from_iterable(self.views.values()))

    def _add(self, place: Place, table: Any) -> None:
        """A view is made once, since many new objects at each call would set off full garbage collections."""
        self.tables[place] = table
        self.copies[place] = table.copy()
        self.views[place] = table.values() if isinstance(table, dict) else table


def read(owner: Any, place: Place) -> Any:
    """The value at a place that `Watch` reports."""
    if len(place) == 1:
        return vars(owner).get(place[0], edits.Missing.value)
    table = vars(owner)[place[0]]
    return table.copy() if place[1] is Whole.contents else dict.get(table, place[1], edits.Missing.value)


def write(owner: Any, place: Place, value: Any) -> None:
    if place[-1] is not Whole.contents:
        edits.put(owner, place, value)
        return
    container = vars(owner)[place[0]]
    container.clear()
    if isinstance(container, set):
        container.update(value)
    else:
        container.extend(value)


def _tables(owner: Any) -> dict[Place, Any]:
    attributes = vars(owner)
    if type(owner) in CONTAINERS:
        return {(name,): attributes[name] for name in ("_modules", "_parameters")}
    tables: dict[Place, Any] = {(): attributes}
    for name, value in attributes.items():
        if _is_table(owner, name, value):
            tables[name,] = value
    return tables


def _is_table(owner: Any, name: str, value: Any) -> bool:
    return name in MEMBER_TABLES or name in HOOK_TABLES or is_mirrored_container(owner, value)
