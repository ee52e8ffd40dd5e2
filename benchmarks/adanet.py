"""What skipping saves in a ResNet-50: `python -m benchmarks adanet`."""

import copy
import itertools
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torchvision
from torch import Tensor, nn

from benchmarks.timing import DEVICE, interleave, report, tune_process
from lightning_tricks.analysis import calibrate_gates
from lightning_tricks.deploy.engines.onnx_runtime import ONNXRuntime
from lightning_tricks.deploy.onnx_files import checked_graph
from lightning_tricks.layers import GatedBlock
from lightning_tricks.layers.gating import recorded_decisions
from lightning_tricks.networks import AdaNet


def masking(network: AdaNet) -> AdaNet:
    """Return a copy that runs every branch and multiplies by the gate, as the authors' does."""

    def forward(block: GatedBlock, x: Tensor) -> Tensor:
        return block.masked(x, block.projection(x) if block.projection else x, block.gate(x))

    network = copy.deepcopy(network)
    for block in network.blocks:
        block.forward = partial(forward, block)
    return network


def passes(
    network: Callable[[Tensor], object], batches: Sequence[Tensor], mixed: bool
) -> Callable[[], None]:
    @torch.no_grad()
    def run() -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=mixed):
            for batch in batches:
                network(batch)

    return run


def main() -> None:
    tune_process()
    torch.manual_seed(0)
    # Smooth images of varied colour, so that untrained gates have something to tell apart.
    images = nn.functional.interpolate(torch.randn(48, 3, 3, 3, device=DEVICE), size=224)
    images = images.to(memory_format=torch.channels_last)
    ours = AdaNet(50, 1000).to(DEVICE, memory_format=torch.channels_last)
    plain = torchvision.models.resnet50().to(DEVICE, memory_format=torch.channels_last).eval()
    for module in ours.modules():
        if hasattr(module, "momentum"):
            module.momentum = 1.0
    with torch.no_grad(), recorded_decisions(ours) as decisions:
        ours(images)
        calibrate_gates(ours.eval(), images, [0.4] * 16)
        decisions.clear()
        logits = ours(images[:16])
        print(f"Executed: {torch.stack(decisions).mean():.3f}\n")
    rivals = {"ours": ours, "masking": masking(ours), "torchvision ResNet-50": plain}
    torch.testing.assert_close(rivals["masking"](images[:16]), logits, atol=1e-3, rtol=1e-3)
    for mixed, size in itertools.product((False, True), (16, 1)):
        runs = {name: passes(net, images[:16].split(size), mixed) for name, net in rivals.items()}
        title = f"AdaNet-50, 16 images in batches of {size}, {'bf16' if mixed else 'fp32'}"
        report(title, interleave(runs, 7))
    if DEVICE.type == "cpu" and ONNXRuntime.is_installed():
        exported(rivals, images[:16])


def exported(rivals: dict[str, nn.Module], images: Tensor) -> None:
    engines = {
        name: ONNXRuntime(checked_graph(network, {"images": images[:3]}).SerializeToString())
        for name, network in rivals.items()
    }
    for size in 16, 1:
        runs = {name: passes(run, images.split(size), False) for name, run in engines.items()}
        report(f"AdaNet-50 in ONNX Runtime, 16 images in batches of {size}", interleave(runs, 5))
