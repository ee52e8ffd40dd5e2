"""Singular values against the step."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure

from lightning_tricks.reporting.plots import literal, new_figure


def plot_spectra(history: Mapping[int, Mapping[str, Sequence[float]]]) -> Figure:
    """Draw each layer's singular values against the step, a row for each top-level submodule."""
    groups: dict[str, list[str]] = {}
    for name in next(iter(history.values())):
        groups.setdefault(name.split(".")[0], []).append(name)
    if len(groups) > 3:
        groups = {"all layers": [name for names in groups.values() for name in names]}
    figure, axes = new_figure(3 * len(groups))
    colours = colormaps["viridis"]
    for row, (group, names) in enumerate(groups.items()):
        for rank, ax in enumerate(axes[3 * row : 3 * row + 3]):
            for name, depth in zip(names, np.linspace(0, 1, len(names)), strict=True):
                if values := [v for s in history.values() for v in s[name][rank : rank + 1]]:
                    ax.plot(list(history), values, color=colours(depth), linewidth=1)
            ax.set(title=f"{literal(group)}: σ{rank}", xlabel="step")
            ax.spines[["top", "right"]].set_visible(False)
    bar = figure.colorbar(ScalarMappable(cmap=colours), ax=axes, aspect=40)
    bar.set_ticks([0, 1], labels=["first layer", "last layer"])
    return figure
