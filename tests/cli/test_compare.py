import json
import shutil
from pathlib import Path

import pytest
import torch

from lightning_tricks.cli import main
from lightning_tricks.data import ImageData
from lightning_tricks.networks import Ensemble
from lightning_tricks.tasks import Classifier
from tests.helpers import write_images

BASE = """
model:
  class_path: lightning_tricks.tasks.Classifier
  init_args:
    network:
      class_path: lightning_tricks.networks.ResNet
      init_args: {depth: [1], widths: [16], stem: small, stem_width: 8, branch: basic}
    optimizer: {class_path: torch.optim.SGD, init_args: {lr: 0.3, momentum: 0.9}}
data: {class_path: lightning_tricks.data.ImageData, init_args: {batch_size: 256}}
trainer: {max_epochs: 8, accelerator: cpu, precision: 32, enable_progress_bar: false}
"""


def fit(flags=""):
    Path("base.yaml").write_text(BASE)
    main(f"fit -c base.yaml {flags}".split())
    return max(Path("runs/base").iterdir())


def compare(*args):
    main(["compare", *map(str, args), "--swag_samples", "3"])
    report = json.loads(Path(args[0], "compare.json").read_text())
    return report["split"], {row["name"]: row for row in report["rows"]}


def val_loss(run):
    return json.loads((run / "summary.json").read_text())["val/loss"]


def test_each_row_scores_what_a_run_of_that_trick_alone_reports():
    raw = val_loss(fit("-c tricks/snapshots"))
    swa = val_loss(fit("-c tricks/snapshots -c tricks/swa"))
    run = fit("-c tricks/snapshots -c tricks/swag -c tricks/swa -c tricks/ema")
    ema = val_loss(run)
    run = shutil.move(run, "moved")
    split, rows = compare(run)

    network = Classifier.load_from_checkpoint("moved/checkpoints/last.ckpt").network
    ((images, labels),) = ImageData(batch_size=256).val_dataloader()
    mixed = Ensemble.from_files(network, "moved/snapshots")(images)
    assert split == "val"
    assert rows["raw"]["nll"] == pytest.approx(raw, abs=1e-5)
    assert rows["EMA(decay=0.999)"]["nll"] == pytest.approx(ema, abs=1e-5)
    # Its statistics are recomputed from another shuffle.
    assert rows["SWA(start=0.75)"]["nll"] == pytest.approx(swa, rel=0.005)
    assert rows["SnapshotEnsemble"]["nll"] == pytest.approx(
        torch.nn.functional.nll_loss(mixed, labels).item(), abs=1e-5
    )
    assert rows["SnapshotEnsemble"]["accuracy_by_size"][0] == pytest.approx(rows["raw"]["accuracy"])
    assert [row["networks"] for row in rows.values()] == [1, 5, 5, 1, 3, 1, 1]
    assert all(row["nll_low"] <= row["nll_difference"] <= row["nll_high"] for row in rows.values())
    assert all(
        Path(f"moved/figures/{name}.png").exists() for name in ("reliability", "ensemble_size")
    )


def test_several_runs_are_scored_on_the_same_test_images(tmp_path):
    write_images(tmp_path / "photos", {"train/a": 9, "train/b": 9, "test/a": 4, "test/b": 4})
    runs = [
        fit(f"--data.root photos --seed_everything {seed} --trainer.max_epochs 1")
        for seed in (1, 2)
    ]
    split, rows = compare(*runs)
    assert (split, list(rows)) == (
        "test",
        ["version_0: raw", "version_1: raw", "ensemble of the runs"],
    )
    first, second, ensemble = (row["nll"] for row in rows.values())
    assert ensemble < (first + second) / 2


def test_runs_with_different_validation_images_are_refused():
    runs = [fit(f"--data.split_seed {seed} --trainer.max_epochs 1") for seed in (1, 2)]
    with pytest.raises(SystemExit, match="differ in their val images"):
        compare(*runs)
