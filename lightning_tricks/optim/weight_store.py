"""One spare copy of a network's weights, which can trade places with the live ones."""

from collections.abc import Iterable
from itertools import chain

import torch
from torch import Tensor, nn

from lightning_tricks.core import shards
from lightning_tricks.core.names import plain_name
from lightning_tricks.optim.averaging import Weights, move_towards_
from lightning_tricks.optim.statistics import derived_buffers

#: What `torch.nn.utils.prune` appends to the name of a parameter.
PRUNED = "_orig"


class WeightStore:
    """Holds an average of the parameters of some modules, with the buffers that go with them.

    The module is never copied, and its tensors keep their addresses. The average is in float32
    or better. While it is applied, the raw weights wait in its place, so there is still only
    one copy; weights of a lower precision are set aside instead, as the average would be rounded.

    Args:
        network: The module relative to which tensors are named.
        parts: Its submodules to cover; by default all of it.
        device: Where to keep the copy; by default beside each tensor.

    Attributes:
        parameters: Names of the parameters that it follows. Pruning does not change a name.
        left_out: Names of the others, of which it holds no copy.
        buffers: Names of the buffers.
    """

    def __init__(
        self,
        network: nn.Module,
        parts: Iterable[nn.Module] | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self.network = network
        self.device = device
        covered = dict.fromkeys(chain.from_iterable(part.modules() for part in parts or [network]))
        self.modules = list(covered)
        self._paths = {module: path for path, module in network.named_modules()}
        # Tensors are looked up each time, because moving a module replaces its buffers.
        self._slots: dict[str, tuple[nn.Module, str]] = {}
        self.parameters: list[str] = []
        self.left_out: list[str] = []
        self.buffers: list[str] = []
        seen: set[Tensor] = set()
        for prefix, module in network.named_modules():
            if module not in covered:
                continue
            tensors = dict(module.named_parameters(recurse=False)) | derived_buffers(module)
            for attribute, tensor in tensors.items():
                if tensor not in seen and (tensor.is_floating_point() or tensor.is_complex()):
                    seen.add(tensor)
                    if _is_pruned(module, attribute.removesuffix(PRUNED)):
                        attribute = attribute.removesuffix(PRUNED)
                    name = plain_name(f"{prefix}.{attribute}".lstrip("."))
                    self._slots[name] = module, attribute
                    is_parameter = isinstance(tensor, nn.Parameter)
                    (self.parameters if is_parameter else self.buffers).append(name)
        self.applied = False
        self._held: dict[str, Tensor] = {}
        self._set_aside: dict[str, Tensor] = {}
        self._pruned = self._pruned_now()

    def follow_replaced_modules(self) -> dict[nn.Module, nn.Module]:
        """Turn to the modules that have taken the places of others, and return them by those."""
        now = dict(self.network.named_modules())
        heirs = {
            old: now[path] for old, path in self._paths.items() if now.get(path, old) is not old
        }
        self._paths = {heirs.get(old, old): path for old, path in self._paths.items()}
        self.modules = [heirs.get(old, old) for old in self.modules]
        self._slots = {
            name: (heirs.get(old, old), attribute) for name, (old, attribute) in self._slots.items()
        }
        return heirs

    @property
    def names(self) -> list[str]:
        """The names of all that it follows."""
        return self.parameters + self.buffers

    @property
    def covered(self) -> set[str]:
        """The names of all that it follows or has left out."""
        return set(self._slots)

    def leave_out_parameters(self) -> None:
        """Follow no parameter until `follow` names it."""
        self.left_out += self.parameters
        self.parameters = []

    def follow(self, names: Iterable[str]) -> None:
        """Follow parameters that were left out. An average that has begun needs their values."""
        followed = {*self.parameters, *names}.difference(self.buffers)
        self.parameters = [name for name in self._slots if name in followed]
        self.left_out = [name for name in self.left_out if name not in followed]

    def own_name(self, name: str) -> str:
        """Return the store's name for one of the module's."""
        return name if name in self._slots else name.removesuffix(PRUNED)

    def module_name(self, name: str) -> str:
        """Return the name that a tensor has in the module now."""
        name = self.own_name(name)
        return name + PRUNED if _is_pruned(*self._slots[name]) else name

    def tensor(self, name: str) -> Tensor:
        """Return the module's own parameter or buffer."""
        module, attribute = self._slots[self.own_name(name)]
        return getattr(module, attribute + PRUNED if _is_pruned(module, attribute) else attribute)

    def live(self, name: str) -> Tensor:
        """Return this rank's part of what the module holds now."""
        return shards.local(self.tensor(name))

    def average(self, name: str) -> Tensor:
        """Return this rank's part of the average, wherever it is."""
        return self.live(name) if self.applied and name not in self._set_aside else self._held[name]

    def raw(self, name: str) -> Tensor:
        """Return this rank's part of the raw weight, wherever it is."""
        return self._set_aside.get(name, self._held[name]) if self.applied else self.live(name)

    def hold(self, name: str, values: Tensor) -> Tensor:
        """Return a copy of `values` in the precision, place and layout of the average of `name`."""
        live = self.live(name)
        dtype = torch.promote_types(live.dtype, torch.float32)
        return torch.empty_like(live, dtype=dtype, device=self.device).copy_(values)

    def start(self, names: Iterable[str]) -> None:
        """Make the average of these tensors equal to the live ones."""
        for name in names:
            self.set_average(name, self.live(name))

    def set_average(self, name: str, values: Tensor) -> None:
        self._held[name] = self.hold(name, values)

    @torch.no_grad()
    def move_towards_live(self, names: list[str], share: float) -> None:
        # Without `live`, whose `detach` costs more than the update of a small tensor.
        tensors = map(self.tensor, names)
        live = [shards.local(t) if shards.is_sharded(t) else t for t in tensors]
        move_towards_([self._held[name] for name in names], live, share)

    def _pruned_now(self) -> set[str]:
        return {name for name, slot in self._slots.items() if _is_pruned(*slot)}

    def newly_permanent_masks(self) -> dict[str, Tensor]:
        """Return the masks that `prune.remove` has merged into the weights since the last call."""
        before = self._pruned
        self._pruned = self._pruned_now()
        merged = before - self._pruned
        return {name: self.live(name) != 0 for name in self.parameters if name in merged}

    def mask(self, masks: Weights) -> None:
        """Multiply the weights that are not in the module by masks."""
        for name, mask in masks.items():
            for copies in self._held, self._set_aside:
                if name in copies:
                    copies[name].mul_(mask.to(copies[name].device))

    def keep_live_buffers(self) -> None:
        """Take the live buffers as the average's, while it is applied."""
        for name in self._set_aside.keys() & self.buffers:
            self._held[name].copy_(self.live(name))

    def apply(self) -> None:
        """Put the average into the module."""
        if not self.applied:
            self._swap()

    def restore(self) -> None:
        """Put the raw weights back, bit for bit."""
        if self.applied:
            self._swap()

    def _swap(self) -> None:
        shards.reshard(self.network)
        for name, held in self._held.items():
            live = self.live(name)
            if name in self._set_aside:
                live.copy_(self._set_aside.pop(name))
                continue
            outgoing = live.to(held.device, copy=True)
            live.copy_(held)
            if live.dtype == held.dtype:
                held.copy_(outgoing)
            else:
                self._set_aside[name] = outgoing
        self.applied = not self.applied

    def gathered(self, parts: Weights) -> dict[str, Tensor]:
        """Join the ranks' parts of named tensors. Every rank must call this."""
        shards.reshard(self.network)
        return {
            self.module_name(name): shards.whole(shards.from_local(part, self.tensor(name)))
            for name, part in parts.items()
        }

    def scattered(self, weights: Weights) -> dict[str, Tensor]:
        """Return this rank's parts of whole tensors, held like the average."""
        return {
            self.own_name(name): self.hold(name, shards.to_local(values, self.tensor(name)))
            for name, values in weights.items()
        }

    def write(self, weights: Weights) -> None:
        """Copy whole tensors into the module."""
        shards.reshard(self.network)
        for name, values in weights.items():
            self.live(name).copy_(shards.to_local(values, self.tensor(name)))

    def load(self, average: Weights, raw: Weights) -> None:
        """Take a saved average, and put saved raw weights into the module."""
        saved = {self.own_name(name) for name in average}
        if odd := (saved - self.covered) | (set(self.buffers) - saved):
            raise ValueError(
                f"The saved average and the module differ, for example in {min(odd)!r}."
            )
        self.applied = False
        self._set_aside = {}
        self.leave_out_parameters()
        self.follow(saved)
        self.write(raw)
        self._held = self.scattered(average)

    def substitute(self, state_dict: dict[str, Tensor]) -> None:
        """Replace the raw tensors in the network's state dict by the average."""
        shards.reshard(self.network)
        names = {id(self.tensor(name)): name for name in self.names}
        keys = {plain_name(key): key for key in state_dict}
        # Tied weights appear under several keys.
        for path, tensor in chain(
            self.network.named_parameters(remove_duplicate=False),
            self.network.named_buffers(remove_duplicate=False),
        ):
            if id(tensor) in names:
                average = shards.from_local(self.average(names[id(tensor)]), tensor)
                # Gathered on every rank, although only rank 0 may have the key.
                gathered = shards.whole(average)
                if key := keys.get(plain_name(path)):
                    saved = state_dict[key]
                    fitting = average if shards.is_sharded(saved) else gathered
                    state_dict[key] = fitting.to(saved.dtype)


def _is_pruned(module: nn.Module, attribute: str) -> bool:
    # Pruning leaves a plain attribute in the parameter's place, which is quick to rule out.
    return attribute in vars(module) and hasattr(module, f"{attribute}_mask")


def checksum(network: nn.Module) -> int:
    """Return a sum of the bits of this rank's parameters, which is the same on any device."""
    shards.reshard(network)
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    parts = [shards.local(p).real for p in network.parameters() if not nn.parameter.is_lazy(p)]
    return int(sum(part.view(integers[part.itemsize]).sum().to(parts[0].device) for part in parts))
