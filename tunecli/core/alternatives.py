"""A space that is a choice among other spaces."""

import random
from collections.abc import Iterator, Mapping

from tunecli.core.space import Config, NoValidConfig, Space

UNUSED = "unused"  # the value of a knob that the chosen space lacks


class Alternatives(Space):
    """The knob `name` picks one of `spaces`. Beside it stand the knobs of them all."""

    def __init__(self, name: str, spaces: Mapping[str, Space]) -> None:
        super().__init__()
        if all(space.unmet for space in spaces.values()):
            raise NoValidConfig(next(iter(spaces.values())).unmet)
        spaces = {choice: space for choice, space in spaces.items() if not space.unmet}
        self._name, self._spaces = name, spaces
        self.knob(name, spaces)
        for space in spaces.values():
            for knob in space.knobs:
                values = (v for other in spaces.values() for v in other.knobs.get(knob, [UNUSED]))
                self.knob(knob, values)
        self.require("the knobs suit the chosen algorithm", self._suits)
        self.model(lambda config: self._chosen(config).derived(self._own(config)))
        scores = {name: space.score(space.default) for name, space in spaces.items()}
        best = min(spaces, key=lambda name: (spaces[name].untimed, scores[name]))
        self.default = self._whole(best, spaces[best].default)

    @property
    def unmet(self) -> None:
        """The default is valid."""

    def _chosen(self, config: Config) -> Space:
        return self._spaces[config[self._name]]

    def _own(self, config: Config) -> Config:
        return {knob: config[knob] for knob in self._chosen(config).knobs}

    def _whole(self, choice: str, own: Config) -> Config:
        return dict.fromkeys(self.knobs, UNUSED) | own | {self._name: choice}

    def _suits(self, config: Config) -> bool:
        own = self._own(config)
        return config == self._whole(config[self._name], own) and self._chosen(config).holds(own)

    def neighbours(self, config: Config) -> Iterator[Config]:
        """Those within the chosen space, and the defaults of the others."""
        for choice, space in self._spaces.items():
            chosen = choice == config[self._name]
            for own in space.neighbours(self._own(config)) if chosen else [space.default]:
                yield self._whole(choice, own)

    def nearest(self, logged: Config) -> Config:
        choice = logged.get(self._name)
        if choice not in self._spaces:
            return self.default
        space = self._spaces[choice]
        own = {knob: logged[knob] for knob in space.knobs if logged.get(knob, UNUSED) != UNUSED}
        return self._whole(choice, space.nearest(own))

    def sample(self, rng: random.Random) -> Config:
        choice = rng.choice(list(self._spaces))
        return self._whole(choice, self._spaces[choice].sample(rng))

    def grid(self) -> Iterator[Config]:
        for choice, space in self._spaces.items():
            yield from (self._whole(choice, own) for own in space.grid())
