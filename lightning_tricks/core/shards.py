"""Treating a sharded `DTensor` and a plain tensor alike.

Importing `DTensor` takes a while, so it is recognised by its attributes.
"""

from typing import Any

from torch import Tensor, nn


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """Return this rank's part of a tensor. Writing to it writes to the tensor."""
    if is_sharded(tensor):
        return tensor.detach().to_local()
    return tensor.detach() if tensor.requires_grad else tensor


def whole(tensor: Any) -> Tensor:
    """Return all of a tensor. Every rank must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def from_local(part: Tensor, like: Any) -> Tensor:
    """Join the ranks' parts into a tensor that is sharded as `like` is."""
    if not is_sharded(like):
        return part
    from torch.distributed.tensor import DTensor

    mesh, placements = like.device_mesh, like.placements
    return DTensor.from_local(
        part.to(like.device), mesh, placements, shape=like.shape, stride=like.stride()
    )


def to_local(values: Tensor, like: Any) -> Tensor:
    """Return this rank's part of `values`, which all ranks have, if it were sharded as `like`."""
    if not is_sharded(like):
        return values
    whole_everywhere: Any = replicated(values, like)
    return local(whole_everywhere.redistribute(placements=like.placements))


def replicated(values: Tensor, like: Any) -> Tensor:
    """Wrap `values`, which all ranks have, so that they can be combined with `like`."""
    if not is_sharded(like):
        return values
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(values, like.device_mesh)


def reshard(network: nn.Module) -> None:
    """Make `fully_shard` drop the whole parameters that it keeps after a forward pass."""
    for module in network.modules():
        if hasattr(module, "set_requires_gradient_sync"):
            module.reshard()  # type: ignore[operator]
