"""What an ensemble returns in place of one member's output."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_tricks.optim.ensembling import combine
from lightning_tricks.optim.output_kinds import Reading
from lightning_tricks.optim.outputs import join_outputs, map_outputs, named_logits
from lightning_tricks.storage.torch_files import leaves

Loss = Callable[[Tensor], Tensor]


class NoEnsembleError(ValueError):
    """The way in which a module computes does not allow averaging its outputs."""


def combined(outputs: Sequence[Any], logits: bool, shares: Tensor, inputs: Any) -> Any:
    """Mix the probabilities of logits, and average anything else as it is.

    The mean of the members' losses is not the ensemble's loss. A cross-entropy beside `logits`, as
    Hugging Face's models return it, is computed again, and any other scalar becomes NaN.
    """
    stacked = join_outputs(outputs, _stack)
    if logits:
        return combine(stacked, Reading("logits"), shares)
    mean = combine(stacked, Reading("values"), shares)
    result = map_outputs(mean, lambda values: values if values.ndim else values * math.nan)
    if loss := _loss_behind(outputs[0], inputs):
        mixed = combine(stacked, Reading("logits"), shares)
        for name, value in {"logits": mixed, "loss": loss(mixed)}.items():
            if isinstance(result, Mapping):
                result[name] = value  # type: ignore[index]
            else:
                setattr(result, name, value)
    return result


def _stack(tensors: list[Tensor]) -> Tensor:
    if not tensors[0].is_floating_point():
        raise NoEnsembleError("An ensemble averages floats, and forward returns whole numbers.")
    return torch.stack(tensors)


def _loss_behind(output: Any, inputs: Any) -> Loss | None:
    """Find the cross-entropy, with some input as labels, that gives a member's own `loss`."""
    logits = named_logits(output)
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if logits is None or not isinstance(loss, Tensor) or loss.ndim:
        return None
    for labels in leaves(inputs):
        if _could_label(labels, logits):
            for shift in range(2 if labels.ndim == 2 else 1):
                candidate = partial(_cross_entropy, labels=labels, shift=shift)
                if torch.isclose(candidate(logits), loss.float(), rtol=1e-4):
                    return candidate
    return None


def _could_label(labels: Any, logits: Tensor) -> bool:
    if not (isinstance(labels, Tensor) and labels.dtype == torch.long):
        return False
    is_valid = (labels == -100) | ((labels >= 0) & (labels < logits.shape[-1]))
    return labels.shape == logits.shape[:-1] and bool(is_valid.all())


def _cross_entropy(logits: Tensor, labels: Tensor, shift: int) -> Tensor:
    # A causal language model predicts the next token.
    if shift:
        logits = logits[:, :-1]
        labels = labels[:, 1:]
    return F.cross_entropy(logits.float().flatten(0, -2), labels.flatten())
