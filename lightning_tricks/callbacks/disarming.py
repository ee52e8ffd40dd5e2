"""Running a module's own hooks once more, while they can leave no trace on the run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

from lightning_tricks.callbacks.steps import all_optimizers
from lightning_tricks.core import shards
from lightning_tricks.core.preserve import preserved_attributes, preserved_rng

_IN_PLACE_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


@contextmanager
def without_traces(
    trainer: Trainer, pl_module: LightningModule, instead_of_step: Callable[[], None]
) -> Iterator[None]:
    """Keep optimizers and schedulers from stepping, and restore generators and attributes."""

    def optimizer_step(closure: Callable[[], Any] | None = None, **kwargs: Any) -> None:
        if closure:
            closure()
        instead_of_step()

    wrapped = pl_module.optimizers()
    optimizers = [*all_optimizers(trainer), *(wrapped if isinstance(wrapped, list) else [wrapped])]
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    with ExitStack() as undo:
        undo.enter_context(preserved_rng(pl_module.device))
        undo.enter_context(preserved_attributes(pl_module.modules(), tensors=True))
        undo.enter_context(preserved_attributes([trainer.state, *optimizers, *schedulers]))
        undo.callback(setattr, trainer, "should_stop", trainer.should_stop)
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        for optimizer in optimizers:
            vars(optimizer).update(step=optimizer_step)
        for scheduler in schedulers:
            vars(scheduler).update(step=lambda *args, **kwargs: instead_of_step())
        yield


class ReadOnlyParameters(TorchFunctionMode):
    """Skips every write to a network's parameters, such as the update of a teacher.

    Undoing the writes afterwards would take a copy of all weights, frozen ones too.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        storages = (shards.local(parameter).untyped_storage() for parameter in network.parameters())
        self._storages = {id(storage): storage for storage in storages}

    def _is_protected(self, target: Any) -> bool:
        if isinstance(target, list | tuple):
            return any(map(self._is_protected, target))
        if not isinstance(target, Tensor) or target.layout != torch.strided:
            return False
        return id(shards.local(target).untyped_storage()) in self._storages

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        target = kwargs.get("out")
        if _writes_to_first_argument(func):
            target = args[0] if args else kwargs.get("tensor")
        if target is not None and self._is_protected(target):
            return target
        return func(*args, **kwargs)


def _writes_to_first_argument(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    if name == "__set__":
        return func.__self__.__name__ == "data"
    if name.endswith("__"):
        return name in _IN_PLACE_OPERATORS
    return name.endswith("_") and name != "requires_grad_"


@contextmanager
def undisturbed(loaders: list[Any]) -> Iterator[None]:
    """Let loaders be iterated while the Trainer is in the middle of them."""
    parts = [
        getattr(loader, name, None)
        for loader in loaders
        for name in ("dataset", "sampler", "batch_sampler")
    ]
    parts += [getattr(part, "sampler", None) for part in parts]
    with preserved_attributes([*loaders, *parts]):
        for loader in loaders:
            if isinstance(loader, DataLoader):
                # Persistent workers have one iterator, which a second `iter` would rewind.
                vars(loader)["persistent_workers"] = False
        yield


def prepared(trainer: Trainer, pl_module: LightningModule, batch: Any, loader: int = 0) -> Any:
    """Take a batch through the precision and transfer hooks, as Lightning's loops do."""

    def hook(name: str) -> Any:
        own = getattr(getattr(trainer, "datamodule", None), name, None)
        overridden = own and getattr(own, "__qualname__", "") != f"DataHooks.{name}"
        return own if overridden else getattr(pl_module, name)

    batch = hook("on_before_batch_transfer")(trainer.precision_plugin.convert_input(batch), loader)
    batch = hook("transfer_batch_to_device")(batch, pl_module.device, loader)
    return hook("on_after_batch_transfer")(batch, loader)
