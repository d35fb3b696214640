import torch

from sweeper.models import pending


class Doubled(pending.Pending):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight
        self.values = None

    def fill(self):
        with self.with_earlier_weights():
            self.values = 2 * self.weight
        self.end_waiting()


def update(weight, has_room=True):
    pending.before_update([weight], lambda _: has_room)
    weight += 1
    pending.end_step()


def test_an_output_waits_through_one_update_and_no_longer():
    weight = torch.ones(2)
    output = Doubled(weight)
    update(weight)
    assert output.values is None
    update(weight)
    assert output.values.tolist() == [2, 2]
    assert weight.tolist() == [3, 3]
    assert not output.earlier


def test_without_room_for_a_copy_it_is_computed_before_the_update():
    weight = torch.ones(2)
    output = Doubled(weight)
    update(weight, has_room=False)
    assert output.values.tolist() == [2, 2]
