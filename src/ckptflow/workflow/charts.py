"""The geometry of the report's charts, which its template draws as SVG. A plotting library is too slow for 500."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil, floor, isfinite, log10
from typing import NamedTuple

WIDTH, HEIGHT = 560, 300
LEFT, RIGHT, TOP, BOTTOM = 62, 540, 14, 256  # of the plotting area
_LINE_HEIGHT, _CHARACTER_WIDTH = 14, 6.4


def number(value: float) -> str:
    """Three significant digits, without an exponent in the range that people read at a glance."""
    if 1000 <= value < 1e7:
        return f"{value:,.0f}"
    return f"{value:.3g}"


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: dict[float, str]  # the first and the last are its ends
    is_logarithmic: bool = False

    @classmethod
    def linear(cls, title: str, values: Sequence[float], *, whole_steps: bool = False) -> "Axis":
        low, high = min(values), max(values)
        rough = (high - low) / 5 or abs(high) / 10 or 1
        unit = 10.0 ** floor(log10(rough))
        step = max(next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough), whole_steps)
        first, last = floor(low / step), ceil(high / step)
        return cls(title, {n * step: f"{n * step:,.10g}" for n in range(first, max(last, first + 1) + 1)})

    @classmethod
    def decades(cls, title: str, values: Sequence[float], smallest: float, least_top: float) -> "Axis":
        """Whatever is below `smallest` is drawn there, since the differences down there mean nothing."""
        first, last = round(log10(smallest)), ceil(log10(max(least_top, *values)))
        ticks = {10.0**n: number(10.0**n) for n in range(first, last + 1)}
        return cls(title, ticks | {10.0**first: f"≤{number(smallest)}"}, is_logarithmic=True)

    def share(self, value: float) -> float:
        low, high = min(self.ticks), max(self.ticks)
        value = min(max(value, low), high)
        return log10(value / low) / log10(high / low) if self.is_logarithmic else (value - low) / (high - low)


class Point(NamedTuple):
    x: float
    y: float
    label: str
    style: str


class Label(NamedTuple):
    point: Point
    x: int
    y: int
    anchor: str


@dataclass(frozen=True)
class Chart:
    title: str
    x_axis: Axis
    y_axis: Axis
    points: Sequence[Point] = ()
    lines: Mapping[str, Sequence[tuple[float, float]]] | None = None
    bands: Sequence[tuple[float, float, str]] = ()  # from, to, style

    def x(self, value: float) -> int:
        return round(LEFT + (RIGHT - LEFT) * self.x_axis.share(value))

    def y(self, value: float) -> int:
        return round(BOTTOM - (BOTTOM - TOP) * self.y_axis.share(value))

    def path(self, line: Sequence[tuple[float, float]]) -> str:
        return " ".join(f"{self.x(x)},{self.y(y)}" for x, y in line if isfinite(y))

    def labels(self) -> list[Label]:
        """Each beside its point, or as near above or below it as the other labels and points allow."""
        taken = [(self.x(point.x) - 5.0, self.x(point.x) + 5.0, self.y(point.y)) for point in self.points]
        labels = []
        for point in sorted(self.points, key=lambda point: (-point.y, point.x)):
            x, y, width = self.x(point.x), self.y(point.y), _CHARACTER_WIDTH * len(point.label)
            places = [
                (start, start + width, y + direction * lines * _LINE_HEIGHT)
                for lines in range(2 * len(self.points) + 1)
                for direction in (-1, 1)
                for start in (x + 9, x - 9 - width)
            ]
            inside = [
                place for place in places if place[0] > LEFT and place[1] < WIDTH and TOP <= place[2] < BOTTOM - 5
            ]
            start, end, row = next((place for place in inside if not _overlaps(place, taken)), places[0])
            taken.append((start, end, row))
            labels.append(Label(point, round(start if start > x else end), row, "start" if start > x else "end"))
        return labels


def _overlaps(place: tuple[float, float, int], taken: Sequence[tuple[float, float, int]]) -> bool:
    start, end, row = place
    return any(start < right and left < end and abs(row - other) < _LINE_HEIGHT - 1 for left, right, other in taken)
