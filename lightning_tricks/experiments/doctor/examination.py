"""Running the checks, and judging what the probes saw."""

import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from lightning_tricks.analysis.signals import SignalPropagation
from lightning_tricks.data.decoding import UnreadableImageError
from lightning_tricks.experiments.doctor import data_checks
from lightning_tricks.experiments.doctor.findings import Finding
from lightning_tricks.experiments.doctor.probes import Probe
from lightning_tricks.experiments.outcomes import Built, Config, Runner
from lightning_tricks.reporting.plots import plot_rate_range
from lightning_tricks.reporting.publish import save_figure
from lightning_tricks.reporting.signal_plots import plot_signals

PROBE_SECONDS, PROBE_STEPS, LOWEST_RATE, HIGHEST_RATE = 15, 150, 1e-6, 100.0
FEW_BATCHES, FEW_SAMPLES, RANGE_BATCHES = 2, 16, 32
# Healthy networks stay far within these factors on the variance of their first block.
EXPLODES, VANISHES = 1e3, 1e-4
INITIALISE = "Mend the initialisation, for instance with --config tricks/lsuv."


def examine(runner: Runner, config: Config, figures: Path) -> Iterator[Finding]:
    """Yield each check's findings as they are made, and leave figures in a folder."""
    try:
        built = runner.build(config)
        source: Any = built.data or built.model
        source.prepare_data()
        source.setup("fit")
    except UnreadableImageError as error:
        yield Finding("fault", "unreadable files", str(error))
        return
    yield from data_checks.check_data(source)
    batches = list(islice(source.train_dataloader(), RANGE_BATCHES))
    if figure := data_checks.plot_batch(batches[0], source):
        save_figure(figure, figures / "augmented.png")
        yield Finding("ok", "augmentation", f"Look at {figures / 'augmented.png'}.")

    adversarial = not getattr(built.model, "loss_falls", True)
    few = batches if adversarial else [_first_samples(batch) for batch in batches[:FEW_BATCHES]]
    # The rate rises at first, as most schedules make it.
    fit = Probe(
        lambda share, rate: rate * min(1, 0.05 + 5 * share), PROBE_STEPS, PROBE_SECONDS, 1e6
    )
    fit.measures_signal = True
    fit.run(built, few)
    yield _initial_loss(fit.losses[0], built)
    yield _signal(fit.signal, figures)
    if adversarial:
        yield _survival(fit)
        return
    span = max(HIGHEST_RATE, fit.configured) / LOWEST_RATE
    sweep = Probe(lambda share, _: LOWEST_RATE * span**share, PROBE_STEPS, PROBE_SECONDS, 10)
    sweep.run(runner.build(config), batches)
    yield _overfitting(fit)
    yield _rate_range(sweep, fit, figures)


def _first_samples(batch: Any) -> Any:
    plain = isinstance(batch, list | tuple) and isinstance(batch[0], Tensor)
    whole = plain and all(isinstance(p, Tensor | list) and len(p) == len(batch[0]) for p in batch)
    return [part[:FEW_SAMPLES] for part in batch] if whole else batch


def _initial_loss(loss: float, built: Built) -> Finding:
    if not math.isfinite(loss):
        return Finding("fault", "initial loss", f"It is {loss}. {INITIALISE}")
    member = getattr(built.model, "expected_initial_loss", None)
    if not (expected := member and member(built.data)):
        return Finding("ok", "initial loss", f"It is {loss:.3g}; this task has no expected value.")
    text = f"It is {loss:.3g}, and even guesses give {expected:.3g}."
    if loss > 1.5 * expected + 0.5:
        return Finding("fault", "initial loss", f"{text} The logits are too large. {INITIALISE}")
    return Finding("ok", "initial loss", text)


def _signal(signal: SignalPropagation | None, figures: Path) -> Finding:
    if signal is None:
        return Finding("ok", "signal", "Not measured: the network could not be run for it.")
    first, last = signal.variance[[0, -1]].tolist()
    text = f"The variance goes from {first:.3g} to {last:.3g} over {len(signal.names)} layer(s)."
    if not last <= EXPLODES * min(max(first, 1e-3), 10):
        return Finding("fault", "signal", f"{text} It explodes. {INITIALISE}")
    save_figure(plot_signals({"at the start": signal}), figures / "signal_propagation.png")
    if last <= VANISHES * max(min(first, 1), 1e-2):
        return Finding("fault", "signal", f"{text} It vanishes. {INITIALISE}")
    return Finding("ok", "signal", text)


def _exploded(probe: Probe) -> bool:
    first = abs(probe.losses[0])
    # Written so that a NaN counts as an explosion.
    return not (np.median(probe.losses[-5:]) <= 5 * first and probe.losses[-1] < 1e5 * first)


def _survival(fit: Probe) -> Finding:
    if _exploded(fit):
        return Finding(
            "fault", "learning rate", "The loss exploded. The rates are too high: lower them."
        )
    return Finding("ok", "learning rate", f"The losses stay bounded for {len(fit.losses)} steps.")


def _overfitting(fit: Probe) -> Finding:
    first, last = fit.losses[0], float(np.mean(fit.losses[-2 * FEW_BATCHES :]))
    text = (
        f"On a few samples the loss goes from {first:.3g} to {last:.3g} in {len(fit.losses)} steps."
    )
    if _exploded(fit):
        return Finding("fault", "overfitting", f"{text} It diverges: lower the learning rate.")
    if last < first - 0.4 * abs(first):
        return Finding("ok", "overfitting", text)
    advice = "It should fall much further. Check the rate, the labels and what is frozen."
    return Finding(
        "fault" if len(fit.losses) > PROBE_STEPS / 2 else "note", "overfitting", f"{text} {advice}"
    )


def _rate_range(sweep: Probe, fit: Probe, figures: Path) -> Finding:
    losses = np.nan_to_num(sweep.losses, nan=np.inf, posinf=np.inf)
    smooth = np.array([np.median(losses[max(0, i - 2) : i + 3]) for i in range(len(losses))])
    rates, rate = sweep.rates[: len(smooth)], sweep.configured
    save_figure(plot_rate_range(rates, smooth[: len(rates)], rate), figures / "learning_rate.png")
    best, learned = rates[min(int(smooth.argmin()), len(rates) - 1)], smooth.min() < 0.9 * smooth[0]
    text = f"The rate is {rate:.3g}. As it rises, the loss is lowest at {best:.2g}"
    text += f" and explodes by {rates[-1]:.2g}." if rates[-1] < HIGHEST_RATE / 2 else "."
    advice = f"Set the optimizer's lr near {best / 5:.1g}."
    stuck = not np.mean(fit.losses[-4:]) < 0.6 * fit.losses[0]
    if math.isfinite(losses[0]) and (rate >= rates[-1] or (rate > 3 * best and stuck)):
        return Finding("fault", "learning rate", f"{text} It is far too high. {advice}")
    if learned and rate < best / 1000:
        return Finding(
            "fault" if stuck else "note", "learning rate", f"{text} It is very low. {advice}"
        )
    return Finding("ok", "learning rate", text)
