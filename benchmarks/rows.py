"""The rows of the table in docs/benchmarks.md. Each is a command of ours, and the one that it is compared with."""

import sys
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent
EXAMPLES = HERE.parent / "examples"
UNSLOTH, LLAMA_FACTORY = "Unsloth", "LLaMA-Factory"  # each has its own pins, and so its own interpreter
OWN_LOOPS = {
    "gpt2_loop": "--vocabulary 50304 --context 1024 --width 768 --heads 12 --layers 12 --batch 4 --accumulate 1"
    " --steps 100000",
    "accelerate_loop": "--batch 8 --accumulate 1 --bf16",
    "lightning_images": "--width 64 --depths 3 4 6 3 --batch 128 --workers 4 --epochs 2000 --precision bf16-mixed",
    "diffusion_lora": "--data inputs/pictures.pt --batch 4 --epochs 1000 --bf16",
    "embeddings": "--batch 64 --epochs 100 --bf16",
}
OWN_LOOP_STEPS = 600
UNSLOTHS_BEST = {"dpo": ["--batch=4", "--no-checkpointing"], "grpo": []}  # where one batch a step would not fit
T4_LIMIT = "select.memory_gb=13.5"  # the default on a T4
LINEAR = "adapter.targets=[q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj]"


@dataclass
class Command:
    """A script with its arguments, under a sweeper command, or either alone."""

    script: list[str] = field(default_factory=list)
    sweeper: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    needs: str = ""  # the library whose interpreter runs the script

    def words(self, python: str, overrides: list[str], arguments: list[str]) -> list[str]:
        """`overrides` are more for sweeper, and `arguments` for the script."""
        script = [python, *self.script, *arguments] if self.script else []
        if not self.sweeper:
            return script
        sweeper = [sys.executable, "-m", "sweeper", *self.sweeper, *overrides]
        return [*sweeper, "--", *script] if script else sweeper


@dataclass
class Row:
    ours: Command
    peer_name: str = ""
    peer: Command | None = None
    inputs: Command | None = None  # writes them, unless they are there
    unit: str = "tokens/s"


def everyday(job: str, *overrides: str, arguments: str = "", env: dict[str, str] | None = None) -> Row:
    """Beside Unsloth at its best."""
    script = [str(HERE / "everyday.py"), job, *arguments.split()]
    at_its_best = ["--unsloth", *UNSLOTHS_BEST.get(job, ["--batch=8", "--no-checkpointing"])]
    ours = Command(script, ["run", *overrides], env or {})
    return Row(ours, UNSLOTH, Command([*script, *at_its_best], needs=UNSLOTH), Command([*script, "--save"]))


def _everyday_rows(job: str) -> dict[str, Row]:
    row = everyday(job)
    script = row.ours.script
    searching = Command(script, ["run", "hydra.sweep.dir=winner"])
    return {
        job: row,
        f"{job}-script": Row(row.ours, "the script", Command(script), row.inputs),
        f"{job}-known": Row(searching, "`run DIR`", Command(script, ["run", "winner"]), row.inputs),
        f"{job}-setups": Row(row.ours, "the best of eight", Command([str(HERE / "setups.py"), job]), row.inputs),
        f"{job}-tune": Row(Command(script, ["tune"]), inputs=row.inputs),
    }


def _llama_factory() -> Row:
    trl = everyday("alpaca", arguments="--batch=1")
    script = [str(HERE / "llama_factory.py"), *trl.ours.script[1:]]
    return Row(Command(script, ["run"], needs=LLAMA_FACTORY), "`SFTTrainer` under `run`", trl.ours, trl.inputs)


def _on_a_t4() -> Row:
    row = everyday("qlora", T4_LIMIT, arguments="--fp16", env={"SWEEPER_CARD": "t4"})
    return Row(row.ours, "bf16 in the same memory", everyday("qlora", T4_LIMIT).ours, row.inputs)


def _sft(name: str) -> Row:
    script = [str(HERE / "sft.py"), name]
    return Row(Command(script), UNSLOTH, Command([*script, "--unsloth"], needs=UNSLOTH))


def _own_loop_rows(example: str) -> dict[str, Row]:
    def clocked(script: Path, steps: int) -> list[str]:
        return [str(HERE / "clock.py"), str(steps), str(script), *OWN_LOOPS[example].split()]

    written, by_hand = EXAMPLES / f"{example}.py", HERE / f"hand_tuned/tuned_{example}.py"
    ours = Command(clocked(written, OWN_LOOP_STEPS), ["run"])
    copy = Command(clocked(by_hand, 100))
    common = Command([str(HERE / "own_inputs.py")]), "steps/s"
    return {
        example: Row(ours, "its hand-tuned copy", copy, *common),
        f"{example}-script": Row(ours, "the script", Command(clocked(written, 100)), *common),
        f"{example}-tuned": Row(Command(clocked(by_hand, OWN_LOOP_STEPS), ["run"]), "itself", copy, *common),
    }


ROWS = {
    **_everyday_rows("qlora"),
    **_everyday_rows("gemma"),
    **{job: everyday(job) for job in ("agent", "dpo", "vlm")},
    "qlora-18gb": everyday("qlora", "select.memory_gb=18"),
    "qlora-8gb": everyday("qlora", "select.memory_gb=8"),
    "qlora-t4": _on_a_t4(),
    **{name: row for name, row in _everyday_rows("grpo").items() if name in ("grpo", "grpo-script", "grpo-tune")},
    "bert-script": _everyday_rows("bert")["bert-script"],
    "llama-factory": _llama_factory(),
    **{name: _sft(name) for name in ("dense", "dropout", "short", "moe", "nf4", "nf4-lean", "lean")},
    "longest": Row(Command([str(HERE / "sft.py"), "longest"])),
    "shard": Row(Command([str(HERE / "shard.py")])),
    "search": Row(
        Command(sweeper=["+experiment=auto", "model=qwen3-4b", "data=benchmark", "select.memory_gb=72", LINEAR])
    ),
    "grid": Row(Command(sweeper=["precision=bf16,fp32", "kernels=liger,none"])),
    **{name: row for example in OWN_LOOPS for name, row in _own_loop_rows(example).items()},
}
