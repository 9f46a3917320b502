"""What the report's page and the dashboard share: Jinja templates and the charting library."""

from collections.abc import Iterable
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs, get_plotlyjs_version

from tunecli import __version__
from tunecli.report.text import counted, figure, percent, printable

__all__ = ["PLOTLY_FILE", "get_plotlyjs", "render", "rounded"]

PLOTLY_FILE = f"plotly-{get_plotlyjs_version()}.min.js"


def render(template: str, **values: Any) -> str:
    """Every value is escaped, unless the template marks it safe."""
    environment = Environment(
        loader=PackageLoader(__package__, "pages"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters |= {f.__name__: f for f in (counted, figure, percent, printable)}
    return environment.get_template(template).render(version=__version__, **values)


def rounded(values: Iterable[float | None]) -> list[float | None]:
    """Four significant digits keep a page small. What is not a positive number becomes null."""
    return [float(f"{value:.4g}") if value and 0 < value < 1e300 else None for value in values]
