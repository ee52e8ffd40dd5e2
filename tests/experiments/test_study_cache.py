"""A study's runs are kept, are never stale, and survive what kills a process."""

import importlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader

import lightning_tricks
from lightning_tricks.callbacks import EMA, SWA, FastGeometricEnsemble
from lightning_tricks.experiments.engine import in_script, jumping, pools
from lightning_tricks.experiments.engine.digests import digest
from lightning_tricks.experiments.engine.record import Record
from tests.experiments.projects import SEEN, Regressor, fit, train
from tests.helpers import REPOSITORY


def ablate(train, variants=None, **options):
    variants = variants or {"other": {"x": 1}}
    return lightning_tricks.ablate(train, variants, **{"seeds": 2, "verbose": False} | options)


def values(study):
    return [row["values"] for row in (study.base, *study.variants)]


def test_runs_are_reused_as_seeds_and_variants_are_added():
    first = ablate(train, {"ema": EMA(0.5), "slow": {"lr": 0.01}})
    again = ablate(train, {"ema": EMA(0.5), "renamed": {"lr": 0.01}})
    assert (first.trainings, again.trainings) == (2 + 2, 0)
    assert values(first) == values(again)
    assert "2 (2 cached)" in str(again)
    assert ablate(train, {"swa": SWA(0.5), "slow": {"lr": 0.01}}, seeds=3).trainings == 3 + 1
    assert ablate(train, {"swa": SWA(0.5), "ema": EMA(0.5)}).trainings == 0
    assert ablate(train, {"ema": EMA(0.6)}).trainings == 2


def test_what_a_function_reads_outdates_its_runs_and_what_it_counts_does_not():
    calls = []
    settings = {"offset": 0.0, "runs": 0}
    table = torch.zeros(3)
    Path("data").mkdir()
    Path("data/a.txt").write_text("1")

    def scored(seed, callbacks, x=0):
        calls.append(seed)
        settings["runs"] += 1
        read = sum(float(file.read_text()) for file in Path("data").iterdir())
        Path("log.txt").write_text(str(seed))
        return {"loss": x + settings["offset"] + table.sum() + read + np.random.rand()}

    changes = [
        lambda: None,
        lambda: settings.update(offset=1.0),
        lambda: table[0].add_(1),
        lambda: Path("data/a.txt").write_text("2"),
        lambda: Path("data/b.txt").write_text("1"),
    ]
    means = []
    for change in changes:
        change()
        study = ablate(scored)
        means.append(study.base["mean"])
        assert (study.trainings, ablate(scored).trainings) == (4, 0)
    assert np.diff(means) == pytest.approx([1] * 4)
    assert "data has changed" in str(study)


def test_what_a_loaders_worker_reads_counts_too():
    Path("sample.txt").write_text("1")

    class Files(torch.utils.data.Dataset):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            return float(Path("sample.txt").read_text())

    def scored(seed, callbacks, x=0):
        loader = DataLoader(Files(), num_workers=1, multiprocessing_context="fork")
        return {"loss": next(iter(loader)) + torch.rand(())}

    before = ablate(scored).base["mean"]
    Path("sample.txt").write_text("3")
    assert ablate(scored).base["mean"] == pytest.approx(before + 2)


@pytest.mark.parametrize("place", ["project", "site-packages"])
def test_an_edited_module_outdates_the_runs_even_if_it_was_edited_after_its_import(place):
    Path(place).mkdir()
    sys.path.insert(0, str(Path(place).absolute()))
    name = f"blocks_{place[0]}"
    Path(place, f"{name}.py").write_text("LEVEL = 1")

    def scored(seed, callbacks, x=0):
        return {"loss": importlib.import_module(name).LEVEL + np.random.rand()}

    try:
        before = ablate(scored).base["mean"]
        Path(place, f"{name}.py").write_text("LEVEL = 11")
        assert ablate(scored).trainings == 4
        importlib.reload(sys.modules[name])
        if place == "project":
            assert ablate(scored).base["mean"] == pytest.approx(before + 10)
            assert ablate(scored).trainings == 0
    finally:
        sys.modules.pop(name, None)


def test_a_module_that_was_edited_before_the_first_study_files_no_runs_under_its_new_text():
    Path("early.py").write_text("LEVEL = 1")
    sys.path.insert(0, str(Path.cwd()))
    early = importlib.import_module("early")
    Path("early.py").write_text("LEVEL = 2")
    try:
        ablate(lambda seed, callbacks, x=0: {"loss": early.LEVEL + np.random.rand()})
    finally:
        del sys.modules["early"]
    assert all('"loaded as' in file.read_text() for file in Path("runs").glob("*/inputs/*.json"))
    assert list(Path("runs").glob("*/inputs/*.json"))


def test_a_file_that_is_read_in_c_counts_through_its_folder():
    folder = "tensors"
    Path(folder).mkdir()

    def scored(seed, callbacks, x=0):
        return {"loss": load_file(f"{folder}/a.safetensors")["a"] + torch.rand(())}

    means = []
    for level in 1.0, 3.0:
        save_file({"a": torch.tensor(level)}, f"{folder}/a.safetensors")
        means.append(ablate(scored).base["mean"])
    assert means[1] - means[0] == pytest.approx(2)


def test_a_digest_is_the_same_in_another_process():
    code = (
        "from lightning_tricks.experiments.engine.digests import digest;"
        "print(digest([{'a', 'b', 'c'}, lambda x: x in {'d', 'e', 'f'}]))"
    )
    paths = {"PYTHONPATH": str(REPOSITORY), "PYTHONHASHSEED": "5"}
    other = subprocess.check_output([sys.executable, "-c", code], env=os.environ | paths, text=True)
    scope = {"__name__": "__main__"}
    here = eval("[{'a', 'b', 'c'}, lambda x: x in {'d', 'e', 'f'}]", scope)
    assert other.strip() == digest(here)
    assert digest(lambda x: x + 1) != digest(lambda x: x + 2)


class Crash(pl.Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 5 and os.environ.pop("CRASH", None):
            raise OSError("the power is gone")


@pytest.mark.parametrize("monitor", [None, "val_mse"])
def test_a_long_run_goes_on_from_where_it_was_killed(monitor, monkeypatch):
    def fragile(seed, callbacks):
        saver = pl.callbacks.ModelCheckpoint(monitor=monitor)
        fit(Regressor(dropout=0.2), [*callbacks, Crash(), saver], max_epochs=7)

    monkeypatch.setattr(jumping, "SECONDS_BETWEEN_WAYPOINTS", 0)
    whole = ablate(fragile, {"ema": EMA(0.9, False), "swa": SWA(1)}, folder=None)
    monkeypatch.setenv("CRASH", "yes")
    SEEN["steps"] = 0
    with pytest.raises(OSError, match="power is gone"):
        ablate(fragile, {"ema": EMA(0.9, False), "swa": SWA(1)})
    SEEN["steps"] = 0
    assert values(ablate(fragile, {"ema": EMA(0.9, False), "swa": SWA(1)})) == values(whole)
    assert SEEN["steps"] == 3 * (3 + 7)
    assert not list(Path("runs").rglob("*.pt"))


VARIANTS = {
    "ema": EMA(0.5),
    "wide": {"width": 9},
    "fge": FastGeometricEnsemble(0.6, cycles=1),
}


def kills_its_worker_once(seed, callbacks, **settings):
    if seed == 1 and settings and not Path("killed").exists():
        Path("killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    fit(Regressor(**settings), callbacks, default_root_dir=f"own/{seed}")


@pytest.mark.parametrize("forks", [True, False])
def test_workers_give_the_same_scores_and_one_that_is_killed_is_replaced(forks, monkeypatch):
    alone = ablate(train, VARIANTS, folder=None)
    if not forks:
        monkeypatch.setattr(
            pools, "worker_environment", lambda *_: {"OMP_NUM_THREADS": "1", "A": ""}
        )
    study = ablate(kills_its_worker_once, VARIANTS, workers=2)
    assert values(study) == values(alone)
    assert study.trainings == alone.trainings + 1


def test_an_error_in_a_worker_keeps_its_traceback():
    def buggy(seed, callbacks, x=0):
        return {"loss": 1 / (1 - x)}

    with pytest.raises(ZeroDivisionError) as caught:
        ablate(buggy, workers=2)
    assert "1 / (1 - x)" in str(caught.value.__cause__)


def test_each_worker_gets_its_own_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    given = [pools.worker_environment(slot, 3)["CUDA_VISIBLE_DEVICES"] for slot in range(3)]
    assert given == ["3", "5", "3"]


@pytest.mark.skipif(os.name == "nt", reason="The stand-ins are shell scripts.")
def test_options_reach_sbatch_and_its_refusal_is_shown(monkeypatch):
    commands = {
        "sbatch": 'cp "$1" sent.sh; echo no such partition >&2; exit 1',
        "srun": "",
        "squeue": "",
    }
    Path("bin").mkdir()
    for name, line in commands.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{line}\n")
        Path("bin", name).chmod(0o700)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}")
    with pytest.raises(ValueError, match=r"(?s)sbatch refused the job.*no such partition"):
        ablate(train, {"ema": EMA()}, slurm={"partition": "gpu", "gpus_per_node": 1})
    lines = Path("sent.sh").read_text().splitlines()
    assert {"#SBATCH --partition=gpu", "#SBATCH --gpus-per-node=1"} < set(lines)
    assert not any("--time" in line for line in lines)


def test_a_script_stops_once_its_study_is_gone(monkeypatch):
    monkeypatch.setattr(in_script, "SECONDS_BETWEEN_LOOKS", 0)

    def run():
        reporter = in_script.Reporter(Path(in_script.REPORT), Record())
        return fit(Regressor(), [reporter], max_epochs=1)

    with FileLock(in_script.ALIVE):
        assert run().global_step == 3
    with pytest.raises(SystemExit, match="was killed"):
        run()


def test_a_variants_settings_leave_an_omegaconf_config_as_it_was():
    config = pytest.importorskip("omegaconf").OmegaConf.create({"model": {"lr": 0.05}})

    def configured(seed, callbacks, **settings):
        config.model.update(settings)
        return {"loss": config.model.lr + seed}

    study = ablate(configured, {"slow": {"lr": 0.01}})
    assert values(study) == [pytest.approx([0.05, 1.05]), pytest.approx([0.01, 1.01])]
    assert config.model.lr == 0.05


def test_a_separator_in_the_code_makes_no_disk_its_data(monkeypatch, tmp_path_factory):
    unrelated = tmp_path_factory.mktemp("home") / "other.csv"
    unrelated.write_text("1")
    monkeypatch.setenv("HOME", str(unrelated.parent))
    Path("wordy.py").write_text('MARKS = "//", "~", "../..", "scores.csv"')
    monkeypatch.syspath_prepend(".")
    monkeypatch.setitem(sys.modules, "wordy", None)
    del sys.modules["wordy"]
    importlib.import_module("wordy")
    walked = []
    walk = os.walk
    monkeypatch.setattr(os, "walk", lambda top, **kw: walked.append(str(top)) or walk(top, **kw))
    mark = "~"

    def scored(seed, callbacks, x=0):
        return {"loss": len(mark) + torch.rand(())}

    ablate(scored)
    unrelated.write_text("22")
    assert ablate(scored).trainings == 0
    assert "//" not in walked
