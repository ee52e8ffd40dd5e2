"""Signal propagation statistics (Brock, De and Smith, arXiv 2101.08692, section 3)."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_tricks.analysis.blocks import branch_layers, find_blocks
from lightning_tricks.analysis.channels import ChannelAxes, declared_axis
from lightning_tricks.analysis.running import Inputs, device_of, run_on
from lightning_tricks.core import shards
from lightning_tricks.core.names import Patterns, match_names
from lightning_tricks.core.preserve import preserved_buffers_and_modes, preserved_rng
from lightning_tricks.layers import NFBlock


class _AllMeasuredError(BaseException):
    """Ends the pass after the last block, since a loss may expect a network in training mode."""


@dataclass(frozen=True)
class SignalPropagation:
    """One value for each block, in the order in which the blocks ran.

    Attributes:
        names: Each block's name within the network.
        mean_squared: Square of each channel's mean at the block's output, averaged over channels.
        variance: Each channel's variance there, averaged over channels.
        residual_variance: The same at the end of the branch, before α, SkipInit and dropping.
            It is NaN for a block that has no branch.
        mean: Mean of the output over all its values, in which the channels' shifts cancel.
        pixel_norm: Mean norm of a position's channels, over the root of their number.
        expected_variance: What theory gives for `variance`, if all blocks are `NFBlock`s.
    """

    names: list[str]
    mean_squared: Tensor
    variance: Tensor
    residual_variance: Tensor
    mean: Tensor
    pixel_norm: Tensor
    expected_variance: Tensor | None


def signal_propagation(
    network: nn.Module,
    inputs: Inputs,
    blocks: Patterns | None = None,
    branches: Patterns | None = None,
    skip_gain: float | None = None,
    channel_axis: int | None = None,
    mask: Tensor | None = None,
) -> SignalPropagation:
    """Measure the signal at every block in one forward pass, leaving the network as it was.

    BatchNorm uses the batch's statistics; dropout and stochastic depth are off.

    Args:
        network: Any module that takes `inputs`.
        inputs: A tensor, a tuple of arguments, a dict of keyword arguments, or a function that
            runs the network. The paper uses unit Gaussian noise.
        blocks: Patterns for the blocks' names. By default they are found by their class names.
        branches: Patterns for the modules that end the residual branches. By default that is
            the last child with parameters to run in each block, shortcuts aside, and in a
            transformer's layer the last linear one.
        skip_gain: A value to use for every SkipInit scalar. They start at 0, which silences the
            branches; the paper's plots have 1.
        channel_axis: Where the blocks' outputs have their channels. By default the layers that
            make them tell, and a warning says if they do not.
        mask: Zero at the (sample, token) positions that are padding. By default it is the
            `attention_mask` of a dict.
    """
    modules = dict(network.named_modules())
    ends = None if branches is None else match_names(modules, branches, "module")
    names = find_blocks(network, blocks)
    rows: dict[str, tuple[float, ...]] = {}
    branch_variance: dict[str, float] = {}

    axes = ChannelAxes(channel_axis)
    if mask is None:
        mask = padding_mask(inputs)
    # Sharding needs every forward pass to run to its end.
    may_stop_early = not any(map(shards.is_sharded, network.parameters()))

    def on_branch(name: str, output: Tensor) -> None:
        branch_variance[name] = channel_moments(output, axes.axis_of(output), mask)[1]

    def on_block(name: str, output: Tensor) -> None:
        moments = channel_moments(output, axes.axis_of(output), mask)
        # A block that runs again, as for a mirrored image, keeps its first values.
        rows.setdefault(name, (*moments[:2], branch_variance.pop(name, math.nan), *moments[2:]))
        if may_stop_early and len(rows) == len(names):
            raise _AllMeasuredError

    with (
        preserved_rng(device_of(network)),
        preserved_buffers_and_modes(network),
        torch.no_grad(),
        ExitStack() as undo,
    ):

        def watch(module: nn.Module, record: Callable[[Tensor], None]) -> None:
            undo.enter_context(module.register_forward_hook(_on_output(record)))

        for module in modules.values():
            module.training = isinstance(module, _BatchNorm)
            if axis := declared_axis(module):
                watch(module, partial(axes.note, axis))
            if skip_gain is not None and isinstance(module, NFBlock):
                undo.callback(module.skip_gain.data.copy_, module.skip_gain.clone())
                module.skip_gain.data.fill_(skip_gain)
        for name in names:
            inside = [modules[end] for end in ends or () if f"{end}.".startswith(f"{name}.")]
            for end in branch_layers(modules[name]) if ends is None else inside:
                watch(end, partial(on_branch, name))
            watch(modules[name], partial(on_block, name))
        with suppress(_AllMeasuredError), torch.compiler.set_stance("force_eager"):
            run_on(network, inputs)

    if not rows:
        raise ValueError(f"None of the blocks {names} ran. Name modules that are called.")
    ran = list(rows)
    mean_squared, variance, residual, mean, norm = torch.tensor(list(rows.values())).T
    theory = expected_variance([modules[name] for name in ran], skip_gain)
    return SignalPropagation(ran, mean_squared, variance, residual, mean, norm, theory)


def padding_mask(batch: Any) -> Tensor | None:
    return batch.get("attention_mask") if isinstance(batch, Mapping) else None


def channel_moments(output: Tensor, axis: int, mask: Tensor | None = None) -> tuple[float, ...]:
    """Return a channel's squared mean, variance and mean, each averaged, and the pixel norm."""
    positions = output.detach().float().movedim(axis, -1)
    if mask is not None and mask.shape == positions.shape[:-1]:
        positions = positions[mask.bool()]
    rows = positions.reshape(-1, positions.shape[-1])
    mean = rows.mean(0)
    parts = mean.square(), (rows - mean).square_(), mean, rows.square().mean(1).sqrt()
    return tuple(float(part.mean()) for part in parts)


def expected_variance(blocks: Sequence[nn.Module], skip_gain: float | None) -> Tensor | None:
    """Follow a unit variance through the blocks: each branch adds (α · s)² times its input's."""
    variance = 1.0
    curve = []
    for block in blocks:
        if not isinstance(block, NFBlock):
            return None
        scale = block.alpha * (block.skip_gain.item() if skip_gain is None else skip_gain)
        entering = variance / block.beta**2
        if block.projection is not None:
            # Averaging k x k independent pixels divides their variance by k².
            pools: list[Any] = [m for m in block.projection.modules() if type(m) is nn.AvgPool2d]
            variance = entering / math.prod(float(pool.kernel_size) ** 2 for pool in pools)
        variance = (variance + scale**2 * entering) * block.output_gain**2
        curve.append(variance)
    return torch.tensor(curve)


def _on_output(record: Callable[[Tensor], None]) -> Callable[[nn.Module, Any, Any], None]:
    def hook(module: nn.Module, args: Any, output: Any) -> None:
        record(output if isinstance(output, Tensor) else output[0])

    return hook
