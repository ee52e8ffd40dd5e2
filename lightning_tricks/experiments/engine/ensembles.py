"""Scoring the ensemble that a callback has gathered, at the end of its fit."""

from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_tricks.callbacks import SWAG
from lightning_tricks.callbacks.averaging.snapshots import MemberCollector
from lightning_tricks.experiments.engine.record import Scores
from lightning_tricks.experiments.engine.riding import validate
from lightning_tricks.runs.ensemble_outputs import NoEnsembleError
from lightning_tricks.runs.ensembling import Member, can_ensemble, ensembled
from lightning_tricks.runs.run import SWAG_SAMPLES
from lightning_tricks.storage.weight_files import load_weights, read_weights


def gathers_ensemble(callback: Any) -> bool:
    if isinstance(callback, SWAG):
        return callback.count > 1
    return isinstance(callback, MemberCollector) and bool(callback.members)


def score_ensemble(trainer: Trainer, pl_module: LightningModule, gatherer: Any) -> Scores | None:
    """Return the ensemble's scores, or None for a module whose outputs cannot be averaged."""
    if not can_ensemble(pl_module):
        return None
    members: list[Member] = []
    for _ in _each_member(gatherer, pl_module):
        members.append(Member.of(pl_module, members))
    kind = type(gatherer).__name__
    try:
        with ensembled(pl_module, members, torch.full([len(members)], 1 / len(members))):
            metrics = validate(trainer, pl_module)
    except NoEnsembleError as error:
        rank_zero_warn(f"{kind} is judged as a single network. {error}")
        return None
    return Scores(metrics, f"the ensemble of {kind}'s {len(members)} networks")


def _each_member(gatherer: Any, pl_module: LightningModule) -> Iterator[None]:
    """Put one member after another into the module, and then its own weights again."""
    if isinstance(gatherer, SWAG):
        posterior = gatherer.posterior()
        for seed in range(SWAG_SAMPLES):
            with posterior.sampled(torch.Generator().manual_seed(seed)):
                yield
        return
    own = Member.of(pl_module)
    try:
        for path in gatherer.members:
            load_weights(pl_module, read_weights(path), str(path))
            yield
    finally:
        pl_module.load_state_dict(own.tensors, strict=False)
