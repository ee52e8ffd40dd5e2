"""Lending a module a Trainer that is about to train, for work that needs one after the fit."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import lightning.pytorch
import pytorch_lightning
import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_tricks.callbacks.base import Callback
from lightning_tricks.core.namespaces import LIGHTNING_PACKAGES, has_class
from lightning_tricks.core.preserve import preserved_rng, seed_generators, shadowed


class _DoneError(Exception):
    """Leaves `fit` before its first step."""


class _BeforeFirstStep(Callback):
    def __init__(self, work: Callable[[Trainer], None]) -> None:
        self.work = work

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        with torch.no_grad():
            self.work(trainer)
        raise _DoneError


def rehearse(
    pl_module: LightningModule, data: Any, precision: Any, work: Callable[[Trainer], None]
) -> None:
    """Call `work` where a fit would take its first step, and take none.

    The module's own hooks have run by then and may have changed it, so `work` loads the weights.

    Args:
        pl_module: The module. It keeps its device and its modes.
        data: A DataModule, the training loader, or None for the module's own.
        precision: A Lightning precision.
        work: Takes the Trainer.
    """
    device = pl_module.device
    modes = {module: module.training for module in pl_module.modules()}
    source = "datamodule" if has_class(data, "LightningDataModule") else "train_dataloaders"
    with quiet_lightning(), preserved_rng(device), ExitStack() as undo:
        undo.callback(pl_module.to, device)
        for module, training in modes.items():
            undo.callback(setattr, module, "training", training)
        undo.enter_context(without_own_callbacks(pl_module))
        undo.enter_context(torch.inference_mode(False))
        seed_generators(0)
        pl_module.train()
        trainer = quiet_trainer(
            pl_module, precision, callbacks=[_BeforeFirstStep(work)], max_epochs=1
        )
        trainer.limit_val_batches = 0
        with suppress(_DoneError):
            trainer.fit(pl_module, **{source: data})


def quiet_trainer(pl_module: LightningModule, precision: Any, **options: Any) -> Trainer:
    """Return a Trainer of the module's namespace, on its device, that shows and writes nothing."""
    older = isinstance(pl_module, pytorch_lightning.LightningModule)
    namespace: Any = pytorch_lightning if older else lightning.pytorch
    device = pl_module.device
    wanted = list(options.get("callbacks", ()))
    trainer = namespace.Trainer(
        accelerator=device.type,
        devices=1 if device.index is None else [device.index],
        precision=precision,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        **options,
    )
    # Installed packages may have added theirs, through Lightning's entry points.
    trainer.callbacks = wanted
    return trainer


def without_own_callbacks(pl_module: LightningModule) -> AbstractContextManager[None]:
    """Keep a module's `configure_callbacks` from adding any to a Trainer."""
    return shadowed(pl_module, configure_callbacks=list)


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hold back what Lightning says of every Trainer that it starts."""
    with warnings.catch_warnings(), ExitStack() as undo:
        for package in LIGHTNING_PACKAGES:
            warnings.filterwarnings("ignore", module=package)
            logger = logging.getLogger(package)
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        yield
