import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torchvision.transforms import v2

from lightning_tricks import Run, load
from lightning_tricks.analysis.calibration import fit_temperature
from lightning_tricks.cli import main
from lightning_tricks.deploy.engines.onnx_runtime import onnx_session
from tests.fixtures import FOLDERS
from tests.helpers import write_images
from tests.inference.conftest import TINY, fit


def table(results, classes=("red", "sea")):
    return torch.tensor([[each.probabilities[name] for name in classes] for each in results])


def validated(run):
    """The probabilities on the run's own validation loader."""
    calibration = run.model.fitted_calibration()
    with torch.no_grad():
        logits = torch.cat([run.model(x) for x, _ in run.data.val_dataloader()])
    return (logits / (calibration.temperature if calibration else 1)).softmax(1)


def test_a_folder_gets_the_probabilities_of_validation(classifier):
    folder, photos = classifier
    model = load(folder, device="cpu")
    results = model.predict(photos)
    assert (
        model.temperature
        == torch.load(folder / "checkpoints/last.ckpt")["calibration"]["temperature"]
    )
    assert abs(model.temperature - 1) > 0.05
    torch.testing.assert_close(table(results), validated(Run.open(folder)), rtol=0, atol=1e-4)
    assert [each.label for each in results] == [Path(each.source).parent.name for each in results]
    assert all(next(iter(each.probabilities)) == each.label for each in results)


def test_use_chooses_other_weights(classifier, caplog):
    folder, photos = classifier
    run = Run.open(folder)
    served = validated(run)
    with run.using("raw"):
        raw = validated(run)
    assert (raw - served).abs().max() > 1e-3
    found = table(load(folder, "raw", "cpu").predict(photos))
    torch.testing.assert_close(found, raw, rtol=0, atol=1e-4)
    assert "so they get a temperature of 1." in caplog.text


def test_export_calibrates_other_weights_on_request(classifier):
    folder, photos = classifier
    run = Run.open(folder)
    with run.using("raw"), torch.no_grad():
        batches = [(run.model(x), y) for x, y in run.data.val_dataloader()]
    logits, labels = map(torch.cat, zip(*batches, strict=True))
    export = ["export", f"--ckpt_path={folder}", "--raw"]
    main([*export, "--output=plain.ckpt"])
    main([*export, "--output=fitted.ckpt", "--calibrate"])
    assert load("plain.ckpt").temperature == 1
    found = table(load("fitted.ckpt", device="cpu").predict(photos))
    expected = (logits / fit_temperature(logits, labels)).softmax(1)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)


def test_a_damaged_temperature_in_an_exported_file_is_refused(classifier):
    main(["export", f"--ckpt_path={classifier[0]}", "--output=model.safetensors"])
    with safe_open("model.safetensors", "pt") as file:
        metadata = file.metadata()
    damaged = json.loads(metadata.pop("calibration")) | {"temperature": -2}
    weights = load_file("model.safetensors")
    save_file(weights, "damaged.safetensors", metadata | {"calibration": json.dumps(damaged)})
    with pytest.raises(ValueError, match=r"damaged\.safetensors: The stored temperature must be"):
        load("damaged.safetensors")
    save_file(weights, "older.safetensors", metadata)
    assert load("older.safetensors").temperature == 1


def test_an_ensemble_answers_as_a_whole():
    write_images(Path("photos"), {f"{s}/{c}": 8 for s in ("train", "val") for c in ("red", "sea")})
    folder = fit(f"{TINY} -c tricks/snapshots --data.root photos --trainer.max_epochs 10")
    run = Run.open(folder)
    name = next(name for name in run.names if len(run.weight_set(name).members) > 1)
    with run.using(name):
        expected = validated(run)
    assert (expected - validated(run)).abs().max() > 1e-3
    main(["export", f"--ckpt_path={folder}", f"--use={name}", "--output=all.onnx"])
    assert load(folder).temperature != 1
    for model in load(folder, name, "cpu"), load("all.onnx"):
        assert model.temperature == 1
        torch.testing.assert_close(table(model.predict("photos/val")), expected, rtol=0, atol=1e-4)


def test_every_form_of_an_image_gives_one_answer(classifier):
    folder, photos = classifier
    file = photos / "red/3.png"
    pixels = np.array(Image.open(file))
    first = torch.from_numpy(pixels).permute(2, 0, 1)
    turned = Image.open(file).rotate(90, expand=True)
    exif = Image.Exif()
    exif[0x0112] = 6
    turned.save("turned.png", exif=exif)
    forms = [file, str(file), file.read_bytes(), Image.open(file), Image.open(file).convert("RGBA")]
    forms += [pixels, pixels / 255, pixels.transpose(2, 0, 1), pixels[None], [[pixels]]]
    forms += [first, first / 255, first[None], torch.from_numpy(pixels), np.array([str(file)])]
    forms += ["turned.png", Image.open("turned.png")]
    model = load(folder)
    (expected,) = table(model.predict(file))
    for found in table(model.predict(forms)), table([model.predict(x)[0] for x in forms]):
        torch.testing.assert_close(found, expected.expand(len(forms), -1), rtol=0, atol=1e-3)
    assert model.predict([]) == []


def test_the_callers_photo_stays_whole(classifier):
    Image.new("RGB", (400, 300), "red").save("large.jpg")
    photo = Image.open("large.jpg")
    load(classifier[0]).predict(photo)
    assert np.asarray(photo).shape == (300, 400, 3)


@pytest.mark.parametrize(
    ("given", "error", "cause"),
    [
        (torch.randn(3, 8, 8), ValueError, "before any normalisation"),
        (np.full((8, 8, 3), 200.0), ValueError, "run from 200 to 200"),
        (np.full((8, 8), np.nan), ValueError, "must lie from 0 to 1"),
        (np.zeros((8, 8, 3), np.int64), ValueError, "not int64"),
        (np.zeros((5, 8, 8), np.uint8), ValueError, "as a list"),
        (np.zeros(64, np.uint8), ValueError, "no image or batch"),
        ("nowhere.jpg", FileNotFoundError, "no file or folder nowhere.jpg"),
        (b"text", ValueError, "it is not an image"),
        (None, TypeError, "not None"),
    ],
)
def test_what_is_no_image_is_refused(classifier, given, error, cause):
    with pytest.raises(error, match=cause):
        load(classifier[0]).predict(given)


def test_a_broken_file_is_left_out_of_a_folder_but_not_of_a_list(classifier):
    shutil.copytree(classifier[1] / "red", "some")
    Path("some/broken.png").write_text("nothing")
    model = load(classifier[0])
    with pytest.warns(UserWarning, match="broken.png"):
        assert len(model.predict("some")) == 12
    with pytest.raises(ValueError, match=r"broken\.png"):
        model.predict(["some/0.png", "some/broken.png"])


@pytest.mark.parametrize("suffix", ["onnx", "safetensors", "ckpt"])
def test_an_exported_file_answers_as_its_run(classifier, suffix):
    folder, photos = classifier
    main(["export", f"--ckpt_path={folder}", f"--output=model.{suffix}"])
    found = table(load(f"model.{suffix}", device="cpu").predict(photos))
    torch.testing.assert_close(found, validated(Run.open(folder)), rtol=0, atol=1e-4)
    assert (
        str(photos.parent).encode() not in Path(f"model.{suffix}").read_bytes() or suffix == "ckpt"
    )


def test_the_metadata_is_enough_to_prepare_an_image_without_this_library():
    write_images(Path("photos"), {"red": 12, "sea": 12}, (40, 60))
    crop = "[{class_path: torchvision.transforms.v2.CenterCrop, init_args: {size: 10}}]"
    Path("crop.yaml").write_text(f"data: {{init_args: {{eval_transforms: {crop}}}}}")
    sizes = "--data.image_size 16 --data.val_fraction 0.5 --trainer.max_epochs 6"
    folder = fit(f"{TINY} -c crop.yaml --data.root photos {sizes}")
    main(["export", f"--ckpt_path={folder}", "--output=model.onnx"])
    Path("photos").rename("moved")
    session = onnx_session("model.onnx")
    steps = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    assert (steps["filter"], steps["input_size"]) == ("Pillow's bicubic", [10, 10])

    image = ImageOps.fit(Image.open("moved/red/0.png"), steps["size"], Image.Resampling.BICUBIC)
    pixels = v2.functional.to_image(image)
    for step in steps["transforms"]:
        pixels = getattr(v2, step["class_path"].rpartition(".")[2])(**step["init_args"])(pixels)
    images = v2.functional.normalize(pixels / 255, steps["mean"], steps["std"])[None]
    expected = torch.from_numpy(session.run(None, {"images": images.numpy()})[0]).softmax(1)
    for path in folder, "model.onnx":
        found = table(load(path, device="cpu").predict("moved/red/0.png"))
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def test_several_labels_are_each_judged_alone():
    write_images(Path("photos"), {"all": 20})
    rows = [f"{index}.png,{['a', 'a|b', 'b|c'][index % 3]}" for index in range(20)]
    Path("photos/labels.csv").write_text("\n".join(["image,labels", *rows]))
    folder = fit(f"{TINY} --data.root photos --data.val_fraction 0.5 --trainer.max_epochs 10")
    main(["export", f"--ckpt_path={folder}", "--output=model.safetensors"])
    run = Run.open(folder)
    _, loader = run.data.unlabelled_dataloader("photos/all/0.png")
    expected = run.model(next(iter(loader))[0]).sigmoid().detach()
    threshold = run.model.fitted_calibration().threshold
    likely = {c for c, p in zip("abc", expected[0], strict=True) if p >= threshold}
    for path in folder, "model.safetensors":
        model = load(path, device="cpu")
        (result,) = model.predict("photos/all/0.png")
        torch.testing.assert_close(table([result], "abc"), expected, rtol=0, atol=1e-4)
        assert (set(result.labels), model.threshold) == (likely, threshold)
        assert len(model.predict("photos/all/0.png", min_score=0)[0].labels) == 3
    for flags, labels in ([], sorted(likely)), (["--min_score=0"], "abc"):
        main(["predict", f"--ckpt_path={folder}", "--input=photos/all/0.png", *flags])
        (row,) = csv.DictReader(Path("predictions.csv").read_text("utf-8-sig").splitlines())
        assert row["predicted_classes"] == "|".join(labels)


def test_files_that_cannot_answer_say_why(classifier):
    save_file({"weight": torch.ones(1)}, "foreign.safetensors")
    Path("cut.onnx").write_bytes(b"\x08\x07junk")
    causes = {
        "foreign.safetensors": "does not say that it classifies or detects",
        "cut.onnx": "no ONNX model",
        FOLDERS[-1] / "gan.ckpt": "holds a GAN",
    }
    for path, cause in causes.items():
        with pytest.raises(ValueError, match=cause):
            load(path)
    with pytest.raises(ValueError, match="min_score is for boxes"):
        load(classifier[0]).predict(classifier[1], min_score=0.5)


def test_a_checkpoint_of_format_1_predicts():
    (result,) = load(FOLDERS[0] / "classifier.ckpt").predict(np.zeros((8, 8), np.uint8))
    assert sum(result.probabilities.values()) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("exported", [None, "model.safetensors", "model.onnx"])
def test_the_command_ranks_classes_and_prints_a_single_answer(classifier, exported, capsys):
    folder, photos = classifier
    if exported:
        main(["export", f"--ckpt_path={folder}", f"--output={exported}"])
    file = photos / "sea/0.png"
    (result,) = load(folder, device="cpu").predict(file)
    flags = ["--top_k=5", "--trainer.accelerator=cpu", "--trainer.precision=32"]
    main(["predict", f"--ckpt_path={exported or folder}", f"--input={file}", *flags])
    (row,) = csv.DictReader(Path("predictions.csv").read_text("utf-8-sig").splitlines())
    assert list(row) == ["file", "class", "probability", "class_2", "probability_2"]
    assert (row["class"], row["class_2"]) == ("sea", "red")
    assert float(row["probability_2"]) == pytest.approx(result.probabilities["red"], abs=1e-4)
    assert f"sea: {float(row['probability']):.1%}\nred: " in capsys.readouterr().out
