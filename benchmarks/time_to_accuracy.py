"""A recipe beside airbench on CIFAR-10: `python -m benchmarks.time_to_accuracy`.

The peer is `airbench94_muon.py` from a checkout of github.com/KellerJordan/cifar10-airbench, run on
the CPU in the fastest precision and without compilation. Its time is training alone, on all
training images. Ours is the whole `fit` command. Both are scored with flip averaging.
"""

import json
import runpy
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from contextlib import ExitStack, chdir, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.timing import tune_process
from lightning_tricks.core.hardware import autocast, fastest_dtype
from lightning_tricks.data import ImageData
from lightning_tricks.reporting.tables import markdown_table

CPU = torch.device("cpu")
PEERS_STEPS = 200
WITH_FLIPS = 1


class _Enough(Exception):
    pass


class _Event:
    """Stands in for `torch.cuda.Event`, by which the peer times itself."""

    def __init__(self, **_: Any) -> None:
        self.moment = 0.0

    def record(self) -> None:
        self.moment = time.perf_counter()

    def elapsed_time(self, later: "_Event") -> float:
        return 1e3 * (later.moment - self.moment)


def _write_peers_data(root: Path) -> None:
    data = ImageData(root, val_fraction=0)
    Path("cifar10").mkdir()
    for split in "train", "test":
        dataset = data.dataset(split)
        content = {"images": dataset.images.permute(0, 2, 3, 1), "labels": dataset.labels}
        torch.save(content | {"classes": data.class_names}, f"cifar10/{split}.pt")


def _on_the_cpu() -> ExitStack:
    load = torch.load
    dtype = fastest_dtype(CPU)
    patches = ExitStack()
    for owner, name, stand_in in [
        (torch, "compile", lambda function: function),
        (torch, "load", lambda path, **_: load(path)),
        (torch.Tensor, "half", torch.Tensor.float),
        (torch.Tensor, "bfloat16", lambda tensor: tensor.to(dtype, copy=True)),
        (torch.cuda, "Event", _Event),
        (torch.cuda, "synchronize", lambda: None),
    ]:
        patches.enter_context(patch.object(owner, name, stand_in))
    return patches


def _mixed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    with autocast(CPU, fastest_dtype(CPU)):
        return forward(*args, **kwargs).float()


def airbench(checkout: Path, root: Path, steps: int | None) -> tuple[float, str]:
    """Return its seconds and its accuracy. With `steps`, the seconds are scaled up from those."""
    tune_process()
    _write_peers_data(root)
    with _on_the_cpu():
        peer = runpy.run_path(str(checkout / "airbench94_muon.py"))["main"].__globals__
        model = peer["CifarNet"]().to(memory_format=torch.channels_last)
        model.forward = partial(_mixed, model.forward)
        if steps:
            return PEERS_STEPS * _seconds_of_a_step(peer, model, steps), "not run in full"
        seconds = []
        peer["print_training_details"] = lambda own, **_: seconds.append(own["time_seconds"])
        peer["main"](0, model)
        test = peer["CifarLoader"]("cifar10", train=False)
        # The last entry includes its own evaluation.
        return seconds[-2], f"{peer['evaluate'](model, test, WITH_FLIPS):.2%}"


def _seconds_of_a_step(peer: dict[str, Any], model: torch.nn.Module, steps: int) -> float:
    starts = []

    def note(*_: Any) -> None:
        starts.append(time.perf_counter())
        # The first step warms up.
        if len(starts) == steps + 2:
            raise _Enough

    with model.register_forward_pre_hook(note), suppress(_Enough):
        peer["main"](0, model)
    return (starts[-1] - starts[1]) / steps


def ours(config: str, root: Path, flags: list[str]) -> tuple[float, str]:
    command = [sys.executable, "-m", "lightning_tricks"]
    fit = ["fit", f"--config={config}", f"--data.root={root}", "--trainer.accelerator=cpu", *flags]
    start = time.perf_counter()
    subprocess.run([*command, *fit], check=True)
    seconds = time.perf_counter() - start
    (last,) = Path().glob("runs/*/version_0/checkpoints/last.ckpt")
    subprocess.run([*command, "test", f"--ckpt_path={last}"], check=True)
    summaries = [json.loads(file.read_bytes()) for file in Path().glob("runs/**/summary.json")]
    (accuracy,) = [each["test/accuracy"] for each in summaries if "test/accuracy" in each]
    return seconds, f"{accuracy:.2%}"


def main() -> None:
    parser = ArgumentParser(description=__doc__, epilog="Other flags go to our `fit`.")
    parser.add_argument("airbench", type=Path, help="the peer's checkout")
    parser.add_argument("cifar", type=Path, help="a folder with train/ and test/ class folders")
    parser.add_argument("--recipe", default="nf_resnet/small")
    parser.add_argument("--peer_steps", type=int, help="time only so many of its 200 steps, to 23")
    options, flags = parser.parse_known_args()
    checkout = options.airbench.resolve()
    root = options.cifar.resolve()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        results = {
            options.recipe: ours(options.recipe, root, flags),
            "airbench": airbench(checkout, root, options.peer_steps),
        }
    own_seconds = results[options.recipe][0]
    rows = [
        [name, f"{seconds:.0f}", f"{seconds / own_seconds:.2f}x", accuracy]
        for name, (seconds, accuracy) in results.items()
    ]
    print(markdown_table([["CIFAR-10", "seconds", "ratio", "test accuracy"], *rows]))


if __name__ == "__main__":
    main()
