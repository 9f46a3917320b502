"""Tables and lines for a terminal or a pipe. Nothing in them is read as markup."""

from typing import IO

from rich.console import Console
from rich.text import Text

from tunecli.report.table import Table
from tunecli.report.text import printable

_UNBOUNDED = 10_000  # columns, where no screen limits them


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
