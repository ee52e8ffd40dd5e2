"""Passing the training data through any LightningModule again, without training it.

Only `training_step` knows how a batch reaches the network, so that is what runs, with
everything disarmed that would log or learn and with all other traces undone afterwards.
"""

import inspect
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, islice
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader

from lightning_tricks.callbacks.disarming import (
    ReadOnlyParameters,
    prepared,
    undisturbed,
    without_traces,
)
from lightning_tricks.core.preserve import preserved_rng, seed_generators
from lightning_tricks.core.signature import signature, takes_batch_index

# A loader without a length may never end.
UNSIZED_BATCHES = 1000


class _StepDoneError(BaseException):
    """Leaves `training_step` early. It is no `Exception`, which the step might catch."""


def needs_one_iterator(step: Callable[..., Any], loaders: Any) -> bool:
    """Tell whether a step or its data rule out a second pass."""
    takes_iterator = "dataloader_iter" in signature(step).parameters
    return takes_iterator or any(map(inspect.isgenerator, CombinedLoader(loaders).flattened))


def check_replayable(trainer: Trainer, pl_module: LightningModule, who: str) -> None:
    """Raise now if a replay would fail after hours of training."""
    if needs_one_iterator(pl_module.training_step, trainer.train_dataloader):
        raise ValueError(
            f"{who} recomputes BatchNorm statistics in a second pass over the training data, "
            "which a generator or a step that takes dataloader_iter does not allow. Use a "
            "DataLoader, or EMA with buffers='average'."
        )


def replay_training(
    trainer: Trainer, pl_module: LightningModule, max_batches: int | None, done: Callable[[], bool]
) -> Generator[None, None, None]:
    """Run `training_step` on an epoch of batches, yielding before each.

    Once `done()`, a step is left at its next call to log or learn. The caller restores buffers.
    """

    def disarmed(*args: Any, **kwargs: Any) -> None:
        if done():
            raise _StepDoneError

    loader = training_loader(trainer)
    takes_index = takes_batch_index(pl_module.training_step)
    with ExitStack() as undo:
        undo.enter_context(without_traces(trainer, pl_module, disarmed))
        undo.enter_context(undisturbed(loader.flattened))
        # A gradient penalty needs a graph, and a bare `backward` must not reach real gradients.
        undo.enter_context(torch.enable_grad())
        for parameter in pl_module.parameters():
            undo.callback(setattr, parameter, "grad", parameter.grad)
            undo.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.grad = None

        trainer.training = True
        for name in ("log", "log_dict", "manual_backward", "clip_gradients"):
            setattr(pl_module, name, disarmed)
        for name in ("toggle_optimizer", "untoggle_optimizer"):
            setattr(pl_module, name, lambda optimizer: None)
        read_only = ReadOnlyParameters(pl_module)

        batches = _one_epoch(loader, trainer.num_training_batches, max_batches)
        for index, batch in enumerate(batches):
            yield
            arguments = [prepared(trainer, pl_module, batch)]
            if takes_index:
                arguments.append(index)
            with trainer.precision_plugin.train_step_context(), read_only, suppress(_StepDoneError):
                pl_module.training_step(*arguments)


@contextmanager
def training_batches(trainer: Trainer, pl_module: LightningModule) -> Iterator[Iterator[Any]]:
    """Lend the training batches as the step gets them, without a trace on the run.

    They are the same at every call, so what is fitted to them needs no place in a checkpoint.
    """
    combined = training_loader(trainer)
    with preserved_rng(pl_module.device), undisturbed(combined.flattened):
        seed_generators(0)
        for loader in combined.flattened:
            if hasattr(loader, "resume_at"):
                loader.resume_at = None
        batches = _one_epoch(combined, _full_length(combined), None)
        yield (prepared(trainer, pl_module, batch) for batch in batches)


def training_loader(trainer: Trainer) -> CombinedLoader:
    """Return a new loader that combines the training data as the fit does."""
    # Lightning has no public way to the mode of a user's CombinedLoader.
    mode = getattr(trainer.fit_loop._combined_loader, "_mode", "max_size_cycle")
    return CombinedLoader(trainer.train_dataloader, mode)  # type: ignore[arg-type]


def _full_length(loader: CombinedLoader) -> float:
    """Count the batches regardless of `limit_train_batches`, which only shortens an epoch."""
    lengths = [sized_len(part) for part in loader.flattened]
    return max(math.inf if length is None else length for length in lengths)


def _one_epoch(loader: CombinedLoader, length: float, max_batches: int | None) -> Iterator[Any]:
    batches: Iterable[Any] = loader
    if math.isfinite(length) and any(hasattr(part, "state_dict") for part in loader.flattened):
        # A resumable loader may start from the middle of its epoch.
        batches = chain.from_iterable((item for item in loader) for _ in range(2))
    limit = min(length, max_batches or (math.inf if math.isfinite(length) else UNSIZED_BATCHES))
    return (batch for batch, _, _ in islice(batches, int(limit)) if batch is not None)
