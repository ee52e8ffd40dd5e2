"""Finding out whether a network's outputs are logits."""

import re
import warnings
from dataclasses import dataclass
from typing import Any, Literal, get_args

from torch import Tensor, nn

from lightning_tricks.optim.outputs import main_tensor, named_logits

#: `logits` go through a softmax, `binary_logits` each through a sigmoid, the others through none.
Kind = Literal["logits", "binary_logits", "probabilities", "values"]

_LOSSES: dict[str, Kind] = {
    "LogSoftmax": "logits",
    "BinaryCrossEntropyWithLogits": "binary_logits",
    "BinaryCrossEntropy": "probabilities",
    "MseLoss": "values",
    "SmoothL1Loss": "values",
    "HuberLoss": "values",
}
#: Of a difference, these make an error that was written by hand. Of a weight, a penalty.
_DISTANCES = {"Pow", "Abs"}
_SQUASHED: dict[str, Kind] = {"Softmax": "logits", "Sigmoid": "probabilities"}
#: What may lie between a loss function and the number that is minimised.
_REDUCTIONS = {"Add", "Sub", "Mul", "Div", "Neg", "Mean", "Sum", "Sqrt", "Stack", "Clone", "View"}
_REDUCTIONS |= {"ToCopy", "NllLoss", "NllLoss2D", "Gather", "Index", "Squeeze", "UnsafeView"}
_PROBLEM_TYPES: dict[str, Kind] = {
    "single_label_classification": "logits",
    "multi_label_classification": "binary_logits",
    "regression": "values",
}


def check_kind(kind: Kind | None) -> Kind | None:
    if kind is not None and kind not in get_args(Kind):
        raise ValueError(f"kind must be one of {get_args(Kind)}, not {kind!r}")
    return kind


def kind_of_loss(loss: Tensor) -> Kind | None:
    """Read from a loss's graph what it takes the outputs for. None if that is not one thing."""
    kinds: set[Kind] = set()
    seen = set()
    nodes = [loss.grad_fn]
    while nodes:
        node = nodes.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        inputs = [earlier for earlier, _ in node.next_functions if earlier]
        operation = _operation(node)
        if operation in _LOSSES:
            is_distance = _LOSSES[operation] == "values"
            kinds.add(_compared(inputs) if is_distance else _LOSSES[operation])
        elif operation in _DISTANCES and "Sub" in map(_operation, inputs):
            kinds.add(_compared([earlier for earlier, _ in inputs[0].next_functions if earlier]))
        elif operation in _REDUCTIONS:
            nodes += inputs
    return kinds.pop() if len(kinds) == 1 else None


def _compared(operands: list[Any]) -> Kind:
    """Tell what a distance is taken of. Between probabilities it is a Brier score."""
    found = (_SQUASHED.get(_operation(operand)) for operand in operands)
    return next(filter(None, found), "values")


def _operation(node: Any) -> str:
    return re.sub(r"Backward\d*$", "", node.name())


@dataclass(frozen=True)
class Reading:
    """What outputs are, and for `logits` which axis holds the classes, counted from the end."""

    kind: Kind
    class_axis: int = -1


def read_outputs(
    network: nn.Module,
    members: Any,
    kind: Kind | None = None,
    class_axis: int | None = None,
    trained_as: Kind | None = None,
) -> Reading:
    """Know what stacked outputs are, or warn of what is assumed, or raise a `ValueError`.

    Args:
        network: One of the networks that made them.
        members: The outputs, with the members on the first axis.
        kind: What the user said that they are.
        class_axis: Where the user said that the classes are in one member's output.
        trained_as: What `kind_of_loss` found in training.
    """
    if (check_kind(kind) or trained_as) == "values":
        return Reading("values")
    scores = main_tensor(members)[0]
    is_named = named_logits(members) is not None
    axis = class_axis
    if axis is None:
        # Language models put tokens before classes, and torch's losses put classes first.
        axis = -1 if scores.ndim == 1 or (scores.ndim == 3 and is_named) else 1
    axis = axis % scores.ndim - scores.ndim
    kind = kind or _infer_kind(network, scores, axis, is_named, trained_as)
    if kind == "logits" and _width(scores, axis) == 1:
        kind = "binary_logits"
    if kind == "logits" and class_axis is None and scores.ndim == 3 and not is_named:
        _warn(f"Assuming that axis 1 of {tuple(scores.shape)} holds the classes. Give class_axis.")
    return Reading(kind, axis)


def _width(scores: Tensor, axis: int) -> int:
    return scores.shape[axis] if scores.ndim > 1 else 1


def _infer_kind(
    network: nn.Module, scores: Tensor, axis: int, is_named: bool, trained_as: Kind | None
) -> Kind:
    width = _width(scores, axis)
    # `forward` may end in a softmax or sigmoid that training leaves out.
    bounded = not ((scores < 0) | (scores > 1)).any()
    if bounded and width > 1 and not ((scores.float().sum(axis) - 1).abs() > 0.01).any():
        return "probabilities"
    known = trained_as or _stated_kind(network)
    if known == "logits" and width == 1:
        known = None
    if known == "binary_logits" and bounded and not is_named:
        _warn("Assuming that the outputs are logits, although all lie in [0, 1]. Give kind.")
    if known == "probabilities" and not bounded:
        return "binary_logits"
    if known:
        return known
    choices = "Give kind='logits', 'binary_logits', 'probabilities' or 'values' (regression)."
    if width == 1 or not scores.is_floating_point():
        raise ValueError(f"Outputs of shape {tuple(scores.shape)} may not be logits. {choices}")
    classes = map(_stated_classes, network.modules())
    if not (is_named or any(isinstance(count, int) and count == width for count in classes)):
        _warn(f"Assuming that the outputs are logits of {width} classes. {choices}")
    return "logits"


def _stated_classes(module: nn.Module) -> Any:
    """Return the `num_classes` that timm's networks have, and that ours were built with."""
    arguments = getattr(module, "init_args", {})
    return getattr(module, "num_classes", None) or arguments.get("num_classes")


def _stated_kind(network: nn.Module) -> Kind | None:
    """Return what the config of a Hugging Face model says."""
    for module in network.modules():
        if problem := getattr(getattr(module, "config", None), "problem_type", None):
            return _PROBLEM_TYPES.get(problem)
    return None


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
