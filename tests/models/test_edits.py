"""Recording and reverting edits."""

from types import SimpleNamespace

from sweeper.models.edits import Edits, Missing


class Computing(dict):
    def __iter__(self):
        return super().__iter__()

    def __getitem__(self, key):
        return object()


def test_each_change_is_recorded_and_nothing_else():
    owner = SimpleNamespace(same=1, gone=2, empty={}, table={"a": 3, "b": 4}, swapped={"c": 5}, lazy=Computing(d=6))
    swapped = owner.swapped
    with Edits([owner]) as edits:
        owner.new, owner.empty["e"], owner.swapped = vars(owner).pop("gone"), 7, {"c": 8}
        owner.table["z"] = owner.table.pop("b")  # the same values in the same order
    assert {edit.place: (edit.before, edit.after) for edit in edits} == {
        ("gone",): (2, Missing.value),
        ("new",): (Missing.value, 2),
        ("swapped",): ({"c": 5}, {"c": 8}),
        ("empty", "e"): (Missing.value, 7),
        ("table", "b"): (4, Missing.value),
        ("table", "z"): (Missing.value, 4),
    }
    edits.revert()
    assert (owner.gone, owner.empty, owner.table, owner.swapped is swapped) == (2, {}, {"a": 3, "b": 4}, True)
