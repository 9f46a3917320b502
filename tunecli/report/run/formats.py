"""A report as terminal tables, Markdown, CSV or JSON."""

import json
from typing import IO, Any

import pandas as pd
import pydantic_core

from tunecli.core.records import RESULTS_VERSION
from tunecli.report.run.frames import Report
from tunecli.report.run.sections import footnotes, sections
from tunecli.report.screen import show
from tunecli.report.text import markdown, spreadsheet


def print_tables(report: Report, file: IO[str]) -> None:
    for section in sections(report):
        show(section.machine, style="bold", file=file)
        show(section.summary, style="dim", file=file)
        show(*section.findings, "", file=file)
        for shown in section.tables + section.appendix:
            show(shown, "", file=file)
    show(*footnotes(report), style="dim", file=file)


def to_markdown(report: Report) -> str:
    blocks = []
    for section in sections(report):
        blocks += [f"## {markdown(section.machine)}", section.summary]
        if section.findings:
            blocks.append("\n".join(f"- {markdown(finding)}" for finding in section.findings))
        for shown in section.tables + section.appendix:
            blocks += [f"### {markdown(shown.title)}", shown.to_markdown()]
    notes = [f"Note: {markdown(note)}" for note in footnotes(report)]
    return "\n\n".join([*blocks, *notes]) + "\n"


def to_csv(report: Report, name: str) -> str:
    """Mappings and lists are written as JSON."""

    def cell(value: Any) -> Any:
        if isinstance(value, str):
            return spreadsheet(value)
        return json.dumps(value) if isinstance(value, dict | list | tuple) else value

    frame: pd.DataFrame = getattr(report, name)
    texts = frame.select_dtypes(exclude=["number", "bool", "datetimetz"])
    cells = {str(key): pd.Series(map(cell, texts[key].tolist()), dtype=object) for key in texts}
    # With this line end, a cell that holds either of its characters is quoted.
    return frame.assign(**cells).to_csv(index=False, float_format="%.10g", lineterminator="\r\n")


def to_json(report: Report, tables: list[str]) -> str:
    """An object with a list of rows for each table. What is unknown is null."""
    frames = {name: getattr(report, name).replace({pd.NaT: None}) for name in tables}
    rows = {name: frame.to_dict("records") for name, frame in frames.items()}
    document = {"version": RESULTS_VERSION, "notes": report.notes, **rows}
    return pydantic_core.to_json(document, indent=1, inf_nan_mode="null").decode() + "\n"
