"""Calling any network on any batch, and joining outputs of any structure."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_tricks.core.signature import signature

#: Calls a network on a batch, in place of `call_on_batch`.
Call = Callable[[Any, Any], Any]


def call_on_batch(network: nn.Module, batch: Any) -> Any:
    """Call a network with as much of a batch as its `forward` takes.

    A dict gives the arguments that `forward` names, or goes in whole if it lacks a required one.
    A tuple or list such as (inputs, labels) gives as many items as `forward` requires.
    """
    parameters = signature(getattr(network, "_orig_mod", network).forward).parameters
    named = [p for p in parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = [p.name for p in named if p.default is p.empty]
    if isinstance(batch, tuple | list):
        if len(required) > 1:
            return network(*batch[: len(required)])
        batch = batch[0]
    if isinstance(batch, Mapping) and all(name in batch for name in required):
        if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            return network(**batch)
        if arguments := {p.name: batch[p.name] for p in named if p.name in batch}:
            return network(**arguments)
    return network(batch)


def join_outputs(outputs: Sequence[Any], join: Callable[[list[Tensor]], Tensor]) -> Any:
    """Return the structure that outputs share, with `join` of their tensors in each place.

    Dicts, tuples, lists and dataclasses, such as Hugging Face's outputs, are followed. Anything
    else that is no tensor or number, such as a cache, becomes None.
    """
    first = outputs[0]
    if isinstance(first, Tensor | int | float):
        return join([torch.as_tensor(output) for output in outputs])
    if dataclasses.is_dataclass(first):
        names = [field.name for field in dataclasses.fields(first) if field.init]
        fields = [{name: getattr(output, name) for name in names} for output in outputs]
        return type(first)(**join_outputs(fields, join))  # type: ignore[misc]
    if isinstance(first, Mapping):
        return {key: join_outputs([output[key] for output in outputs], join) for key in first}
    if isinstance(first, tuple | list):
        items = [join_outputs(column, join) for column in zip(*outputs, strict=True)]
        is_named_tuple = hasattr(first, "_fields")
        return type(first)(*items) if is_named_tuple else type(first)(items)
    return None


def map_outputs(output: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Change each tensor of an output."""
    return join_outputs([output], lambda tensors: change(tensors[0]))


def stack_outputs(members: Sequence[Any]) -> Any:
    """Stack the outputs of several networks on a new first axis."""
    return join_outputs(members, torch.stack)


def concatenate_outputs(batches: Sequence[Any]) -> Any:
    """Join the outputs of several batches. A scalar, such as a loss, gets an entry for each.

    Where lengths differ, shorter ones are filled up at their end with NaN, or integers with 0.
    """
    return join_outputs(batches, _concatenate)


def _concatenate(tensors: list[Tensor]) -> Tensor:
    if tensors[0].ndim == 0:
        return torch.stack(tensors)
    shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    filler = torch.nan if tensors[0].is_floating_point() else 0
    joined = tensors[0].new_full((sum(map(len, tensors)), *shape), filler)
    for rows, tensor in zip(joined.split(list(map(len, tensors))), tensors, strict=True):
        rows[tuple(slice(size) for size in tensor.shape)] = tensor
    return joined


def named_logits(output: Any) -> Tensor | None:
    """Return the entry or attribute of an output that is called `logits`."""
    return output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)


def main_tensor(output: Any) -> Tensor:
    """Return an output's logits, or its only tensor."""
    if (logits := named_logits(output)) is not None:
        return logits
    tensors: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    map_outputs(output, note)
    if len(tensors) != 1:
        raise ValueError(
            f"The output holds {len(tensors)} tensors, and none is called 'logits'. Pick one with "
            "call=lambda network, batch: ..."
        )
    return tensors[0]
