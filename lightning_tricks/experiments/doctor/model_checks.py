"""Judging what the probes saw."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lightning_tricks.analysis.signals import SignalPropagation
from lightning_tricks.experiments.doctor.findings import Finding
from lightning_tricks.experiments.doctor.probes import STEPS, Probe
from lightning_tricks.experiments.outcomes import Built
from lightning_tricks.reporting.plots import plot_rate_range
from lightning_tricks.reporting.publish import save_figure
from lightning_tricks.reporting.signal_plots import plot_signals

LOWEST_RATE = 1e-6
HIGHEST_RATE = 100.0
# Healthy networks stay far within these factors on the variance of their first block.
EXPLODES = 1e3
VANISHES = 1e-4
LARGE_VARIANCE = 1e4
# The share of its first loss that a model sheds on a few samples.
OVERFITS = 0.4
# With fewer steps, a sweep leaps over more than a factor of three at a time.
SWEEP_STEPS = 17
INITIALISE = "Mend the initialisation, for instance with --config tricks/lsuv."


def initial_loss(loss: float, built: Built) -> Finding:
    if not math.isfinite(loss):
        return Finding("fault", "initial loss", f"It is {loss}. Check the data. {INITIALISE}")
    member = getattr(built.model, "expected_initial_loss", None)
    expected = member(built.data) if member else None
    if not expected:
        text = f"It is {loss:.3g}. The module has no expected_initial_loss to hold that against."
        return Finding("skipped", "initial loss", text)
    text = f"It is {loss:.3g}, and even guesses give {expected:.3g}."
    if loss > 1.5 * expected + 0.5:
        return Finding("fault", "initial loss", f"{text} The logits are too large. {INITIALISE}")
    return Finding("ok", "initial loss", text)


def signal(measured: SignalPropagation | str, figures: Path) -> Finding:
    if isinstance(measured, str):
        return Finding("skipped", "signal", f"Not measured: {measured}.")
    first = float(measured.variance[0])
    last = float(measured.variance[-1])
    layers = len(measured.names)
    text = f"The variance goes from {first:.3g} to {last:.3g} over {layers} layers."
    if layers == 1:
        text = f"The variance is {last:.3g} in the only layer before the head."
    grows_large = last > LARGE_VARIANCE and last > 10 * first
    if grows_large or not last <= EXPLODES * max(first, 1e-3):
        return Finding("fault", "signal", f"{text} It explodes. {INITIALISE}")
    save_figure(plot_signals({"at the start": measured}), figures / "signal_propagation.png")
    if last <= VANISHES * max(min(first, 1), 1e-2):
        return Finding("fault", "signal", f"{text} It vanishes. {INITIALISE}")
    if last > LARGE_VARIANCE:
        advice = "It is large from the start. Standardise the inputs, or mend the initialisation."
        return Finding("note", "signal", f"{text} {advice}")
    if layers == 1:
        return Finding("skipped", "signal", f"{text} Growth or decay shows only over several.")
    return Finding("ok", "signal", text)


def _exploded(probe: Probe) -> bool:
    # Written so that a NaN counts as an explosion.
    lately = float(np.median(probe.losses[-5:]))
    return not (probe.rise(lately) <= 4 and probe.rise(probe.losses[-1]) < 1e5)


def _final_loss(probe: Probe) -> float:
    return float(np.mean(probe.losses[-4:]))


def _overfits(probe: Probe) -> bool:
    return probe.rise(_final_loss(probe)) < -OVERFITS


def _too_short(check: str, probe: Probe) -> Finding:
    text = f"There was time for only {len(probe.losses)} steps. Try a smaller batch, or a GPU."
    return Finding("skipped", check, text)


def survival(fit: Probe) -> Finding:
    if _exploded(fit):
        text = "The loss exploded. The rates are too high: lower them."
        return Finding("fault", "learning rate", text)
    if len(fit.losses) < SWEEP_STEPS:
        return _too_short("learning rate", fit)
    return Finding("ok", "learning rate", f"The loss stays bounded for {len(fit.losses)} steps.")


def overfitting(fit: Probe) -> Finding:
    text = (
        f"On a few samples the loss goes from {fit.losses[0]:.3g} to {_final_loss(fit):.3g} "
        f"in {len(fit.losses)} steps."
    )
    if _exploded(fit):
        return Finding("fault", "overfitting", f"{text} It diverges: lower the learning rate.")
    if _overfits(fit):
        return Finding("ok", "overfitting", text)
    if len(fit.losses) <= STEPS / 2:
        return _too_short("overfitting", fit)
    if _is_held_back(fit):
        limit = f"Only {fit.trained_share:.1%} of the weights train, which may be all they can do."
        return Finding("note", "overfitting", f"{text} {limit}")
    advice = "It should fall much further. Check the rate, the labels and what is frozen."
    return Finding("fault", "overfitting", f"{text} {advice}")


def _is_held_back(fit: Probe) -> bool:
    """Whether adapters or a head learn on a frozen body, which need not fit even a few samples."""
    return fit.trained_share < 0.5 and fit.rise(_final_loss(fit)) < -0.02


def rate_range(sweep: Probe, fit: Probe, figures: Path) -> Finding:
    if not sweep.losses or not math.isfinite(sweep.losses[0]):
        return Finding("skipped", "learning rate", "A whole batch gives no finite loss.")
    losses = np.nan_to_num(sweep.losses, nan=np.inf, posinf=np.inf)
    smooth = np.array([np.median(losses[max(0, i - 2) : i + 3]) for i in range(len(losses))])
    rate = sweep.configured
    save_figure(plot_rate_range(sweep.rates, smooth, rate), figures / "learning_rate.png")
    # One batch of NaN ends the sweep at any rate, and so says nothing about the rate.
    if not _exploded(fit) and _overfits(fit) and rate >= 100 * sweep.rates[-1]:
        text = f"The loss leapt at a rate of {sweep.rates[-1]:.2g}. Look for a batch with outliers."
        return Finding("skipped", "learning rate", text)

    best = sweep.rates[int(smooth.argmin())]
    highest = sweep.rates[-1]
    has_exploded = not sweep.rise(sweep.losses[-1]) <= sweep.explosion
    has_learned = smooth.min() < smooth[0] - 0.1 * abs(smooth[0])
    is_stuck = not (_overfits(fit) or _is_held_back(fit))
    text = f"The rate is {rate:.3g}. As it rises, the loss is lowest at {best:.2g}"
    text += f" and explodes by {highest:.2g}." if has_exploded else "."
    advice = f"Set the optimizer's lr near {best / 5:.1g}."

    if has_exploded and rate >= highest:
        return Finding("fault", "learning rate", f"{text} It is far too high. {advice}")
    if len(sweep.losses) < SWEEP_STEPS and not has_exploded:
        return _too_short("learning rate", sweep)
    if not has_learned:
        text = f"The rate is {rate:.3g}. No rate lowered the loss by a tenth, so none stands out."
        return Finding("skipped", "learning rate", text)
    if rate > 3 * best and is_stuck:
        return Finding("fault", "learning rate", f"{text} It is far too high. {advice}")
    if rate > _highest_useful_rate(sweep, smooth):
        return Finding("note", "learning rate", f"{text} It may be too high. {advice}")
    if rate < best / 1000:
        text = f"{text} It is very low. {advice}"
        return Finding("fault" if is_stuck else "note", "learning rate", text)
    return Finding("ok", "learning rate", text)


def _highest_useful_rate(sweep: Probe, smooth: NDArray) -> float:
    """Return the last rate that keeps half of the best gain. The lowest point itself is noisy."""
    halfway = (smooth[0] + smooth.min()) / 2
    return sweep.rates[np.flatnonzero(smooth <= halfway)[-1]]
