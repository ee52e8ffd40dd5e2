"""One comparison of `make gpu-check`: `python -m benchmarks.goals NAME OUTPUT.json`."""

import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path

from benchmarks import biggan, callback_share, nf_resnet
from benchmarks.goal_report import CALLBACK_SHARE, INFERENCE, TRAINING, Result
from benchmarks.timing import DEVICE, compare_in_processes
from lightning_tricks.storage.files import write_json

# A CPU only shows that everything runs.
IS_TRIAL = DEVICE.type == "cpu"
BATCH = 2 if IS_TRIAL else 32
SIDE = 32 if IS_TRIAL else 224
ROUNDS = 1 if IS_TRIAL else 7


def _against(title: str, rivals: dict, goal: str) -> list[Result]:
    ours, peer = compare_in_processes(title, rivals, ROUNDS).values()
    return [Result(title, list(rivals)[1], ours, peer, goal)]


def training() -> list[Result]:
    rivals = {name: partial(nf_resnet.train, name, BATCH, SIDE) for name in ("ours", "timm tuned")}
    return _against(f"NF-ResNet-50 step, {BATCH} x {SIDE} px", rivals, TRAINING)


def inference() -> list[Result]:
    names = "ours, uncompiled" if IS_TRIAL else "ours", "timm tuned"
    rivals = {name: partial(nf_resnet.infer, name, BATCH, SIDE, None) for name in names}
    return _against(f"NF-ResNet-50 inference, {BATCH} x {SIDE} px", rivals, INFERENCE)


def callbacks() -> list[Result]:
    batch = 2 * BATCH
    steps = 1 if IS_TRIAL else 15
    seconds = callback_share.measure(batch, SIDE, steps, rounds=min(ROUNDS, 3))
    bare = seconds.pop(callback_share.BARE)
    title = f"ResNet-50 step, {batch} x {SIDE} px"
    return [
        Result(f"{title}, {name}", callback_share.BARE, value, bare, CALLBACK_SHARE)
        for name, value in seconds.items()
    ]


def biggan_training(checkout: str) -> list[Result]:
    case = (32, 16, 2, 10) if IS_TRIAL else biggan.CASES[0]
    rivals = {
        "ours": partial(biggan.ours, case),
        "authors' tuned": partial(biggan.authors, checkout, True, case),
    }
    return _against("BigGAN step, {} px, width {}, batch {}".format(*case), rivals, TRAINING)


COMPARISONS = {each.__name__: each for each in (training, inference, callbacks, biggan_training)}

if __name__ == "__main__":
    name, output, *arguments = sys.argv[1:]
    write_json(Path(output), [asdict(result) for result in COMPARISONS[name](*arguments)])
