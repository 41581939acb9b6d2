"""What the plots on cards share. Their colours suit a light page and a dark one."""

import base64
from collections.abc import Iterable
from html import escape

INK, BLUE, ORANGE = "#858d99", "#4f8fd0", "#dd7436"


def text(x: int, y: int, words: str, anchor: str = "middle", colour: str = INK) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{escape(words)}</text>'


def svg_uri(width: int, height: int, elements: Iterable[str]) -> str:
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="11">'
        f"{''.join(elements)}</svg>"
    )
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
