"""Chooses settings on validation data, without trying a whole grid."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

Cell = dict[str, float]


class Search(NamedTuple):
    best: Cell
    tried: list[tuple[Cell, float]]
    edges: list[str]  # the axes at whose end the best cell lies


def climb(
    axes: Mapping[str, Sequence[float]],
    starts: Sequence[Cell],
    errors: Callable[[list[Cell]], list[float]],
) -> Search:
    """Tries `starts`, and then the neighbours of the best cell so far until none of them is better.

    So the choice is at the end of an axis only if the axis is too short, which `edges` then says.
    """
    found: dict[tuple[int, ...], float] = {}

    def cell(place: tuple[int, ...]) -> Cell:
        return {name: axes[name][i] for name, i in zip(axes, place, strict=True)}

    places = [tuple(axes[name].index(start[name]) for name in axes) for start in starts]
    while places:
        found.update(zip(places, errors([cell(place) for place in places]), strict=True))
        best = min(found, key=found.__getitem__)
        around = [
            (*best[:axis], index, *best[axis + 1 :])
            for axis, values in enumerate(axes.values())
            for index in (best[axis] - 1, best[axis] + 1)
            if 0 <= index < len(values)
        ]
        places = [place for place in around if place not in found]
    ends = {name: (v[0], v[-1]) for name, v in axes.items() if len(v) > 1}
    edges = [name for name in ends if cell(best)[name] in ends[name]]
    return Search(cell(best), [(cell(place), found[place]) for place in sorted(found)], edges)
