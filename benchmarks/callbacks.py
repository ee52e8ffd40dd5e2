"""EMA and adaptive clipping inside a real Trainer: `python -m benchmarks callbacks`.

The bound is one elementwise kernel for each tensor, which moves the least bytes that the work
needs: it reads two arrays and writes one of them.
"""

import gc
import logging
import statistics
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EMAWeightAveraging
from timm.utils import ModelEmaV3, adaptive_clip_grad
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import DataLoader

from benchmarks.timing import DEVICE, now, report
from lightning_tricks.callbacks import EMA, SWA, GradientClipping
from lightning_tricks.cli.process import keep_freed_memory
from lightning_tricks.reporting.tables import markdown_table

IMAGE_SIZE = 32
NETWORKS = {
    "ConvNeXt-Tiny": partial(timm.create_model, "convnext_tiny"),
    "ViT-Small": partial(timm.create_model, "vit_small_patch16_224", img_size=IMAGE_SIZE),
}
ROUNDS = 3
STEPS = 6
STEP_HOOKS = (
    "on_train_batch_start",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
)


class Module(LightningModule):
    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def training_step(self, images: torch.Tensor) -> torch.Tensor:
        return self.network(images).logsumexp(1).mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 1e-4)


class TimmEMA(Callback):
    def on_train_start(self, trainer: Trainer, module: Module) -> None:
        self.ema = ModelEmaV3(module.network, decay=0.999)

    def on_train_batch_end(self, trainer: Trainer, module: Module, *_: Any) -> None:
        self.ema.update(module.network)


class TimmClipping(Callback):
    def on_before_optimizer_step(self, trainer: Trainer, module: Module, optimizer: Any) -> None:
        adaptive_clip_grad(list(module.parameters())[:-2], 0.01)


class AverageBound(Callback):
    def on_train_start(self, trainer: Trainer, module: Module) -> None:
        self.weights = [weight.detach() for weight in module.parameters()]
        self.copies = [weight.clone() for weight in self.weights]

    def on_train_batch_end(self, *_: Any) -> None:
        torch._foreach_add_(self.copies, self.weights, alpha=1e-3)


class ClippingBound(Callback):
    def on_train_start(self, trainer: Trainer, module: Module) -> None:
        self.weights = list(module.parameters())

    @torch.no_grad()
    def on_before_optimizer_step(self, *_: Any) -> None:
        torch._foreach_add_([weight.grad for weight in self.weights], self.weights, alpha=1e-3)


def fit(network: torch.nn.Module, callback: Callback | None, steps: int) -> Trainer:
    trainer = Trainer(
        accelerator=DEVICE.type,
        devices=1,
        max_epochs=1,
        callbacks=callback,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    images = torch.randn(2 * steps, 3, IMAGE_SIZE, IMAGE_SIZE)
    trainer.fit(Module(network), DataLoader(images, batch_size=2))
    return trainer


def timed(call: Callable[..., None], seconds: list[float]) -> Callable[..., None]:
    def hook(*args: Any) -> None:
        start = now()
        call(*args)
        seconds.append(now() - start)

    return hook


def time_steps(
    network: torch.nn.Module, rivals: dict[str, Callable[[], Callback]]
) -> dict[str, float]:
    """Return the median time of a step in all of a callback's hooks, over fits that take turns."""
    seconds = defaultdict(list)
    for _ in range(ROUNDS):
        for name, make in rivals.items():
            callback = make()
            by_hook: dict[str, list[float]] = {hook: [] for hook in STEP_HOOKS}
            for hook, times in by_hook.items():
                setattr(callback, hook, timed(getattr(callback, hook), times))
            fit(network, callback, STEPS)
            # The first step allocates, and looks for the head.
            seconds[name] += list(map(sum, zip(*by_hook.values(), strict=True)))[1:]
    return {name: statistics.median(times) for name, times in seconds.items()}


def tensor_bytes() -> int:
    gc.collect()
    tensors = (value for value in gc.get_objects() if issubclass(type(value), torch.Tensor))
    return sum(
        {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values()
    )


def overhead(make: Callable[[], Callback | None]) -> tuple[float, int]:
    """Return the copies of the weights that a fit leaves alive, and its reads of device scalars."""
    before = tensor_bytes()
    network = NETWORKS["ViT-Small"]()
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        trainer = fit(network, make(), steps=2)
    network.zero_grad()
    reads = sum(event.name == "aten::item" and not event.cpu_parent for event in trace.events())
    copies = (tensor_bytes() - before) / sum(p.nbytes for p in trainer.model.parameters())
    return copies, reads


def main() -> None:
    logging.disable()
    warnings.simplefilter("ignore")
    # First, so that it holds for every rival. Without it, page faults hide the work.
    keep_freed_memory()
    emas = {"ours": EMA, "Lightning": EMAWeightAveraging, "timm": TimmEMA, "bound": AverageBound}
    clippers = {
        "ours": partial(GradientClipping, 0.01, "adaptive"),
        "timm": TimmClipping,
        "bound": ClippingBound,
    }
    for title, make_network in NETWORKS.items():
        network = make_network()
        report(f"EMA, {title}", time_steps(network, emas))
        report(f"Adaptive clipping, {title}", time_steps(network, clippers))

    rows = [["ViT-Small, two steps", "extra copies of the weights", "extra scalar reads"]]
    bare = overhead(lambda: None)
    for name, make in {"EMA": EMA, "SWA": lambda: SWA(0), "clipping": clippers["ours"]}.items():
        copies, reads = overhead(make)
        rows.append([name, f"{copies - bare[0]:.2f}", str(reads - bare[1])])
    print(markdown_table(rows))
