"""A template's space: its splits and knobs, their constraints, and an analytic model."""

import itertools
import math
import operator
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, cached_property, lru_cache, partial
from typing import Any

Config = dict[str, Any]  # knob values by name: numbers, strings and booleans
Model = Callable[[Config], Mapping[str, float]]


class NoValidConfig(ValueError):
    """A space's constraints leave nothing. The message is one that stands in the way."""


class Space:
    """Filled in by a template, then read by the search. Needs no TVM."""

    def __init__(self) -> None:
        self.knobs: dict[str, tuple[Any, ...]] = {}
        self.untimed = False  # timings have not borne out its estimate, so it is no one's default
        self._start: Config = {}
        self._other_starts: list[Config] = []
        self._constraints: list[tuple[str, Callable[[Config], bool]]] = []
        self._preferences: list[Callable[[Config], bool]] = []
        self._couples: list[tuple[str, ...]] = []
        self._models: list[Model] = []
        self._parts: dict[str, Space] = {}
        self._translations: list[Callable[[Config], Config]] = []

    def knob(self, name: str, values: Iterable[Any], default: Any = None) -> None:
        """A choice among `values`. It starts at `default` if that is one, or else at the first."""
        choices = tuple(dict.fromkeys(values))
        if not choices:
            raise ValueError(f"knob {name!r} has no values")
        self.knobs[name] = choices
        self._start[name] = default if default in choices else choices[0]

    def split(
        self, name: str, extent: int, *, most: int | None = None, step: int = 1, default: int = 1
    ) -> None:
        """The inner length of a loop of `extent`: a multiple of `step`, which need not divide it.

        The values grow by about half each time, with the divisors and the whole loop added.
        """
        steps = -(-extent // step)
        top = max(1, min(steps, (most or steps * step) // step))
        growing = {base << shift for base in (1, 3) for shift in range(top.bit_length())}
        divisors = {n for n in range(1, min(top, 64) + 1) if steps % n == 0}
        values = sorted(n * step for n in growing | divisors | {steps} if n <= top)
        self.knob(name, values, min(values, key=lambda value: abs(value - default)))

    def require(self, reason: str, holds: Callable[[Config], bool]) -> None:
        """A config for which `holds` is false is never built. `reason` says what must hold."""
        self._constraints.append((reason, holds))

    def prefer(self, holds: Callable[[Config], bool]) -> None:
        """The default meets this too, if it can. Other configs are left to their trials."""
        self._preferences.append(holds)

    def couple(self, *names: str) -> None:
        """These knobs trade against each other, so the default is sought over them together."""
        self._couples = [other for other in self._couples if not set(other) < set(names)] + [names]

    def also_start(self, **values: Any) -> None:
        """Another point from which to seek the default, where one start would get stuck."""
        if all(value in self.knobs[name] for name, value in values.items()):
            self._other_starts.append(values)

    def model(self, derive: Model) -> None:
        """Quantities derived from a config, for the cost model. `estimate_ms` ranks configs.

        One named after a knob is that knob's value in effect, as when it is capped by a size.
        Configs that differ in nothing else are not tried twice. `variant` may number the
        combinations of knobs that are different algorithms, so that the search samples each.
        """
        self._models.append(derive)

    def translate(self, from_logged: Callable[[Config], Config]) -> None:
        """How to read an earlier version's config, where knobs or values have been renamed."""
        self._translations.append(from_logged)

    def include(self, prefix: str, part: "Space") -> None:
        """Add the space of one part of a kernel, with `prefix` before its knobs' names."""
        for name, values in part.knobs.items():
            self.knob(prefix + name, values, part.default[name])
        self._parts[prefix] = part
        keys = [prefix + name for name in part.knobs]

        def remembered(function: Callable[[Config], Any]) -> Callable[[Config], Any]:
            """A move changes one part, so the others' answers are nearly always known."""
            known = lru_cache(4096)(lambda *v: function(dict(zip(part.knobs, v, strict=True))))
            return lambda config: known(*map(config.__getitem__, keys))

        violated = remembered(part.violated)
        self.require(f"{prefix}* is valid", lambda config: not violated(config))
        self._preferences += map(remembered, part._preferences)
        self.model(remembered(part.derived))

    @property
    def size(self) -> int:
        """Combinations of knob values, before constraints."""
        return math.prod(map(len, self.knobs.values()))

    def violated(self, config: Config) -> str | None:
        """The first constraint that these values of the knobs break."""
        return next((reason for reason, holds in self._constraints if not holds(config)), None)

    def has_values(self, config: Config) -> bool:
        """Whether a config from outside, such as a log's, gives each knob one of its values."""
        knobs = self.knobs
        return config.keys() == knobs.keys() and all(
            map(operator.contains, knobs.values(), map(config.__getitem__, knobs))
        )

    def holds(self, config: Config) -> bool:
        """Whether it is also a valid point of this space."""
        return self.has_values(config) and not self.violated(config)

    def nearest(self, logged: Config) -> Config:
        """The valid config that is most like one from another version of this space.

        As few knobs as possible change, and numbers by as small a factor. The estimate chooses
        where the logged config has no say: for a new knob, or in place of a name that is gone.
        """
        if self.holds(logged):
            return logged
        for from_logged in self._translations:
            logged = from_logged(logged)
        for prefix, part in self._parts.items():
            own = part.nearest(part_of(logged, prefix))
            logged = logged | {prefix + name: value for name, value in own.items()}

        def distance(name: str, value: Any) -> float:
            return _distance(logged[name], value) if name in logged else 0.0

        def cost(config: Config) -> tuple[float, float]:
            total = math.fsum(distance(name, value) for name, value in config.items())
            return total, self.estimate_ms(config) or 0.0

        def approached(config: Config) -> Config:
            while (closer := min([config, *self.neighbours(config)], key=cost)) is not config:
                config = closer
            return config

        closest = {
            name: min([self._start[name], *values], key=partial(distance, name))
            for name, values in self.knobs.items()
        }
        # If that breaks a constraint, one move may mend it. The default is valid in any case.
        mended = self.neighbours(closest) if self.violated(closest) else [closest]
        starts = [min(mended, key=cost, default=self.default), self.default]
        return min(map(approached, starts), key=cost)

    def derived(self, config: Config) -> dict[str, float]:
        """The models' quantities, summed over the parts of the kernel."""
        total: dict[str, float] = {}
        for model in self._models:
            for name, value in model(config).items():
                total[name] = total.get(name, 0.0) + value
        return total

    def estimate_ms(self, config: Config) -> float | None:
        return self.derived(config).get("estimate_ms")

    def score(self, config: Config) -> float:
        """What a default minimises: the estimate, and `surcharge_ms` for costs other than time."""
        derived = self.derived(config)
        return (derived.get("estimate_ms") or math.inf) + derived.get("surcharge_ms", 0.0)

    def is_preferred(self, config: Config) -> bool:
        return all(holds(config) for holds in self._preferences)

    def neighbours(self, config: Config) -> Iterator[Config]:
        """Valid configs that differ in one knob, or in one couple."""
        for names in self._moves:
            yield from (other for other in self._line(config, names) if other != config)
        for prefix, part in self._parts.items():
            for values in part.neighbours(part_of(config, prefix)):
                other = config | {prefix + name: value for name, value in values.items()}
                if not self.violated(other):
                    yield other

    def sample(self, rng: random.Random) -> Config:
        """A valid config at random."""
        for _ in range(200):
            config = {name: rng.choice(values) for name, values in self.knobs.items()}
            for prefix, part in self._parts.items():
                config |= {prefix + name: value for name, value in part.sample(rng).items()}
            if not self.violated(config):
                return config
        config = self.default  # too few are valid to hit one: walk among them instead
        for names in rng.sample(self._moves, len(self._moves)):
            config = rng.choice(list(self._line(config, names)))
        return config

    def grid(self) -> Iterator[Config]:
        """Every valid config, the last knob changing fastest."""
        own = tuple(name for name in self.knobs if not name.startswith(tuple(self._parts)))

        def extended(config: Config, parts: list[tuple[str, "Space"]]) -> Iterator[Config]:
            if not parts:
                yield from self._line(config, own)
                return
            prefix, part = parts[0]
            for values in part.grid():
                yield from extended(config | {prefix + k: v for k, v in values.items()}, parts[1:])

        return extended(self._start, list(self._parts.items()))

    def descend(self, *starts: Config, variant: float | None = None) -> Config:
        """The best config reached from valid ones by moves that lower the estimate.

        After each round of moves, only the better half of the descents goes on. It keeps to
        one `variant` if that is given, and else to the preferences.
        """
        if self.estimate_ms(starts[0]) is None:
            return starts[0]
        names = tuple(self.knobs)

        @cache
        def cost(*values: Any) -> float:
            config = dict(zip(names, values))  # noqa: B905
            if self.violated(config):
                return math.inf
            if variant is not None:
                derived = self.derived(config)
                return derived["estimate_ms"] if derived["variant"] == variant else math.inf
            unmet = sum(not holds(config) for holds in self._preferences)
            return self.score(config) * (1 + unmet)

        def improved(point: tuple[Any, ...]) -> tuple[Any, ...]:
            for move in self._moves:
                line = (self.knobs[n] if n in move else [v] for n, v in zip(names, point))  # noqa: B905
                best = min(itertools.product(*line), key=lambda values: cost(*values))
                point = best if cost(*best) < cost(*point) * 0.999 else point
            return point

        points = [tuple(start[name] for name in names) for start in starts]
        while True:
            moved = sorted(dict.fromkeys(map(improved, points)), key=lambda values: cost(*values))
            if moved == points:
                return dict(zip(names, points[0], strict=True))
            points = moved[: (len(moved) + 1) // 2]

    @cached_property
    def default(self) -> Config:
        """The config of an untuned workload: the knobs' defaults, improved by the estimate."""
        if self.unmet:
            raise NoValidConfig(self.unmet)
        return self.descend(*self._valid_starts)

    @cached_property
    def _valid_starts(self) -> list[Config]:
        starts = [self._start | values for values in ({}, *self._other_starts)]
        if valid := [start for start in starts if not self.violated(start)]:
            return valid
        repaired = itertools.chain(self.neighbours(self._start), self.grid())
        return list(itertools.islice(repaired, 1))

    @property
    def unmet(self) -> str | None:
        """If no config at all is valid, a constraint that stands in the way."""
        return None if self._valid_starts else self.violated(self._start)

    def champions(self, count: int) -> list[Config]:
        """The best config by the estimate of each of so many variants, from the default's outward.

        A neighbour in another variant keeps knobs that suited this one, and so looks too slow.
        """
        found: dict[float, Config] = {}
        waiting: dict[float, tuple[float, Config]] = {}

        def note(configs: Iterable[Config]) -> None:
            for config in configs:
                derived = self.derived(config)
                variant, estimate_ms = derived["variant"], derived["estimate_ms"]
                if variant not in found and estimate_ms < waiting.get(variant, (math.inf,))[0]:
                    waiting[variant] = estimate_ms, config

        if "variant" in self.derived(self.default) and not self._parts:
            starts = (self._start | values for values in self._other_starts)
            note([self.default, *filter(self.holds, starts)])
        while waiting and len(found) < count:
            variant = min(waiting, key=lambda key: waiting[key][0])
            found[variant] = self.descend(waiting.pop(variant)[1], variant=variant)
            note(self.neighbours(found[variant]))
        return list(found.values())

    @cached_property
    def _moves(self) -> list[tuple[str, ...]]:
        """The knobs that change together. A part's knobs are left to that part."""
        coupled = {name for names in self._couples for name in names}
        own = (name for name in self.knobs if not name.startswith(tuple(self._parts)))
        return [(name,) for name in own if name not in coupled] + self._couples

    def _line(self, config: Config, names: tuple[str, ...]) -> Iterator[Config]:
        for values in itertools.product(*(self.knobs[name] for name in names)):
            other = config | dict(zip(names, values, strict=True))
            if not self.violated(other):
                yield other


def _distance(logged: Any, value: Any) -> float:
    """0 for the same value. A change costs 1, and between numbers more with its size."""
    if logged == value:
        return 0.0
    if all(type(number) in (int, float) for number in (logged, value)):
        return 1.0 + abs(math.asinh(logged) - math.asinh(value)) / 2  # a logarithm that takes 0
    return 1.0


def part_of(config: Config, prefix: str) -> Config:
    """The knobs that `Space.include` added under `prefix`, by their own names."""
    return {k.removeprefix(prefix): value for k, value in config.items() if k.startswith(prefix)}
