"""Probes and loss geometry of finished classification runs."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice, repeat
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_tricks.analysis.blocks import find_blocks
from lightning_tricks.analysis.geometry import Shape, WeightPath, sharpness
from lightning_tricks.analysis.probing import linear_probe
from lightning_tricks.core.progress import progress
from lightning_tricks.experiments.scored_runs import loader, scored_split
from lightning_tricks.optim import WarmupDecay
from lightning_tricks.optim.groups import decay_groups
from lightning_tricks.runs.run import Run

Batch = tuple[Tensor, Tensor]


def _on_device(run: Run, split: str) -> Iterator[Batch]:
    return (
        (images.to(run.model.device), labels.to(run.model.device))
        for images, labels in loader(run, split)
    )


def _some(run: Run, split: str, images: int) -> list[Batch]:
    torch.manual_seed(0)
    return list(islice(_on_device(run, split), -(-images // run.data.batch_size)))


def probe_run(run: Run, layers: Sequence[str] | None) -> dict[str, float]:
    """Return a linear classifier's accuracy on each of some layers; by default on each block."""
    run.require("probe", model=["prepared", "network"], data=["train_dataloader"])
    torch.manual_seed(0)
    model: Any = run.model
    network = model.network
    loaders = (loader(run, split) for split in ("train", scored_split(run.data)))
    with run.autocast():
        batches = [
            ((model.prepared(x.to(run.model.device)), y) for x, y in part) for part in loaders
        ]
        return linear_probe(network, layers or find_blocks(network), *batches)  # type: ignore[arg-type]


def run_sharpness(run: Run, images: int) -> float:
    run.require("geometry", model=["log_probabilities"], data=["batch_size"])
    return sharpness(run.model, F.cross_entropy, _some(run, "train", images))


def connect(
    first: Run, second: Run, shape: Shape, steps: int, points: int, images: int
) -> list[dict[str, Any]]:
    """Score points of a path, whose bend is trained with the first run's optimizer."""
    ends = [run.checkpoint.weights for run in (first, second)]
    if len({tuple((name, value.shape) for name, value in end.items()) for end in ends}) > 1:
        raise ValueError(f"{first.folder} and {second.folder} hold different networks.")
    first.require("geometry", model=["make_optimizer"])
    path = WeightPath(first.model, ends[0], ends[1], shape)
    train, scored = _some(first, "train", images), _some(first, scored_split(first.data), 10**9)
    if shape != "line":
        bends = {p: path.bend[name] for name, p in first.model.named_parameters()}
        groups = [
            g | {"params": [bends[p] for p in g["params"]]} for g in decay_groups(first.model)
        ]
        optimizer = first.model.make_optimizer(groups)  # type: ignore[operator]
        schedule = WarmupDecay(optimizer, total_steps=steps)
        batches = islice(chain.from_iterable(_on_device(first, s) for s in repeat("train")), steps)
        for _ in progress(
            path.train(F.cross_entropy, batches, optimizer), f"Training the {shape}", steps
        ):
            schedule.step()
    rows = []
    for t in progress(torch.linspace(0, 1, points).tolist(), f"Scoring the {shape}"):
        with first.autocast():
            logits = path.outputs(t, train, train + scored)
        labels, count = torch.cat([y for _, y in train + scored]), sum(len(y) for _, y in train)
        loss = F.cross_entropy(logits[:count], labels[:count])
        accuracy = (logits.argmax(1) == labels)[count:].float().mean()
        rows.append({"t": t, "train_loss": float(loss), "accuracy": float(accuracy)})
    return rows
