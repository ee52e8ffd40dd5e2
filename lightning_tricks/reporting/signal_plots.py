"""Signal propagation against depth."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lightning_tricks.core.names import plain_name
from lightning_tricks.reporting.plots import Curve, literal, plot_curves

if TYPE_CHECKING:
    from lightning_tricks.analysis.signals import SignalPropagation

Statistic = Literal["mean_squared", "variance", "residual_variance", "mean", "pixel_norm"]
PAPERS_STATISTICS: tuple[Statistic, ...] = "mean_squared", "variance", "residual_variance"
MAX_NAMED_TICKS = 16
#: A curve that spans this factor gets a logarithmic axis.
LOGARITHMIC_SPAN = 300
TITLES = {
    "mean_squared": "Average squared channel mean",
    "variance": "Average channel variance",
    "residual_variance": "Residual branch variance",
    "mean": "Activation mean",
    "pixel_norm": "Pixel norm",
}


def plot_signals(
    signals: Mapping[str, "SignalPropagation"], statistics: Sequence[Statistic] = PAPERS_STATISTICS
) -> Figure:
    """Draw statistics against depth, one curve for each named measurement."""
    titles = {field: TITLES[field] for field in statistics}
    panels: dict[str, dict[str, Curve]] = {title: {} for title in titles.values()}
    for name, signal in signals.items():
        depth = range(1, len(signal.names) + 1)
        for field, title in titles.items():
            panels[title][name] = depth, getattr(signal, field)
        if signal.expected_variance is not None and "variance" in titles:
            panels[titles["variance"]][f"{name}, theory" if len(signals) > 1 else "theory"] = (
                depth,
                signal.expected_variance,
            )
    figure = plot_curves(panels, "block")
    variances = np.concatenate([np.asarray(signal.variance) for signal in signals.values()])
    # A floor keeps noise around zero from looking like a trend. It follows a weak signal down.
    floor = 0.1 * min(1.0, variances[np.isfinite(variances)].max(initial=0.0))
    names = [signal.names for signal in signals.values()]
    for ax, field in zip(figure.axes, titles, strict=True):
        _scale(ax, floor if field in ("mean_squared", "mean") else 0.0)
        if all(other == names[0] for other in names):
            _name_blocks(ax, names[0])
    return figure


def _scale(ax: Axes, floor: float) -> None:
    curves = [np.asarray(line.get_ydata()) for line in ax.lines]
    curves = [curve[np.isfinite(curve)] for curve in curves if np.isfinite(curve).any()]
    if not curves:
        ax.text(0.5, 0.5, "not measured", ha="center", transform=ax.transAxes)
        return
    low = min(curve.min() for curve in curves)
    high = max(curve.max() for curve in curves)
    is_steep = any(curve.max() > LOGARITHMIC_SPAN * curve.min() for curve in curves)
    if low > 0 and high > floor and is_steep:
        ax.set_yscale("log")
    else:
        top = max(1.1 * high, floor)
        ax.set_ylim(min(0, 1.1 * low), top if top > 0 else None)
        ax.ticklabel_format(axis="y", scilimits=(-3, 4), useOffset=False)


def _name_blocks(ax: Axes, names: Sequence[str]) -> None:
    """Label the ticks with the blocks' names, and the axis with what those have in common."""
    paths = [plain_name(name).split(".") for name in names]
    shared = paths[0][:-1]
    while any(path[:-1][: len(shared)] != shared for path in paths):
        shared.pop()
    labels = [literal(".".join(path[len(shared) :])[-24:]) for path in paths]
    stride = math.ceil(len(names) / MAX_NAMED_TICKS)
    rotation = 90 if max(map(len, labels)) > 2 else 0
    ticks = range(1, len(names) + 1, stride)
    ax.set_xticks(ticks, labels[::stride], rotation=rotation, fontsize="small")
    if shared:
        ax.set_xlabel(literal(".".join([*shared[-3:], "*"])))
