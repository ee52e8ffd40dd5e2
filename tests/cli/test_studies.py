import json
import shutil
from pathlib import Path

import pytest
import yaml
from PIL import Image

from lightning_tricks.cli import main
from lightning_tricks.data import batches
from tests.cli.own_project import Bowl
from tests.experiments.projects import SEEN, Resumed
from tests.helpers import write_images

QUICK = "--trainer.accelerator cpu --trainer.precision 32"
BOWL = f"--model tests.cli.own_project.Bowl --trainer.max_epochs 3 {QUICK}"
OWN = f"--model tests.experiments.projects.Resumed --trainer.max_epochs 4 {QUICK}"
TINY = f"-c nf_resnet/digits --model.network.depth [1,1] {QUICK}"


@pytest.fixture(autouse=True)
def counters(monkeypatch):
    monkeypatch.setattr(Bowl, "fits", 0)


def run(command):
    main(command.split())


def test_ablate_judges_a_users_module_and_counts_divergence_as_a_result():
    Path("far.yaml").write_text("model: {init_args: {x: -1}}")
    variants = "model.x=2 far.yaml model.lr=0.2 model.lr=1e30"
    run(f"ablate {BOWL} --variant {variants} --seeds 3 --output r.json")
    study = json.loads(Path("r.json").read_text())
    assert (study["metric"], study["mode"]) == ("val_error", "min")
    rows = study["variants"]
    assert [row["verdict"] for row in rows] == ["better", "worse", "no gain", "worse"]
    assert [row["difference"] for row in rows] == [
        pytest.approx(x, abs=1e-5) for x in (-8, 7, 0)
    ] + [None]
    assert all(row["low"] <= row["difference"] <= row["high"] for row in rows[:3])
    assert [row["diverged"] for row in rows] == [0, 0, 0, 3]
    assert Image.open("r.png").width > 500


def test_a_study_continues_and_never_reuses_a_changed_run(monkeypatch):
    Path("v.yaml").write_text("model: {init_args: {x: 1}}")
    command = f"ablate {BOWL} --variant v.yaml --seeds 2 --output r.json"
    monkeypatch.setattr(Bowl, "interrupt_at", 3)
    with pytest.raises(OSError, match="power is gone"):
        run(command)
    run(command)
    run(command)
    assert Bowl.fits == 5
    Path("v.yaml").write_text("model: {init_args: {x: 2}}")
    run(command)
    assert Bowl.fits == 7
    assert json.loads(Path("r.json").read_text())["variants"][0]["difference"] == pytest.approx(-8)


def test_averages_and_test_time_tricks_ride_and_score_as_whole_runs():
    variants = ["tricks/test_time_augmentation", "EMA(0.8) + model.flip_average=true", "tricks/swa"]
    # The same runs, with a setting that the study cannot know to be idle.
    whole = [f"{variant} + trainer.log_every_n_steps=7" for variant in variants]
    flags = f"ablate {TINY} --trainer.max_epochs 2 --trainer.limit_train_batches 4 --seeds 2"
    main([*flags.split(), "--output", "r.json", "--variant", *variants, *whole])
    study = json.loads(Path("r.json").read_text())
    values = [row["values"] for row in study["variants"]]
    assert values[:3] == values[3:]
    assert study["base"]["values"] not in values[:2]
    assert study["trainings"] == 2 + 3 * 2


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_end"])
def test_a_killed_run_of_a_config_resumes_to_the_same_score(hook, monkeypatch):
    def crash(self, *_):
        if self.current_epoch >= 2 and not Path("crashed").exists():
            Path("crashed").touch()
            raise OSError("the power is gone")

    def scores(flags):
        run(f"ablate {OWN} --variant EMA(0.5) --seeds 2 --output r.json {flags}")
        study = json.loads(Path("r.json").read_text())
        return [row["values"] for row in (study["base"], *study["variants"])]

    whole = scores("--folder whole")
    monkeypatch.setattr(Resumed, hook, crash)
    with pytest.raises(OSError, match="power is gone"):
        scores("")
    steps = SEEN["steps"]
    assert scores("") == whole
    assert SEEN["steps"] - steps == 3 * (4 + (1 if hook == "on_train_end" else 2))


def test_tune_searches_fractions_between_whole_ends(capsys):
    run(f"tune {BOWL} --search model.x=2..3 --sampler grid --no_pruning")
    assert "model.x=2.25" in capsys.readouterr().out


def test_images_are_decoded_once_and_changed_images_are_noticed(monkeypatch):
    write_images(Path("photos"), {"a": 10, "b": 10})
    reads, read_all = [], batches.ImageReader.read_all
    monkeypatch.setattr(
        batches.ImageReader, "read_all", lambda s, **k: reads.append(1) or read_all(s, **k)
    )
    command = (
        f"ablate {TINY} --data.root photos --trainer.max_steps 2 --variant tricks/l2 --seeds 2"
    )
    run(command)
    assert len(reads) == 2
    shutil.copy("photos/a/0.png", "photos/b/0.png")
    run(command)
    assert len(list(Path("runs").glob("*/seed_*"))) == 8


@pytest.mark.parametrize("sampler", ["grid", "random", "bayesian", "evolutionary"])
def test_tune_resumes_and_writes_a_config_that_repeats_its_best(sampler, monkeypatch, capsys):
    command = f"tune {BOWL} --search model.x=1.0..5.0 model.kind=a,b --sampler {sampler} --trials 9"
    monkeypatch.setattr(Bowl, "interrupt_at", 4)
    with pytest.raises(OSError, match="power is gone"):
        run(command)
    run(f"{command} --output best.yaml")
    printed = capsys.readouterr().out
    tried = [line.split("] ")[1] for line in printed.splitlines() if line.startswith("[")]
    assert len(tried) == 9
    assert len({line.split(":")[0] for line in tried}) >= 7
    assert any(line.endswith("pruned") for line in tried)
    best = yaml.safe_load(Path("best.yaml").read_text())["model"]["init_args"]
    assert abs(best["x"] - 3) < 1
    run("fit -c best.yaml")
    error = json.loads(Path("runs/best/version_0/summary.json").read_text())["val_error"]
    assert f"Best val_error: {error:.4g}" in printed


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"ablate {BOWL} --variant tricks/nonsense", "neither a file nor a shipped config"),
        (f"ablate {BOWL} --variant model.yoke=1", "no argument yoke"),
        (f"ablate {BOWL} --variant model.x=1 --seeds 1", "at least 2 seeds"),
        (f"ablate {BOWL} --variant model.x=1 --metric score", "did not log score.*val_error"),
        (f"ablate {BOWL} --variant model.x=1 --trainer.devices 2", "one device"),
        (f"tune {BOWL} --search model.x=3", "Cannot search"),
        (f"tune {BOWL} --search model.x=log:0..1", "Cannot search"),
        (f"tune {BOWL} --search model.zeal=1,2", "no argument zeal"),
        (f"tune {BOWL} --search model.lr=0.1,0.2 --sampler grid", "Every trial scored"),
        (f"ablate {BOWL} --variant tricks/early_stopping", "val/accuracy"),
        (f"ablate {BOWL} --variant EMA(os.getcwd())", "Cannot read"),
        (f"ablate {BOWL} --variant seed_everything=3", "sets the seed"),
        ("ablate --script=-mabsent --lr 1", "--lr is no flag of ablate"),
        ("ablate --script=-mabsent --variant tricks/mixup", "suit any module: tricks/agc"),
    ],
)
def test_mistakes_are_named_before_much_has_run(command, message):
    with pytest.raises(SystemExit, match=message):
        run(command)
    assert Bowl.fits <= 3


def test_probe_and_geometry_open_runs():
    for seed in 0, 1:
        run(f"fit {TINY} -c tricks/batch_norm --trainer.max_epochs 4 --seed_everything {seed}")
    runs = "runs/nf_resnet-digits/version_0 runs/nf_resnet-digits/version_1"
    run(f"probe {runs} --layers stem blocks.1 --output p.json")
    accuracies = json.loads(Path("p.json").read_text())["version_0"]
    assert accuracies["stem"] < 0.6 < accuracies["blocks.1"]
    Path("paths.yaml").write_text("{paths: [line, polychain], steps: 100, points: 3, images: 128}")
    run(f"geometry {runs} --options paths.yaml --output g.json")
    paths = json.loads(Path("g.json").read_text())["paths"]
    assert paths["line"][::2] == paths["polychain"][::2]
    assert paths["polychain"][1]["accuracy"] > paths["line"][1]["accuracy"] + 0.2
