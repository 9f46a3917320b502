"""Tables and lines for a terminal or a pipe. Nothing in them is read as markup."""

from collections.abc import Iterable, Sequence
from typing import IO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tunecli.report.text import printable

_UNBOUNDED = 10_000  # columns, where no screen limits them


def table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], styles: Sequence[str] = ()
) -> Table:
    """A heading that starts with ">" is over figures: a narrow screen folds the others instead.

    `styles` has one for each row, or none.
    """
    made = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for heading in headings:
        figures = heading.startswith(">")
        title = Text(printable(heading.removeprefix(">")))
        made.add_column(
            title, justify="right" if figures else "left", overflow="fold", no_wrap=figures
        )
    for index, row in enumerate(rows):
        cells = (Text(printable("" if cell is None else str(cell))) for cell in row)
        made.add_row(*cells, style=styles[index] if styles else None)
    return made


def show(*parts: Table | str, style: str = "", file: IO[str] | None = None) -> None:
    """One below the other, on stdout unless a `file` is given."""
    console = Console(file=file)
    if not console.is_terminal:
        console.width = _UNBOUNDED
    for part in parts:
        if isinstance(part, str):
            console.print(Text(printable(part), style), soft_wrap=True)
        else:
            console.print(part)
