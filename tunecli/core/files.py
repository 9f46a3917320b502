"""Finding the files that ship with the package, and those that it keeps between runs."""

import os
from pathlib import Path


def shipped(folder: str) -> Path:
    """`configs` or `workloads`: inside an installed package, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / folder if (package / folder).is_dir() else package.parent / folder


def cache_root() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()
    return Path(os.environ.get("TUNECLI_CACHE") or Path(home, "tunecli")).absolute()
