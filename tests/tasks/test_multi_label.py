import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_tricks import Run, compare
from lightning_tricks.cli import main
from lightning_tricks.tasks import Classifier, MultiLabelClassifier
from lightning_tricks.tasks.multi_label import multi_label_scores
from tests.helpers import make_trainer

COLOURS = "blue", "green", "red"


def test_scores_equal_scikit_learns():
    truth = torch.rand(60, 5) < 0.3
    truth[:, 4] = False
    # Large logits, with ties, which a sigmoid would not tell apart.
    logits = (torch.randn(60, 5) + truth).mul(4).round() * 10
    scores = multi_label_scores(logits, truth.float())
    present = truth[:, :4].numpy()
    expected = {
        "map": metrics.average_precision_score(present, logits[:, :4].numpy()),
        "f1": metrics.f1_score(present, logits[:, :4].numpy() > 0, average="macro"),
        "micro_f1": metrics.f1_score(truth.numpy(), logits.numpy() > 0, average="micro"),
        "accuracy": metrics.accuracy_score(truth.numpy(), logits.numpy() > 0),
    }
    assert {name: float(scores[name]) for name in expected} == pytest.approx(expected, abs=1e-6)


def test_a_plain_classifier_refuses_several_labels():
    loader = DataLoader(TensorDataset(torch.randn(3, 4), torch.ones(3, 3)), 3)
    with pytest.raises(ValueError, match="use MultiLabelClassifier"):
        make_trainer().validate(Classifier(nn.Linear(4, 3)), loader)


def write_colours():
    """Write images that are bright in each of the channels that their labels name."""
    Path("set").mkdir()
    rng = np.random.default_rng(0)
    truth = {}
    for number in range(96):
        marks = rng.random(3) < 0.5
        pixels = rng.integers(0, 80, (4, 4, 3)) + 170 * marks[::-1]
        Image.fromarray(pixels.astype(np.uint8)).save(f"set/i{number}.png")
        truth[f"i{number}.png"] = "|".join(np.array(COLOURS)[marks])
    lines = [f"{name},{labels}\n" for name, labels in truth.items()]
    Path("set/labels.csv").write_text("".join(["file,labels\n", *lines]))
    return truth


@pytest.mark.filterwarnings("ignore:In .*:UserWarning")
def test_several_labels_go_from_a_plain_recipe_to_predict_compare_and_export():
    truth = write_colours()
    arguments = {
        "network": {"class_path": "lightning_tricks.networks.MLP", "init_args": {"widths": [16]}},
        "optimizer": {"class_path": "torch.optim.AdamW", "init_args": {"lr": 0.03}},
        "class_weights": "balanced",
        "mixup": 0.1,
    }
    config = {
        "seed_everything": 0,
        "model": {"class_path": "lightning_tricks.tasks.Classifier", "init_args": arguments},
        "trainer": {"max_epochs": 6, "enable_progress_bar": False, "accelerator": "cpu"},
    }
    Path("tiny.yaml").write_text(json.dumps(config))
    flags = "--data.root set --data.batch_size 16 --data.val_fraction 0.3 -c tricks/snapshots"
    main(f"fit -c tiny.yaml {flags}".split())
    (folder,) = Path("runs").glob("*/version_0")
    run = Run.open(folder)
    assert type(run.model) is MultiLabelClassifier

    main(["predict", "--ckpt_path", str(folder), "--input", "set"])
    with Path("predictions.csv").open() as file:
        answers = list(csv.DictReader(file))
    assert list(answers[0]) == ["file", "predicted_classes", *COLOURS]
    assert {Path(row["file"]).name: row["predicted_classes"] for row in answers} == truth

    table = compare(run, metric="val/loss")
    assert list(table.rows) == ["raw", "SnapshotEnsemble"]
    for name, row in table.rows.items():
        with run.using(name), torch.no_grad():
            pairs = [(run.model.eval()(x), y) for x, y in run.data.val_dataloader()]
        logits, targets = map(torch.cat, zip(*pairs, strict=True))
        expected = metrics.log_loss(targets.flatten(), logits.double().sigmoid().flatten())
        assert row["val/loss"] == pytest.approx(expected, rel=0.05, abs=1e-4)

    metadata = run.model.exported(run.data).metadata
    assert (metadata["multi_label"], metadata["classes"]) == (True, list(COLOURS))
