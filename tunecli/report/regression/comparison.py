"""A comparison for the terminal, for a pull request, and as JUnit XML."""

import math
from collections import Counter
from typing import get_args
from xml.etree import ElementTree

from tunecli.report.regression.verdicts import FAILING, Comparison, Judgement, Verdict
from tunecli.report.screen import show
from tunecli.report.table import Table
from tunecli.report.text import figure, machine_label, markdown, printable

_ORDER = get_args(Verdict)
_HEADINGS = ("workload", "verdict", ">base ms", ">new ms", ">change", ">interval", "notes")
_STYLES = {**dict.fromkeys(FAILING, "bold red"), "inconclusive": "yellow", "faster": "green"}


def _percent(log_ratio: float) -> str:
    return f"{math.expm1(min(log_ratio, 100)):+.1%}"


def _cells(judgement: Judgement) -> list[str]:
    figures = [""] * 4
    if e := judgement.estimate:
        interval = " to ".join(map(_percent, e.certain))
        figures = [figure(e.base_ms), figure(e.new_ms), _percent(e.change), interval]
    return [judgement.name, judgement.verdict, *figures, "; ".join(judgement.notes)]


def _table(judgements: list[Judgement]) -> Table:
    styles = [_STYLES.get(judgement.verdict, "") for judgement in judgements]
    return Table(_HEADINGS, [_cells(judgement) for judgement in judgements], styles)


def _worst_first(comparison: Comparison) -> list[Judgement]:
    def badness(j: Judgement) -> tuple[int, float]:
        return _ORDER.index(j.verdict), -j.estimate.change if j.estimate else 0

    return sorted(comparison.judgements, key=badness)


def _headline(comparison: Comparison) -> str:
    counts = Counter(judgement.verdict for judgement in _worst_first(comparison))
    tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    return f"{'Failed' if comparison.failed else 'Passed'}: {tally}"


def _context(comparison: Comparison) -> list[str]:
    machine = machine_label(comparison.machine, comparison.cache)
    changed = (f"Changed {change}" for change in comparison.changes)
    return [f"Threshold {comparison.threshold * 100:g}%, on {machine}", *changed]


def print_comparison(comparison: Comparison) -> None:
    show(_table(_worst_first(comparison)), *_context(comparison), _headline(comparison))


def to_markdown(comparison: Comparison) -> str:
    """What needs attention stands in the open, and the unchanged are folded away."""

    def listed(judgements: list[Judgement]) -> list[str]:
        return [_table(judgements).to_markdown(), ""] if judgements else []

    ordered = _worst_first(comparison)
    lines = [f"### Kernel timings. {_headline(comparison)}", ""]
    lines += listed([j for j in ordered if j.verdict != "unchanged"])
    if same := [j for j in ordered if j.verdict == "unchanged"]:
        summary = f"<details><summary>{len(same)} unchanged</summary>"
        lines += [summary, "", *listed(same), "</details>", ""]
    return "\n".join([*lines, *(f"- {markdown(line)}" for line in _context(comparison)), ""])


def to_junit(comparison: Comparison) -> str:
    """A test case for each workload. One without a clear verdict is skipped, not passed."""
    verdicts = [judgement.verdict for judgement in comparison.judgements]
    totals = {
        "tests": str(len(verdicts)),
        "failures": str(sum(verdict in FAILING for verdict in verdicts)),
        "errors": "0",
        "skipped": str(verdicts.count("inconclusive")),
    }
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals, name="tunecli")
    for judgement in comparison.judgements:
        name, verdict, base, new, change, _, notes = map(printable, _cells(judgement))
        times = f"{base} ms → {new} ms ({change})" if judgement.estimate else ""
        text = "; ".join(filter(None, [verdict, times, notes]))
        seconds = judgement.estimate.new_ms / 1e3 if judgement.estimate else 0
        case = ElementTree.SubElement(
            suite, "testcase", classname="tunecli", name=name, time=f"{seconds:.6f}"
        )
        if verdict in FAILING:
            ElementTree.SubElement(case, "failure", type=verdict, message=text).text = text
        elif verdict == "inconclusive":
            ElementTree.SubElement(case, "skipped", message=text)
        else:
            ElementTree.SubElement(case, "system-out").text = text
    ElementTree.indent(root)
    xml = ElementTree.tostring(root, "utf-8", xml_declaration=True).decode()
    return xml.translate({0xFFFE: "?", 0xFFFF: "?"}) + "\n"  # XML has no way to write these two
