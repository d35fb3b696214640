"""Give the exports to axolotl's and LLaMA-Factory's own config classes, which check both keys and values.

    .venv/bin/python tests/checks/export_keys.py [axolotl==VERSION llamafactory==VERSION]

Their wheels go into a temporary folder without their dependencies, so they run on this environment's transformers.
"""

import logging
import os
import subprocess
import sys
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path
from types import SimpleNamespace

sys.path.append(str(Path(__file__).parents[1] / "support"))
from export_cases import as_on_a_gpu, exported_settings

REQUIREMENTS = ["axolotl==0.21.0", "llamafactory==0.9.5"]
SMALL_DEPENDENCIES = ["addict", "colorama", "pillow"]  # that axolotl's schemas import


@cache
def axolotl_config() -> type:
    """Its config class with the Liger plugin's fields, merged as it merges them."""
    from axolotl.integrations.liger.args import LigerArgs
    from axolotl.utils.schemas.config import AxolotlConfigWCapabilities

    return type("Config", (AxolotlConfigWCapabilities, LigerArgs), {"__module__": __name__})


def check_axolotl(settings: dict) -> None:
    if unknown := settings.keys() - axolotl_config().model_fields.keys():
        raise ValueError(f"unknown keys, which it would ignore: {sorted(unknown)}")
    job = {"base_model": "model", "datasets": [{"path": "data", "type": "alpaca"}], "learning_rate": 1e-5}
    job |= {"adapter": "lora", "lora_r": 8, "lora_alpha": 8, "lora_target_linear": True}
    machine = {"capabilities": {"bf16": True, "tf32": True, "n_gpu": 1, "compute_capability": "sm_90"}}
    config = axolotl_config()(**job, **machine, env_capabilities={"torch_version": "2.13.0"}, **settings)
    if changed := {key for key, value in settings.items() if getattr(config, key) != value}:
        raise ValueError(f"it overrides {sorted(changed)}")


def check_llamafactory(settings: dict) -> None:
    from llamafactory.extras.constants import AttentionFunction
    from llamafactory.hparams.parser import _parse_train_args

    with as_on_a_gpu():
        model, *_ = _parse_train_args({"model_name_or_path": "model", "output_dir": "unused"} | settings)
    AttentionFunction(model.flash_attn)  # its parser does not check a choice that comes from YAML
    configure_attention()(SimpleNamespace(model_type="llama"), model)


def configure_attention():
    """LLaMA-Factory's own function. The package around it imports much that is not installed."""
    import llamafactory

    for package in ("model", "model.model_utils"):
        folder = Path(llamafactory.__file__).parent.joinpath(*package.split("."))
        sys.modules.setdefault(f"llamafactory.{package}", SimpleNamespace(__path__=[str(folder)], __spec__=None))
    from llamafactory.model.model_utils.attention import configure_attn_implementation

    return configure_attn_implementation


def refusals(trainer: str, cases: list[dict]) -> Counter[str]:
    found: Counter[str] = Counter()
    for settings in cases:
        try:
            {"axolotl": check_axolotl, "llamafactory": check_llamafactory}[trainer](settings)
        except (ValueError, NotImplementedError) as error:
            found[" ".join(str(error).split())[:200]] += 1
    return found


def main(requirements: list[str]) -> bool:
    os.environ["DISABLE_VERSION_CHECK"] = "1"  # LLaMA-Factory pins an older transformers
    logging.disable(logging.WARNING)
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        options = [
            "-q",
            "--no-deps",
            "--no-compile",
            "--only-binary=:all:",
            "--ignore-requires-python",
            "--target",
            folder,
        ]
        subprocess.run(
            [sys.executable, "-m", "pip", "install", *options, *requirements, *SMALL_DEPENDENCIES], check=True
        )
        sys.path.append(folder)
        for requirement in requirements:
            cases = exported_settings(trainer := requirement.partition("=")[0])
            refused = refusals(trainer, cases)
            print(f"{requirement}: {len(cases)} exports, {refused.total()} refused")
            print(*(f"  {count} times: {why}\n" for why, count in refused.items()), sep="", end="")
            # The checks must be able to fail.
            wrong = {"flash_attn": "fa3"} if trainer == "llamafactory" else {"attn_implementation": "flash"}
            controls = [cases[0] | wrong, cases[0] | {"no_such_key": True}]
            passed &= not refused and refusals(trainer, controls).total() == len(controls)
    return passed


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:] or REQUIREMENTS))
