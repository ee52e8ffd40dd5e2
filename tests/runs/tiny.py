"""A run of a second or less through the command."""

import json
from pathlib import Path

import torch

from lightning_tricks.cli import main

RUN = Path("runs/tiny/version_0")
LAST = RUN / "checkpoints/last.ckpt"
MLP = {"class_path": "lightning_tricks.networks.MLP", "init_args": {"widths": [16]}}


def write_config(epochs=2, network=MLP, callbacks=None, **data):
    optimizer = {"class_path": "torch.optim.AdamW", "init_args": {"lr": 0.01}}
    config = {
        "seed_everything": 0,
        "model": {
            "class_path": "lightning_tricks.tasks.Classifier",
            "init_args": {"network": network, "optimizer": optimizer},
        },
        "data": {"class_path": "lightning_tricks.data.ImageData", "init_args": data},
        "trainer": {
            "max_epochs": epochs,
            "accelerator": "cpu",
            "precision": 32,
            "enable_progress_bar": False,
            "enable_model_summary": False,
            "callbacks": callbacks,
        },
    }
    Path("tiny.yaml").write_text(json.dumps(config))


def run(command, *unsplit):
    main([*command.split(), *map(str, unsplit)])


def fit(flags="", *unsplit, **config):
    write_config(**config)
    run(f"fit -c tiny.yaml {flags}", *unsplit)


def summary(folder=RUN):
    return json.loads(Path(folder, "summary.json").read_text())


def validated(flags, *unsplit):
    """Return the scores of a `validate`."""
    run(f"validate --trainer.default_root_dir scored {flags}", *unsplit)
    return summary(max(Path("scored").glob("*/*"), key=lambda path: path.stat().st_mtime_ns))


def raw_weights(path):
    states = torch.load(path)["callbacks"].values()
    return next(state["raw"] for state in states if "raw" in state)


def tampered(change, path="theirs.ckpt", source=LAST):
    checkpoint = torch.load(source)
    change(checkpoint)
    torch.save(checkpoint, path)
    return path


def listed(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())
