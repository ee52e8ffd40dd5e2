"""Finding the network and its input in anybody's module and batch."""

import copy
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lightning_tricks.analysis.running import Inputs
from lightning_tricks.callbacks.disarming import ReadOnlyParameters, without_traces
from lightning_tricks.core import shards
from lightning_tricks.core.names import select_modules
from lightning_tricks.core.preserve import (
    preserved_buffers_and_modes,
)
from lightning_tricks.core.signature import signature, takes_batch_index


def chosen_network(pl_module: LightningModule, name: str | None = None) -> nn.Module:
    """Return the submodule of that name, or the module or, without a `forward`, its only child."""
    if name is not None:
        return select_modules(pl_module, name)[0]
    children = [child for child in pl_module.children() if list(child.parameters())]
    if len(children) == 1 and not _has_forward(pl_module):
        return children[0]
    return pl_module


def _has_forward(network: nn.Module) -> bool:
    inherited = "LightningModule.forward", "_forward_unimplemented"
    return getattr(network.forward, "__qualname__", "") not in inherited


def _takes_one_tensor(network: nn.Module) -> bool:
    try:
        signature(network.forward).bind(None)
    except TypeError:
        return False
    return _has_forward(network)


def tensors_in(batch: Any) -> list[Tensor]:
    tensors: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    apply_to_collection(batch, Tensor, collect, allow_frozen=True)
    return tensors


def main_tensor(batch: Any) -> Tensor:
    """Return a batch's inputs, which have more axes than their labels and weights."""
    if not (tensors := tensors_in(batch)):
        raise ValueError("This needs a tensor in the batch, and found none.")
    return max(tensors, key=Tensor.dim)


def first_pass(
    trainer: Trainer,
    pl_module: LightningModule,
    batch: Any,
    name: str | None = None,
    max_samples: int | None = None,
) -> tuple[nn.Module, Inputs]:
    """Return a network, and its one input or else a function that runs it on the batch.

    Only `training_step` knows how a dict or token ids reach the network, so the function runs that.
    """
    network = chosen_network(pl_module, name)
    tensors = [] if isinstance(batch, Mapping) else tensors_in(batch)
    if tensors and main_tensor(tensors).is_floating_point() and _takes_one_tensor(network):
        return network, main_tensor(tensors)[:max_samples]
    return network, partial(dry_run, trainer, pl_module, batch)


class _ForwardDoneError(BaseException):
    """Leaves `training_step` before it learns. It is no `Exception`, which the step might catch."""


def dry_run(trainer: Trainer, pl_module: LightningModule, batch: Any) -> None:
    """Run `training_step` up to its first backward pass, without logging or leaving a trace."""

    def leave(*args: Any, **kwargs: Any) -> None:
        raise _ForwardDoneError

    takes_index = takes_batch_index(pl_module.training_step)
    with ExitStack() as undo:
        undo.enter_context(preserved_buffers_and_modes(pl_module))
        undo.enter_context(without_traces(trainer, pl_module, leave))
        undo.enter_context(ReadOnlyParameters(pl_module))
        for parameter in pl_module.parameters():
            undo.callback(setattr, parameter, "grad", parameter.grad)
            undo.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.grad = None
        undo.callback(shards.reshard, pl_module)

        vars(pl_module).update(log=_ignore, log_dict=_ignore, manual_backward=leave)
        # A gradient penalty needs a graph.
        undo.enter_context(torch.enable_grad())
        undo.enter_context(trainer.precision_plugin.train_step_context())
        with suppress(_ForwardDoneError):
            # The step may take its batch apart.
            arguments = [copy.deepcopy(batch), 0] if takes_index else [copy.deepcopy(batch)]
            pl_module.training_step(*arguments)


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass
