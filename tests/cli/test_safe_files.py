import copy
import csv
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer

from lightning_tricks.cli import main
from lightning_tricks.cli.arguments import shipped_configs
from lightning_tricks.cli.runner import ConfigRunner
from lightning_tricks.data import ImageData
from lightning_tricks.runs.inheriting import read_section
from lightning_tricks.storage.reading import Reader
from lightning_tricks.storage.trust import Trust
from lightning_tricks.tasks import Classifier
from tests.cli.recipes import QUICK
from tests.helpers import REPOSITORY, write_images

FIXTURE = REPOSITORY / "tests/fixtures/format_1/classifier.ckpt"
THEIR_MODULE = (
    "import pathlib, torch\npathlib.Path('ran').touch()\nclass Act(torch.nn.ReLU): pass\n"
)


def with_activation(value, monkeypatch):
    Path("theirs.py").write_text(THEIR_MODULE)
    Path("more.yaml").write_text("class_path: theirs.Act")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "theirs", False)
    checkpoint = copy.deepcopy(torch.load(FIXTURE))
    for arguments in checkpoint["hyper_parameters"], checkpoint["run_config"]["model"]["init_args"]:
        arguments["network"]["init_args"]["activation"] = value
    torch.save(checkpoint, "theirs.ckpt")


@pytest.mark.parametrize(
    "value",
    [
        *({"class_path": "theirs.Act"}, "theirs.Act", " theirs.Act\n", "'theirs.Act'"),
        *("{class_path: theirs.Act}", "class_path: theirs.Act", "more.yaml", "os.getpid"),
        *(
            "lightning_tricks.cli.os.getpid",
            "torch.nn.init.zeros_",
            "lightning_tricks.__main__.main",
        ),
    ],
)
def test_opening_a_checkpoint_imports_and_calls_nothing_unknown(value, monkeypatch):
    with_activation(value, monkeypatch)
    for command in "fit", "validate", "export --output x.onnx", "sample":
        with pytest.raises(SystemExit, match=r"would import"):
            main(f"{command} --ckpt_path theirs.ckpt".split())
    with pytest.raises(SystemExit, match=r"would import"):
        main(["compare", "theirs.ckpt"])
    with pytest.raises(ValueError, match=r"would import"):
        Classifier.load_from_checkpoint("theirs.ckpt")
    assert not Path("ran").exists()


def test_a_datamodule_is_as_careful(monkeypatch):
    with_activation("torch.nn.ReLU", monkeypatch)
    checkpoint = torch.load(FIXTURE)
    assert ImageData.load_from_checkpoint(FIXTURE).class_names == list("0123456789")
    checkpoint["datamodule_hyper_parameters"] |= {
        "_instantiator": "lightning.pytorch.cli.instantiate_module",
        "train_transforms": [{"class_path": "theirs.Act"}],
    }
    torch.save(checkpoint, "theirs.ckpt")
    with pytest.raises(ValueError, match="would import"):
        ImageData.load_from_checkpoint("theirs.ckpt")
    assert not Path("ran").exists()


def test_the_user_can_name_more(monkeypatch):
    with_activation({"class_path": "theirs.Act"}, monkeypatch)
    main(f"validate --ckpt_path theirs.ckpt --model.network.activation theirs.Act {QUICK}".split())
    with Path("theirs.ckpt").open("rb") as file:
        model = Classifier.load_from_checkpoint(file, trust=["theirs"])
    assert type(model.network.neck[0]).__name__ == "Act"


def test_timm_is_not_sent_to_a_place_of_the_checkpoints_choosing():
    def read(**arguments):
        description = {"class_path": "timm.create_model", "init_args": arguments}
        return Reader(Trust()).read(description, torch.nn.Module)

    with pytest.raises(ValueError, match="asks for the files"):
        read(model_name="hf-hub:some/one")
    network = read(model_name="test_resnet", checkpoint_path="absent.pth", pretrained=True).build()
    assert type(network).__name__ == "ResNet"


@pytest.mark.parametrize(
    "name", [name for name in shipped_configs() if name.count("/") == 1 and "tricks" not in name]
)
def test_what_we_ship_needs_no_trust_and_reads_back_unchanged(name):
    base = ["--config=nf_resnet/digits"] * name.startswith("loggers")
    config = ConfigRunner([*base, f"--config={name}", "--trainer.devices=1"]).resolve()
    reader = Reader(Trust())
    for section in "model", "data":
        assert read_section(reader, section, config[section]).plain == config[section]
    assert reader.arguments(Trainer, config["trainer"]).plain == config["trainer"]


def test_class_names_stay_text_and_inside_the_output_folder():
    names = ["=1+1", "$x^$", "a\\..\\..", "_a"]
    write_images(Path("photos"), dict.fromkeys(names, 6), (8, 8))
    fit = f"--data.root photos --data.batch_size 8 --data.val_fraction 0.3 {QUICK}"
    fit += " --trainer.max_steps 2"
    main(f"fit -c adanet/digits {fit}".split())
    main(f"fit -c biggan/digits {fit}".split())
    classifier, gan = sorted(Path("runs").glob("*/*/checkpoints/last.ckpt"))
    checkpoint = torch.load(gan)
    checkpoint["ImageData"]["classes"][0] = "../../../escaped"
    torch.save(checkpoint, gan)
    main(f"sample --ckpt_path {gan} --count 1 --output out/images".split())
    main(f"sample --ckpt_path {gan} --count 1 --output out/grid.png".split())
    assert len(list(Path("out/images").glob("*/*.png"))) == 4
    assert {path.name for path in Path().iterdir()} == {"photos", "runs", "out"}
    Path("photos/=1+1").rename("=2+2")
    main(f"predict --ckpt_path {classifier} --input =2+2".split())
    with Path("predictions.csv").open() as file:
        assert not any(cell.startswith("=") for row in csv.reader(file) for cell in row)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_from_windows_reads_like_a_clean_one(encoding):
    text = (
        "# für\nmodel:\n  init_args:\n    mixup: 0.3\ndata:\n  init_args:\n    root: Fotos/Grün\n"
    )
    Path("clean.yaml").write_text(text, "utf-8")
    Path("other.yaml").write_bytes(text.replace("\n", " \r\n").encode(encoding))
    runner = ConfigRunner(["--config=nf_resnet/digits"])
    assert runner.resolve(["--config=other.yaml"]) == runner.resolve(["--config=clean.yaml"])
