"""Initialising any network in place."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from lightning_tricks.analysis.blocks import branch_layers, find_blocks
from lightning_tricks.analysis.running import Inputs, find_heads, run_on
from lightning_tricks.core import shards
from lightning_tricks.core.head import assumed_head, is_linear, is_tied, is_transposed_linear
from lightning_tricks.core.preserve import preserved_buffers_and_modes
from lightning_tricks.layers import StandardizedConv2d

Method = Literal[
    "xavier", "kaiming", "lecun", "orthogonal", "zero_residual", "fixup", "lsuv", "identity"
]
CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
KAIMING = partial(nn.init.kaiming_normal_, nonlinearity="relu")
DRAWS: dict[str, Callable[[Tensor], Tensor]] = {
    "xavier": nn.init.xavier_uniform_,
    "kaiming": KAIMING,
    "lecun": partial(nn.init.kaiming_normal_, nonlinearity="linear"),
    "orthogonal": nn.init.orthogonal_,
    "fixup": KAIMING,
    "lsuv": nn.init.orthogonal_,
}


def weighted_layers(network: nn.Module) -> list[Any]:
    return [m for m in network.modules() if is_linear(m) or isinstance(m, CONVOLUTIONS)]


def _scale_of(layer: Any) -> Tensor:
    """Return the parameter to which a layer's output is proportional."""
    return layer.gain if isinstance(layer, StandardizedConv2d) else layer.weight


def _branches(network: nn.Module) -> list[nn.Module]:
    blocks = map(network.get_submodule, find_blocks(network))
    return [nn.ModuleList(branch_layers(block)) for block in blocks]


def initialize(network: nn.Module, method: Method, inputs: Inputs | None = None) -> None:
    """Draw the weights of linear and convolutional layers again, and zero their biases.

    `zero_residual` draws nothing: it silences the last layer of each residual branch. `fixup`
    is for networks without normalisation (arXiv 1901.09321). `lsuv` needs `rescale` afterwards.
    `identity` also draws nothing: the first filters of each convolution pass its input on.
    `fixup` also zeroes a linear head, which it finds by running the network on `inputs`.
    """
    draw(network, method)
    if method == "fixup":
        zero_heads(network, inputs)


@torch.no_grad()
def draw(network: nn.Module, method: Method) -> None:
    """Do the part of `initialize` that needs no batch."""
    if method not in get_args(Method):
        raise ValueError(f"method must be one of {list(get_args(Method))}, not {method!r}")
    for layer in weighted_layers(network) if method in DRAWS else []:
        if is_transposed_linear(layer):
            values = DRAWS[method](torch.empty(layer.weight.shape[::-1])).T
        else:
            values = DRAWS[method](torch.empty(layer.weight.shape))
        values = values.to(layer.weight.device)
        shards.local(layer.weight).copy_(shards.to_local(values, layer.weight))
        if layer.bias is not None:
            layer.bias.zero_()
    if method == "identity":
        _pass_inputs_on(network)
    if method == "zero_residual":
        for branch in _branches(network):
            scaled = [m for m in branch.modules() if isinstance(getattr(m, "weight", 0), Tensor)]
            _scale_of(scaled[-1]).zero_()
    if method == "fixup":
        branches = _branches(network)
        for *inner, last in map(weighted_layers, branches):
            for layer in inner:
                _scale_of(layer).mul_(len(branches) ** (-1 / (2 * len(inner))))
            _scale_of(last).zero_()


def _pass_inputs_on(network: nn.Module) -> None:
    """Make a filter of each convolution copy each of its input channels (arXiv 2404.00498)."""
    for layer in network.modules():
        if not isinstance(layer, CONVOLUTIONS):
            continue
        has_centre = all(side % 2 for side in layer.kernel_size)
        if has_centre and layer.groups == 1 and layer.out_channels >= layer.in_channels:
            values = shards.whole(layer.weight).clone()
            nn.init.dirac_(values[: layer.in_channels])
            shards.local(layer.weight).copy_(shards.to_local(values, layer.weight))


@torch.no_grad()
def zero_heads(network: nn.Module, inputs: Inputs | None) -> None:
    if inputs is None:
        heads = [assumed_head(network, "Pass a batch as inputs= to have it found.")]
    else:
        heads = find_heads(network, inputs)
    for head in heads:
        # Zeroing a tied head would wipe out the embedding.
        if is_linear(head) and not is_tied(head, network):
            _scale_of(head).zero_()


@torch.no_grad()
def rescale(
    network: nn.Module, inputs: Inputs, average: Callable[[Tensor], Tensor] = lambda x: x
) -> None:
    """Give each layer's output unit variance on a batch (LSUV, arXiv 1511.06422).

    With zero biases an output is proportional to its weights, so one pass does what the paper
    iterates. `average` joins a statistic across processes.
    """
    factors: dict[nn.Module, Tensor] = {}

    def normalise(layer: nn.Module, _: Any, output: Tensor) -> Tensor:
        if layer not in factors:
            values = output.detach().float()
            mean, square = average(torch.stack([values.mean(), values.square().mean()]))
            factors[layer] = torch.where(square > mean**2, (square - mean**2).rsqrt(), 1)
        return output * factors[layer].to(output.dtype)

    with preserved_buffers_and_modes(network), ExitStack() as hooks:
        for layer in weighted_layers(network):
            hooks.enter_context(layer.register_forward_hook(normalise))
        run_on(network, inputs)
    shards.reshard(network)
    for layer, factor in factors.items():
        shards.local(_scale_of(layer)).mul_(factor)
