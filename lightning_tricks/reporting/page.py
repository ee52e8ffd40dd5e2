"""A report as one HTML file that needs no other, and its tables in W&B."""

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from typing import TYPE_CHECKING

from matplotlib.figure import Figure
from PIL import Image

from lightning_tricks.reporting.panels import publish_table
from lightning_tricks.reporting.publish import run_folder
from lightning_tricks.storage.files import write_text
from lightning_tricks.storage.run_folder import RunFolder

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

Cell = str | int | float

STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff;
  max-width: 1100px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h2 { margin: 1.8em 0 .3em }
p { color: #555; margin: .3em 0 .8em }
.table { max-height: 42em; width: fit-content; max-width: 100%; overflow: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25em .9em; border-bottom: 1px solid #ddd; text-align: left }
th { position: sticky; top: 0; background: #f4f4f4; white-space: nowrap }
.number { text-align: right; white-space: nowrap }
img { max-width: 100% }
.cards { display: flex; flex-wrap: wrap; gap: 1.2em }
figure { margin: 0; font-size: 13px }
figure img { display: block; margin-bottom: .3em }
"""


@dataclass
class Table:
    columns: list[str]
    rows: list[list[Cell]]


@dataclass
class Card:
    picture: Image.Image
    lines: list[str]


@dataclass
class Section:
    """A titled part of a report. Its table goes to W&B under its title."""

    title: str
    note: str = ""
    table: Table | None = None
    figure: Figure | None = None
    cards: Sequence[Card] = field(default_factory=list)


def publish_report(trainer: "Trainer", split: str, title: str, sections: list[Section]) -> None:
    write_text(RunFolder(run_folder(trainer)).report(split), as_html(title, sections))
    for section in sections:
        if section.table:
            name = f"{split}_{section.title.lower().replace(' ', '_')}"
            rows = [[_valid(cell) for cell in row] for row in section.table.rows]
            publish_table(trainer, name, section.table.columns, rows)


def as_html(title: str, sections: Sequence[Section]) -> str:
    head = f'<meta charset="utf-8"><title>{_text(title)}</title><style>{STYLE}</style>'
    body = "\n".join([f"<h1>{_text(title)}</h1>", *map(_section, sections)])
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n{body}\n</body></html>\n'


def _valid(cell: Cell) -> Cell:
    """Replace the bytes of a file name that are not UTF-8."""
    return cell.encode(errors="replace").decode() if isinstance(cell, str) else cell


def _text(text: str) -> str:
    return escape(str(_valid(text)))


def _section(section: Section) -> str:
    parts = [f"<h2>{_text(section.title)}</h2>"]
    if section.note:
        parts.append(f"<p>{_text(section.note)}</p>")
    if section.figure:
        file = io.BytesIO()
        section.figure.savefig(file, format="png")
        parts.append(_image(file, "png", section.title))
    if section.cards:
        parts.append(f'<div class="cards">{"".join(map(_card, section.cards))}</div>')
    elif section.table and section.table.rows:
        parts.append(_table(section.table))
    return "\n".join(parts)


def _image(file: io.BytesIO, kind: str, description: str) -> str:
    data = base64.b64encode(file.getvalue()).decode()
    return f'<img alt="{_text(description)}" src="data:image/{kind};base64,{data}">'


def _card(card: Card) -> str:
    file = io.BytesIO()
    card.picture.save(file, "jpeg", quality=88)
    picture = _image(file, "jpeg", card.lines[-1])
    caption = f"<figcaption>{'<br>'.join(map(_text, card.lines))}</figcaption>"
    return f'<figure style="width: {max(160, card.picture.width)}px">{picture}{caption}</figure>'


def _table(table: Table) -> str:
    aligned = ["" if isinstance(cell, str) else ' class="number"' for cell in table.rows[0]]

    def line(tag: str, cells: Sequence[Cell]) -> str:
        pairs = zip(aligned, cells, strict=True)
        return f"<tr>{''.join(f'<{tag}{side}>{_cell(cell)}</{tag}>' for side, cell in pairs)}</tr>"

    lines = [line("th", table.columns), *(line("td", row) for row in table.rows)]
    return '<div class="table"><table>\n' + "\n".join(lines) + "\n</table></div>"


def _cell(cell: Cell) -> str:
    if isinstance(cell, str):
        return _text(cell)
    if isinstance(cell, int):
        return f"{cell:,}"
    return "–" if math.isnan(cell) else f"{cell:.3f}"
