"""Commands and functions at a size and at ten times it: `python -m benchmarks commands`."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from lightning_tricks.reporting.tables import markdown_table

INDEX = "from lightning_tricks.data import DetectionData; DetectionData('coco').splits"
CHECKPOINT = "runs/nf_resnet-small/version_0/checkpoints/last.ckpt"
FIT = "fit -c nf_resnet/small -c tricks/batch_norm --trainer.max_steps 2 --model.flip_average false"


def measure(*args: str) -> str:
    """Return the seconds and the peak memory of a Python process."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *args], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    errors = process.stderr.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(errors.decode())
    return f"{time.perf_counter() - start:.1f} s, {usage.ru_maxrss / 1e6:.1f} GB"


def command(text: str) -> str:
    return measure("-m", "lightning_tricks", *text.split())


def write_images(folder: Path, count: int, classes: int) -> None:
    rng = np.random.default_rng(0)
    for index in range(count):
        path = folder / str(index % classes) / f"{index:012d}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        if index < 1000:
            Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).save(path)
        else:
            path.hardlink_to(path.with_name(f"{index % 1000:012d}.jpg"))


def write_coco(folder: Path, images: int) -> None:
    """Write as many boxes for an image, and as long outlines, as COCO train has."""
    write_images(folder, images, 1)
    listed = [
        {"id": i, "file_name": f"{i:012d}.jpg", "width": 32, "height": 32} for i in range(images)
    ]
    categories = [{"id": i, "name": str(i)} for i in range(80)]
    outline = json.dumps([[123.45] * 56])
    with (folder / "instances.json").open("w") as file:
        file.write(
            json.dumps({"images": listed, "categories": categories})[:-1] + ', "annotations": ['
        )
        for i in range(images * 860 // 118):
            box = {
                "id": i,
                "image_id": i % images,
                "category_id": i % 80,
                "bbox": [1.5, 2.5, 9.5, 9.5],
            }
            rest = f'"area": 50.5, "iscrowd": 0, "segmentation": {outline}'
            file.write("," * (i > 0) + f"{json.dumps(box)[:-1]}, {rest}}}")
        file.write("]}")


def at_size(count: int) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write_images(Path("photos"), count, 10)
        write_coco(Path("coco"), count * 118 // 50)
        run = Path(CHECKPOINT).parents[1]
        results = {
            "scan, decode, 2 steps, validate, figures, checkpoints": command(
                f"{FIT} --data.root photos"
            ),
            "the same with SWA, which recomputes BatchNorm": command(
                f"{FIT} -c tricks/swa --trainer.callbacks.start 0 --data.root photos"
            ),
            "validate": command(f"validate --ckpt_path {CHECKPOINT}"),
            "compare": command(f"compare {run}"),
            "probe": command(f"probe {run}"),
            "predict, one image": command(
                f"predict --ckpt_path {CHECKPOINT} --input photos/0/{0:012d}.jpg"
            ),
            "predict, all": command(f"predict --ckpt_path {CHECKPOINT} --input photos"),
            "export to ONNX": command(f"export --ckpt_path {CHECKPOINT} --output a.onnx"),
            "predict from it, one image": command(
                f"predict --ckpt_path a.onnx --input photos/0/{0:012d}.jpg"
            ),
            "predict from it, all": command("predict --ckpt_path a.onnx --input photos"),
            "index COCO JSON, 2.36 times as many images": measure("-c", INDEX),
        }
        os.chdir(Path(scratch).parent)
    return results


def main() -> None:
    rows = [
        [text, command(text).split(",")[0]] for text in ("--help", "ablate --help", "fit --help")
    ]
    print(markdown_table([["command", "time"], *rows]), end="\n\n")
    small, large = at_size(5000), at_size(50_000)
    rows = [[name, small[name], large[name]] for name in small]
    print(markdown_table([["with start-up", "5,000 images", "50,000 images"], *rows]), end="\n\n")
