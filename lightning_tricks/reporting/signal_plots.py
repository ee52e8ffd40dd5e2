"""Signal propagation against depth."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal

from matplotlib.figure import Figure

from lightning_tricks.reporting.plots import Curve, plot_curves

if TYPE_CHECKING:
    from lightning_tricks.analysis.signals import SignalPropagation

Statistic = Literal["mean_squared", "variance", "residual_variance", "mean", "pixel_norm"]
PAPERS_STATISTICS: tuple[Statistic, ...] = "mean_squared", "variance", "residual_variance"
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
    for ax in figure.axes:
        # A shared floor keeps noise around a constant from looking like a trend.
        ax.set_ylim(min(0, ax.dataLim.y0), max(ax.get_ylim()[1] * 1.05, 0.1))
    return figure
