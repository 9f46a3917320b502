"""Which of a model's sizes are worth compiling, where each needs kernels of its own."""

from collections import Counter
from collections.abc import Hashable

# So many sizes get kernels at once. After them, only a size that keeps coming back does.
_EAGER_SIZES, _CALLS_TO_EARN_KERNELS = 8, 8
_MOST_COUNTED_SIZES = 10_000


class Admission:
    def __init__(self) -> None:
        self._admitted, self._calls = 0, Counter[Hashable]()

    def admits(self, sizes: Hashable) -> bool:
        """Ask at each call with sizes that have no kernels."""
        if len(self._calls) > _MOST_COUNTED_SIZES:
            self._calls.clear()
        self._calls[sizes] += 1
        if self._admitted >= _EAGER_SIZES and self._calls[sizes] < _CALLS_TO_EARN_KERNELS:
            return False
        self._admitted += 1
        del self._calls[sizes]
        return True


def refusal(host: str) -> str:
    return (
        f"tunecli has built this model for {_EAGER_SIZES} shapes. {host} runs any other "
        f"until it has come {_CALLS_TO_EARN_KERNELS} times"
    )
