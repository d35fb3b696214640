"""What a watch reports, against a comparison of whole snapshots."""

from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

from sweeper.models.edits import Missing
from sweeper.shadow.watching import Watch

NAMES = ("training", "is_on", "is_off", "rate")
EDITS = st.tuples(st.integers(0, 2), st.sampled_from(NAMES), st.sampled_from([True, False, True, False, 0.5, None]))


@given(st.lists(st.lists(EDITS, max_size=3), max_size=8))
@example([[(0, "is_on", None), (0, "rate", True)], [(0, "is_on", True), (0, "rate", None)]])
def test_it_reports_each_attribute_that_has_changed_once(rounds):
    modules = [nn.Linear(1, 1) for _ in range(3)]
    for module in modules:
        vars(module).update(is_on=True, is_off=False, rate=0.1)

    def snapshot():
        return {(module, name): vars(module).get(name, Missing.value) for module in modules for name in NAMES}

    watch = Watch(modules)
    for edits in rounds:
        before = snapshot()
        for index, name, value in edits:
            if value is None:
                vars(modules[index]).pop(name, None)
            else:
                vars(modules[index])[name] = value
        expected = {(*key, before[key], now) for key, now in snapshot().items() if now is not before[key]}

        found = [(edit.owner, *edit.place, edit.before, edit.after) for edit in watch.changes()]

        assert (set(found), len(found)) == (expected, len(expected))
