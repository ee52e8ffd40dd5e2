"""What a study found, as text, as a picture and as a file."""

import base64
import html
import io
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from matplotlib.figure import Figure

from lightning_tricks.experiments.ablate.rows import Row
from lightning_tricks.reporting.plots import plot_forest
from lightning_tricks.reporting.publish import save_figure
from lightning_tricks.reporting.tables import markdown_table
from lightning_tricks.storage.files import write_json
from lightning_tricks.storage.paths import PathLike, as_path

HEADINGS = "variant", "mean", "difference", "interval", "seeds", "ahead", "time", "verdict"


@dataclass(repr=False)
class Study:
    """The result of `ablate`. It prints as a table, and a notebook also shows its plot.

    Attributes:
        metric: What was judged.
        mode: Whether its `min` or its `max` is best.
        margin: The smallest gain that matters, which `no gain` rules out.
        is_margin_given: Or else it is the base's standard deviation between seeds.
        seeds: Those of the base.
        base: Its row.
        variants: A row for each, with `name`, `difference`, `low`, `high`, `verdict` and `seeds`.
        trainings: How often this call started a training.
        notes: What else there is to know of the runs.
        folder: Where the runs are kept.
        confirmation: In a search for tricks, the study of its winners on fresh seeds.
        lines: In such a search, what to add to the project.
    """

    metric: str
    mode: str
    margin: float
    is_margin_given: bool
    seeds: list[int]
    base: Row
    variants: list[Row]
    trainings: int
    notes: list[str] = field(default_factory=list)
    folder: Path | None = None
    confirmation: "Study | None" = None
    lines: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        return "\n\n".join(self._paragraphs())

    def _paragraphs(self) -> Iterator[str]:
        origin = "" if self.is_margin_given else ", the base's spread between seeds"
        yield (
            f"{self.metric} ({self._direction} is better) of {self.base['weights'] or 'no run'}.\n"
            f"`no gain` rules out a gain of {self.margin:.3g}{origin}."
        )
        rows = [self.base, *self.variants]
        yield markdown_table([HEADINGS, *map(_cells, rows)])
        cached = sum(row["cached"] for row in rows if not row["rode"])
        remarks = [remark for row in self.variants for remark in self._remarks(row)]
        count = f"{self.trainings} trainings" + (f", and {cached} cached runs." if cached else ".")
        yield "\n".join([*remarks, *self.notes, count])
        if self.confirmation:
            yield "The winners, on fresh seeds:"
            yield markdown_table([HEADINGS, *map(_cells, self.confirmation.variants)])
        if self.lines:
            yield "Add this:"
            yield "\n".join(f"    {line}" for line in self.lines)

    @property
    def _direction(self) -> str:
        return "higher" if self.mode == "max" else "lower"

    def _remarks(self, row: Row) -> Iterator[str]:
        name = row["name"]
        if row["weights"] not in (None, self.base["weights"]):
            yield f"{name} is judged by {row['weights']}."
        if row["flaw"]:
            yield f"{name} gets no verdict: {row['flaw']}."
        elif row["values"] and row["values"] == self.base["values"][: len(row["values"])]:
            yield f"{name} scores exactly as the base does on every seed. Does it take effect?"

    def plot(self) -> Figure:
        """Draw each variant's difference from the base with its interval, and the margin."""
        label = f"{self.metric}, variant − base ({self._direction} is better)"
        return plot_forest(
            self.variants, label, self.margin if self.mode == "max" else -self.margin
        )

    def _repr_html_(self) -> str:
        picture = io.BytesIO()
        self.plot().savefig(picture, format="png", dpi=100)
        source = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
        return f'<pre>{html.escape(repr(self))}</pre><img src="{source}">'

    def write(self, output: PathLike) -> Path:
        """Write JSON to `output` and the plot beside it, and return the plot's path."""
        path = as_path(output)
        content = asdict(self, dict_factory=lambda items: {k: v for k, v in items if k != "folder"})
        write_json(path, content)
        save_figure(self.plot(), path.with_suffix(".png"))
        return path.with_suffix(".png")


def _cells(row: Row) -> list[str]:
    name = row["name"].replace("|", "\\|")
    mean = f"{row['mean']:.4g}"
    seeds = str(row["seeds"]) + (f" ({row['cached']} cached)" if row["cached"] else "")
    diverged = f" ({row['diverged']} diverged)" if row["diverged"] else ""
    if "verdict" not in row:
        time = f"{row['seconds']:.1f} s" if row["seconds"] > 0 else ""
        return [name, mean, "", "", seeds, "", time, diverged.strip()]
    interval = "" if math.isnan(row["low"]) else f"[{row['low']:+.3g}, {row['high']:+.3g}]"
    time = f"{row['time_ratio']:.2f}x" if row["time_ratio"] else "rides" if row["rode"] else ""
    difference = f"{row['difference']:+.3g}"
    ahead = str(row["seeds_ahead"])
    return [name, mean, difference, interval, seeds, ahead, time, _verdict(row) + diverged]


def _verdict(row: Row) -> str:
    if row["verdict"] != "inconclusive" or row["flaw"] or math.isnan(row["low"]):
        return row["verdict"]
    if row["seeds_needed"]:
        return f"inconclusive: about {row['seeds_needed']} more seed" + "s" * (
            row["seeds_needed"] > 1
        )
    return "inconclusive: no number of seeds in sight"
