"""Changes to sweeper that each break one of the rules of docs/guide.md. They last as long as the process."""

from sweeper.kernels.lora import Fused
from sweeper.loops.trainer import stock
from sweeper.loops.trainer.run import Run
from sweeper.options.fusion import Fusion, LoraPath
from sweeper.options.precision import Dtype, Precision
from sweeper.shadow import install, shadow
from sweeper.shadow.check import Findings


def an_option_stays_on_the_model():
    own_finish = Run._finish_steps

    def finish(run):
        if run.steps:
            Fusion(lora=LoraPath.fused).apply(install.bare(run.trainer.model, run.winner.setup))
        own_finish(run)

    Run._finish_steps = finish


def the_check_runs_the_users_loss():
    stock.users_code = lambda trainer: iter(())
    stock.STOCK_MODULES += ("__main__",)


def the_precision_is_lowered():
    shadow.Shadow.script_precision = Precision(Dtype.bf16)


def a_wrong_kernel():
    """This alone breaks no rule, since the check leaves it out."""
    own = Fused.backward
    Fused.backward = lambda *args: tuple(None if each is None else 1.02 * each for each in own(*args))


def a_wrong_kernel_runs_unchecked():
    a_wrong_kernel()
    shadow.check = lambda *_: Findings(removed_padding=True)
