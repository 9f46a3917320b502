"""The one kind of table. It draws itself for a terminal and as Markdown; pages/table.html draws it
on a page."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderableType
from rich.padding import Padding
from rich.table import Table as Grid
from rich.text import Text

from tunecli.report.text import figure, markdown, printable

_LEAST_TEXT_WIDTH = 14  # folded any narrower, a column of names is no longer readable
_GAP = 2  # between columns


@dataclass(frozen=True)
class Number:
    """A cell that a page sorts by its value. With `bar`, the value is a share, and is drawn."""

    text: str
    value: float
    bar: bool = False

    def __str__(self) -> str:
        return self.text


def milliseconds(value: float) -> Number:
    return Number(figure(value), value)


def ratio(value: float) -> Number:
    return Number(f"{value:.2f}×", value)


def share(value: float) -> Number:
    return Number("<0.1%" if 0 < value < 0.0005 else f"{value:.1%}", value, bar=True)


@dataclass(frozen=True)
class Table:
    """A heading that starts with ">" is over figures, which are never folded or cut.

    A cell is anything with a text, and None is an empty one. A row may end early.
    """

    headings: Sequence[str]
    rows: Sequence[Sequence[object]]
    styles: Sequence[str] = ()  # a terminal's style for each row, or none at all
    total: Sequence[object] | None = None
    title: str = ""

    @property
    def labels(self) -> list[str]:
        return [printable(heading.removeprefix(">")) for heading in self.headings]

    @property
    def numeric(self) -> list[bool]:
        return [heading.startswith(">") for heading in self.headings]

    def texts(self, row: Sequence[object]) -> list[str]:
        cells = ["" if cell is None else printable(str(cell)) for cell in row]
        return cells + [""] * (len(self.headings) - len(cells))

    def without_empty_columns(self) -> "Table":
        columns = zip(*map(self.texts, self.rows), strict=True)
        kept = [index for index, column in enumerate(columns) if any(column)]

        def narrowed(row: Sequence[object]) -> list[object]:
            return [row[index] for index in kept if index < len(row)]

        return replace(
            self,
            headings=[self.headings[index] for index in kept],
            rows=[narrowed(row) for row in self.rows],
            total=narrowed(self.total) if self.total else None,
        )

    def to_markdown(self) -> str:
        lines = [
            [markdown(label) for label in self.labels],
            ["---:" if numeric else "---" for numeric in self.numeric],
            *([markdown(text) for text in self.texts(row)] for row in self.rows),
        ]
        if self.total:
            lines.append([text and f"**{markdown(text)}**" for text in self.texts(self.total)])
        return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)

    def __rich_console__(self, _: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        """As columns where they fit, and else as a paragraph for each row."""
        rows = [self.texts(row) for row in self.rows]
        styles = list(self.styles) or [""] * len(rows)
        if self.total:
            rows.append(self.texts(self.total))
            styles.append("bold")
        if self.title:
            yield Text(printable(self.title), "bold")
        if widths := self._widths(rows, options.max_width):
            yield self._grid(rows, styles, widths)
        else:
            for row, style in zip(rows, styles, strict=True):
                yield from self._paragraph(row, style)

    def _widths(self, rows: list[list[str]], room: int) -> list[int] | None:
        """The widest columns of text give way first. None if that is not enough."""
        widths = [max(map(cell_len, column)) for column in zip(self.labels, *rows, strict=True)]
        room -= _GAP * (len(widths) - 1)
        foldable = [index for index, numeric in enumerate(self.numeric) if not numeric]
        while sum(widths) > room:
            widest = max(foldable, key=lambda index: widths[index], default=None)
            if widest is None or widths[widest] <= _LEAST_TEXT_WIDTH:
                return None
            widths[widest] -= 1
        return widths

    def _grid(self, rows: list[list[str]], styles: list[str], widths: list[int]) -> Grid:
        grid = Grid(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0))
        for label, numeric, width in zip(self.labels, self.numeric, widths, strict=True):
            justify = "right" if numeric else "left"
            grid.add_column(Text(label), justify=justify, overflow="fold", width=width)  # type: ignore[arg-type]
        for row, style in zip(rows, styles, strict=True):
            grid.add_row(*map(Text, row), style=style)
        return grid

    def _paragraph(self, row: list[str], style: str) -> Iterator[RenderableType]:
        first, *rest = row
        pairs = zip(self.labels[1:], rest, strict=True)
        yield Text(first, style)
        details = ", ".join(f"{label}: {text}" for label, text in pairs if text)
        yield Padding(Text(details, style), (0, 0, 0, 2), expand=False)
