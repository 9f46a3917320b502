"""The table in a terminal of any width."""

import io

import pytest
from rich.console import Console

from tunecli.report.table import Table

FIGURES = ["0.171", "1,234", "12.34×", "4.4e-07"]
TABLE = Table(
    ["name", ">ms", ">GFLOP/s", ">ratio", ">error", "template"],
    [["@" * 98, *FIGURES, "x86.direct"], ["short", "9.87"]],
    total=["Total", "10.041"],
)


@pytest.mark.parametrize("width", [20, 40, 58, 59, 60, 61, 62, 80, 200])
def test_nothing_is_cut_at_any_width(width):
    Console(file=(out := io.StringIO()), width=width).print(TABLE)
    text = out.getvalue()
    assert all(figure in text for figure in [*FIGURES, "9.87", "10.041"])
    assert text.count("@") == 98
    assert max(map(len, text.splitlines())) <= width


def test_empty_columns_go_with_their_total():
    table = Table(["a", ">b", ">c"], [["x", None, 1], ["y"]], total=["all", 5, 1])
    assert table.without_empty_columns().to_markdown().splitlines() == [
        "| a | c |",
        "| --- | ---: |",
        "| x | 1 |",
        "| y |  |",
        "| **all** | **1** |",
    ]
