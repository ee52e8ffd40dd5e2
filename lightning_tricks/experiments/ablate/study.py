"""`ablate` for a plain function."""

import sys
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from typing import Any, Literal

import torch

from lightning_tricks.core.preserve import preserved_rng
from lightning_tricks.experiments.ablate.conducting import conduct
from lightning_tricks.experiments.ablate.result import Study
from lightning_tricks.experiments.ablate.rounds import MAX_SEEDS, Design
from lightning_tricks.experiments.engine.function import FunctionSubject
from lightning_tricks.experiments.engine.trainings import Trainings
from lightning_tricks.storage.paths import PathLike, absolute


def ablate(
    train: Callable[..., Any],
    variants: Mapping[str, Any] | None = None,
    metric: str | None = None,
    mode: Literal["min", "max"] | None = None,
    margin: float | None = None,
    seeds: int | None = None,
    workers: int = 1,
    folder: PathLike | None = "runs/ablate",
    *,
    max_seeds: int = MAX_SEEDS,
    max_time: float | timedelta | None = None,
    weights: Literal["best", "last"] | None = None,
    same_samples: bool = False,
    slurm: Mapping[str, Any] | None = None,
    verbose: bool = True,
) -> Study:
    """Train a base and its variants on the same seeds, until it is clear which of them help.

    >>> def train(seed, callbacks, lr=0.1):
    ...     return {"error": (lr - 0.3) ** 2 + 0.001 * torch.randn(())}
    >>> ablate(train, {"faster": {"lr": 0.3}}, folder=None, verbose=False).variants[0]["verdict"]
    'better'

    Args:
        train: Called as `train(seed, callbacks, **settings)`, with the generators seeded. It hands
            the callbacks to its Trainer. It may return a number or a dict in place of logging.
        variants: By name: a callback, a list of them, or a dict of settings, which may have
            `callbacks` too. Without any, it tries the tricks that suit the module.
        metric: What to judge by; by default what the module or its checkpoint monitors.
        mode: Whether the metric's `min` or its `max` is best, if its name does not say.
        margin: The smallest gain worth having, in the metric's units; by default the base's
            standard deviation between seeds. A larger one settles variants sooner.
        seeds: Fixes their number. By default they are added until each variant is settled.
        workers: Runs side by side, each with a GPU or a share of the cores.
            With 1 they stay in this process.
        folder: Where runs are kept, so that a repeated call reuses them. None keeps nothing.
        max_seeds: The budget of seeds.
        max_time: The seconds after which no further run starts.
        weights: Judge the `best` checkpoint or the `last` weights; by default what a run ships.
        same_samples: Vouch that variants with other validation batches differ only in their
            preprocessing.
        slurm: Send the runs to a cluster, with these options of `sbatch`. `{}` takes its defaults.
        verbose: Print a line for each run, to standard error.
    """
    if variants is not None and not isinstance(variants, Mapping):
        raise TypeError('variants must be a dict by name, such as {"ema": EMA()}.')
    design = Design(margin, seeds, max_seeds, same_samples)
    subject = FunctionSubject(train)
    arms = [subject.variant(str(name), given) for name, given in (variants or {}).items()]
    trainings = Trainings(
        subject,
        None if folder is None else absolute(folder),
        metric,
        mode,
        weights,
        workers,
        slurm,
        max_time.total_seconds() if isinstance(max_time, timedelta) else max_time,
        tell=partial(print, file=sys.stderr, flush=True) if verbose else lambda line: None,
    )
    with preserved_rng(torch.device("cpu")):
        return conduct(trainings, arms, design)
