"""A self-contained HTML page. Everything that is added to it is escaped."""

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape
from os import PathLike

from matplotlib.figure import Figure

from gpu_krls.atomic import replacing

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2530; max-width: 62rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: anywhere; }
h2 { margin-top: 2.2rem; border-bottom: 1px solid #d5dbe1; }
img { max-width: 100%; margin-bottom: 1rem; }
div { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal; }
th, td { padding: .2rem .7rem; text-align: right; border-bottom: 1px solid #e4e8ec; }
th:first-child, td:first-child { text-align: left; }
.warning { background: #fff4dc; border-left: 4px solid #e09f00; padding: .4rem .8rem; }
"""


class Page:
    def __init__(self, title: str) -> None:
        self._title = escape(title)
        self._parts = [f"<h1>{self._title}</h1>"]

    def heading(self, text: str) -> None:
        self._parts.append(f"<h2>{escape(text)}</h2>")

    def text(self, text: str) -> None:
        self._parts.append(f"<p>{escape(text)}</p>")

    def warning(self, text: str) -> None:
        self._parts.append(f'<p class="warning">{escape(text)}</p>')

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        def line(cells: Sequence[str], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        body = "".join(line(row, "td") for row in rows)
        self._parts.append(f"<div><table>{line(header, 'th')}{body}</table></div>")

    def figure(self, figure: Figure, description: str) -> None:
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=130)
        data = base64.b64encode(image.getvalue()).decode()
        self._parts.append(f'<img alt="{escape(description)}" src="data:image/png;base64,{data}">')

    def html(self) -> str:
        return (
            '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            f"<title>{self._title}</title><style>{_STYLE}</style></head><body>\n"
            + "\n".join(self._parts)
            + "\n</body></html>\n"
        )

    def save(self, path: str | PathLike[str]) -> None:
        with replacing(path) as file:
            file.write(self.html().encode(errors="replace"))
