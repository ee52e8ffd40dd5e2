"""Running the checks in turn."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import CombinedLoader
from matplotlib.figure import Figure
from torch import Tensor

from lightning_tricks.data.decoding import UnreadableImageError
from lightning_tricks.data.facts import DataFacts
from lightning_tricks.experiments.doctor import model_checks
from lightning_tricks.experiments.doctor.fact_checks import check_facts
from lightning_tricks.experiments.doctor.findings import Finding
from lightning_tricks.experiments.doctor.loader_checks import check_loaders
from lightning_tricks.experiments.doctor.probes import Probe, short_trainer
from lightning_tricks.experiments.doctor.samples import Fields, first_images
from lightning_tricks.experiments.outcomes import Built, Runner
from lightning_tricks.reporting.image_plots import plot_image_rows
from lightning_tricks.reporting.publish import save_figure
from lightning_tricks.storage.checkpoints import Config
from lightning_tricks.storage.run_folder import RunFolder

FEW_BATCHES = 2
FEW_SAMPLES = 16
RANGE_BATCHES = 32
MODEL_CHECKS = "initial loss", "signal", "overfitting", "learning rate"


def examine(runner: Runner, config: Config, folder: Path) -> Iterator[Finding]:
    """Yield each check's findings as they are made, and leave figures in a folder."""
    try:
        built = runner.build(config)
        source = _set_up(built, folder)
        batches = _first_batches(source.train_dataloader())
        yield from _check_data(source)
    except UnreadableImageError as error:
        yield Finding("fault", "unreadable files", str(error))
        yield from _skipped(MODEL_CHECKS, "The data must be readable first.")
        return
    if not batches:
        yield Finding("fault", "batches", "The training loader gives none. Lower the batch size.")
        yield from _skipped(MODEL_CHECKS, "There is no batch.")
        return
    yield from _check_model(built, partial(runner.build, config), batches, folder)


def _skipped(checks: tuple[str, ...], reason: str) -> list[Finding]:
    return [Finding("skipped", check, reason) for check in checks]


def _set_up(built: Built, folder: Path) -> Any:
    """Return what has the loaders, as `fit` would find it."""
    source: Any = built.data or built.model
    source.trainer = short_trainer(built, folder)
    source.prepare_data()
    source.setup("fit")
    return source


def _first_batches(loaders: Any) -> list[Any]:
    if not isinstance(loaders, CombinedLoader):
        loaders = CombinedLoader(loaders, "max_size_cycle")
    return [batch for batch, _, _ in islice(loaders, RANGE_BATCHES)]


def _check_data(source: Any) -> Iterator[Finding]:
    describe = getattr(source, "facts", None)
    facts = describe() if callable(describe) else None
    return check_facts(facts) if isinstance(facts, DataFacts) else check_loaders(source)


def _check_model(
    built: Built, rebuild: Callable[[], Built], batches: list[Any], folder: Path
) -> Iterator[Finding]:
    figures = RunFolder(folder).figures
    loss_falls = getattr(built.model, "loss_falls", None)
    few = [_first_samples(batch) for batch in batches[:FEW_BATCHES]]
    fit = Probe(_warming_up, explosion=1e6, inspects=True)
    fit.run(built, batches if loss_falls is False else few, folder)
    yield _draw_batch(built.data or built.model, batches[0], fit.first_batch, figures)
    if not fit.losses:
        yield from _skipped(MODEL_CHECKS, "No training step passed a loss to backward.")
        return
    yield model_checks.initial_loss(fit.losses[0], built)
    yield model_checks.signal(fit.signal, figures)
    if not math.isfinite(fit.losses[0]):
        yield from _skipped(("overfitting", "learning rate"), "The first loss is not finite.")
        return

    if loss_falls is None and fit.optimizer_count > 1:
        reason = "Several optimizers may work against each other. If not, set loss_falls = True."
        yield Finding("skipped", "overfitting", reason)
        yield model_checks.survival(fit)
    elif loss_falls is False:
        yield Finding("skipped", "overfitting", "This module's loss is not meant to fall.")
        yield model_checks.survival(fit)
    else:
        yield model_checks.overfitting(fit)
        sweep = Probe(_rising, explosion=9)
        sweep.run(rebuild(), batches, folder)
        yield model_checks.rate_range(sweep, fit, figures)


def _warming_up(share: float, rate: float) -> float:
    """Rise to the config's rate at first, as most schedules do."""
    return rate * min(1, 0.05 + 5 * share)


def _rising(share: float, rate: float) -> float:
    lowest = min(model_checks.LOWEST_RATE, rate)
    highest = max(model_checks.HIGHEST_RATE, rate)
    return lowest * (highest / lowest) ** share


def _first_samples(batch: Any) -> Any:
    """Cut a batch short, if all its parts plainly hold one entry for each sample."""
    if type(batch) not in (dict, list, tuple):
        return batch
    parts = list(batch.values() if isinstance(batch, Mapping) else batch)
    are_rows = [isinstance(p, list) or (isinstance(p, Tensor) and p.ndim > 0) for p in parts]
    if not all(are_rows) or len(set(map(len, parts))) != 1:
        return batch
    shortened = [part[:FEW_SAMPLES] for part in parts]
    if isinstance(batch, Mapping):
        return dict(zip(batch, shortened, strict=True))
    return type(batch)(shortened)


def _draw_batch(source: Any, loaded: Any, received: Fields, figures: Path) -> Finding:
    figure = source.plot_batch(loaded) if hasattr(source, "plot_batch") else _plot_images(received)
    if figure is None:
        return Finding("skipped", "augmentation", "The batches hold no images to draw.")
    path = figures / "augmented.png"
    save_figure(figure, path)
    return Finding("note", "augmentation", f"Judge it yourself in {path}.")


def _plot_images(batch: Fields) -> Figure | None:
    images = first_images(batch)
    if images is None:
        return None
    columns = min(8, len(images))
    rows = min(4, len(images) // columns)
    images = images[: rows * columns].float().nan_to_num(0, 0, 0)
    pixels = (images - images.min()) / (images.max() - images.min()).clamp_min(1e-9)
    return plot_image_rows(pixels.mul(255).byte().unflatten(0, (rows, columns)).numpy())
