"""Fine-tuning from a linear probe: LP-FT (arXiv 2202.10054)."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn

from lightning_tricks.analysis.logistic import fit_head
from lightning_tricks.callbacks.base import Stateful
from lightning_tricks.callbacks.disarming import prepared
from lightning_tricks.callbacks.fine_tuning import FineTuning
from lightning_tricks.callbacks.inputs import chosen_network
from lightning_tricks.callbacks.replay import training_batches
from lightning_tricks.core import shards
from lightning_tricks.core.head import RunOrder
from lightning_tricks.core.preserve import preserved_buffers_and_modes, preserved_rng
from lightning_tricks.optim.pretrained_rates import pretrained_lr_factor

REMEDY = "Use FineTuning, which trains any head first."


class LinearProbeFineTuning(FineTuning, Stateful):
    """Fit a classifier's head by logistic regression on the pretrained features, then train all.

    Training thus starts as good as a linear probe, and a random head never pulls at the body.
    BatchNorm keeps its pretrained statistics, since the probe was fitted with those.

    Batches are pairs of inputs and labels, and the module or its only child maps inputs to logits.
    The probe reads the DataModule's `unaugmented_batches(limit)`, or else the training batches.

    Args:
        lr_factor: The body's learning rate as a multiple of the optimizer's. By default it follows
            the network's family and the size of its weights, and suits Adam at a rate of 0.001.
        max_samples: Most training samples that the probe sees.
    """

    def __init__(self, lr_factor: float | None = None, max_samples: int = 5000) -> None:
        super().__init__(start=0, lr_factor=1.0 if lr_factor is None else lr_factor)
        if max_samples < 2:
            raise ValueError(f"max_samples must be at least 2, not {max_samples}")
        self.max_samples = max_samples
        self._chooses_factor = lr_factor is None
        self._has_started = False
        self._pretrained_norms: list[int] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and trainer.global_step == 0:
            self._has_started = False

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
            heads = _heads(pl_module, _pair(batch)[0])
            if trainer.global_step == 0:
                self._fit_heads(trainer, pl_module, heads)
        if self._chooses_factor:
            of_heads = set(nn.ModuleList(heads).parameters())
            body = [weight for weight in self._trainable if weight not in of_heads]
            self.lr_factor = pretrained_lr_factor(pl_module, body, trainer.optimizers[0])
            rank_zero_info(
                f"The pretrained layers learn at {self.lr_factor:g} of the head's rate, which "
                "suits their family and size. lr_factor sets another."
            )
        self._has_started = True

    def _fit_heads(self, trainer: Trainer, pl_module: LightningModule, heads: list[Any]) -> None:
        rank_zero_info("Fitting the head to the pretrained features.")
        with self._batches(trainer, pl_module) as batches:
            features, labels = _features(pl_module, heads, batches, self.max_samples)
        for head, inputs in zip(heads, features, strict=True):
            outputs = head.weight.shape[0]
            fitted = fit_head(inputs, _targets(labels, outputs), outputs)
            for own, values in (head.weight, fitted.weight), (head.bias, fitted.bias):
                agreed = trainer.strategy.broadcast(values.cpu().view(own.shape))
                shards.local(own).copy_(shards.to_local(agreed.to(own.device), own))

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


def _heads(pl_module: LightningModule, inputs: Tensor) -> list[Any]:
    order = RunOrder(pl_module)
    try:
        with torch.enable_grad():
            chosen_network(pl_module)(inputs[:2])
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
    pl_module: LightningModule, heads: list[nn.Module], batches: Iterable[Any], limit: int
) -> tuple[list[Tensor], Tensor]:
    """Return what each head is given, averaged over any positions, and the labels."""
    parts: dict[nn.Module, list[Tensor]] = {head: [] for head in heads}
    labels: list[Tensor] = []

    def keep(head: nn.Module, args: tuple[Tensor, ...]) -> None:
        # Any further call in a batch is for a mirrored or shifted copy.
        if len(parts[head]) == len(labels):
            given = args[0] if isinstance(head, nn.Linear) else args[0].movedim(1, -1)
            parts[head].append(given.float().reshape(len(given), -1, given.shape[-1]).mean(1))

    with ExitStack() as hooks:
        for head in heads:
            hooks.enter_context(head.register_forward_pre_hook(keep))
        for inputs, targets in map(_pair, batches):
            chosen_network(pl_module)(inputs)
            labels.append(targets)
            if sum(map(len, labels)) >= limit:
                break
    return [torch.cat(own) for own in parts.values()], torch.cat(labels)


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
