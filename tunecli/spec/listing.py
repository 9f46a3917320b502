"""The operators' keys as text for a terminal."""

import shutil
import textwrap

from tunecli.spec.reference import families, family_of, keys, paragraphs
from tunecli.spec.workloads import Around


def _wrapped(lead: str, text: str) -> str:
    width = max(len(lead) + 30, min(shutil.get_terminal_size((100, 0)).columns, 120))
    return (
        textwrap.fill(text, width, initial_indent=lead, subsequent_indent=" " * len(lead)) or lead
    )


def all_operators() -> str:
    blocks = []
    for kind, names in families().items():
        required = [key.name for key in keys(kind) if key.default == "required"]
        optional = [key.name for key in keys(kind) if key.name not in required]
        lines = [", ".join(names), _wrapped("  ", paragraphs(kind)[0])]
        for label, found in ("required", required), ("optional", optional):
            lines += [_wrapped(f"  {label}: ", " ".join(found))] if found else []
        blocks.append("\n".join(lines))
    common = " ".join(Around.model_fields)
    return "\n\n".join([*blocks, f"All take: {common}. `tunecli ops OP` explains each key."])


def one_operator(name: str) -> str:
    kind = family_of(name)
    rows = [("KEY", "DEFAULT", "MEANING")]
    rows += [(key.name, key.default, key.meaning) for key in keys(kind) + keys(Around)]
    first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
    lines = [_wrapped(f"{a:{first}}  {b:{second}}  ", c) for a, b, c in rows]
    text = "\n\n".join(_wrapped("", paragraph) for paragraph in paragraphs(kind))
    return "\n".join([", ".join(families()[kind]), text, "", *lines])
