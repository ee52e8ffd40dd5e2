import csv
import os
import shutil
import signal
from pathlib import Path

import fsspec
import pytest
import torch
import yaml
from lightning.pytorch import Callback

from lightning_tricks import Run
from lightning_tricks.callbacks import SnapshotEnsemble
from tests.callbacks import toys
from tests.helpers import make_trainer, write_images
from tests.runs import tiny
from tests.runs.tiny import LAST, RUN, fit, run, summary
from tests.tasks.detectors import write_dataset

SAVER = "--trainer.callbacks+ ModelCheckpoint --trainer.callbacks."


class Mishap(Callback):
    """Does what the environment says, once."""

    def on_train_batch_start(self, trainer, module, batch, index):
        if trainer.global_step == 15 and os.environ.get("MISHAP") == "nan":
            batch[0][0] = torch.nan
        if trainer.global_step == 3 and os.environ.get("MISHAP") == "term":
            os.kill(os.getpid(), signal.SIGTERM)

    def on_train_end(self, *_):
        if os.environ.pop("MISHAP", None) == "late":
            raise KeyboardInterrupt


MISHAP = f"--trainer.callbacks+ {__name__}.Mishap"


def test_a_resume_without_the_averager_goes_on_from_the_raw_weights():
    fit(epochs=3)
    fit("-c tricks/ema --trainer.callbacks.warmup false")
    folder = RUN.with_name("version_1")
    with pytest.warns(UserWarning, match="no longer among the callbacks"):
        run(f"fit --ckpt_path {folder} --trainer.callbacks [] --trainer.max_epochs 3")
    torch.testing.assert_close(
        Run.open(folder).checkpoint.weights, Run.open(RUN).checkpoint.weights
    )


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_a_moved_or_copied_run_keeps_its_best(relocate):
    fit("--trainer.limit_train_batches 4", epochs=3)
    best = (RUN / "checkpoints/best.ckpt").read_bytes()
    relocate(RUN, "elsewhere")
    # Inverted pixels make every later epoch worse.
    run("fit --ckpt_path elsewhere --trainer.max_epochs 4 --data.std [-0.3]")
    assert Path("elsewhere/checkpoints/best.ckpt").read_bytes() == best
    assert torch.load("elsewhere/checkpoints/last.ckpt")["epoch"] == 3
    assert not RUN.exists() or torch.load(LAST)["epoch"] == 2


def test_a_resume_finishes_the_summary_and_figures(monkeypatch):
    fit(MISHAP)
    monkeypatch.setenv("MISHAP", "late")
    with pytest.raises(SystemExit):
        fit(MISHAP)
    cut = RUN.with_name("version_1")
    assert not (cut / "summary.json").exists()
    run(f"fit --ckpt_path {cut} --trust tests")
    assert {**summary(cut), "seconds": 0} == {**summary(), "seconds": 0}
    assert sorted(tiny.listed(cut / "figures")) == sorted(tiny.listed(RUN / "figures"))


def test_a_resume_keeps_the_config_true_and_needs_no_starting_weights():
    fit(epochs=1)
    fit("--model.weights", shutil.copy(LAST, "start.ckpt"), epochs=1)
    Path("start.ckpt").unlink()
    config = RUN.with_name("version_1") / "config.yaml"
    expected = yaml.safe_load(config.read_text())
    run(f"fit --ckpt_path {config.parent} --trainer.max_epochs 2")
    expected["trainer"]["max_epochs"] = 2
    assert yaml.safe_load(config.read_text()) == expected


def test_a_run_that_stopped_early_goes_on_only_with_more_patience():
    stopping = (
        "-c tricks/early_stopping --trainer.callbacks.min_delta 0.2 --trainer.callbacks.patience"
    )
    fit(f"{stopping} 1", epochs=9)
    stopped = torch.load(LAST)["epoch"]
    run(f"fit --ckpt_path {RUN}")
    assert torch.load(LAST)["epoch"] == stopped < 6
    with pytest.raises(SystemExit, match="stopped early"):
        run(f"fit --ckpt_path {RUN} --trainer.max_epochs 20")
    run(f"fit --ckpt_path {RUN} {stopping} 3")
    assert stopped + 2 <= torch.load(LAST)["epoch"] < 8


@pytest.mark.parametrize("more", ["", "--trainer.callbacks.save_last true"])
def test_a_weights_only_saver_leaves_a_last_checkpoint_that_resumes(more):
    fit(f"{SAVER}save_weights_only true {more}", epochs=1)
    run(f"fit --ckpt_path {RUN} --trainer.max_epochs 2")
    assert torch.load(LAST)["epoch"] == 1


@pytest.mark.parametrize(
    "again",
    ["", "-c tricks/snapshots --trainer.callbacks.cycles 4 --trainer.callbacks.directory members"],
)
def test_a_branch_leaves_the_first_runs_members_alone(again):
    snapshots = (
        "-c tricks/snapshots --trainer.callbacks.cycles 4 --trainer.callbacks.directory members"
    )
    fit(f"{snapshots} {SAVER}save_top_k -1 --trainer.callbacks.filename {{epoch}}", epochs=4)
    before = {path: path.read_bytes() for path in Path("members").iterdir()}
    run(f"fit --model.mixup 0.5 --ckpt_path {RUN}/checkpoints/epoch=0.ckpt {again}")
    assert {path: path.read_bytes() for path in Path("members").iterdir()} == before
    branch = Run.open(RUN.with_name("version_1"))
    with branch.using("SnapshotEnsemble"):
        assert len(branch.ensemble.members) == 4


@pytest.mark.parametrize("folder", ["snaps (1)", "~/snaps", "a: {b} #é", "os.path"])
def test_a_users_own_run_resumes_whatever_its_paths_hold(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    root = write_images(Path("[photos], 'x': &y"), {"a": 8, "b": 8})
    saver = {
        "class_path": "lightning_tricks.callbacks.SnapshotEnsemble",
        "init_args": {"cycles": 1, "directory": folder},
    }
    fit(epochs=1, callbacks=[saver], root=str(root))
    run(f"fit --ckpt_path {RUN} --trainer.max_epochs 2 --data.batch_size 4 --model.mixup 0.1")
    assert len(list(Path(folder).expanduser().glob("member_*"))) == 2


def test_weights_that_are_not_finite_stop_the_run_and_get_no_score(monkeypatch):
    monkeypatch.setenv("MISHAP", "nan")
    with pytest.raises(SystemExit, match="Training diverged"):
        fit(f"{MISHAP} {SAVER}every_n_train_steps 1 --trainer.callbacks.save_weights_only true")
    for path in RUN.glob("checkpoints/*"):
        assert all(value.isfinite().all() for value in torch.load(path)["state_dict"].values())
    assert not (RUN / "summary.json").exists()

    spoilt = tiny.tampered(
        lambda saved: saved["state_dict"]["network.head.bias"][:1].fill_(torch.inf)
    )
    write_images(Path("photos"), {"a": 1})
    commands = "validate", "predict --input photos", "export --output x.safetensors"
    for command in *(f"{name} --ckpt_path" for name in commands), "compare":
        with pytest.raises(SystemExit, match="not finite"):
            run(command, spoilt)


def test_sigterm_is_a_failure(monkeypatch):
    monkeypatch.setenv("MISHAP", "term")
    with pytest.raises(SystemExit) as stop:
        fit(MISHAP)
    assert stop.value.code == 128 + signal.SIGTERM


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"validate --model.weights {LAST}", r"model\.weights differs"),
        ("validate --seed_everything 1", "seed_everything differs"),
        ("validate -c tricks/swa --trainer.callbacks.serve true", "--use NAME"),
        ("validate --model.network.num_classes 3", "must be 10"),
        ("fit --model.optimizer.lr 0.5", r"model\.optimizer differs"),
        ("export --output x.onnx --truncation 1", "no meaning for a Classifier"),
    ],
)
def test_a_flag_takes_effect_or_is_refused(command, message):
    fit("-c tricks/ema", epochs=1)
    with pytest.raises(SystemExit, match=message):
        run(f"{command} --ckpt_path {RUN}")


def test_no_command_replaces_what_the_user_did_not_name():
    fit(epochs=1)
    write_images(Path("photos"), {"a": 2})
    predict = f"predict --ckpt_path {RUN} --input photos"
    Path("predictions.csv").write_text("mine")
    with pytest.raises(SystemExit, match="did not name it"):
        run(predict)
    assert Path("predictions.csv").read_text() == "mine"
    run(f"{predict} --output predictions.csv")
    run(f"{predict}/a/0.png")
    assert [
        len(Path(name).read_text().split()) for name in ("predictions.csv", "predictions.1.csv")
    ] == [2, 3]
    for command in (
        f"export --output {RUN}/checkpoints/best.ckpt --ckpt_path",
        f"compare --output {RUN}/summary.json",
    ):
        with pytest.raises(SystemExit, match="a file of a run"):
            run(command, RUN)


def test_a_detector_spares_annotations_and_other_darknet_files():
    write_dataset()
    run(
        "fit -c yolov3/digits --data.root set --data.image_size 64 "
        "--model.network.width 0.05 --trainer.max_steps 1"
    )
    folder = "runs/yolov3-digits/version_0"
    Path("set/notes.json").write_text("{}")
    Path("mine.cfg").write_text("mine")
    with pytest.raises(SystemExit, match="part of a dataset"):
        run(f"predict --ckpt_path {folder} --input set/val --output set/notes.json")
    with pytest.raises(SystemExit, match=r"overwrite mine\.cfg"):
        run(f"export --ckpt_path {folder} --output mine.weights")
    assert [path.read_text() for path in Path().glob("mine.*")] == ["mine"]
    with pytest.raises(SystemExit, match=r"anchors.*would overrule"):
        run(f"validate --ckpt_path {folder} --model.network.anchors", [[n, n] for n in range(2, 8)])


@pytest.mark.parametrize("pace", ["2", "null --trainer.val_check_interval 30"])
def test_a_plateau_counts_validations_and_not_epochs(pace):
    # No score beats the first by this threshold, so every later validation halves the rate.
    plateau = "torch.optim.lr_scheduler.ReduceLROnPlateau --model.scheduler.patience 0"
    plateau += " --model.scheduler.factor 0.5 --model.scheduler.threshold 0.999"
    fit(f"--model.scheduler {plateau} --trainer.check_val_every_n_epoch {pace}", epochs=6)
    validations = sum(
        bool(row["val/loss"])
        for row in csv.DictReader((RUN / "metrics.csv").read_text().splitlines())
    )
    rate = torch.load(LAST)["optimizer_states"][0]["param_groups"][0]["lr"]
    assert validations == 3
    # The last validation acts only after the checkpoint.
    assert rate == pytest.approx(0.01 / 2)


@pytest.fixture
def bucket():
    yield "memory://bucket"
    fsspec.filesystem("memory").rm("/bucket", recursive=True)


def test_a_remote_folder_takes_everything_that_a_run_writes(bucket):
    fit(f"-c tricks/snapshots --trainer.callbacks.cycles 2 --trainer.default_root_dir {bucket}")
    folder = f"{bucket}/tiny/version_0"
    run(f"fit --ckpt_path {folder} --trainer.max_epochs 3")
    run(f"compare {folder}")
    run(f"export --ckpt_path {folder} --output {bucket}/x.safetensors")
    memory = fsspec.filesystem("memory")
    written = {path.removeprefix("/bucket/tiny/version_0/") for path in memory.find(bucket)}
    assert written >= {
        *("config.yaml", "summary.json", "compare.json", "figures/learning_curves.png"),
        *("checkpoints/last.ckpt", "checkpoints/best.ckpt", "snapshots/member_002.safetensors"),
        "/bucket/x.safetensors",
    }
    history = csv.DictReader(memory.read_text(f"{folder}/metrics.csv").splitlines())
    assert [row["epoch"] for row in history if row["val/loss"]] == ["0", "1", "2"]
    assert tiny.listed() == ["tiny.yaml"]


def test_so_does_it_for_a_study(bucket):
    tiny.write_config(epochs=1)
    run("ablate -c tiny.yaml --seeds 2 --variant tricks/history --trainer.default_root_dir", bucket)
    names = {path.rpartition("/")[2] for path in fsspec.filesystem("memory").find(bucket)}
    assert {"ablation.json", "ablation.png", "summary.json", "sum_000000001.safetensors"} < names
    assert tiny.listed() == ["tiny.yaml"]


def test_a_plain_trainers_snapshots_follow_its_checkpoints(bucket):
    trainer = make_trainer(
        max_epochs=2,
        callbacks=[SnapshotEnsemble(2)],
        default_root_dir=bucket,
        enable_checkpointing=True,
    )
    trainer.fit(toys.Toy(), toys.loader())
    run = Run.open(bucket, model=toys.Toy())
    with run.using("SnapshotEnsemble"):
        assert len(run.ensemble.members) == 2
    assert tiny.listed() == []


def test_a_run_is_not_validated_on_what_its_starting_weights_trained_on():
    fit(epochs=1)
    with pytest.raises(SystemExit, match="of this run's validation images"):
        fit(f"--model.weights {LAST} --data.split_seed 4")
