"""Spoiling a JSON document."""

import copy


def damages(value):
    """Each way to spoil one part of a JSON value."""
    yield from (None, "text", [], {}, 0, -1, 0.5)
    if type(value) is bool:
        yield not value
    elif type(value) is int:
        yield from (value // 10, value // 128 * 64, value + 1, 10**15)
    elif type(value) is str:
        yield from (value[:-1], "float16", "cuda")
    elif isinstance(value, list | dict):
        for key in value if isinstance(value, dict) else range(len(value)):
            del (shorter := copy.copy(value))[key]
            yield shorter
            for damaged in damages(value[key]):
                (changed := copy.copy(value))[key] = damaged
                yield changed
