"""Parse arguments and set the exit status. Commands are imported on use, to keep start-up quick."""

import argparse
import sys
from importlib import import_module

from sweeper import __version__
from sweeper.commands import Outcome
from sweeper.errors import BadInput, is_access_denied, is_disk_full

EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130

COMMANDS = {  # name -> its module in sweeper.commands, and its description
    "tune": ("sweep", "Sweep with your own training command as the workload."),
    "run": ("run", "Run your training command under a folder's winner."),
    "report": ("folder", "Judge a folder again, without running anything."),
    "resume": ("sweep", "Run the cells that a folder still lacks."),
    "status": ("folder", "Show a sweep's progress."),
    "cancel": ("folder", "Stop a sweep, and keep its finished cells."),
    "compare": ("compare", "Show what changed from the first folder to each of the others."),
    "export": ("export", "Print the winner as another trainer's settings."),
}
DESCRIPTION = """\
Find the fastest training setup that still computes the same step and fits in memory.

  sweeper tune -- python train.py --lr 2e-4
  sweeper run outputs/LATEST -- python train.py --lr 2e-4
  sweeper -m precision=bf16,fp32 kernels=liger,none
  sweeper model=ORG/NAME data=train.jsonl 'budget=range(4096,16385,4096)' 'checkpointing=glob(*)'
"""
VERBOSE = "show every cell, figure and reason"
EPILOG = """
Any key that --cfg job shows can be set, such as select.memory_gb=40 or baseline.budget=8k.
hydra.sweep.dir=DIR names the output folder.

exit status: 0 a winner was chosen, 1 no cell qualifies, 2 bad input"""


def main(argv: list[str] | None = None) -> int:
    try:
        outcome = execute(sys.argv[1:] if argv is None else argv)
        return outcome if isinstance(outcome, int) else outcome.status
    except BadInput as error:
        return _fail(str(error), EXIT_BAD_INPUT)
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except OSError as error:
        if is_access_denied(error):
            return _fail(f"{error}\nCheck its permissions, or work on a copy of the folder.", EXIT_BAD_INPUT)
        if not is_disk_full(error):
            raise
        return _fail(f"{error}\nFinished cells are intact. Free some space, then run: sweeper resume DIR", 1)


def execute(arguments: list[str]) -> Outcome | int:
    if arguments and arguments[0] in ("tune", "run"):
        return _with_users_command(arguments[0], arguments[1:])
    if arguments and arguments[0] in COMMANDS:
        return _command(arguments[0], arguments[1:])
    return _sweep(arguments)


def _sweep(arguments: list[str]) -> Outcome | int:
    parser = argparse.ArgumentParser(
        "sweeper",
        usage="sweeper [-m] [options] [KEY=VALUE[,VALUE...] ...]\n       sweeper COMMAND ...",
        description=DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
    )
    parser.add_argument("overrides", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("-h", "--help", action="store_true", help="show this message")
    parser.add_argument("-m", "--multirun", action="store_true", help="as in Hydra; it may be left out")
    parser.add_argument("--dry-run", action="store_true", help="list the cells, and run none")
    parser.add_argument("-v", "--verbose", action="store_true", help=VERBOSE)
    parser.add_argument("-cd", "--config-dir", metavar="DIR", help="a folder of your own options")
    parser.add_argument("-c", "--cfg", choices=["job", "hydra", "all"], help="show the config, and run nothing")
    parser.add_argument("--resolve", action="store_true", help="with --cfg, resolve interpolations")
    parser.add_argument("--version", action="version", version=__version__)
    options = parser.parse_intermixed_args(arguments)
    if options.help:
        from sweeper.commands.describe import describe_groups

        commands = [f"  {name:<16}{description}" for name, (_, description) in COMMANDS.items()]
        print(parser.format_help(), "commands:", *commands, describe_groups(options.config_dir), EPILOG, sep="\n")
        return 0
    if options.cfg:
        from sweeper.commands.describe import show_config

        return show_config(options.overrides, options.config_dir, options.cfg, options.resolve)
    from sweeper.commands.sweep import sweep

    return sweep(options.overrides, options.config_dir, options.dry_run, options.verbose)


def _with_users_command(name: str, arguments: list[str]) -> Outcome | int:
    """`tune` and `run`. All that follows the first `--` is the user's command, and is not parsed."""
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    own, command = arguments[:cut], arguments[cut + 1 :]
    usage = f"sweeper {name} [options] {'[KEY=VALUE[,VALUE...] ...]' if name == 'tune' else 'DIR'} -- COMMAND..."
    if not (command or {"-h", "--help"} & set(own)):
        raise BadInput(f"Give your training command after --.\nUsage: {usage}")
    parser = argparse.ArgumentParser(f"sweeper {name}", usage, COMMANDS[name][1])
    add = parser.add_argument
    if name == "run":
        from sweeper.commands.run import run

        add("path", metavar="DIR", help="an output folder, or a winner.yaml")
        add("--strict", action="store_true", help="fail, and do not warn, if a part of the winner has to be left out")
        return run(command=command, **vars(parser.parse_args(own)))
    from sweeper.commands.sweep import sweep

    add(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="with any option of a setup it runs that grid, and else searches",
    )
    add("-m", "--multirun", action="store_true", help="as in Hydra; it may be left out")
    add("--dry-run", action="store_true", help="start the command and list the cells, but run none")
    add("-v", "--verbose", action="store_true", help=VERBOSE)
    add("-cd", "--config-dir", metavar="DIR", help="a folder of your own options")
    options = parser.parse_intermixed_args(own)
    return sweep(options.overrides, options.config_dir, options.dry_run, options.verbose, command)


def _command(name: str, arguments: list[str]) -> Outcome | int:
    """Parse a command's arguments, and pass them by keyword to the function of the same name in its module."""
    module, description = COMMANDS[name]
    parser = argparse.ArgumentParser(f"sweeper {name}", description=description)
    add = parser.add_argument
    add("path", metavar="DIR" if name == "compare" else "dir")
    if name in ("report", "resume"):
        add("-v", "--verbose", action="store_true", help=VERBOSE)
    if name == "report":
        add("overrides", nargs="*", default=[], help="select.*, check.* and price_per_gpu_hour; the folder keeps them")
    elif name == "resume":
        add("overrides", nargs="*", default=[], help="select.*, check.*, timing.* and launcher.* keys")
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
    parse = parser.parse_intermixed_args if name in ("report", "resume", "compare") else parser.parse_args
    options = vars(parse(arguments))
    return getattr(import_module(f"sweeper.commands.{module}"), name)(**options)


def _fail(message: str, status: int) -> int:
    from sweeper.report.terminal import console, say

    say(console(stderr=True), f"Error: {message}")
    return status
