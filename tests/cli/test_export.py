import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from lightning_tricks import networks
from lightning_tricks.cli import main
from lightning_tricks.deploy import load_darknet
from lightning_tricks.deploy.engines.onnx_runtime import onnx_session
from lightning_tricks.tasks import GAN, AdaNetClassifier, Classifier, Detector
from tests.tasks.detectors import write_dataset


def fit(flags):
    quick = "--trainer.max_steps 6 --trainer.precision 32 --trainer.enable_progress_bar false"
    main(f"fit {flags} {quick}".split())
    return next(Path("runs").glob("*/*/checkpoints/last.ckpt"))


def export(flags):
    main(f"export {flags}".split())


def from_onnx(path, **inputs):
    session = onnx_session(path)
    outputs = session.run(None, {name: value.numpy() for name, value in inputs.items()})
    metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    return list(map(torch.from_numpy, outputs)), metadata


def test_safetensors_load_strictly_into_the_network_that_they_describe():
    path = fit("-c nf_resnet/digits -c tricks/ema")
    export(f"--ckpt_path {path} --output mean.safetensors")
    export(f"--ckpt_path {path} --raw --output raw.safetensors")
    Path("plain").touch()
    assert Path("raw.safetensors").stat().st_mode == Path("plain").stat().st_mode
    with safe_open("raw.safetensors", "pt") as file:
        metadata = {key: json.loads(text) for key, text in file.metadata().items()}
    assert metadata["classes"] == list("0123456789")
    assert metadata["preprocessing"]["size"] == [8, 8]
    sizes = {k: v for k, v in metadata["network"]["init_args"].items() if not isinstance(v, dict)}
    checkpoint = torch.load(path)
    raw = checkpoint["callbacks"]["EMA(decay=0.999)"]["raw"]
    for name, expected in {"raw": raw, "mean": checkpoint["state_dict"]}.items():
        (network := networks.NFResNet(**sizes)).load_state_dict(load_file(f"{name}.safetensors"))
        torch.testing.assert_close(
            network.state_dict(prefix="network."), dict(expected), rtol=0, atol=0
        )
    assert not raw["network.stem.0.weight"].equal(network.stem[0].weight)


@pytest.mark.parametrize(
    ("task", "flags"),
    [
        (Classifier, "-c nf_resnet/digits -c tricks/whitening --model.network.depth [1,1]"),
        (AdaNetClassifier, "-c adanet/digits --model.network.depth 8"),
    ],
)
def test_a_classifier_in_onnx_takes_any_batch(task, flags):
    export(f"--ckpt_path {(path := fit(flags))} --output m.onnx")
    temperature = torch.load(path)["calibration"]["temperature"]
    for count in 1, 7:
        (logits,), metadata = from_onnx("m.onnx", images=(images := torch.randn(count, 1, 8, 8)))
        plain = task.load_from_checkpoint(path).eval()(images)
        torch.testing.assert_close(logits * temperature, plain, atol=1e-4, rtol=1e-3)
    assert metadata["calibration"]["temperature"] == temperature
    assert len(metadata["preprocessing"]["mean"]) == 1
    assert str(Path(networks.__file__).parents[2]).encode() not in Path("m.onnx").read_bytes()


def test_a_generator_in_onnx_has_the_statistics_of_its_truncation():
    from lightning_tricks.analysis import seeded_noise

    export(f"--ckpt_path {(path := fit('-c biggan/digits'))} --truncation 0.5 --output g.onnx")
    gan, labels = GAN.load_from_checkpoint(path), torch.tensor([3, 1, 4, 1, 5])
    (images,), _ = from_onnx(
        "g.onnx", noise=seeded_noise(range(5), gan.generator.noise_size, 0.5), labels=labels
    )
    torch.testing.assert_close(images, gan.sample(labels, 0.5), atol=1e-4, rtol=0)


def test_a_detector_goes_to_darknet_and_from_there_to_onnx_and_a_checkpoint():
    write_dataset()
    path = fit("-c yolov3/digits --data.root set --data.image_size 64 --model.network.width 0.1")
    export(f"--ckpt_path {path} --output d.weights")
    detector = Detector.load_from_checkpoint(path, score_threshold=0.0).eval()
    images = torch.rand(1, 3, 64, 64)
    torch.testing.assert_close(load_darknet("d.cfg", "d.weights")(images), detector.network(images))
    source = "--cfg d.cfg --weights d.weights --names d.names"
    export(f"{source} --output d.onnx")
    export(f"{source} --output d.ckpt")
    (boxes, scores), metadata = from_onnx("d.onnx", images=images)
    (found,), best = detector(images), scores[0].amax(1).argmax()
    torch.testing.assert_close(
        [boxes[0, best], scores.max()],
        [found["boxes"][0], found["scores"][0]],
        atol=1e-3,
        rtol=1e-3,
    )
    assert metadata["classes"] == ["ant", "bée", "cat"]
    main(["predict", "--ckpt_path=d.ckpt", "--input=set/val", "--model.score_threshold=0.0"])
    named = {row["category_name"] for row in json.loads(Path("predictions.json").read_text())}
    assert named
    assert named <= set(metadata["classes"])
    with pytest.raises(SystemExit, match="would overwrite"):
        export(f"{source} --output d.weights")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--output m.pt --ckpt_path x", "must name a .safetensors or"),
        ("--cfg x --output m.onnx", "either"),
    ],
)
def test_mistakes_end_in_a_message(flags, message):
    with pytest.raises(SystemExit, match=message):
        export(flags)
