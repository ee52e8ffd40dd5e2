import json
import shutil
from pathlib import Path

import pytest
import torch

from lightning_tricks import Run
from lightning_tricks.cli import main
from lightning_tricks.tasks import Classifier
from tests.fixtures import FOLDERS, some_logits
from tests.tasks.detectors import write_dataset


@pytest.mark.parametrize("name", ["classifier", "adanet", "gan", "detector"])
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_an_old_checkpoint_scores_as_it_did_and_resumes(folder, name):
    write_dataset()
    path = shutil.copytree(folder, Path("old")) / f"{name}.ckpt"
    main(["validate", f"--ckpt_path={path}"])
    summary = json.loads(next(Path("runs").rglob("summary.json")).read_text())
    expected = json.loads((folder / "scores.json").read_text())[name]
    assert {key: summary[key] for key in expected} == pytest.approx(expected, rel=0.02, abs=0.01)
    if name == "detector":
        assert some_logits(path) == pytest.approx(
            json.loads((folder / "scores.json").read_text())["logits"], abs=1e-4
        )
    if name == "classifier":
        main(["compare", str(path), "--swag_samples=2"])
        assert len(json.loads(Path("old/compare.json").read_text())["rows"]) == 7
    main(["export", f"--ckpt_path={path}", "--output=slim.ckpt"])
    stored = torch.load(path)["state_dict"]
    for key, parameter in Run.open("slim.ckpt").model.named_parameters():
        assert parameter.equal(stored[key])
    main(
        ["fit", f"--ckpt_path={path}", "--trainer.max_epochs=4", "--trainer.default_root_dir=more"]
    )
    assert torch.load(next(Path("more").rglob("last.ckpt")))["epoch"] == 3


def test_our_callbacks_states_carry_a_version_and_a_newer_format_is_refused():
    checkpoint = torch.load(FOLDERS[-1] / "classifier.ckpt")
    states = [state for key, state in checkpoint["callbacks"].items() if "Checkpoint{" not in key]
    assert len(states) >= 6
    assert all(state["version"] == len(FOLDERS) for state in states)
    torch.save(checkpoint | {"lightning_tricks_format": len(FOLDERS) + 1}, "new.ckpt")
    with pytest.raises(ValueError, match="newer lightning_tricks"):
        Classifier.load_from_checkpoint("new.ckpt")
