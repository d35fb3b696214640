"""Scripts that own their loops, under the options that need a GPU."""

import pytest
from own_loops import assert_trains_the_same

pytestmark = pytest.mark.usefixtures("nothing_remembered")


@pytest.mark.parametrize("kind", ["plain", "scaled", "closure", "ema", "gan", "evaluates"])
def test_replays_and_the_fused_optimizer_train_the_same(tmp_path, kind):
    output = assert_trains_the_same(tmp_path, kind, "graphs=cuda", "fusion=optimizer", within=1e-3)
    assert "graphs=cuda" in output.splitlines()[-1], output


@pytest.mark.parametrize("mode", ["layers", "model"])
def test_so_do_replays_of_compiled_code(tmp_path, mode):
    output = assert_trains_the_same(tmp_path, "gan", "graphs=cuda", f"compile={mode}", within=1e-3)
    assert {"graphs=cuda", f"compile={mode}"} <= set(output.splitlines()[-1].replace(",", "").split()), output
