"""Studies of scripts that know nothing of this library."""

import json
import shutil
from pathlib import Path

import pytest

from lightning_tricks import ablate
from lightning_tricks.callbacks import EMA
from lightning_tricks.cli import main
from tests.experiments import projects
from tests.helpers import REPOSITORY

SCRIPT = """
import argparse, pathlib
import lightning as L
import projects

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int)
parser.add_argument("--lr", type=float, default=float(pathlib.Path("rate.txt").read_text()))
options = parser.parse_args()
L.seed_everything(options.seed)
projects.fit(projects.Regressor(options.lr), [])
"""


@pytest.fixture(autouse=True)
def project(isolated, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    shutil.copy(projects.__file__, "projects.py")
    Path("train.py").write_text(SCRIPT)
    Path("rate.txt").write_text("0.05")


def study(*flags):
    main(["ablate", "--seeds", "2", "--output", "r.json", *flags])
    return json.loads(Path("r.json").read_text())


def test_a_script_gives_the_scores_of_its_function_and_is_cached_by_what_it_reads():
    flags = "--script", "train.py --seed {seed}", "--variant", "EMA(0.5)", "--variant", "--lr=0.01"
    found = study(*flags)
    variants = {"ema": EMA(0.5), "slow": {"lr": 0.01}}
    expected = ablate(projects.train, variants, seeds=2, folder=None)
    assert [row["values"] for row in found["variants"]] == [r["values"] for r in expected.variants]
    assert found["trainings"] == 4
    assert study(*flags)["trainings"] == 0
    for file in "rate.txt", "projects.py", "train.py":
        before = Path(file).read_text()
        Path(file).write_text(before + "\n")
        with pytest.raises(SystemExit, match="no run started"):
            study(*flags, "--max_time", "0")
        Path(file).write_text(before)
    assert study(*flags)["trainings"] == 0


def test_a_script_that_fails_shows_why():
    with pytest.raises(
        SystemExit, match=r"(?s)failed with status 2.*unrecognized arguments: --bad"
    ):
        study("--script", "train.py --bad", "--variant", "tricks/ema")
