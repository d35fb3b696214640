"""Printing to a terminal or a log. Users' text is only ever text: never markup, and never a control sequence."""

import re
import textwrap

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

PIPE_WIDTH = 400  # a log or a pipe has no edge to wrap at
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
STATUS_STYLES = {
    "winner": "green",
    "equivalent": "green",
    "different": "red",
    "unchecked": "yellow",
    "provisional": "yellow",
    "unsupported": "dim",
    "skipped": "dim",
    "pending": "dim",
    **dict.fromkeys(("oom", "timeout", "crashed", "cancelled", "preempted", "lost"), "red"),
}


def console(stderr: bool = False) -> Console:
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False, force_jupyter=False)
    if not made.is_terminal:
        made.width = PIPE_WIDTH
    return made


def plain(content: str) -> str:
    return CONTROL.sub(lambda match: repr(match[0])[1:-1], content)


def text(content: str, style: str | None = None) -> Text:
    return Text(plain(content), style or "")


def say(out: Console, content: str, style: str | None = None) -> None:
    """Print a line without wrapping it, so that a path or a command can be copied."""
    out.print(text(content, style), soft_wrap=True)


def wrap(out: Console, content: str, style: str | None = None, indent: int = 0) -> None:
    """Print sentences, broken between words at the console's width."""
    wrapper = textwrap.TextWrapper(
        out.width, " " * indent, " " * max(indent, 2), break_on_hyphens=False, break_long_words=False
    )
    for paragraph in plain(content).splitlines():
        say(out, wrapper.fill(paragraph), style)


def new_table(*headings: str, figures: tuple[str, ...] = ()) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        numeric = heading in figures
        table.add_column(text(heading), justify="right" if numeric else "left", no_wrap=numeric, overflow="fold")
    return table


def show_table(out: Console, table: Table) -> None:
    """Print a table without trailing spaces, which would clutter a log."""
    for segments in out.render_lines(table, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        out.print(line, soft_wrap=True)
