"""Fine-tuning from a linear probe: LP-FT (arXiv 2202.10054)."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor, nn

from lightning_tricks.analysis.logistic import fit_head
from lightning_tricks.callbacks.base import Stateful
from lightning_tricks.callbacks.disarming import prepared
from lightning_tricks.callbacks.fine_tuning import FineTuning
from lightning_tricks.callbacks.inputs import dry_run
from lightning_tricks.callbacks.replay import training_batches
from lightning_tricks.core import shards
from lightning_tricks.core.head import RunOrder
from lightning_tricks.core.preserve import (
    preserved_buffers_and_modes,
    preserved_rng,
    seed_generators,
)
from lightning_tricks.optim.pretrained_rates import pretrained_lr_factor

# A step may mix only now and then.
MIXING_TRIALS = 4
ROUNDING = 1e-3
REMEDY = "Use FineTuning, which trains any head first."


class LinearProbeFineTuning(FineTuning, Stateful):
    """Fit a classifier's head by logistic regression on the pretrained features, then train all.

    Training thus starts as good as a linear probe, and a random head never pulls at the body.
    BatchNorm keeps its pretrained statistics, since the probe was fitted with those.

    Batches are pairs of inputs and labels, and the head's outputs are the logits. The probe reads
    the DataModule's `unaugmented_batches(limit)`, or else the training batches. They pass through
    the module's `logits_of(inputs)`, or else its `training_step`. Define the first if the step
    mixes samples, as MixUp does.

    Args:
        lr_factor: The body's learning rate as a multiple of the optimizer's. By default it follows
            the network's family and the size of its weights, and suits Adam at a rate of 0.001.
        warmup_steps: Steps over which the body's share rises to `lr_factor`. Adam's first steps
            would otherwise undo the probe, and a run on a few dozen samples never recovers.
        max_samples: Most training samples that the probe sees.
    """

    def __init__(
        self, lr_factor: float | None = None, warmup_steps: int = 50, max_samples: int = 5000
    ) -> None:
        super().__init__(start=0, lr_factor=1.0 if lr_factor is None else lr_factor)
        if max_samples < 2:
            raise ValueError(f"max_samples must be at least 2, not {max_samples}")
        self.warmup_steps = warmup_steps
        self.max_samples = max_samples
        self._warmth = 1.0
        self._chooses_factor = lr_factor is None
        self._has_started = False
        self._pretrained_norms: list[int] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and trainer.global_step == 0:
            self._has_started = False

    def step_factor(self) -> float:
        return self.lr_factor * self._warmth

    def saved_state(self) -> dict[str, Any]:
        return {
            "has_started": self._has_started,
            "lr_factor": self.lr_factor,
            "pretrained_norms": self._pretrained_norms,
        }

    def restore_state(self, state: dict[str, Any]) -> None:
        self._has_started = bool(state["has_started"])
        self._pretrained_norms = list(state["pretrained_norms"])
        if self._chooses_factor:
            self.lr_factor = float(state["lr_factor"])

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if not self._has_started:
            self._begin(trainer, pl_module, batch)
        self._warmth = min(1.0, (trainer.global_step + 1) / max(1, self.warmup_steps))
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)
        self._set_statistics(live=False)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        self._set_statistics(live=True)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        super().on_exception(trainer, pl_module, exception)
        self._set_statistics(live=True)

    def _set_statistics(self, live: bool) -> None:
        for index, layer in enumerate(self._norms):
            if index in self._pretrained_norms:
                layer.train(live)

    def _begin(self, trainer: Trainer, pl_module: LightningModule, batch: Any) -> None:
        # A layer that has seen no data is new, and has no statistics to keep.
        norms: list[Any] = self._norms
        self._pretrained_norms = [i for i, layer in enumerate(norms) if layer.running_mean.any()]
        with _evaluating(trainer, pl_module):
            heads = _heads(trainer, pl_module, batch)
            if trainer.global_step == 0:
                _require_rows_in_place(trainer, pl_module, heads, batch)
                self._fit_heads(trainer, pl_module, heads)
        if self._chooses_factor:
            of_heads = set(nn.ModuleList(heads).parameters())
            body = [weight for weight in self._trainable if weight not in of_heads]
            self.lr_factor = pretrained_lr_factor(pl_module, body, trainer.optimizers[0])
            rank_zero_info(
                f"{type(self).__name__} takes an lr_factor of {self.lr_factor:g} for the layers "
                "below the head, from their family and the size of their weights."
            )
        self._has_started = True

    def _fit_heads(self, trainer: Trainer, pl_module: LightningModule, heads: list[Any]) -> None:
        rank_zero_info("Fitting the head to the pretrained features.")
        with self._batches(trainer, pl_module) as batches:
            features, labels = _features(trainer, pl_module, heads, batches, self.max_samples)
        for head, inputs in zip(heads, features, strict=True):
            outputs = head.weight.shape[0]
            targets = _targets(labels, outputs)
            self._warn_of_unseen_classes(targets, outputs)
            fitted = fit_head(inputs, targets, outputs)
            for own, values in (head.weight, fitted.weight), (head.bias, fitted.bias):
                agreed = trainer.strategy.broadcast(values.cpu().view(own.shape))
                shards.local(own).copy_(shards.to_local(agreed.to(own.device), own))

    def _warn_of_unseen_classes(self, targets: Tensor, outputs: int) -> None:
        unseen = outputs - len(targets.unique()) if targets.ndim == 1 else 0
        if unseen and len(targets) >= self.max_samples:
            rank_zero_warn(
                f"The probe's {len(targets):,} samples lack {unseen} of {outputs} classes, which "
                "start as unlikely. Shuffle the training loader, or raise max_samples."
            )

    @contextmanager
    def _batches(self, trainer: Trainer, pl_module: LightningModule) -> Iterator[Iterable[Any]]:
        plain = getattr(getattr(trainer, "datamodule", None), "unaugmented_batches", None)
        if plain:
            yield (prepared(trainer, pl_module, batch) for batch in plain(self.max_samples))
            return
        with training_batches(trainer, pl_module) as batches:
            yield batches


@contextmanager
def _evaluating(trainer: Trainer, pl_module: LightningModule) -> Iterator[None]:
    with preserved_buffers_and_modes(pl_module), preserved_rng(pl_module.device):
        pl_module.eval()
        with trainer.precision_plugin.forward_context():
            yield
    # Autocast would otherwise go on with its copy of the old head.
    torch.clear_autocast_cache()
    shards.reshard(pl_module)


def _pair(batch: Any) -> tuple[Tensor, Tensor]:
    match batch:
        case [Tensor() as inputs, Tensor() as labels]:
            return inputs, labels
    raise ValueError(f"A linear probe needs batches of two tensors, inputs and labels. {REMEDY}")


def _run(trainer: Trainer, pl_module: Any, batch: Any) -> None:
    """Pass a batch to the head. Only the step knows what the inputs need on the way."""
    inputs, _ = _pair(batch)
    if hasattr(pl_module, "logits_of"):
        pl_module.logits_of(inputs)
    else:
        dry_run(trainer, pl_module, batch)


def _heads(trainer: Trainer, pl_module: LightningModule, batch: Any) -> list[Any]:
    order = RunOrder(pl_module)
    try:
        with torch.enable_grad():
            _run(trainer, pl_module, batch)
        heads: list[Any] = order.heads()
    finally:
        order.close()
    for head in heads:
        is_pointwise = isinstance(head, nn.Conv2d) and head.kernel_size == (1, 1)
        if not (isinstance(head, nn.Linear) or is_pointwise) or head.bias is None:
            raise ValueError(
                f"A linear probe needs a linear head with a bias, not {head}. {REMEDY}"
            )
    return heads


@torch.no_grad()
def _features(
    trainer: Trainer,
    pl_module: LightningModule,
    heads: list[nn.Module],
    batches: Iterable[Any],
    limit: int,
) -> tuple[list[Tensor], Tensor]:
    """Return what each head is given, averaged over any positions, and the labels."""
    parts: dict[nn.Module, list[Tensor]] = {head: [] for head in heads}
    labels: list[Tensor] = []

    def keep(head: nn.Module, args: tuple[Tensor, ...]) -> None:
        # Any further call in a batch is for a mirrored or shifted copy.
        if len(parts[head]) == len(labels):
            given = args[0].detach()
            if not isinstance(head, nn.Linear):
                given = given.movedim(1, -1)
            parts[head].append(given.float().reshape(len(given), -1, given.shape[-1]).mean(1))

    with ExitStack() as hooks:
        for head in heads:
            hooks.enter_context(head.register_forward_pre_hook(keep))
        for batch in batches:
            _run(trainer, pl_module, batch)
            labels.append(batch[1])
            if sum(map(len, labels)) >= limit:
                break
    return [torch.cat(own) for own in parts.values()], torch.cat(labels)


def _require_rows_in_place(
    trainer: Trainer, pl_module: LightningModule, heads: list[nn.Module], batch: Any
) -> None:
    """Raise if a change to the first sample reaches the head in another row."""
    inputs, labels = _pair(batch)
    if hasattr(pl_module, "logits_of") or len(inputs) < 2:
        return
    changed = torch.cat([inputs[1:2], inputs[1:]])

    def features(rows: Tensor, seed: int) -> Tensor:
        seed_generators(seed)
        return _features(trainer, pl_module, heads, [[rows, labels]], 1)[0][0]

    for seed in range(MIXING_TRIALS):
        moved = (features(changed, seed) - features(inputs, seed)).norm(dim=1)
        if len(moved) != len(inputs) or moved[1:].max() > moved[0] / 2 + ROUNDING:
            raise ValueError(
                "training_step mixes or reorders samples, so the probe cannot pair them with their "
                "labels. Give the module a method logits_of(inputs) that does neither."
            )


def _targets(labels: Tensor, outputs: int) -> Tensor:
    """Return class indices, or rows of 0 and 1, and refuse what a classifier does not learn."""
    are_indices = labels.ndim == 1 and not labels.is_floating_point()
    if are_indices and outputs > 1 and labels.min() >= 0 and labels.max() < outputs:
        return labels.long()
    rows = labels.reshape(len(labels), -1)
    if rows.shape[1] == outputs and ((rows == 0) | (rows == 1)).all():
        return rows
    raise ValueError(
        f"A linear probe needs as labels the indices of {outputs} classes, or a 0 or 1 for each. "
        f"{REMEDY}"
    )
