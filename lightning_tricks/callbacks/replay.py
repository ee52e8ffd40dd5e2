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
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

from lightning_tricks.core.preserve import preserved_attributes, preserved_rng, seed_generators

# A loader without a length may never end.
UNSIZED_BATCHES = 1000


class _StepDoneError(BaseException):
    """Leaves `training_step` early. It is no `Exception`, which the step might catch."""


def check_replayable(trainer: Trainer, pl_module: LightningModule, who: str) -> None:
    """Raise now if a replay would fail after hours of training."""
    takes_iterator = "dataloader_iter" in inspect.signature(pl_module.training_step).parameters
    loaders = CombinedLoader(trainer.train_dataloader).flattened
    if takes_iterator or any(inspect.isgenerator(loader) for loader in loaders):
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

    def disarmed_step(closure: Callable[[], Any] | None = None, **kwargs: Any) -> None:
        if closure:
            closure()
        disarmed()

    wrapped = pl_module.optimizers()
    optimizers = [*trainer.optimizers, *(wrapped if isinstance(wrapped, list) else [wrapped])]
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    loader = CombinedLoader(trainer.train_dataloader, "max_size_cycle")
    takes_index = len(inspect.signature(pl_module.training_step).parameters) > 1
    with ExitStack() as undo:
        undo.enter_context(preserved_rng(pl_module.device))
        undo.enter_context(preserved_attributes(pl_module.modules(), tensors=True))
        undo.enter_context(preserved_attributes([trainer.state, *optimizers, *schedulers]))
        undo.enter_context(_undisturbed(loader.flattened))
        undo.enter_context(torch.compiler.set_stance("force_eager"))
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
        for optimizer in optimizers:
            vars(optimizer).update(step=disarmed_step)
        for scheduler in schedulers:
            vars(scheduler).update(step=disarmed)

        for index, batch in enumerate(_one_epoch(trainer, loader, max_batches)):
            yield
            batch = _prepared(trainer, pl_module, batch)
            with trainer.precision_plugin.train_step_context(), suppress(_StepDoneError):
                pl_module.training_step(batch, *[index] * takes_index)


@contextmanager
def training_batches(trainer: Trainer, pl_module: LightningModule) -> Iterator[Iterator[Any]]:
    """Lend the training batches as the step gets them, without a trace on the run.

    They are the same at every call, so what is fitted to them needs no place in a checkpoint.
    """
    given = trainer.train_dataloader
    loaders = CombinedLoader(given).flattened
    with preserved_rng(pl_module.device), _undisturbed(loaders):
        seed_generators(0)
        for loader in loaders:
            if hasattr(loader, "resume_at"):
                loader.resume_at = None
        batches = _one_epoch(trainer, CombinedLoader(given, "max_size_cycle"), None)
        yield (_prepared(trainer, pl_module, batch) for batch in batches)


def _one_epoch(trainer: Trainer, loader: CombinedLoader, max_batches: int | None) -> Iterator[Any]:
    length = trainer.num_training_batches
    batches: Iterable[Any] = loader
    if math.isfinite(length) and any(hasattr(part, "state_dict") for part in loader.flattened):
        # A resumable loader may start from the middle of its epoch.
        batches = chain.from_iterable((item for item in loader) for _ in range(2))
    limit = min(length, max_batches or (math.inf if math.isfinite(length) else UNSIZED_BATCHES))
    return (batch for batch, _, _ in islice(batches, int(limit)) if batch is not None)


@contextmanager
def _undisturbed(loaders: list[Any]) -> Iterator[None]:
    """Let loaders be iterated while training is in the middle of them."""
    parts = [
        getattr(loader, name, None)
        for loader in loaders
        for name in ("dataset", "sampler", "batch_sampler")
    ]
    parts += [getattr(part, "sampler", None) for part in parts]
    with preserved_attributes([*loaders, *parts]):
        for loader in loaders:
            if isinstance(loader, DataLoader):
                # Persistent workers have one iterator, which a second `iter` would rewind.
                vars(loader)["persistent_workers"] = False
        yield


def _prepared(trainer: Trainer, pl_module: LightningModule, batch: Any) -> Any:
    """Take a batch through the precision and transfer hooks, as the training loop does."""

    def hook(name: str) -> Any:
        own = getattr(getattr(trainer, "datamodule", None), name, None)
        overridden = own and getattr(own, "__qualname__", "") != f"DataHooks.{name}"
        return own if overridden else getattr(pl_module, name)

    batch = hook("on_before_batch_transfer")(trainer.precision_plugin.convert_input(batch), 0)
    batch = hook("transfer_batch_to_device")(batch, pl_module.device, 0)
    return hook("on_after_batch_transfer")(batch, 0)
