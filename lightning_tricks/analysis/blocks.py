"""Finding the residual blocks of any network, and the ends of their branches."""

import re

from torch import nn

from lightning_tricks.core.head import is_linear
from lightning_tricks.core.names import Patterns, match_names, outermost
from lightning_tricks.layers import ResidualBlock

BLOCK_CLASS = re.compile(r"(Block|Bottleneck|Residual|MBConv|SeparableConv)(V2)?$")
SHORTCUT_NAME = re.compile(r"downsample|shortcut|skip|^proj$")


def find_blocks(network: nn.Module, patterns: Patterns | None = None) -> list[str]:
    """Name the outermost modules that match.

    By default those are the classes that are called a block, and a transformer's layers. Failing
    both, they are the members of a `ModuleList` that repeats one class.
    """
    modules = {name: module for name, module in network.named_modules() if name}
    if patterns is not None:
        return outermost(match_names(modules, patterns, "module"))
    names = [name for name, m in modules.items() if _is_block(m) or _is_transformer_layer(m)]
    if not names:
        stacked = {member for part in network.modules() for member in _stacked_members(part)}
        names = [name for name, module in modules.items() if module in stacked]
    if not names:
        raise ValueError(
            f"Found no residual blocks in {type(network).__name__}. Name the modules to measure, "
            f"such as blocks={next(iter(modules), 'layers')!r} or blocks='layers.*'."
        )
    return outermost(names)


def branch_layers(block: nn.Module) -> list[nn.Module]:
    """Return the parts of a block that could end its residual branch."""
    if isinstance(block, ResidualBlock):
        return [block.branch]
    if type(block) is nn.Sequential:
        return []
    if _is_transformer_layer(block) or _ends_in_layer_norm(block):
        # Its last child may hold the sum and a norm. An adapter counts with the layer it wraps.
        parts = dict(block.named_modules())
        linear = [name for name, m in parts.items() if is_linear(m) or hasattr(m, "base_layer")]
        return [parts[name] for name in outermost(linear)]
    return [
        child
        for name, child in block.named_children()
        if _has_parameters(child) and not SHORTCUT_NAME.search(name)
    ]


def _is_block(module: nn.Module) -> bool:
    return bool(BLOCK_CLASS.search(type(module).__name__)) and _has_parameters(module)


def _is_transformer_layer(module: nn.Module) -> bool:
    if not type(module).__name__.endswith("Layer"):
        return False
    return _attends(module) and not any(map(_is_block, module.modules()))


def _ends_in_layer_norm(block: nn.Module) -> bool:
    return _attends(block) and isinstance(list(block.children())[-1], nn.LayerNorm)


def _attends(module: nn.Module) -> bool:
    parts = list(module.modules())[1:]
    return any("Attention" in type(part).__name__ for part in parts)


def _stacked_members(module: nn.Module) -> list[nn.Module]:
    """Return the members of a `ModuleList` that repeats one class, unless that is a bare layer."""
    if not isinstance(module, nn.ModuleList) or len(module) < 2:
        return []
    is_repeated = len(set(map(type, module))) == 1
    return list(module) if is_repeated and branch_layers(module[0]) else []


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None
