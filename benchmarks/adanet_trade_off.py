"""Accuracy against FLOPs and latency: `python -m benchmarks.adanet_trade_off RUN...`.

A run at a target rate of 1 is measured as the plain ResNet that it is, without its gates.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.adanet import passes
from benchmarks.timing import DEVICE, interleave
from lightning_tricks.analysis import count_flops
from lightning_tricks.cli.process import keep_freed_memory
from lightning_tricks.experiments.scored_runs import loader, open_runs, scored_split
from lightning_tricks.layers import ResidualBlock
from lightning_tricks.layers.gating import recorded_decisions
from lightning_tricks.reporting.plots import new_figure
from lightning_tricks.reporting.publish import save_figure
from lightning_tricks.reporting.tables import markdown_table
from lightning_tricks.runs.run import Run

PLAIN = "plain ResNet"
COSTS = ("MFLOPs", "ms, batch 1", "ms, batch 64")


def named_network(run: Run) -> tuple[str, nn.Module]:
    network, rate = run.model.network, run.model.target_rate
    if rate != 1:
        return "rates by block" if isinstance(rate, list) else f"rate {rate}", network
    blocks = (ResidualBlock(b.branch, b.projection, post=b.post) for b in network.blocks)
    network.blocks = nn.Sequential(*blocks).eval()
    return PLAIN, network


@torch.no_grad()
def score(network: nn.Module, images: Tensor, labels: Tensor) -> dict[str, float]:
    fixed, gated = count_flops(network, images[0])
    predicted, opened = [], torch.zeros_like(gated)
    for batch in images.split(500):
        with recorded_decisions(network) as decisions:
            predicted.append(network(batch).argmax(1).cpu())
        opened += opened.new_tensor([float(decision.sum()) for decision in decisions])
    rates = opened / len(images)
    return {
        "accuracy %": 100 * float((torch.cat(predicted) == labels).float().mean()),
        "executed": float(rates.mean()) if len(rates) else 1.0,
        "MFLOPs": (fixed + float((rates * gated).sum())) / 1e6,
    }


def main(folders: Sequence[str]) -> None:
    keep_freed_memory()
    runs = open_runs([Path(folder) for folder in folders])
    precision = runs[0].precision
    networks = dict(map(named_network, runs))
    images, labels = map(torch.cat, zip(*loader(runs[0], scored_split(runs[0].data)), strict=True))
    images = images.to(DEVICE, memory_format=torch.channels_last)
    with runs[0].autocast():
        results = {name: score(network, images, labels) for name, network in networks.items()}

    shuffled = images[torch.randperm(len(images), generator=torch.Generator().manual_seed(0))]
    for size, count in (1, 128), (64, 1024):
        batches, mixed = shuffled[:count].split(size), precision == "bf16-mixed"
        rivals = {name: passes(network, batches, mixed) for name, network in networks.items()}
        for name, seconds in interleave(rivals, 5).items():
            results[name][f"ms, batch {size}"] = 1e3 * seconds / len(batches)

    rows = [[name, *(f"{value:.2f}" for value in row.values())] for name, row in results.items()]
    print(markdown_table([["network", "accuracy %", "executed", *COSTS], *rows]))
    figure, axes = new_figure(len(COSTS))
    for ax, cost in zip(axes, COSTS, strict=True):
        for name, row in results.items():
            ax.plot(row[cost], row["accuracy %"], "ks" if name == PLAIN else "o", label=name)
        ax.set(xlabel=cost, ylabel="accuracy %", xlim=(0, 1.05 * ax.get_xlim()[1]))
        ax.grid(alpha=0.25)
    axes[0].legend(frameon=False)
    save_figure(figure, Path("adanet_trade_off.png"))


if __name__ == "__main__":
    main(sys.argv[1:])
