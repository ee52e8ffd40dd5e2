"""Figures, built without pyplot so that they touch no global state and need no screen."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike, NDArray

Curve = tuple[ArrayLike, ArrayLike]
MAX_LABELLED_TICKS = 40
MAX_MARKED_POINTS = 60
PANEL = (4.0, 3.2)


def new_figure(panels: int, size: tuple[float, float] = PANEL) -> tuple[Figure, list[Axes]]:
    """Return a figure with panels of the given size, at most three to a row."""
    columns = 2 if panels == 4 else min(panels, 3)
    rows = -(-panels // columns)
    figure = Figure((size[0] * columns, size[1] * rows), dpi=110, layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(panels)]


def literal(text: str) -> str:
    """Escape a user's text, which matplotlib would otherwise read as a formula."""
    return text.replace("$", r"\$")


def plot_curves(
    panels: Mapping[str, Mapping[str, Curve]], x_label: str, size: tuple[float, float] = PANEL
) -> Figure:
    """Draw titled panels of named curves over whole numbers.

    A name has one colour in all panels. One that ends in `theory` is dashed and takes the colour
    of the curve before it.
    """
    figure, axes = new_figure(len(panels), size)
    names = list(dict.fromkeys(name for curves in panels.values() for name in curves))
    names.sort(key=lambda name: name.endswith("theory"))
    for ax, (title, curves) in zip(axes, panels.items(), strict=True):
        for name, (x, y) in curves.items():
            if name.endswith("theory"):
                ax.plot(
                    x, y, "--", color=ax.lines[-1].get_color(), linewidth=1, label=literal(name)
                )
            else:
                # There are ten colours; after them the marker changes.
                index = names.index(name)
                marker = ".x+"[index // 10 % 3]
                if len(np.asarray(y)) > MAX_MARKED_POINTS and index < 10:
                    marker = ""
                ax.plot(x, y, f"{marker}-", color=f"C{index}", label=literal(name))
        ax.set(title=literal(title), xlabel=x_label)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        ax.grid(alpha=0.25)
        ax.spines[["top", "right"]].set_visible(False)
        ax.legend(fontsize="small", frameon=False)
    return figure


def plot_confusion_matrix(counts: NDArray[np.int64], classes: Sequence[str]) -> Figure:
    """Shade each cell by its share of the true class, and write the counts where they fit."""
    figure, (ax,) = new_figure(1, (6.4, 5.6) if len(classes) <= 20 else (10, 9))
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    figure.colorbar(ax.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="share of true class")
    ax.set(xlabel="predicted", ylabel="true", title=f"{counts.sum():,} images")
    if len(classes) <= MAX_LABELLED_TICKS:
        labels = [literal(name[:24]) for name in classes]
        ax.set_xticks(range(len(classes)), labels, rotation=45, ha="right", rotation_mode="anchor")
        ax.set_yticks(range(len(classes)), labels)
    if len(classes) <= 20:
        for row, column in zip(*counts.nonzero(), strict=True):
            colour = "white" if shares[row, column] > 0.5 else "black"
            text = str(counts[row, column])
            ax.text(column, row, text, ha="center", va="center", color=colour, fontsize="x-small")
    return figure


def plot_reliability(curves: Mapping[str, Curve]) -> Figure:
    """Draw accuracy against confidence. A calibrated model follows the diagonal."""
    figure = plot_curves({"Reliability": curves}, "confidence", (8.5, 5))
    (ax,) = figure.axes
    ax.axline((0, 0), (1, 1), color="0.3", linestyle=":", zorder=0)
    ax.set(xlim=(0, 1.02), ylim=(0, 1.02), xticks=np.linspace(0, 1, 6), ylabel="accuracy")
    ax.legend(fontsize="small", frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def plot_truncation_curves(
    curves: Mapping[str, Sequence[Mapping[str, float]]], precision: str, recall: str, distance: str
) -> Figure:
    """Draw named sweeps: fidelity against variety, then variety and distance by truncation."""
    figure, axes = new_figure(3)
    panels = (recall, precision), ("truncation", "variety"), ("truncation", distance)
    for ax, (x, y) in zip(axes, panels, strict=True):
        for name, rows in curves.items():
            ax.plot(
                *([row.get(key, np.nan) for row in rows] for key in (x, y)),
                ".-",
                label=literal(name),
            )
        ax.set(xlabel=x, ylabel=y)
        ax.grid(alpha=0.25)
        ax.spines[["top", "right"]].set_visible(False)
    for row in next(iter(curves.values())):
        place = row[recall], row[precision]
        axes[0].annotate(
            f"{row['truncation']:g}", place, (3, 3), textcoords="offset points", size=8
        )
    axes[0].set_title("fidelity against variety")
    axes[1].legend(fontsize="small", frameon=False)
    return figure


def plot_forest(rows: Sequence[Mapping[str, Any]], label: str, margin: float = 0.0) -> Figure:
    """Draw each variant's `difference` with its interval, coloured by its `verdict`."""
    figure, (ax,) = new_figure(1, (9, 1.5 + 0.28 * len(rows)))
    colours = {"better": "C2", "worse": "C3", "no gain": "C0", "inconclusive": "0.45"}
    for place, row in enumerate(rows):
        ax.plot([row["low"], row["high"]], [place] * 2, color=colours[row["verdict"]])
        ax.plot(row["difference"], place, "o", color=colours[row["verdict"]])
        verdict = {"color": colours[row["verdict"]], "va": "center"}
        ax.text(1.01, place, row["verdict"], verdict, transform=ax.get_yaxis_transform())
    ax.axvline(0, color="0.2", linewidth=0.8)
    if margin:
        ax.axvline(margin, color="0.2", linewidth=0.8, linestyle="--")
        ax.text(margin, 1.01, "margin", ha="center", transform=ax.get_xaxis_transform())
    names = [literal(row["name"][-48:]) + " (diverged)" * bool(row["diverged"]) for row in rows]
    ax.set_yticks(range(len(rows)), names)
    ax.set(xlabel=literal(label), ylim=(len(rows) - 0.5, -0.5))
    reaches = [reach for row in rows if (reach := abs(row["high"] - row["low"])) > 0]
    if reaches and np.ptp(ax.get_xlim()) > 10 * np.median(reaches):
        # One disaster would squeeze all other intervals into a dot.
        ax.set_xscale("symlog", linthresh=10 ** np.ceil(np.log10(np.median(reaches) / 2)))
    ax.spines[["top", "right"]].set_visible(False)
    return figure


def plot_rate_range(rates: Sequence[float], losses: NDArray, configured: float) -> Figure:
    """Draw the loss of one run in which the learning rate rises."""
    figure, (ax,) = new_figure(1, (6, 3.6))
    ax.semilogx(rates, np.where(losses < losses[0] + abs(losses[0]), losses, np.nan))
    ax.axvline(configured, color="C1", label="the config's")
    ax.set(xlabel="learning rate", ylabel="loss")
    ax.legend(frameon=False)
    return figure
