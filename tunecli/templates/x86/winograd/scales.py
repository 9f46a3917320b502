"""The sizes of a weight matrix's rows and columns, which the guard and paired products go by."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import add

from tunecli.templates.tir import Expr, Memory
from tunecli.templates.x86.emit.frame import Function


@dataclass(frozen=True)
class Balance:
    """Factors for the steps of a sum and for its columns, which even out the weights' sizes.

    Each is set in turn so that the mean is 1. Weights that are a step's size times a column's
    come out even, as with inputs in mixed units and a folded batch norm. All is in float64, and
    the factor of a step or column without weights is 0.
    """

    f: Function
    sizes: Callable[[Expr, Expr], Expr]  # or energies, of a step and a vector of columns
    steps: int
    columns: int  # of vectors
    lanes: int
    factors: Memory  # of `size` elements

    @staticmethod
    def size(steps: int, columns: int, lanes: int) -> int:
        return columns * lanes + steps

    def of_column(self, column: Expr) -> Expr:
        return self.f.load(self.factors, column * self.lanes, self.lanes)

    def of_step(self, step: Expr) -> Expr:
        return self.f.splat(self.f.read(self.factors, self.columns * self.lanes + step), self.lanes)

    def set_step(self, step: Expr, factor: Expr) -> None:
        """From the first lane of `factor`."""
        self.f.write(self.factors, self.columns * self.lanes + step, self.f.shuffle([factor], [0]))

    def find(self, rounds: int) -> None:
        f = self.f
        zero, one = (f.splat(n, self.lanes, "float64") for n in (0, 1))
        with f.loop(self.steps) as step:
            self.set_step(step, one)
        with f.loop(rounds):
            used = f.variable(zero)
            with f.loop(self.columns) as column:
                total = f.variable(zero)
                with f.loop(self.steps) as step:
                    total.value = f.fma(self.sizes(step, column), self.of_step(step), total.value)
                factor = ratio(f, f.like(self.steps, zero), total.value)
                f.store(self.factors, column * self.lanes, factor)
                used.value += f.select(total.value > zero, one, zero)
            used.value = f.across(used.value, add)
            with f.loop(self.steps) as step:
                total = f.variable(zero)
                with f.loop(self.columns) as column:
                    sizes = self.sizes(step, column)
                    total.value = f.fma(sizes, self.of_column(column), total.value)
                self.set_step(step, ratio(f, used.value, f.let(f.across(total.value, add))))


def ratio(f: Function, a: Expr, b: Expr) -> Expr:
    """a / b, or 0 unless b is positive."""
    return f.select(b > f.like(0, b), a / b, f.like(0, b))
