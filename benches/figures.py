"""Samples taken in turns, their ratios, and the Markdown that shows them."""

import random
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

Contender = TypeVar("Contender")
Sample = TypeVar("Sample")


def take_turns(
    rounds: int, contenders: Mapping[str, Contender], measure: Callable[[Contender], Sample]
) -> dict[str, list[Sample]]:
    """One sample of each contender a round, in a new order each time, so that a slow spell hits all alike."""
    samples: dict[str, list[Sample]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name in random.sample(list(contenders), len(contenders)):
            samples[name].append(measure(contenders[name]))
    return samples


@dataclass
class Target:
    relation: str
    bound: float

    def verdict(self, value: float) -> str:
        is_met = value <= self.bound if self.relation == "≤" else value >= self.bound
        return "met" if is_met else "**missed**"


def at_most(bound: float) -> Target:
    return Target("≤", bound)


def at_least(bound: float) -> Target:
    return Target("≥", bound)


@dataclass
class Figure:
    name: str
    unit: str
    samples: Mapping[str, Sequence[float]]

    @staticmethod
    def of(name: str, unit: str, samples: Mapping[str, list[Sample]], value: Callable[[Sample], float]) -> "Figure":
        return Figure(name, unit, {contender: list(map(value, taken)) for contender, taken in samples.items()})

    def median(self, contender: str) -> float:
        return statistics.median(self.samples[contender])

    def cell(self, contender: str) -> str:
        return amount(self.median(contender), self.unit) if contender in self.samples else ""

    def lowest(self, contenders: Iterable[str]) -> str:
        return min(contenders, key=self.median)

    def ratio(self, ours: str, theirs: str, target: Target | None = None) -> list[str]:
        """A row of `print_targets`, with the median of the round-by-round ratios."""
        ratio = statistics.median(a / b for a, b in zip(self.samples[ours], self.samples[theirs], strict=True))
        goal = [f"{target.relation} {target.bound:g}×", target.verdict(ratio)] if target else ["", ""]
        return [f"{self.name}: {ours} against {theirs}", f"{ratio:.2f}×", *goal]

    def limit(self, contender: str, target: Target) -> list[str]:
        """A row of `print_targets`, for a target that is not a ratio."""
        goal = f"{target.relation} {target.bound:g} {self.unit}"
        return [f"{self.name}: {contender}", self.cell(contender), goal, target.verdict(self.median(contender))]


def amount(value: float, unit: str) -> str:
    digits = 0 if value >= 100 else 1 if value >= 1 else 2
    return f"{value:,.{digits}f} {unit}".strip()


def print_figures(subject: str, *figures: Figure) -> None:
    contenders = dict.fromkeys(contender for figure in figures for contender in figure.samples)
    rows = [[contender, *(figure.cell(contender) for figure in figures)] for contender in contenders]
    print_table([subject, *(figure.name for figure in figures)], rows)


def print_targets(*rows: list[str]) -> None:
    print_table(["figure", "measured", "target", "result"], rows)


def print_table(head: list[str], rows: Iterable[list[str]]) -> None:
    for cells in [head, ["---"] + ["--:"] * (len(head) - 1), *rows]:
        print(f"| {' | '.join(cells)} |")
    print(flush=True)
