"""Finding the network and its input in anybody's module and batch."""

import inspect
from typing import Any

from lightning.pytorch import LightningModule
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lightning_tricks.core.names import select_modules


def runnable_network(pl_module: LightningModule, name: str | None = None) -> nn.Module:
    """Return the submodule of that name, or the module or, without a `forward`, its only child."""
    network: nn.Module = pl_module
    if name is not None:
        network = select_modules(pl_module, name)[0]
    elif type(pl_module).forward.__qualname__ == "LightningModule.forward":
        children = {name: c for name, c in pl_module.named_children() if list(c.parameters())}
        if len(children) != 1:
            raise ValueError(
                f"{type(pl_module).__name__} has no forward. Tell the callback which of "
                f"{list(children)} to run, with network=<name>."
            )
        (network,) = children.values()
    try:
        inspect.signature(network.forward).bind(None)
    except TypeError as error:
        raise ValueError(
            f"{type(network).__name__} is to run on one tensor, but it is {error}. Name a "
            "submodule that takes only images, with network=<name>."
        ) from error
    return network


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
