"""Signal propagation statistics (Brock, De and Smith, arXiv 2101.08692, section 3)."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_tricks.core.names import Patterns, match_names, outermost
from lightning_tricks.core.preserve import preserved_buffers_and_modes, preserved_rng
from lightning_tricks.layers import NFBlock, ResidualBlock

BLOCK_CLASS = re.compile(r"(Block|Bottleneck|Residual|MBConv|SeparableConv)(V2)?$")
SHORTCUT_NAME = re.compile(r"downsample|shortcut|skip|^proj$")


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
    inputs: Tensor,
    blocks: Patterns | None = None,
    branches: Patterns | None = None,
    skip_gain: float | None = None,
) -> SignalPropagation:
    """Measure the signal at every block in one forward pass, leaving the network as it was.

    BatchNorm uses the batch's statistics; dropout and stochastic depth are off.

    Args:
        network: Any module that takes `inputs`.
        inputs: A batch. The paper uses unit Gaussian noise.
        blocks: Patterns for the blocks' names. By default they are found by their class names.
        branches: Patterns for the modules that end the residual branches. By default that is
            the last child with parameters to run in each block, shortcuts aside.
        skip_gain: A value to use for every SkipInit scalar. They start at 0, which silences the
            branches; the paper's plots have 1.
    """
    modules = dict(network.named_modules())
    ends = None if branches is None else match_names(modules, branches, "module")
    names = find_blocks(network, blocks)
    rows: dict[str, tuple[float, ...]] = {}
    branch_variance: dict[str, float] = {}

    def on_branch(name: str, output: Tensor) -> None:
        branch_variance[name] = channel_moments(output, modules[name])[1]

    def on_block(name: str, output: Tensor) -> None:
        moments = channel_moments(output, modules[name])
        # A block that runs again, as for a mirrored image, keeps its first values.
        rows.setdefault(name, (*moments[:2], branch_variance.pop(name, math.nan), *moments[2:]))

    gains = {
        f"{name}.skip_gain": torch.full_like(module.skip_gain, skip_gain)
        for name, module in modules.items()
        if skip_gain is not None and isinstance(module, NFBlock)
    }
    with (
        preserved_rng(inputs.device),
        preserved_buffers_and_modes(network),
        torch.no_grad(),
        ExitStack() as hooks,
    ):
        for module in modules.values():
            module.training = isinstance(module, _BatchNorm)
        for name in names:
            inside = [modules[end] for end in ends or () if f"{end}.".startswith(f"{name}.")]
            for end in branch_layers(modules[name]) if ends is None else inside:
                hooks.enter_context(end.register_forward_hook(_on_output(partial(on_branch, name))))
            hook = _on_output(partial(on_block, name))
            hooks.enter_context(modules[name].register_forward_hook(hook))
        torch.func.functional_call(network, gains, (inputs.clone(),))

    if not rows:
        raise ValueError(f"None of the blocks {names} ran. Name modules that are called.")
    ran = list(rows)
    mean_squared, variance, residual, mean, norm = torch.tensor(list(rows.values())).T
    theory = expected_variance([modules[name] for name in ran], skip_gain)
    return SignalPropagation(ran, mean_squared, variance, residual, mean, norm, theory)


def find_blocks(network: nn.Module, patterns: Patterns | None = None) -> list[str]:
    """Name the outermost modules that match, by default those whose class is called a block."""
    modules = {name: module for name, module in network.named_modules() if name}
    if patterns is not None:
        return outermost(match_names(modules, patterns, "module"))
    names = outermost(
        name
        for name, module in modules.items()
        if BLOCK_CLASS.search(type(module).__name__) and _has_parameters(module)
    )
    if not names:
        raise ValueError(
            f"Found no residual blocks in {type(network).__name__}. Name the modules to measure, "
            f"such as blocks={next(iter(modules), 'layers')!r} or blocks='layers.*'."
        )
    return names


def branch_layers(block: nn.Module) -> list[nn.Module]:
    """Return the children of a block that could end its residual branch."""
    if isinstance(block, ResidualBlock):
        return [block.branch]
    if type(block) is nn.Sequential:
        return []
    return [
        child
        for name, child in block.named_children()
        if _has_parameters(child) and not SHORTCUT_NAME.search(name)
    ]


def channel_moments(output: Tensor, block: nn.Module) -> tuple[float, ...]:
    """Return a channel's squared mean, variance and mean, each averaged, and the pixel norm."""
    layers = list(block.modules())
    convolved = any(getattr(layer, "out_channels", None) == output.shape[1] for layer in layers)
    channels_last = not convolved and any(isinstance(layer, nn.Linear) for layer in layers)
    rows = output.float().movedim(-1 if channels_last else 1, -1).flatten(0, -2)
    mean = rows.mean(0)
    parts = mean.square(), (rows - mean).square_(), mean, rows.square().mean(1).sqrt()
    return tuple(float(part.mean()) for part in parts)


def expected_variance(blocks: Sequence[nn.Module], skip_gain: float | None) -> Tensor | None:
    """Follow a unit variance through the blocks: each branch adds (α · s)² times its input's."""
    variance, curve = 1.0, []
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


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _on_output(record: Callable[[Tensor], None]) -> Callable[[nn.Module, Any, Any], None]:
    def hook(module: nn.Module, args: Any, output: Any) -> None:
        record(output if isinstance(output, Tensor) else output[0])

    return hook
