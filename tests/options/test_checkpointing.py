"""The work and memory of each kind of activation checkpointing."""

from probes import example, layer_calls, saved_bytes
from torch.utils.flop_counter import FlopCounterMode


def test_checkpointing_trades_work_for_memory_only_where_it_should(lab):
    short, long = [example(100)], [example(101)]
    cells = {mode: lab.build(f"checkpointing={mode}", "budget=100")[0] for mode in ("none", "above", "full")}
    calls = {mode: (layer_calls(training, short), layer_calls(training, long)) for mode, training in cells.items()}
    assert calls == {"none": (1, 1), "above": (1, 2), "full": (2, 2)}
    assert saved_bytes(cells["above"], short) == saved_bytes(cells["none"], short)
    assert saved_bytes(cells["above"], long) == saved_bytes(cells["full"], long) < saved_bytes(cells["none"], long) / 5


def test_partial_checkpointing_keeps_memory_level_past_the_budget(lab):
    training, _ = lab.build("checkpointing=partial", "budget=100", "model.shape.num_hidden_layers=8")
    assert (layer_calls(training, [example(100)]), layer_calls(training, [example(101)])) == (1, 2)
    at_budget = saved_bytes(training, [example(100)])
    for tokens, layers in ((101, 1), (200, 4), (400, 6)):
        assert 0.8 * at_budget < saved_bytes(training, [example(tokens)]) < 1.25 * at_budget
        assert training.applied.layers[0].forward.func.__self__.active == layers


def test_selective_checkpointing_does_not_repeat_the_large_matmuls(lab):
    def flops(mode):
        training, _ = lab.build(f"checkpointing={mode}", "model.shape.hidden_size=160")
        with FlopCounterMode(display=False) as counter:
            training.backward([[example(64)]])
        return counter.get_total_flops()

    assert flops("none") < flops("selective") < 1.05 * flops("none") < flops("full") / 1.2
