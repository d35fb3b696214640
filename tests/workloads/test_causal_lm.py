"""The built-in language model workload."""

from probes import example


def test_full_logits_never_exist(lab):
    training, _ = lab.build()
    training.applied.loss_chunk = 32
    positions = []
    training.applied.model.lm_head.register_forward_hook(
        lambda m, a, logits: positions.append(logits.shape[:-1].numel())
    )
    training.backward([[example(300)]])
    assert max(positions) == 32
