"""On a real SLURM, where there is one."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from lightning_tricks import ablate
from lightning_tricks.callbacks import EMA
from lightning_tricks.experiments.engine import slurm
from tests.experiments import projects
from tests.helpers import REPOSITORY
from tests.runs import tiny

pytestmark = pytest.mark.skipif(
    not shutil.which("sinfo") or subprocess.run(["sinfo"], capture_output=True).returncode != 0,
    reason="There is no SLURM controller.",
)

PREEMPTED = """
import os, subprocess, time
import lightning

class Once(lightning.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if (trainer.current_epoch, index) == (1, 3) and not os.environ.get("SLURM_RESTART_COUNT"):
            subprocess.run(COMMAND + " $SLURM_JOB_ID", shell=True, check=True)
            time.sleep(60)
"""


def output_of(command):
    return subprocess.run(command, shell=True, capture_output=True, text=True).stdout.strip()


@pytest.mark.parametrize("command", ["scancel --signal=USR1", "scontrol requeue"])
def test_a_requeued_fit_ends_with_the_weights_of_an_uninterrupted_one(command, monkeypatch):
    tiny.fit("--trainer.default_root_dir whole", epochs=3, root="digits")
    Path("preempted.py").write_text(f"COMMAND = {command!r}\n{PREEMPTED}")
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    fit = (
        f"{sys.executable} -m lightning_tricks fit -c tiny.yaml --trainer.callbacks+ preempted.Once"
    )
    job = output_of(f"sbatch --parsable --requeue --open-mode=append --wrap 'srun {fit}'")
    for _ in range(600):
        if not output_of(f"squeue --noheader --jobs {job}"):
            break
        # SLURM holds a requeued job back for two minutes.
        output_of(f"scontrol update jobid={job} starttime=now")
        time.sleep(1)
    assert "Restarts=1" in output_of(f"scontrol show job {job}")
    assert [path.name for path in tiny.RUN.parent.iterdir()] == ["version_0"]
    resumed = torch.load(tiny.LAST)["state_dict"]
    whole = torch.load("whole/tiny/version_0/checkpoints/last.ckpt")["state_dict"]
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert "Restoring states" in Path(f"slurm-{job}.out").read_text()


def cancels_its_job_once(seed, callbacks, **settings):
    if settings and not Path("cancelled").exists():
        Path("cancelled").touch()
        subprocess.run("scancel $SLURM_JOB_ID", shell=True, check=True)
        time.sleep(60)
    projects.train(seed, callbacks, **settings)


def test_a_study_on_slurm_survives_a_cancelled_job(monkeypatch):
    monkeypatch.setattr(slurm, "SECONDS_BETWEEN_QUERIES", 1)
    variants = {"ema": EMA(0.5), "slow": {"lr": 0.01}}
    found = ablate(cancels_its_job_once, variants, seeds=2, slurm={"time": 5})
    expected = ablate(projects.train, variants, seeds=2, folder=None)
    assert [row["values"] for row in found.variants] == [r["values"] for r in expected.variants]
    assert found.trainings == 5
