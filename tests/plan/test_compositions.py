"""Setting values on a copy gives what Hydra would have composed."""

import pytest
from omegaconf import OmegaConf

from sweeper.plan.composer import composing


@pytest.mark.parametrize(
    "overrides",
    [
        "adapter.rank=3 adapter=full precision=bf16 hydra.sweep.dir=here",
        "+experiment=fixed_point task.width=3 ++knobs.a.b=[1,2] ~task.nudge",
        "+knobs={a:1} knobs.a=2 seed=${adapter.rank}",
        "kernels.patch=one ++kernels={patch:two}",
        "++kernels={patch:two} kernels.patch=one",
    ],
)
def test_the_config_is_hydras(overrides):
    def contents(config):
        values = OmegaConf.to_container(config)
        del values["hydra"]["overrides"], values["hydra"]["job"]["override_dirname"]
        return values

    with composing() as composer:
        before = contents(composer.raw([]))
        assert contents(composer.raw(overrides.split())) == contents(composer.whole(overrides.split()))
        assert contents(composer.raw([])) == before


def test_a_folder_can_be_named_after_the_overrides():
    with composing() as composer:
        folder, _ = composer.sweep_dir(["seed=3", "hydra.sweep.dir=${hydra.job.override_dirname}"])
    assert folder.name == "seed=3"
