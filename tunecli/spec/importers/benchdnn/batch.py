"""A batch file: descriptors, and options that hold for the descriptors after them."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tunecli.core.errors import InputError
from tunecli.spec.importers.benchdnn import descriptor, options
from tunecli.spec.importers.reading import Reading, Unsupported, text_lines

_WORD = re.compile(r'#.*|(?:"[^"]*"|[^\s#])+')
_DRIVERS = (
    "conv deconv binary bnorm brgemm concat eltwise gnorm graph ip lnorm lrn matmul pool prelu "
    "reduction reorder resampling rnn sdpa self shuffle softmax sum zeropad"
).split()


class _Word(NamedTuple):
    text: str
    place: str


def _words(path: Path, prefix: str) -> list[_Word]:
    """A backslash joins the words on its two sides, unless each is an option or descriptor."""
    words: list[_Word] = []
    continued = False
    for number, line in enumerate(text_lines(path), 1):
        for found in _WORD.findall(line):
            if found.startswith("#"):
                continue
            text = found.removesuffix("\\")
            if text and continued and words and _continues(words[-1].text, text):
                words[-1] = words[-1]._replace(text=words[-1].text + text)
            elif text:
                words.append(_Word(text, f"{prefix}line {number}"))
            continued = text != found
    return words


def _continues(before: str, after: str) -> bool:
    if after.startswith("--"):
        return False
    is_descriptor = "ic" in after and "oc" in after
    return not (is_descriptor and (before.startswith("--") or "ic" in before))


def _included(path: Path, reading: Reading, within: tuple[Path, ...] = ()) -> Iterator[_Word]:
    """The words, with those of each --batch file in its place."""
    for word in _words(path, f"{path.name} " if within else ""):
        if not word.text.startswith("--batch="):
            yield word
            continue
        inner = path.parent / word.text.removeprefix("--batch=")
        with reading.entry(word.place, word.text):
            try:
                if any(inner.samefile(outer) for outer in (*within, path)):
                    raise Unsupported("it includes itself")
                yield from _included(inner, reading, (*within, path))
            except (OSError, ValueError):
                raise Unsupported(f"there is no such file to read beside {path.name}") from None


def _names_a_driver(word: _Word) -> bool:
    return word.text.startswith("--") and word.text[2:] in _DRIVERS


def _driver(path: Path, words: list[_Word]) -> str:
    """oneDNN's files do not name their driver; it goes on the command line that runs them."""
    if (folder := path.resolve().parent.name) in ("conv", "deconv"):
        return folder
    undeclared = itertools.takewhile(lambda word: not _names_a_driver(word), words)
    problems = [word for word in undeclared if not word.text.startswith("-")]
    signs: dict[str, str] = {}  # by driver: the first place that fits only it
    for word in problems:
        for driver in descriptor.drivers_that_fit(word.text):
            signs.setdefault(driver, word.place)
    if "deconv" in re.split("[^a-z]", path.name.lower()):
        signs.setdefault("deconv", "its name")
    if not signs and any("deconv" in word.text.lower() for word in problems):
        return "deconv"
    if len(signs) > 1:
        raise InputError(
            f"{path} may hold convolutions, by {signs['conv']}, or deconvolutions, by "
            f"{signs['deconv']}; add --conv or --deconv"
        )
    return next(iter(signs), "conv")


def _add(word: _Word, driver: str, given: dict[str, str], reading: Reading) -> None:
    if driver not in ("conv", "deconv"):
        raise Unsupported(f"the problems of --{driver} are not read")
    problem, seen = descriptor.parse(word.text, driver == "deconv"), set()
    try:
        if not re.search(given.get("match", ""), word.text):
            raise Unsupported(f"it does not match --match={given['match']}")
    except re.error:
        raise Unsupported(f"--match={given['match']} is not a regular expression") from None
    for chosen in options.combinations(given):
        with reading.entry(word.place):
            keys, comment, lacking = options.layer(problem, driver == "deconv", chosen)
            if repr(keys) not in seen:  # values that differ only in what is lacking are one layer
                seen.add(repr(keys))
                reading.add(keys, problem.name, comment)
            for part in lacking:
                reading.leave_out(word.place, part)


def read(path: Path, driver: str | None, reading: Reading) -> str:
    """Returns the driver that the file starts under: `driver`, unless that is None."""
    words = list(_included(path, reading))
    driver = first = driver or _driver(path, words)
    given = dict(options.DEFAULTS)
    for word in words:
        option, _, value = word.text.removeprefix("--").partition("=")
        with reading.entry(word.place):
            if not word.text.startswith("-"):
                _add(word, driver, given, reading)
            elif _names_a_driver(word):
                driver = option
            elif word.text == "--reset":
                given = dict(options.DEFAULTS)
            elif option == "cfg":
                given["dt"] = options.dt_from_cfg(value)
            elif option in (*options.DEFAULTS, "match"):
                given[option] = value.strip('"')
            else:
                raise Unsupported(f"the option {word.text} is not applied")
    return first
