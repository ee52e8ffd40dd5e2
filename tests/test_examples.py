"""The example projects, checked against plain PyTorch and scikit-learn."""

import sys
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import seed_everything
from safetensors.torch import load_file
from sklearn.metrics import jaccard_score, mean_absolute_error, mean_squared_error, r2_score
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from examples.segmentation import train as segmentation
from examples.segmentation.project import UNet, shapes
from examples.tabular import train as tabular
from examples.tabular.project import Diabetes, Regressor
from lightning_tricks import cli
from lightning_tricks.callbacks import EMA, SWAG, SideBySide
from tests.helpers import REPOSITORY


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["tabular", "language_model", "segmentation"])
def test_a_project_knows_nothing_of_the_library(name):
    assert "lightning_tricks" not in (REPOSITORY / "examples" / name / "project.py").read_text()


def test_tabular():
    result = tabular.main()
    run = result.run
    rows = result.table.rows
    features, target = Diabetes().val_set.tensors

    for name, row in rows.items():
        with run.using(name), torch.no_grad():
            prediction = run.model(features)
        expected = {
            "val_loss": mean_squared_error(target, prediction),
            "val_mae": mean_absolute_error(target, prediction),
            "val_r2": r2_score(target, prediction),
        }
        assert row == pytest.approx(expected, abs=1e-5), name
    lowest = min(row["val_loss"] for row in rows.values())
    assert mean_squared_error(target, result.prediction) == pytest.approx(lowest, abs=1e-5)

    assert result.trainer.current_epoch < result.trainer.max_epochs
    assert run.served == "SWAG(start=plateau)"
    for name in ["raw", "EMA(decay=0.8, start=plateau)", "SWAG(start=plateau)"]:
        logged = result.trainer.callback_metrics[f"val_r2/{name}"].item()
        assert logged == pytest.approx(rows[name]["val_r2"], abs=1e-5)

    # The mean of 20 draws lies within a few standard errors of the Gaussian's centre.
    with torch.no_grad():
        centre = run.model(features)
    assert (result.spread > 0).all()
    assert ((result.mean - centre).abs() / result.spread).mean() < 3 / 20**0.5
    assert Path(result.trainer.log_dir, "figures/learning_curves.png").is_file()


def test_side_by_side_leaves_the_tabular_weights_alone():
    models = []
    for extra in [[], [SideBySide()]]:
        seed_everything(0)
        model = Regressor()
        tabular.fit(model, Diabetes(), [EMA(0.8), SWAG(start="plateau", rank=5), *extra])
        models.append(model)
    assert_same_weights(*models)


def test_the_commands_deploy_a_tabular_row(monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    rows = tabular.main().table.rows
    features, target = Diabetes().val_set.tensors

    def command(name, use, output):
        flags = ["--ckpt_path", "runs/tabular/version_0", "--trust", "examples"]
        arguments = ["lightning-tricks", name, *flags, "--use", use, "--output", output]
        monkeypatch.setattr(sys, "argv", arguments)
        cli.main()

    command("predict", "SWA(start=0.5, every=1)", "answers.csv")
    error = mean_squared_error(target, np.loadtxt("answers.csv", skiprows=1))
    assert error == pytest.approx(rows["SWA(start=0.5, every=1)"]["val_loss"], abs=1e-5)

    command("export", "swag", "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    (prediction,) = session.run(None, {session.get_inputs()[0].name: features.numpy()})
    error = mean_squared_error(target, prediction)
    assert error == pytest.approx(rows["SWAG(start=plateau)"]["val_loss"], abs=1e-5)


def test_language_model():
    pytest.importorskip("peft")
    from examples.language_model import train

    result = train.main()
    first, second = result.runs
    rows = result.table.rows
    tokens = torch.cat([batch["input_ids"] for batch in result.val_loader])

    @torch.no_grad()
    def loss(model):
        logits = model(tokens).logits
        return cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()).item()

    for run, version in [(first, "version_0"), (second, "version_1")]:
        for name in ["raw", "SWA(start=0.5)", "EMA(decay=0.9)"]:
            (label,) = [label for label in rows if version in label and label.endswith(name)]
            with run.using(name):
                assert loss(run.model) == pytest.approx(rows[label]["val_loss"], abs=1e-5)
    assert loss(first.model) < loss(result.network.eval()) / 2

    soup = deepcopy(first.model)
    others = second.model.state_dict()
    soup.load_state_dict(
        {name: (own + others[name]) / 2 for name, own in soup.state_dict().items()}
    )
    assert loss(soup) == pytest.approx(rows["uniform soup"]["val_loss"], abs=1e-5)

    with torch.no_grad():
        mixed = sum(run.model(tokens).logits.softmax(-1) for run in result.runs) / 2
    expected = cross_entropy(mixed[:, :-1].flatten(0, 1).log(), tokens[:, 1:].flatten()).item()
    assert rows["ensemble of the runs"]["val_loss"] == pytest.approx(expected, abs=1e-5)

    # Only the adapters move, and only they are stored in the averages.
    start = dict(result.network.named_parameters(prefix="network"))
    end = dict(first.model.named_parameters())
    moved = {name for name in start if not torch.equal(start[name], end[name])}
    assert moved == {name for name in start if "lora_" in name}
    (checkpoint,) = Path("runs/language_model/version_0/checkpoints").iterdir()
    states = torch.load(checkpoint, weights_only=True)["callbacks"]
    for name in ["SWA(start=0.5)", "EMA(decay=0.9)"]:
        assert set(states[name]["average"]) == moved
    assert Path("runs/language_model/version_0/figures/signal_propagation.png").is_file()


def test_segmentation():
    result = segmentation.main()
    images, masks = shapes(64, seed=1).dataset.tensors

    def iou(marked):
        return jaccard_score(masks.flatten(), marked.flatten())

    members = []
    for path in result.members:
        network = UNet().eval()
        network.load_state_dict({k.removeprefix("net."): v for k, v in load_file(path).items()})
        members.append(network(images).detach())
    logits = torch.stack(members)
    assert len(logits) == 3
    torch.testing.assert_close(result.ensemble_probabilities, logits.sigmoid().mean(0)[:16])

    # The last member is the end of the run, and compare averages the members' logits.
    for name, output in [("raw", logits[-1]), ("SnapshotEnsemble", logits.mean(0))]:
        loss = binary_cross_entropy_with_logits(output, masks).item()
        expected = {"val_iou": iou(output > 0), "val_loss": loss}
        assert result.table.rows[name] == pytest.approx(expected, abs=1e-4)

    probabilities = result.swag_probabilities
    assert result.logits.shape == (8, *masks.shape)
    assert 0 <= probabilities.min() <= probabilities.max() <= 1
    assert iou(probabilities > 0.5) > 0.7
    # Each call draws its own networks, so the two agree only on average.
    assert (probabilities - result.logits.sigmoid().mean(0)).abs().mean() < 0.02

    assert result.resumed.ckpt_path is not None
    assert_same_weights(result.whole.lightning_module, result.resumed.lightning_module)
