import csv
import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from PIL import Image
from torchvision.transforms import v2

from lightning_tricks.cli import main
from lightning_tricks.data import ImageData
from lightning_tricks.networks import NFResNet
from lightning_tricks.tasks import Classifier
from tests.helpers import make_trainer, run_python, write_images

RUN = Path("runs/nf_resnet-digits/version_0")
LAST = RUN / "checkpoints/last.ckpt"
QUICK = "--trainer.accelerator cpu --trainer.precision 32 --trainer.enable_progress_bar false"
TINY = f"-c nf_resnet/digits --model.network.depth [1,1] {QUICK} --trainer.max_epochs 2"
PHOTOS = f"{TINY} --data.root photos --data.batch_size 8"


def run(command):
    main(command.split())


def summary(folder):
    return json.loads((Path(folder) / "summary.json").read_text())


def rows(path):
    with Path(path).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def photos(tmp_path):
    counts = {"train/=cat": 20, "train/dög": 20, "train/x": 20, "test/dög": 3, "test/x": 2}
    return write_images(tmp_path / "photos", counts)


def test_the_demo_reaches_its_score_and_fills_the_run_folder():
    output = run_python("-m", "lightning_tricks", "fit", "--config", "nf_resnet/digits")
    assert summary(RUN)["val/accuracy"] >= 0.97
    assert str(RUN / "figures") in output
    assert {path.relative_to(RUN).as_posix() for path in RUN.rglob("*.*")} == {
        *("config.yaml", "metrics.csv", "summary.json"),
        *("checkpoints/last.ckpt", "checkpoints/best.ckpt"),
        *(f"figures/{name}.png" for name in ("learning_curves", "confusion_matrix")),
        "figures/signal_propagation.png",
    }
    assert torch.load(LAST)["epoch"] == 29


def test_a_checkpoint_alone_serves_every_command(photos):
    run(f"fit {PHOTOS}")
    run(f"validate --ckpt_path {LAST}")
    run(f"test --ckpt_path {LAST}")
    assert (
        summary("runs/nf_resnet-digits-validate/version_0")["val/loss"] == summary(RUN)["val/loss"]
    )
    assert summary("runs/nf_resnet-digits-test/version_0")["test/accuracy"] == 1

    shutil.copy(LAST, "alone.ckpt")
    shutil.move(photos / "train/=cat", "new")
    shutil.rmtree(photos)
    shutil.rmtree("runs")
    Image.open("new/0.png").resize((50, 40)).save("new/large.JPG")
    run("predict --ckpt_path alone.ckpt --input new --output out/answers.csv")
    answers = rows("out/answers.csv")
    assert [row["file"] for row in answers] == sorted(map(str, Path("new").iterdir()))
    assert {row["class"] for row in answers} == {"'=cat"}
    assert all(1 / 3 < float(row["probability"]) <= 1 for row in answers)
    assert Classifier.load_from_checkpoint("alone.ckpt").network.head.classifier.out_features == 3
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "network",
    [
        "{class_path: timm.create_model, init_args: {model_name: test_resnet}}",
        "torchvision.models.resnet18",
        "torchvision.models.mobilenet_v3_small",
    ],
)
def test_other_networks_get_their_size_from_the_data(network):
    flags = f"--data.root digits --data.image_size 32 --trainer.max_steps 1 {QUICK}"
    main(["fit", "--model.network", network, *flags.split()])
    model = Classifier.load_from_checkpoint("runs/run/version_0/checkpoints/last.ckpt")
    channels = 3 if "torchvision" in network else 1
    assert model(torch.randn(2, channels, 32, 32)).shape == (2, 10)


def test_a_checkpoint_from_python_serves_the_command_line(photos):
    network = NFResNet([1], 3, widths=[8], stem="small")
    model = Classifier(network, partial(torch.optim.AdamW, lr=0.03))
    for name, transforms in {"plain": None, "cropped": [v2.CenterCrop(8)]}.items():
        trainer = make_trainer(max_epochs=3)
        trainer.fit(model, ImageData(photos, 8, eval_transforms=transforms, num_workers=0))
        trainer.save_checkpoint(f"{name}.ckpt", weights_only=True)
    run("predict --ckpt_path plain.ckpt --input photos/test/x/0.png")
    assert rows("predictions.csv")[0]["class"] == "x"
    with pytest.raises(SystemExit, match=r"could not store data\.eval_transforms"):
        run("predict --ckpt_path cropped.ckpt --input photos")


@pytest.mark.parametrize("repeated", ["", PHOTOS])
def test_resuming_keeps_the_folder_and_its_history(photos, repeated):
    run(f"fit {PHOTOS}")
    run(f"fit {repeated} --ckpt_path {LAST} --trainer.max_epochs 4 --model.label_smoothing 0.2")
    assert list(RUN.parent.iterdir()) == [RUN]
    history = rows(RUN / "metrics.csv")
    assert [row["epoch"] for row in history if row["val/loss"]] == ["0", "1", "2", "3"]
    config = yaml.safe_load((RUN / "config.yaml").read_text())
    assert config["model"]["init_args"]["label_smoothing"] == 0.2
    assert len(config["trainer"]["callbacks"]) == 1
    assert summary(RUN)["lr"] > 0


def test_a_saved_config_repeats_its_run_in_a_new_folder(photos):
    run(f"fit {PHOTOS}")
    run(f"fit --config {RUN}/config.yaml")
    assert summary(RUN.with_name("version_1"))["val/loss"] == summary(RUN)["val/loss"]


@pytest.mark.parametrize(
    "length",
    ["--trainer.max_steps 8", "--trainer.max_epochs 3 --trainer.check_val_every_n_epoch 2"],
)
def test_the_summary_is_of_the_final_weights(photos, length):
    run(f"fit {PHOTOS} {length}")
    run(f"validate --ckpt_path {LAST}")
    assert (
        summary("runs/nf_resnet-digits-validate/version_0")["val/loss"] == summary(RUN)["val/loss"]
    )


def test_a_users_own_classes_keep_their_defaults_and_resume():
    Path("own.yaml").write_text(
        "model: {class_path: tests.cli.own_project.OwnModule}\n"
        "data: {class_path: tests.cli.own_project.OwnData}"
    )
    run(
        f"fit -c own.yaml -c tricks/ema --model.width 2 --data.root x {QUICK} --trainer.max_steps 4"
    )
    resume = "fit --ckpt_path runs/own/version_0/checkpoints/last.ckpt --trainer.max_steps 8"
    with pytest.raises(SystemExit, match="pass --trust tests"):
        run(resume)
    run(f"{resume} --trust tests")
    config = yaml.safe_load(Path("runs/own/version_0/config.yaml").read_text())
    assert config["model"]["init_args"] == {"label_smoothing": 0.3, "width": 2}
    assert config["data"]["init_args"] == {"batch_size": 8, "root": "x"}
    assert torch.load("runs/own/version_0/checkpoints/last.ckpt")["global_step"] == 8


def test_transforms_come_from_yaml(photos):
    transforms = [
        {"class_path": "torchvision.transforms.v2.RandAugment", "init_args": {"num_ops": 1}}
    ]
    Path("extra.yaml").write_text(
        yaml.safe_dump({"data": {"init_args": {"train_transforms": transforms}}}), "utf-8-sig"
    )
    run(f"fit {PHOTOS} --config extra.yaml")
    run(f"fit {PHOTOS}")
    assert summary(RUN)["train/loss"] != summary(RUN.with_name("version_1"))["train/loss"]


def test_two_processes_score_as_one_does():
    # 359 validation images do not divide between two ranks.
    run_python("-m", "lightning_tricks", "fit", *TINY.split(), "--trainer.devices=2")
    run(f"validate --ckpt_path {LAST}")
    alone = summary("runs/nf_resnet-digits-validate/version_0")
    del alone["seconds"]
    assert len(ImageData(val_fraction=0.2).splits["val"]) % 2 == 1
    assert {name: summary(RUN)[name] for name in alone} == pytest.approx(alone, abs=1e-6)
    assert list(RUN.parent.iterdir()) == [RUN]


def test_two_processes_predict_each_file_once_and_in_order(photos):
    run(f"fit {PHOTOS}")
    predict = f"predict --ckpt_path {LAST} --input photos/test {QUICK}"
    run(f"{predict} --output one.csv")
    run_python(
        "-m", "lightning_tricks", *predict.split(), "--output=two.csv", "--trainer.devices=2"
    )
    one, two = (
        [(row["file"], row["class"]) for row in rows(name)] for name in ("one.csv", "two.csv")
    )
    assert len(one) == 5
    assert one == two


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train", "'train' is not a command"),
        ("fit --config nf_resnet/digit", "Closest: nf_resnet/digits"),
        (f"fit {TINY} --data.root nowhere", "'nowhere' is neither a folder"),
        (f"fit {TINY} --model.nonsense 1", "nonsense"),
        (f"fit {TINY} --model.network.depth 51", "depth must be one of"),
        (f"fit {TINY} --trainer.devices 0", "devices"),
        (f"test {TINY}", "digits has no test split"),
        ("predict --input .", "--ckpt_path"),
        ("validate --ckpt_path missing.ckpt", "no checkpoint missing.ckpt"),
        (f"validate --ckpt_path {__file__}", "is not a checkpoint"),
    ],
)
def test_mistakes_end_in_a_message(command, message):
    with pytest.raises(SystemExit, match=message):
        run(command)


def test_a_flag_that_cannot_take_effect_is_refused(photos):
    run(f"fit {PHOTOS}")
    with pytest.raises(SystemExit, match=r"model\.optimizer differs"):
        run(f"fit --ckpt_path {LAST} --model.optimizer.lr 0.5")
    with pytest.raises(SystemExit, match=r"skip_gain.*would overrule"):
        run(f"validate --ckpt_path {LAST} --model.network.skip_init 0.5")
    with pytest.raises(SystemExit, match="does not fit this model"):
        run(f"validate --ckpt_path {LAST} --model.network.stem_width 4")


def test_callbacks_import_no_heavy_package():
    code = "import sys, lightning_tricks.callbacks; print(*sys.modules)"
    assert not {"timm", "wandb", "sklearn"} & set(run_python("-c", code).split())
