import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader

from lightning_tricks.networks import NFRegNet, NFResNet
from lightning_tricks.tasks import Classifier
from tests.helpers import make_trainer

RESNET = {"depth": [2, 2, 2, 2], "downsample": "average"}
VARIANTS = {
    "nf_resnet26": (NFResNet, RESNET),
    "nf_seresnet26": (NFResNet, RESNET | {"se_ratio": 1 / 16}),
    "nf_regnet_b1": (NFRegNet, {"variant": "b1", "multiple": 8}),
    "nf_regnet_b2": (NFRegNet, {"variant": "b2", "multiple": 8}),
}


def theirs(name):
    """Save timm's network, with weights as uneven as trained ones: some filters have died."""
    network = timm.create_model(name, num_classes=7).eval()
    for key, value in network.state_dict().items():
        if key.endswith("gain"):
            value.normal_(0.8, 0.5)
        elif key.endswith("bias") or ".fc" in key:
            value.normal_(0, 0.1)
        else:
            value[::3] *= 0.02
            value[1] = 0
    save_file(network.state_dict(), "theirs.safetensors")
    return network


@pytest.mark.parametrize("name", VARIANTS)
def test_it_computes_what_timms_does(name):
    kind, parts = VARIANTS[name]
    images = torch.randn(2, 3, 70, 70)
    expected = theirs(name)(images)
    found = kind(num_classes=7, pretrained="theirs.safetensors", **parts).eval()(images)
    assert (expected[0] - expected[1]).abs().max() > 0.003
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_grey_images_and_other_classes_keep_the_features():
    network = theirs("nf_resnet26")
    ours = NFResNet(num_classes=3, in_channels=1, pretrained="theirs.safetensors", **RESNET).eval()
    images = torch.randn(2, 1, 32, 32)
    found = ours.blocks(ours.stem(images))
    expected = network.stages(network.stem(images.expand(-1, 3, -1, -1)))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert ours(images).shape == (2, 3)


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"downsample": "stride"}, "downsample='average'"),
        ({"activation": nn.GELU}, "ReLU"),
        ({"alpha": 0.5}, "alpha=0.2"),
        ({"strides": [1, 1, 2, 2]}, "default strides"),
        ({"depth": [1, 1, 1, 1]}, "have 8 of timm's .* has 4"),
        ({"depth": [1, 3, 2, 2]}, "do not fit"),
        ({"se_ratio": 0.5}, "only the network has stages.0.0.attn_last.fc1"),
        ({"stem": "small"}, r"stem.conv is \[64, 3, 7, 7\] there"),
        ({"pretrained": "nf_resnet5"}, "neither a file nor a model of timm"),
    ],
)
def test_a_network_that_would_compute_something_else_is_refused(changed, cause):
    theirs("nf_resnet26")
    with pytest.raises(ValueError, match=cause):
        NFResNet(**RESNET | {"pretrained": "theirs.safetensors"} | changed)


def test_a_checkpoint_opens_without_the_file_that_it_started_from(tmp_path):
    theirs("nf_regnet_b0")
    model = Classifier(NFRegNet(num_classes=7, multiple=8, pretrained="theirs.safetensors"))
    images = torch.randn(2, 3, 32, 32)
    trainer = make_trainer(max_steps=1)
    trainer.fit(model, DataLoader([(image, 0) for image in images], batch_size=2))
    trainer.save_checkpoint("own.ckpt")
    (tmp_path / "theirs.safetensors").unlink()
    opened = Classifier.load_from_checkpoint("own.ckpt")
    torch.testing.assert_close(opened.eval()(images), model.eval()(images))
