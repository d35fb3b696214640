"""Parse arguments and set the exit status. Commands are imported on use, to keep start-up quick."""

import argparse
import os
import sys
from importlib import import_module
from io import TextIOWrapper
from itertools import zip_longest
from typing import NoReturn

from sweeper import __version__
from sweeper.commands import Outcome
from sweeper.errors import BadInput, is_access_denied, is_disk_full
from sweeper.redaction import Vault, redact

EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141

COMMANDS = {  # name -> its module in sweeper.commands, and its description
    "tune": ("sweep", "Sweep with your own training command as the workload."),
    "run": ("run", "Run your training command, and tune it on the way or apply a folder's winner."),
    "report": ("folder", "Judge a folder again, without running anything."),
    "resume": ("sweep", "Run the cells that a folder still lacks."),
    "status": ("folder", "Show a sweep's progress."),
    "cancel": ("folder", "Stop a sweep, and keep its finished cells."),
    "compare": ("compare", "Show what changed from the first folder to each of the others."),
    "export": ("export", "Print the winner as another trainer's settings."),
}
DESCRIPTION = """\
Find the fastest training setup that still computes the same step and fits in memory.

  sweeper run -- python train.py --lr 2e-4
  sweeper tune -- python train.py --lr 2e-4
  sweeper -m precision=bf16,fp32 kernels=liger,none
  sweeper model=ORG/NAME data=train.jsonl 'budget=range(4096,16385,4096)' 'checkpointing=glob(*)'
"""
TUNE_DESCRIPTION = f"""\
{COMMANDS["tune"][1]}
With any option of a setup among the overrides it runs that grid, and else it searches."""
OVERRIDES = "[KEY=VALUE[,VALUE...] ...]"
INFO = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
VERBOSE = "show every cell, figure and reason"
EPILOG = """
Any key that --cfg job shows can be set, such as select.memory_gb=40 or baseline.budget=8k.
hydra.sweep.dir=DIR names the output folder.

exit status: 0 a winner was chosen, 1 no cell qualifies, 2 bad input"""


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does, for a terminal that is ASCII
    arguments = sys.argv[1:] if argv is None else argv
    Vault().hide(arguments)  # so that an error can quote them
    try:
        outcome = execute(arguments)
        return outcome if isinstance(outcome, int) else outcome.status
    except BadInput as error:
        return _fail(str(error), EXIT_BAD_INPUT)
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would flush it again at exit
        return EXIT_BROKEN_PIPE
    except OSError as error:
        if is_access_denied(error):
            return _fail(f"{error}\nCheck its permissions, or work on a copy of the folder.", EXIT_BAD_INPUT)
        if not is_disk_full(error):
            raise
        return _fail(f"{error}\nFinished cells are intact. Free some space, then run: sweeper resume DIR", 1)


def execute(arguments: list[str]) -> Outcome | int:
    name = arguments[0] if arguments and arguments[0] in COMMANDS else None
    own = arguments[bool(name) :]
    command = []
    if name in ("tune", "run"):  # all that follows the first `--` is the user's command, and is not parsed
        cut = own.index("--") if "--" in own else len(own)
        own, command = own[:cut], own[cut + 1 :]
        if not (command or {"-h", "--help"} & set(own)):
            raise BadInput(f"Give your training command after --.\nUsage: {parser_of(name).usage}")
    if name == "tune" and {"-r", "--run"} & set(own):
        raise BadInput("`tune` trains nothing. Leave out --run, and afterwards: sweeper run outputs/LATEST -- COMMAND")
    # argparse would take the override in `--info KEY=VALUE` for a topic.
    own = [
        f"{word}=all" if word in ("-i", "--info") and "=" in (after or "") else word
        for word, after in zip_longest(own, own[1:])
    ]
    options = parser_of(name).parse_intermixed_args(own)
    if name is None or name == "tune":
        return _sweep(options, command, name)
    function = getattr(import_module(f"sweeper.commands.{COMMANDS[name][0]}"), name)
    return function(**vars(options), **({"command": command} if command else {}))


def _sweep(options: argparse.Namespace, command: list[str], name: str | None) -> Outcome | int:
    """Run a sweep, or answer one of Hydra's flags that only ask about it."""
    from sweeper.commands import describe
    from sweeper.plan.presets import ConfigFlags

    flags = ConfigFlags(options.config_dir, options.config_path, options.config_name)
    if options.help:
        commands = [f"  {each:<16}{description}" for each, (_, description) in COMMANDS.items()]
        more = [] if name else ["commands:", *commands, describe.describe_groups(flags), EPILOG]
        print(parser_of(name).format_help(), *more, sep="\n")
        return 0
    if options.shell_completion:
        from sweeper.commands.completion import complete

        return complete(options.overrides, COMMANDS, parser_of)
    if options.cfg:
        return describe.show_config(options.overrides, flags, options.cfg, options.package, options.resolve)
    if options.package or options.resolve:
        raise BadInput("--package and --resolve need --cfg job.")
    if options.info:
        return describe.show_info(options.overrides, flags, options.info)
    from sweeper.commands.sweep import sweep

    return sweep(options.overrides, flags, options.dry_run, options.verbose, command)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(redact(message))


def parser_of(name: str | None) -> argparse.ArgumentParser:
    """A command's parser. Its arguments go by keyword to the function of the same name in the command's module."""
    if name is None:
        usage = f"sweeper [-m] [options] {OVERRIDES}\n       sweeper COMMAND ..."
        return _sweep_parser("sweeper", usage, DESCRIPTION)
    if name == "tune":
        return _sweep_parser("sweeper tune", f"sweeper tune [options] {OVERRIDES} -- COMMAND...", TUNE_DESCRIPTION)
    parser = _Parser(f"sweeper {name}", description=COMMANDS[name][1])
    add = parser.add_argument
    if name == "run":
        parser.usage = "sweeper run [options] [DIR] [KEY=VALUE ...] -- COMMAND..."
        folder = "an output folder or a winner.yaml, without which it tunes as it trains"
        keys = "options such as precision=bf16, select.memory_gb, check.*, and without DIR, hydra.sweep.dir"
        add("words", nargs="*", default=[], metavar="DIR, KEY=VALUE", help=f"{folder}; {keys}")
        add("--strict", action="store_true", help="exit with status 2 if the winner, or a part of it, is not applied")
        return parser
    add("path", metavar="DIR" if name == "compare" else "dir")
    if name in ("report", "resume"):
        add("-v", "--verbose", action="store_true", help=VERBOSE)
    if name == "report":
        add("overrides", nargs="*", default=[], help="select.*, check.*, price_per_gpu_hour (all kept), and tracker")
    elif name == "resume":
        add("overrides", nargs="*", default=[], help="select.*, check.*, timing.*, launcher.*, files.* and tracker.*")
        failed = "also rerun cells that crashed, timed out or ran out of memory"
        add("--failed", dest="retry_failed", action="store_true", help=failed)
    elif name == "compare":
        add("others", metavar="DIR", nargs="+")
        add("--json", dest="as_json", action="store_true", help="print JSON instead of tables")
        add("--html", metavar="FILE", help="also write an HTML page")
        regression = "exit 1 if a gradient or a verdict changed, or speed or memory is worse by this (such as 0.05)"
        add("--threshold", type=float, metavar="SHARE", help=regression)
        add("--speed-only", action="store_true", help="with --threshold, ignore gradients, verdicts and memory")
    elif name == "export":
        add("--to", dest="target", required=True, choices=["trainer", "trl", "axolotl", "llamafactory", "flags"])
        add("--workload", dest="workload_id", metavar="ID", help="which workload, if the folder has several")
        add("--flags", dest="flags_file", metavar="FILE", help="for --to flags: a mapping to replace the sweep's own")
    return parser


def _sweep_parser(program: str, usage: str, description: str) -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = _Parser(program, usage, description, formatter_class=formatter, add_help=False)
    add = parser.add_argument
    add("overrides", nargs="*", help=argparse.SUPPRESS)
    add("-h", "--help", "--hydra-help", action="store_true", help="show this message")
    add("--dry-run", action="store_true", help="list the cells, and run none")
    add("-v", "--verbose", action="store_true", help=VERBOSE)
    add("--version", action="version", version=__version__)
    add = parser.add_argument_group("as in Hydra").add_argument
    add("-m", "--multirun", "-r", "--run", action="store_true", help="either may be left out")
    add("-cd", "--config-dir", metavar="DIR", help="a folder of your own options")
    add("-cn", "--config-name", metavar="NAME", help="a primary config of your own, such as a sweep's multirun.yaml")
    add("-cp", "--config-path", metavar="DIR", help="the folder of that config, and of its options")
    add("-c", "--cfg", choices=["job", "hydra", "all"], help="show the config, and run nothing")
    add("-p", "--package", metavar="KEY", help="with --cfg, show only this part")
    add("--resolve", action="store_true", help="with --cfg, resolve interpolations")
    add("-i", "--info", nargs="?", const="all", choices=INFO, metavar="TOPIC", help=f"one of: {', '.join(INFO)}")
    add("-sc", "--shell-completion", action="store_true", help='for tab completion: eval "$(sweeper -sc install=bash)"')
    return parser


def _fail(message: str, status: int) -> int:
    from sweeper.report.terminal import console, say

    say(console(stderr=True), f"Error: {redact(message)}")
    return status
