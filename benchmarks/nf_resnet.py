"""NF-ResNet-50 beside timm's: `python -m benchmarks nf_resnet`."""

import tempfile
from functools import partial
from pathlib import Path

import timm
import torch
import torch.nn.functional as F

from benchmarks.timing import (
    DEVICE,
    TUNED_LAYOUT,
    Turns,
    compare_in_processes,
    count_flops,
    tune_process,
)
from lightning_tricks.core.hardware import autocast, fastest_dtype
from lightning_tricks.deploy import freeze, save_onnx
from lightning_tricks.deploy.engines.onnx_runtime import onnx_session
from lightning_tricks.networks import NFResNet
from lightning_tricks.tasks import Classifier

SGD = partial(torch.optim.SGD, lr=0.01, momentum=0.9, weight_decay=5e-5)


def train(rival: str, batch: int, side: int, turns: Turns) -> None:
    """Tuned means half precision, channels-last, fused SGD and `tune_process`."""
    tuned = rival != "timm as shipped"
    dtype = fastest_dtype(DEVICE) if tuned else torch.float32
    layout = TUNED_LAYOUT if tuned else torch.contiguous_format
    if tuned:
        tune_process()
    if rival == "ours":
        network = Classifier(NFResNet(50), SGD).to(DEVICE)
        optimizer = network.configure_optimizers()
    else:
        network = timm.create_model("nf_resnet50", drop_path_rate=0.1)
        network.to(DEVICE, memory_format=layout)
        optimizer = SGD(network.parameters(), fused=tuned or None)
    images = torch.randn(batch, 3, side, side, device=DEVICE).to(memory_format=layout)
    labels = torch.randint(1000, (batch,), device=DEVICE)

    for _ in turns:
        with autocast(DEVICE, dtype):
            loss = F.cross_entropy(network(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def training() -> None:
    for batch, side, rounds in (16, 128, 15), (4, 64, 15), (16, 224, 5):
        rivals = {
            name: partial(train, name, batch, side)
            for name in ("ours", "timm as shipped", "timm tuned")
        }
        compare_in_processes(
            f"NF-ResNet-50 step, {batch} x {side} px", rivals, rounds, 3 * batch * _flops(side)
        )


def _flops(side: int) -> int:
    with torch.device("meta"):
        return count_flops(lambda: NFResNet(50)(torch.empty(1, 3, side, side)))


def _network() -> NFResNet:
    torch.manual_seed(0)
    return NFResNet(50, skip_init=1).eval()


def infer(rival: str, batch: int, side: int, onnx: Path | None, turns: Turns) -> None:
    """timm's network differs in details, so only the others can agree in their answers."""
    tuned = rival != "timm as shipped"
    if tuned:
        tune_process()
    images = torch.randn(batch, 3, side, side, generator=torch.Generator().manual_seed(0))
    if rival == "ONNX Runtime":
        session = onnx_session(onnx)
        for _ in turns:
            (turns.answer,) = session.run(None, {"images": images.numpy()})
        return
    images = images.to(DEVICE)
    if rival.startswith("ours"):
        frozen = freeze(_network().to(DEVICE), images, calls=0 if "uncompiled" in rival else 1e9)
        for _ in turns:
            turns.answer = frozen(images).cpu()
        return
    layout = TUNED_LAYOUT if tuned else torch.contiguous_format
    network = timm.create_model("nf_resnet50").to(DEVICE, memory_format=layout).eval()
    dtype = fastest_dtype(DEVICE) if tuned else torch.float32
    images = images.to(memory_format=layout)
    with torch.no_grad(), autocast(DEVICE, dtype):
        for _ in turns:
            network(images).cpu()


def inference() -> None:
    names = "ours", "ours, uncompiled", "timm as shipped", "timm tuned", "ONNX Runtime"
    with tempfile.TemporaryDirectory() as folder:
        for batch, side in (1, 224), (16, 160):
            save_onnx(
                _network(),
                onnx := Path(folder, "net.onnx"),
                {"images": torch.randn(3, 3, side, side)},
                ["logits"],
            )
            rivals = {name: partial(infer, name, batch, side, onnx) for name in names}
            compare_in_processes(
                f"NF-ResNet-50, {batch} x {side} px", rivals, 11, batch * _flops(side)
            )
