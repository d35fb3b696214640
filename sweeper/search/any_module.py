"""The setups for a model of which nothing is known but that it is an `nn.Module`. The gains are rough guesses."""

from collections.abc import Iterator
from dataclasses import replace

from sweeper.options.compile import COMPILE_S, CompileMode
from sweeper.options.fusion import LoraPath
from sweeper.records import Choice
from sweeper.search.job import JobFacts
from sweeper.search.search import Neighbour

GAINS = {"channels-last": 0.2, "blocks": 0.25, "whole": 0.25, "whole after blocks": 0.08}
CHECK_S, BLOCK_S = 2, 20  # the start-up check, and compiling one block
COMPILE_S_PER_LEAF = 0.4  # of a whole model: Stable Diffusion's UNet takes over five minutes
WAITS_BELOW_S = 0.1  # a step that is this short probably waits for the host; a longer one less so
GRAPHS_GAIN = 0.4


def first_options(given: Choice, job: JobFacts) -> Choice | None:
    """The options that cost nothing to try.

    None for a script that compiles: all that they would add is its optimizer.
    """
    if job.compiles and not job.pinned:
        return None
    wanted = ["checkpointing=none", "fusion=optimizer"]
    choice = given.with_named(*(word for word in wanted if word.partition("=")[0] not in job.pinned))
    if job.blocks.has_lora and "fusion" not in job.pinned:
        choice = choice.with_option("fusion", replace(choice.setup.fusion, lora=LoraPath.fused))
    return choice


def neighbours(choice: Choice, job: JobFacts, step_s: float) -> Iterator[Neighbour]:
    """A CPU gets none, since compiling for it needs a C++ compiler, and seldom pays."""
    setup = choice.setup
    if not job.context.on_gpu:
        return
    if not setup.graphs.active:
        waiting = GRAPHS_GAIN * min(1, WAITS_BELOW_S / step_s) ** 0.5
        yield Neighbour(choice.with_named("graphs=cuda"), waiting, CHECK_S + 8 * step_s)
    if job.context.model.has_feature_maps and not (setup.fusion.channels_last or setup.compiled):
        layout = replace(setup.fusion, channels_last=True)
        yield Neighbour(choice.with_option("fusion", layout), GAINS["channels-last"], CHECK_S + 8 * step_s)
    if job.blocks.are_alike and not setup.compiled:
        yield Neighbour(choice.with_named("compile=layers"), GAINS["blocks"], BLOCK_S)
    if setup.compile.mode is not CompileMode.model:
        gain = GAINS["whole after blocks" if setup.compiled else "whole"]
        cost_s = max(COMPILE_S, COMPILE_S_PER_LEAF * job.blocks.leaves)
        yield Neighbour(choice.with_named("compile=model"), gain, cost_s)
