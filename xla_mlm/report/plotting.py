"""Numbers -> the coordinates of a chart. templates/parts.html draws them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

WIDTH, HEIGHT = 480, 250
LEFT, RIGHT, TOP, BOTTOM = 52, WIDTH - 16, 12, HEIGHT - 42
_MOST_POINTS = 300
_MOST_DOTS = 40
_TICKS = 5


class Series(NamedTuple):
    label: str
    colour: int
    points: Sequence[tuple[int, float]]


class Tick(NamedTuple):
    at: float
    text: str


class Point(NamedTuple):
    x: float
    y: float
    tip: str


class Line(NamedTuple):
    colour: int
    points: list[Point]
    has_dots: bool


class Bar(NamedTuple):
    colour: int
    x: float
    y: float
    width: float
    height: float
    tip: str


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    x_label: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    legend: dict[str, int]
    lines: list[Line] = field(default_factory=list)
    bars: list[Bar] = field(default_factory=list)
    limit: Tick | None = None


class Axis:
    """A linear scale whose ticks are round numbers. With `widen`, it begins and ends at one."""

    def __init__(self, low: float, high: float, ends: tuple[float, float], widen: bool, whole: bool = False) -> None:
        if high - low <= 1e-4 * abs(high):
            low, high = (low * 0.95, high * 1.05) if high and not whole else (low, high + 1)
        rough = max((high - low) / _TICKS, 1 if whole else 0)
        power = 10.0 ** math.floor(math.log10(rough))
        self._step = step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * (1 - 1e-9))
        if widen:
            low, high = math.floor(low / step + 1e-9) * step, math.ceil(high / step - 1e-9) * step
        self._low, self._high, self._ends = low, high, ends

    def __call__(self, value: float) -> float:
        start, end = self._ends
        return round(start + (value - self._low) / (self._high - self._low) * (end - start), 1)

    def ticks(self) -> list[Tick]:
        multiples = range(math.ceil(self._low / self._step - 1e-9), math.floor(self._high / self._step + 1e-9) + 1)
        return [Tick(self(each * self._step), _short(each * self._step)) for each in multiples]


def _short(value: float) -> str:
    if 0 < abs(value) < 0.01 or abs(value) >= 1e9:
        mantissa, exponent = f"{value:.2e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    for size, sign in ((1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:g}{sign}"
    return f"{value:g}"


def line_chart(title: str, caption: str, every: Sequence[Series], from_zero: bool = False) -> Chart | None:
    """None if there is nothing to draw."""
    finite = [each._replace(points=[p for p in each.points if math.isfinite(p[1])]) for each in every]
    if left_out := sum(len(each.points) - len(kept.points) for each, kept in zip(every, finite, strict=True)):
        caption += f" Values that are not finite, and not drawn: {left_out:,}."
    if any(len(each.points) > _MOST_POINTS for each in finite):
        caption += " Neighbouring values are averaged."
    drawn = [each._replace(points=_thinned(each.points)) for each in finite if each.points]
    if not drawn:
        return None
    steps, values = zip(*(point for each in drawn for point in each.points), strict=True)
    x = Axis(0, max(steps), (LEFT, RIGHT), widen=False, whole=True)
    y = Axis(0 if from_zero else min(values), max(values), (BOTTOM, TOP), widen=True)
    lines = [
        Line(
            each.colour,
            [Point(x(step), y(value), f"{each.label}, step {step:,}: {value:,.5g}") for step, value in each.points],
            len(each.points) <= _MOST_DOTS,
        )
        for each in drawn
    ]
    return Chart(title, caption, "step", x.ticks(), y.ticks(), {each.label: each.colour for each in drawn}, lines)


def _thinned(points: Sequence[tuple[int, float]]) -> Sequence[tuple[int, float]]:
    if len(points) <= _MOST_POINTS:
        return points
    return [(int(part[-1, 0]), float(part[:, 1].mean())) for part in np.array_split(np.array(points), _MOST_POINTS)]
