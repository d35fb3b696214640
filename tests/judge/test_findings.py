"""Warnings about a whole workload."""


def test_a_yardstick_so_noisy_that_little_could_fail_gives_a_warning(lab):
    assert not any("little could fail" in warning for warning in lab.sweep("precision=bf16").warnings)
    assert any("little could fail" in warning for warning in lab.sweep("precision=bf16", "check.factor=999").warnings)
