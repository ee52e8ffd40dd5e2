"""Telling frozen weights from those that move, without keeping a copy of them."""

from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_tricks.core import shards
from lightning_tricks.optim.weight_store import WeightStore

#: How many values of a frozen tensor are watched.
PROBES = 32


class FrozenWeights:
    """Watches the parameters that a store does not follow.

    One that thaws asks for gradients before it moves, so its old value is still there. One that
    is changed by hand shows in a few probed values only afterwards: a write through `.data`
    leaves no other trace. That is what happens to a teacher, so a likely teacher is copied.
    """

    def __init__(self, store: WeightStore) -> None:
        self.store = store
        self._probed: list[tuple[list[str], Tensor]] = []
        self._teachers: dict[str, Tensor] = {}

    def look(self) -> None:
        """Note the values against which `moved` compares."""
        shards.reshard(self.store.network)
        teachers = likely_teachers(self.store.network)
        self._teachers = {
            name: self.store.live(name).to("cpu", copy=True)
            for name in self.store.left_out
            if self.store.tensor(name) in teachers
        }
        self._take_probes()

    def thawed(self) -> list[str]:
        return [name for name in self.store.left_out if self.store.tensor(name).requires_grad]

    def moved(self) -> list[str]:
        """Name those that have changed. Every rank of a sharded network must call this."""
        moved = []
        for names, before in self._probed:
            now = self._probes(names)
            same = now.isclose(before.to(now), rtol=0, atol=0, equal_nan=True)
            changed = (~same.all(1)).int()
            if any(shards.is_sharded(self.store.tensor(name)) for name in names):
                dist.all_reduce(changed)
            moved += [name for name, flag in zip(names, changed.tolist(), strict=True) if flag]
        return moved

    def release(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Stop watching what the store now follows, and return the old values that are known."""
        gone = set(names)
        probed = []
        for watched, values in self._probed:
            rows = [row for row, name in enumerate(watched) if name not in gone]
            if rows:
                probed.append(([watched[row] for row in rows], values[rows]))
        self._probed = probed
        return {name: self._teachers.pop(name) for name in gone & self._teachers.keys()}

    def _take_probes(self) -> None:
        alike = defaultdict(list)
        for name in self.store.left_out:
            live = self.store.live(name)
            # Quantised weights have no plain memory to probe.
            if type(live) in (Tensor, nn.Parameter) and live.itemsize > 1:
                alike[live.device, live.dtype].append(name)
        self._probed = [(names, self._probes(names)) for names in alike.values()]

    def _probes(self, names: list[str]) -> Tensor:
        return torch.stack([_probe(self.store.live(name)) for name in names])


def _probe(values: Tensor) -> Tensor:
    """Return evenly spaced values, without copying the rest."""
    count = values.numel()
    if count == 0:
        return values.new_zeros(PROBES)
    if count < PROBES or 0 in values.stride():
        return values.flatten().repeat(PROBES)[:PROBES]
    return values.as_strided((PROBES,), ((count - 1) // (PROBES - 1),))


def likely_teachers(network: nn.Module) -> set[Tensor]:
    """Return the frozen counterparts of trained parameters, in submodules of the same layout.

    Numbered submodules do not count, since the blocks of a stack are all alike.
    """
    alike = defaultdict(list)
    for path, module in network.named_modules():
        if not any(step.isdecimal() for step in path.split(".")):
            named = dict(module.named_parameters())
            layout = tuple(p.shape for p in named.values() if not nn.parameter.is_lazy(p))
            alike[len(named), layout].append(list(named.values()))
    teachers: set[Tensor] = set()
    for modules in alike.values():
        frozen = [own for own in modules if not any(p.requires_grad for p in own)]
        for position, counterparts in enumerate(zip(*modules, strict=True)):
            if any(parameter.requires_grad for parameter in counterparts):
                teachers.update(own[position] for own in frozen)
    return teachers
