"""The plot of memory over a pass, as an SVG image for a light page and a dark one."""

from collections.abc import Sequence

from torchlens_nb.cards.numbers import byte_size
from torchlens_nb.cards.plots import BLUE, INK, ORANGE, svg_uri, text
from torchlens_nb.records.schema import MemoryLevel

WIDTH, HEIGHT = 640, 130
_LEFT, _RIGHT, _TOP, _FLOOR = 62, 628, 18, 110


def memory_plot(levels: Sequence[MemoryLevel]) -> str:
    """A data URI."""
    peak = max(range(len(levels)), key=lambda at: levels[at].nbytes)
    highest = levels[peak].nbytes or 1
    edges = [round(_LEFT + (_RIGHT - _LEFT) * at / len(levels)) for at in range(len(levels) + 1)]

    def y_of(nbytes: float) -> int:
        return round(_FLOOR - (_FLOOR - _TOP) * nbytes / highest)

    parts = []
    for nbytes in (0, highest / 2, highest):
        parts.append(f'<path d="M{_LEFT} {y_of(nbytes)}H{_RIGHT}" stroke="{INK}" opacity=".25"/>')
        parts.append(text(_LEFT - 6, y_of(nbytes) + 4, byte_size(nbytes), "end"))
    for backward, colour, x, anchor in (
        (False, BLUE, _LEFT, "start"),
        (True, ORANGE, _RIGHT, "end"),
    ):
        bars = "".join(
            f"M{edges[at]} {_FLOOR}V{y_of(level.nbytes)}H{edges[at + 1]}V{_FLOOR}z"
            for at, level in enumerate(levels)
            if level.backward == backward
        )
        if bars:
            parts.append(f'<path d="{bars}" fill="{colour}" opacity=".7"/>')
            parts.append(
                text(x, _FLOOR + 15, "backward" if backward else "forward", anchor, colour)
            )
    middle = (edges[peak] + edges[peak + 1]) // 2
    parts.append(text(min(middle, _RIGHT - 4), _TOP - 5, "peak"))
    return svg_uri(WIDTH, HEIGHT, parts)
