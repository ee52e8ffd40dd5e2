"""What a pretrained network and the amount of data decide in the shipped recipes."""

import json
from pathlib import Path

import pytest
import timm
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from timm.models._hub import save_for_hf

from lightning_tricks import Run, load
from lightning_tricks.cli import main
from lightning_tricks.cli.runner import ConfigRunner
from lightning_tricks.deploy import save_darknet
from lightning_tricks.networks import YOLOv3
from tests.helpers import write_images
from tests.tasks.detectors import write_dataset

CREATE = timm.create_model
FINE_TUNE = "-c timm/fine_tune --data.root photos"
DETECT = "-c yolov3/small --data.root set --model.network.width 0.05 --data.image_size 64"


@pytest.fixture(autouse=True)
def downloads(monkeypatch):
    """Let every download give random weights, and list the models that asked."""
    asked = []
    monkeypatch.setattr(
        "timm.models._builder.load_pretrained",
        lambda model, pretrained_cfg, **_: asked.append(pretrained_cfg["architecture"]),
    )
    write_images(Path("photos"), {"a": 30, "b": 30})
    return asked


def built(flags):
    runner = ConfigRunner(flags.split())
    return runner.build(runner.resolve())


def fit(flags):
    main(f"fit {flags} --trainer.accelerator cpu --trainer.max_steps 1".split())
    return max(Path("runs").glob("*/version_*"))


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext"])
def test_the_data_is_shown_as_timm_states(name):
    stated = timm.get_pretrained_cfg(name)
    run = built(f"{FINE_TUNE} --model.network.model_name {name}")
    format = run.data.format
    assert (format.channels, *format.size) == stated.input_size
    assert (format.mean, format.std) == (list(stated.mean), list(stated.std))
    assert run.trainer_options["max_epochs"] == 8


def test_the_users_values_win():
    flags = "--data.image_size 32 --data.std [0.3] --data.channels 1 --trainer.max_epochs 2"
    run = built(f"{FINE_TUNE} --model.network.model_name test_vit {flags}")
    assert (run.data.format.size, run.data.format.std) == ((32, 32), [0.3])
    assert run.model(torch.zeros(1, 1, 32, 32)).shape == (1, 2)
    assert run.trainer_options["max_epochs"] == 2


def test_a_normalize_among_the_transforms_wins():
    normalize = "{class_path: Normalize, init_args: {mean: [0.1], std: [0.2]}}"
    runner = ConfigRunner([*FINE_TUNE.split(), f"--data.eval_transforms=[{normalize}]"])
    assert runner.build(runner.resolve()).data.format.mean == [0.1] * 3


def test_a_vit_of_528_pixels_from_a_folder_runs_at_224_and_reopens(downloads):
    save_for_hf(CREATE("test_vit", img_size=528), "model", safe_serialization=True)
    config = Path("model/config.json")
    stated = json.loads(config.read_text())
    stated["pretrained_cfg"] |= {"input_size": [3, 528, 528], "fixed_input_size": True}
    config.write_text(json.dumps(stated))
    folder = fit(f"{FINE_TUNE} --model.network.model_name local-dir:model")
    run = Run.open(folder, trust=["local-dir:model"])
    assert run.data.format.size == run.model.network.patch_embed.img_size == (224, 224)
    assert len(downloads) == 1


def test_the_recipe_for_photos_asks_for_them():
    with pytest.raises(ValueError, match=r"with --data\.root"):
        built("-c timm/fine_tune")


def test_a_run_keeps_its_validation_images_when_more_are_added():
    folder = fit(f"{FINE_TUNE} --model.network.model_name test_resnet --data.image_size 16")
    before = set(Run.open(folder).data.image_names("val"))
    write_images(Path("more"), {"a": 400}, (13, 13))
    Path("more/a").rename("photos/a/more")
    after = set(Run.open(folder).data.image_names("val"))
    assert len(before) == 12
    assert {name for name in after if "more" not in Path(name).parts} == before


def test_the_detector_starts_from_timm_and_a_later_run_from_its_checkpoint(downloads):
    write_dataset()
    first = fit(DETECT)
    second = fit(f"{DETECT} --model.weights {first}/checkpoints/last.ckpt")
    assert downloads == ["resnet18"]
    old, new = (Run.open(folder).model.network.backbone.model for folder in (first, second))
    torch.testing.assert_close(new.conv1.weight, old.conv1.weight, atol=0.01, rtol=0)


def test_darknet_weights_need_no_backbone(downloads):
    write_dataset()
    save_darknet(YOLOv3(variant="tiny", width=0.05), "tiny.weights", "tiny.cfg")
    assert built(f"{DETECT} --model.weights tiny.weights").model.network.backbone is None
    assert not downloads


def test_only_the_backbone_learns_more_slowly():
    write_dataset()
    model = built(f"{DETECT} --model.backbone_lr_factor 0.25").model
    rates = {
        p: group["lr"] for group in model.build_optimizer().param_groups for p in group["params"]
    }
    for name, parameter in model.named_parameters():
        assert rates[parameter] == (0.0005 if ".backbone." in name else 0.002)


def test_the_measured_canvas_outlives_the_dataset():
    write_dataset()
    folder = fit(f"{DETECT} --model.network.backbone null --data.image_size auto")
    size = Run.open(folder).data.size
    Path("set").rename("gone")
    assert Run.open(folder).data.size == size
    assert len(load(folder).predict("photos/a")) == 30


@pytest.mark.parametrize("flag", ["network.backbone", "init_args.network.init_args.backbone"])
def test_null_for_an_argument_of_a_part_is_none_and_changes_nothing_else(flag):
    expected = ConfigRunner(DETECT.split()).resolve()
    expected["model"]["init_args"]["network"]["init_args"]["backbone"] = None
    assert ConfigRunner([*DETECT.split(), f"--model.{flag}", "null"]).resolve() == expected


def test_an_earlier_runs_folder_sets_the_input_and_spares_the_download(downloads):
    flags = f"{FINE_TUNE} --model.network.model_name test_resnet"
    first = fit(f"{flags} --data.image_size 16 --data.mean [0.1] --data.channels 1")
    assert built(f"{flags} --model.weights {first}").data.format == Run.open(first).data.format
    assert len(downloads) == 1


def test_random_weights_learn_at_the_full_rate():
    write_dataset()
    assert built(f"{DETECT} --model.network.pretrained false").model.backbone_lr_factor == 1
    options = built(f"{FINE_TUNE} --model.network.pretrained false").trainer_options
    (callback,) = options["callbacks"]
    assert not callback._chooses_factor
    assert callback.lr_factor == 1


def test_a_failed_download_names_the_way_out(monkeypatch):
    def offline(*args, **kwargs):
        raise LocalEntryNotFoundError("No connection.")

    monkeypatch.setattr("timm.models._builder.load_pretrained", offline)
    with pytest.raises(ValueError, match=r"(?s)No connection.*local-dir:FOLDER"):
        built(FINE_TUNE)
