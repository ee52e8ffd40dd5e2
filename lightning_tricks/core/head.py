"""Which layers are a network's head: those whose output no other weighted layer takes.

The order of definition says nothing about that, so `RunOrder` watches a forward pass. Where none
can be run, `resized_heads` tells from shapes, and `assumed_head` says that it guesses.
"""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from lightning_tricks.core.namespaces import has_class


def is_transposed_linear(layer: nn.Module) -> bool:
    """Recognise GPT-2's `Conv1D`, a linear layer with a column for each output unit."""
    return has_class(layer, "Conv1D") and hasattr(layer, "nf")


def is_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) or is_transposed_linear(layer)


def has_outputs_second(layer: nn.Module) -> bool:
    """Tell whether the output units are on the weight's second axis, not on its first."""
    return is_transposed_linear(layer) or getattr(layer, "transposed", False) is True


def mixes_channels(layer: nn.Module) -> bool:
    """Tell whether a module is a weighted layer, and no container, norm or lookup table."""
    if is_linear(layer) or isinstance(layer, _ConvNd | nn.MultiheadAttention):
        return True
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag) or list(layer.children()):
        return False
    # A gain may have several axes in order to broadcast, but only one is longer than 1.
    return any(weight.numel() > max(weight.shape, default=1) for weight in layer.parameters())


def is_tied(layer: nn.Module, network: nn.Module) -> bool:
    """Tell whether another module shares a parameter of the layer, as an embedding may."""
    own = set(layer.parameters())
    others = set(network.modules()) - set(layer.modules())
    return any(own.intersection(other.parameters(recurse=False)) for other in others)


@dataclass
class _Call:
    layer: nn.Module
    #: The layer's parameters as autograd knows them, which sharding makes other objects.
    weights: list[Tensor]
    #: The nodes that made its inputs, or None if autograd did not see the call.
    sources: list[Any] | None


class RunOrder:
    """Notes the weighted layers that run from now until `close`.

    >>> head, body = nn.Linear(3, 2), nn.Linear(4, 3)
    >>> order = RunOrder(nn.ModuleList([head, body]))
    >>> _ = head(body(torch.ones(4)))
    >>> order.heads() == [head]
    True

    Attributes:
        paused: Set it during a backward pass, in which checkpointed layers run again.
    """

    def __init__(self, network: nn.Module) -> None:
        self.paused = False
        self._calls: list[_Call] = []
        layers = filter(mixes_channels, network.modules())
        self._parameters = {layer: set(layer.parameters()) for layer in layers}
        self._hooks = [
            layer.register_forward_pre_hook(self._note, with_kwargs=True)
            for layer in self._parameters
        ]

    def _note(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.paused:
            return
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            self._calls.append(_Call(layer, [], None))
            return
        inputs = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        weights: list[Tensor] = [weight for weight in layer.parameters() if weight.requires_grad]
        self._calls.append(_Call(layer, weights, [value.grad_fn for value in inputs]))

    def heads(self, among: Iterable[Tensor] | None = None) -> list[nn.Module]:
        """Return the layer that ran last, and before it any others whose output fed none.

        Only the last is found in a compiled network, or without gradients.

        Args:
            among: Count only layers with one of these parameters, such as an optimizer's.
        """
        calls = self._calls
        if among is not None:
            owned = set(among)
            calls = [call for call in calls if owned & self._parameters[call.layer]]
        heads = [call.layer for call in calls[-1:]]
        upstream: set[Any] = set()
        for call in reversed(calls):
            if call.sources is None:
                break
            if call.weights and upstream.isdisjoint(call.weights) and call.layer not in heads:
                heads.insert(0, call.layer)
            _add_ancestors(call.sources, upstream)
        return heads

    def close(self) -> None:
        """Remove the hooks, and let go of the graphs."""
        self._calls.clear()
        while self._hooks:
            self._hooks.pop().remove()


def _add_ancestors(nodes: list[Any], found: set[Any]) -> None:
    """Add autograd nodes to `found`, with all the nodes and parameters that lead to them."""
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if node is None or node in found:
            continue
        found.add(node)
        if hasattr(node, "variable"):
            found.add(node.variable)
        waiting.extend(parent for parent, _ in node.next_functions)


def assumed_head(network: nn.Module, remedy: str) -> nn.Module:
    """Return the weighted layer that is defined last, with a warning that this is a guess."""
    layers = {name: layer for name, layer in network.named_modules() if mixes_channels(layer)}
    name = list(layers)[-1]
    warnings.warn(f"Assuming that {name}, defined last, is the head. {remedy}", stacklevel=3)
    return layers[name]


def resized_heads(network: nn.Module, saved: Mapping[str, Tensor]) -> list[str]:
    """Name the layers that have another number of outputs in a state dict, but the same inputs.

    Had such a layer fed another, that one's inputs would differ too. So if all other tensors
    fit, which the caller checks, these are heads.
    """
    names = []
    for name, layer in network.named_modules():
        if not mixes_channels(layer):
            continue
        transposed = has_outputs_second(layer)
        own = layer.state_dict(prefix=f"{name}." if name else "")
        changed = [key for key in own if own[key].shape != saved[key].shape]
        if changed and all(_same_inputs(own[key], saved[key], transposed) for key in changed):
            names.append(name)
    return names


def _same_inputs(own: Tensor, saved: Tensor, transposed: bool) -> bool:
    if own.ndim != saved.ndim:
        return False
    outputs = 1 if transposed and own.ndim > 1 else 0
    return all(own.shape[axis] == saved.shape[axis] for axis in range(own.ndim) if axis != outputs)
