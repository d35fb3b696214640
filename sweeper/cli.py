"""Arguments and exit statuses. Commands are imported when called, so that each pays only for its own."""

import argparse
import sys

from sweeper import __version__
from sweeper.errors import BadInput, is_disk_full

EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130

DESCRIPTION = """\
Find the fastest training setup that still computes the same step and fits in memory.

  sweeper -m precision=bf16,fp32 kernels=liger,none
  sweeper model=ORG/NAME data=train.jsonl 'budget=range(4096,16385,4096)' 'checkpointing=glob(*)'
"""
EPILOG = """
Any key that --cfg job shows can be set, such as select.memory_gb=40 or baseline.budget=8k.
hydra.sweep.dir=DIR names the output folder.

exit status: 0 a winner was chosen, 1 no cell qualifies, 2 bad input"""


def main(argv: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else argv
    try:
        if arguments and arguments[0] in COMMANDS:
            name, *rest = arguments
            run = COMMANDS[name]
            return run(argparse.ArgumentParser(f"sweeper {name}", description=run.__doc__), rest)
        return _sweep(arguments)
    except BadInput as error:
        return _fail(str(error), EXIT_BAD_INPUT)
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except OSError as error:
        if not is_disk_full(error):
            raise
        return _fail(f"{error}\nFinished cells are whole. Make room, then run: sweeper resume DIR", 1)


def _sweep(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "sweeper",
        usage="sweeper [-m] [options] [KEY=VALUE[,VALUE...] ...]\n       sweeper COMMAND DIR ...",
        description=DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
    )
    parser.add_argument("overrides", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("-h", "--help", action="store_true", help="show this message")
    parser.add_argument("-m", "--multirun", action="store_true", help="as in Hydra; it may be left out")
    parser.add_argument("--dry-run", action="store_true", help="list the cells, and run none")
    parser.add_argument("-cd", "--config-dir", metavar="DIR", help="a folder of your own options")
    parser.add_argument("-c", "--cfg", choices=["job", "hydra", "all"], help="show the config, and run nothing")
    parser.add_argument("--resolve", action="store_true", help="with --cfg, resolve interpolations")
    parser.add_argument("--version", action="version", version=__version__)
    options = parser.parse_intermixed_args(arguments)
    if options.help:
        from sweeper.commands.describe import describe_groups

        commands = [f"  {name:<16}{run.__doc__}" for name, run in COMMANDS.items()]
        print(parser.format_help(), "commands:", *commands, describe_groups(options.config_dir), EPILOG, sep="\n")
        return 0
    if options.cfg:
        from sweeper.commands.describe import show_config

        return show_config(options.overrides, options.config_dir, options.cfg, options.resolve)
    from sweeper.commands.sweep import sweep

    return sweep(options.overrides, options.config_dir, options.dry_run)


def _report(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    """Judge a folder again, without running anything."""
    parser.add_argument("dir")
    parser.add_argument("overrides", nargs="*", default=[], help="select.* and check.* keys")
    options = parser.parse_args(arguments)
    from sweeper.commands.report import report

    return report(options.dir, options.overrides)


def _resume(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    """Run the cells that a folder still lacks."""
    parser.add_argument("dir")
    parser.add_argument("overrides", nargs="*", default=[], help="select.*, check.*, timing.* and launcher.* keys")
    parser.add_argument(
        "--failed", action="store_true", help="also run again cells that crashed, hung or lacked memory"
    )
    options = parser.parse_intermixed_args(arguments)
    from sweeper.commands.sweep import resume

    return resume(options.dir, options.overrides, options.failed)


def _status(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    """Show how far a sweep is."""
    parser.add_argument("dir")
    options = parser.parse_args(arguments)
    from sweeper.commands.control import status

    return status(options.dir)


def _cancel(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    """Stop a sweep, and keep its finished cells."""
    parser.add_argument("dir")
    options = parser.parse_args(arguments)
    from sweeper.commands.control import cancel

    return cancel(options.dir)


def _compare(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    """Show what changed from the first folder to each of the others."""
    parser.add_argument("first", metavar="DIR")
    parser.add_argument("others", metavar="DIR", nargs="+")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument("--html", metavar="FILE", help="also write a page")
    regression = "exit 1 if a cell lost its verdict, or over this share (such as 0.05) in speed or memory"
    parser.add_argument("--threshold", type=float, metavar="SHARE", help=regression)
    options = parser.parse_intermixed_args(arguments)
    from sweeper.commands.compare import compare

    return compare([options.first, *options.others], options.json, options.html, options.threshold)


def _export(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    """Write the winner in another trainer's words."""
    parser.add_argument("dir")
    parser.add_argument("--to", required=True, choices=["trainer", "trl", "axolotl", "llamafactory", "flags"])
    parser.add_argument("--workload", metavar="ID", help="where the folder has several")
    parser.add_argument("--flags", metavar="FILE", help="for --to flags: a mapping in place of the sweep's own")
    options = parser.parse_args(arguments)
    from sweeper.commands.export import export

    return export(options.dir, options.to, options.workload, options.flags)


COMMANDS = {run.__name__[1:]: run for run in (_report, _resume, _status, _cancel, _compare, _export)}


def _fail(message: str, status: int) -> int:
    from sweeper.report.console import console, say

    say(console(stderr=True), f"Error: {message}")
    return status
