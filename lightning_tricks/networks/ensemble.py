"""An ensemble of any networks."""

import copy
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from lightning_tricks.optim.ensembling import (
    class_log_probabilities,
    combine,
    fit_mixture_weights,
    mean_and_spread,
    mean_prediction,
)
from lightning_tricks.optim.output_kinds import Kind, Reading, check_kind, read_outputs
from lightning_tricks.optim.outputs import Call, call_on_batch, map_outputs, stack_outputs
from lightning_tricks.storage.weight_files import load_weights, read_weights


class Ensemble(nn.Module):
    """Average the predictions of networks, and return an output of their kind.

    For logits that is the logarithm of the mean probability, which serves as logits in turn.

    Args:
        members: The networks.
        weights: Relative weight of each; equal by default.
        kind: What they return: `logits` of classes, `binary_logits` (one logit, or one for each
            label), `probabilities`, or `values` for regression. Where the networks do not tell,
            several columns are taken for logits with a warning, and a single one is refused.
        class_axis: The axis of the classes, if an output has more than two.
        call: Takes a member and the inputs. By default `forward` gets what it asks for.
    """

    weights: Tensor

    def __init__(
        self,
        members: Sequence[nn.Module],
        weights: Sequence[float] | None = None,
        kind: Kind | None = None,
        class_axis: int | None = None,
        call: Call = call_on_batch,
    ) -> None:
        super().__init__()
        shares = torch.ones(len(members)) if weights is None else torch.as_tensor(weights).float()
        if len(members) == 0:
            raise ValueError("An ensemble needs at least one member.")
        if (
            shares.shape != (len(members),)
            or (shares < 0).any()
            or not 0 < shares.sum() < torch.inf
        ):
            raise ValueError(f"Give {len(members)} weights, none negative and not all 0: {weights}")
        self.kind = check_kind(kind)
        self.class_axis = class_axis
        self.call = call
        self._reading: Reading | None = None
        self.members = nn.ModuleList(members)
        self.register_buffer("weights", shares / shares.sum())

    @classmethod
    def from_files(
        cls,
        network: nn.Module | Callable[[], nn.Module],
        paths: str | Path | Iterable[str | Path],
        weights: Sequence[float] | None = None,
        **options: Any,
    ) -> Self:
        """Load snapshots or the checkpoints of independent runs, in evaluation mode.

        Args:
            network: A module to copy for each member, or a function that makes one. It may be
                the LightningModule that was saved, or the network within it.
            paths: `.safetensors` and `.ckpt` files, or a folder of snapshots.
            weights: Relative weight of each; equal by default.
            options: `kind`, `class_axis` and `call`, as for the constructor.
        """
        if isinstance(paths, str | Path):
            folder = Path(paths)
            paths = sorted(folder.glob("*.safetensors"))
            if not paths:
                raise ValueError(f"{folder} is not a folder with .safetensors files.")
        members = []
        for path in paths:
            member = copy.deepcopy(network) if isinstance(network, nn.Module) else network()
            load_weights(member, read_weights(Path(path)), str(path))
            members.append(member)
        return cls(members, weights, **options).eval()

    def outputs(self, inputs: Any) -> Any:
        """Return each member's raw output, stacked on a new first axis.

        The members run in evaluation mode and without gradients, whatever their own mode.
        """
        modes = {module: module.training for module in self.modules()}
        try:
            self.eval()
            with torch.no_grad():
                return self._run_members(inputs)
        finally:
            for module, training in modes.items():
                module.training = training

    def _run_members(self, inputs: Any) -> Any:
        return stack_outputs([self.call(member, inputs) for member in self.members])

    def _read(self, outputs: Any, trained_as: Kind | None = None) -> Reading:
        # Once, so that all batches are read alike and none waits for the device.
        if self._reading is None:
            network = self.members[0]
            self._reading = read_outputs(network, outputs, self.kind, self.class_axis, trained_as)
        return self._reading

    def forward(self, inputs: Any) -> Any:
        outputs = self._run_members(inputs)
        return combine(outputs, self._read(outputs), self.weights)

    def predict(self, inputs: Any) -> Any:
        """Return the mean probabilities, or for regression the mean."""
        outputs = self.outputs(inputs)
        return mean_prediction(outputs, self._read(outputs), self.weights)

    def mean_and_spread(self, inputs: Any) -> tuple[Any, Any]:
        """Return the mean and the standard deviation of the members' raw outputs."""
        return mean_and_spread(self.outputs(inputs), self.weights)

    @torch.no_grad()
    def fit_weights(self, batches: Iterable[tuple[Any, Tensor]]) -> Self:
        """Fit a classifier's weights to (inputs, labels) batches, and stay in evaluation mode.

        Use validation data, and score on other data.
        """
        self.eval()
        members = []
        all_labels = []
        for inputs, labels in batches:
            outputs = self.outputs(map_outputs(inputs, lambda x: x.to(self.weights.device)))
            # Class indices show that several columns are scores of classes.
            reading = self._read(outputs, None if labels.is_floating_point() else "logits")
            rows = class_log_probabilities(outputs, reading).flatten(1, -2).cpu()
            if rows.shape[1] != labels.numel() or (labels != labels.long()).any():
                raise ValueError("fit_weights needs a class index for each prediction.")
            indices = labels.flatten().long().cpu()
            # Negative labels mark what is to be ignored, such as padding.
            members.append(rows[:, indices >= 0])
            all_labels.append(indices[indices >= 0])
        self.weights.copy_(fit_mixture_weights(torch.cat(members, 1), torch.cat(all_labels)))
        return self
