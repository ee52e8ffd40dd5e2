"""Classification with a network that learns which blocks to skip."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_tricks.analysis.gates import calibrate_gates, count_flops
from lightning_tricks.callbacks import ExecutionRates
from lightning_tricks.callbacks.replay import training_batches
from lightning_tricks.data.batches import Batch
from lightning_tricks.layers.gating import find_gates, recorded_decisions
from lightning_tricks.losses import target_rate_loss
from lightning_tricks.optim.groups import decay_groups
from lightning_tricks.storage.specs import describe
from lightning_tricks.tasks.classifier import Classifier, first_images
from lightning_tricks.tasks.step_parts import step_part

CALIBRATION_IMAGES = 1024
DEAD_MARGIN = 0.005


class AdaNetClassifier(Classifier):
    """Train a gated network to classify while executing a given share of its blocks.

    Before each validation the gates' thresholds are calibrated on some training images, so that
    deterministic inference meets the target. It logs `execution_rate` and `gflops` (executed, for
    one image) beside the metrics of `Classifier`, whose other arguments it takes.

    Args:
        network: A network with gates, such as `AdaNet`.
        target_rate: Share of the blocks to execute, or each block's own. At 1 a block always runs.
        rate_weight: Weight of the target-rate loss.
        gate_lr_factor: The gates' learning rate as a multiple of the optimizer's.
        pretrained_lr_factor: Likewise for the layers of a pretrained `backbone`. A rate that suits
            training from scratch would undo what they learned. Muon leaves them to its AdamW.
    """

    #: In evaluation, each block gets as many samples as its gate lets through.
    has_steady_shapes = False

    def __init__(
        self,
        network: nn.Module,
        target_rate: float | Sequence[float] = 0.7,
        rate_weight: float = 2.0,
        gate_lr_factor: float = 0.5,
        pretrained_lr_factor: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, **kwargs)
        self.gates = find_gates(network)
        if not self.gates:
            raise ValueError(f"{type(network).__name__} has no gates. Use AdaNet, or Classifier.")
        # They would multiply the work that the gates save.
        self.refuse_options("flip_average", "shift_average")
        self.target_rate = describe(target_rate)
        per_layer = isinstance(self.target_rate, list)
        self.targets = self.target_rate if per_layer else [self.target_rate] * len(self.gates)
        if len(self.targets) != len(self.gates) or not all(0 < rate <= 1 for rate in self.targets):
            raise ValueError(
                f"target_rate must be one rate in (0, 1], or {len(self.gates)} of them, "
                f"not {target_rate}"
            )
        if min(rate_weight, gate_lr_factor, pretrained_lr_factor) < 0:
            raise ValueError(
                "rate_weight, gate_lr_factor and pretrained_lr_factor cannot be negative"
            )
        self.rate_weight = rate_weight
        self.gate_lr_factor = gate_lr_factor
        self.pretrained_lr_factor = pretrained_lr_factor
        self._force_gates()
        self._calibration: Tensor | None = None
        self._calibrated_at = -1
        self._flops: dict[torch.Size, tuple[int, Tensor]] = {}
        self._reported_dead: set[str] = set()

    def _force_gates(self) -> None:
        for gate, target in zip(self.gates.values(), self.targets, strict=True):
            gate.always_open.fill_(target == 1)

    def build_optimizer(self) -> Optimizer:
        of_gates = set(nn.ModuleList(self.gates.values()).parameters())
        others = set(self.network.parameters()) - of_gates
        pretrained = set()
        if getattr(self.network, "is_pretrained", False):
            pretrained = others - set(self.network.get_submodule("head").parameters())
        parts = [
            (others - pretrained, {"gates": False}),
            (of_gates, {"gates": True}),
            (pretrained, {"gates": False, "pretrained": True}),
        ]
        groups = [
            group | marks | {"params": parameters}
            for members, marks in parts
            for group in decay_groups(self.network)
            if (parameters := [p for p in group["params"] if p in members])
        ]
        optimizer = self.make_optimizer(groups)
        for group in optimizer.param_groups:
            if group["gates"]:
                group["lr"] = group["lr"] * self.gate_lr_factor
            elif group.get("pretrained"):
                group["lr"] = group["lr"] * self.pretrained_lr_factor
                # Muon moves a filter as far in its weakest direction as in its strongest.
                if "use_fallback" in group:
                    group["use_fallback"] = True
        return optimizer

    def default_callbacks(self) -> list[Callback]:
        return [*super().default_callbacks(), ExecutionRates()]

    def on_train_start(self) -> None:
        super().on_train_start()
        self._force_gates()
        self._targets = torch.tensor(self.targets, dtype=torch.float32, device=self.device)
        with training_batches(self.trainer, self) as batches:
            self._calibration = first_images((batch[0] for batch in batches), CALIBRATION_IMAGES)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        with recorded_decisions(self.network) as recorded:
            loss = super().training_step(batch, batch_idx)
        decisions = torch.stack(recorded, 1)
        self.log_epoch_means({"train/execution_rate": decisions.mean()}, len(decisions))
        return loss + self._rate_loss(decisions)

    @step_part
    def _rate_loss(self, decisions: Tensor) -> Tensor:
        return self.rate_weight * target_rate_loss(decisions, self._targets)

    def evaluate(self, images: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        if images.shape[1:] not in self._flops:
            self._flops[images.shape[1:]] = count_flops(self.network, images[0])
        fixed, gated = self._flops[images.shape[1:]]
        with recorded_decisions(self.network) as recorded:
            logits = self(images)
        # An ensemble passes through the gates once for each member.
        decisions = torch.stack(recorded, 1).unflatten(1, (-1, len(self.gates)))
        flops = (fixed + (decisions * gated.to(decisions)).sum(2)).sum(1)
        return logits, {"execution_rate": decisions.mean((1, 2)), "gflops": flops / 1e9}

    # Callbacks go first, so an average that serves is in place by the time of these hooks.
    def on_validation_start(self) -> None:
        self._calibrate()

    def on_train_epoch_end(self) -> None:
        if not self.trainer.enable_validation:
            self._calibrate()

    def on_train_end(self) -> None:
        super().on_train_end()
        if self._calibrated_at != self.global_step or not self.trainer.enable_validation:
            self._calibrate()
        self._calibration = None

    def calibrate(self, batches: Iterable[Tensor]) -> Tensor:
        """Fit the thresholds to the target on the first images of `batches`.

        Returns the rate at which each gate would be sampled.
        """
        images = first_images(batches, CALIBRATION_IMAGES).to(self.device)
        return calibrate_gates(self, images, self.target_rate)

    def _calibrate(self) -> None:
        if self._calibration is None:
            return
        with self.trainer.precision_plugin.forward_context():
            rates = self.calibrate([self._calibration])
        for gate in self.gates.values():
            gate.threshold.copy_(self.trainer.strategy.reduce(gate.threshold.clone()))
        self._calibrated_at = self.global_step

        dead = {
            name: "never" if rate < 0.5 else "always"
            for name, rate, target in zip(self.gates, rates.tolist(), self.targets, strict=True)
            if target < 1 and abs(rate - 0.5) > max(0.5 - DEAD_MARGIN, abs(target - 0.5))
        }
        if new := [
            f"{name} ({dead[name]} open)" for name in dead if name not in self._reported_dead
        ]:
            self._reported_dead.update(dead)
            rank_zero_warn(
                f"Dead gates, which no longer learn: {', '.join(new)}. Raise rate_weight or lower "
                "gate_lr_factor, or give a block that is needed a target_rate of 1."
            )

    def recalibrate(self, batches: Iterable[Batch]) -> None:
        """Fit the thresholds to weights that were swapped in, on training batches."""
        self.calibrate(images for images, _ in batches)

    def restored_arguments(self, training: bool) -> list[str]:
        own = ["gate_lr_factor" if training else "target_rate"]
        if training and hasattr(self.network, "is_pretrained"):
            own.append("pretrained_lr_factor")
        return [*super().restored_arguments(training), *own]

    def expected_initial_loss(self, data: Any) -> float | None:
        guessing = super().expected_initial_loss(data)
        # The rate loss of a gate that is open half of the time is at most a quarter.
        return guessing and guessing + self.rate_weight / 4
