"""Running a network on inputs of any structure."""

import copy
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn

from lightning_tricks.core import shards
from lightning_tricks.core.head import RunOrder
from lightning_tricks.core.preserve import preserved_buffers_and_modes, preserved_rng

#: One tensor, positional arguments, keyword arguments, or a function that runs the network.
Inputs = Tensor | tuple[Any, ...] | Mapping[str, Any] | Callable[[], object]


def run_on(network: nn.Module, inputs: Inputs) -> None:
    """Run a network, on copies of the inputs, since it may work in place."""
    # In evaluation, torch's transformers fuse their layers and pass nested tensors between them.
    was_fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        if isinstance(inputs, Mapping):
            network(**{name: _copied(value) for name, value in inputs.items()})
        elif isinstance(inputs, tuple):
            network(*map(_copied, inputs))
        elif isinstance(inputs, Tensor):
            network(_copied(inputs))
        else:
            inputs()
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fused)


def find_heads(network: nn.Module, inputs: Inputs) -> list[nn.Module]:
    """Return the layers that end a pass over `inputs`, leaving the network as it was."""
    with (
        preserved_rng(device_of(network)),
        preserved_buffers_and_modes(network),
        torch.enable_grad(),
        closing(RunOrder(network)) as order,
    ):
        run_on(network, inputs)
        shards.reshard(network)
        return order.heads()


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else copy.copy(value)


def device_of(network: nn.Module) -> torch.device:
    return next(network.parameters(), torch.empty(0)).device
