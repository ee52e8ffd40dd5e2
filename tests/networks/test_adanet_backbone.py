from functools import partial

import pytest
import timm
import torch
from torch import nn

from lightning_tricks import Run
from lightning_tricks.cli import main
from lightning_tricks.networks import AdaNet
from lightning_tricks.optim import ConvMuon
from lightning_tricks.tasks import AdaNetClassifier
from tests.helpers import write_images

CREATE = timm.create_model


@pytest.fixture
def published(monkeypatch):
    """Stand in for timm's downloads, and list the models that were fetched."""
    fetched = []

    def create(name, pretrained, **options):
        if not pretrained:
            return CREATE(name, **options)
        narrow = {} if name == "test_resnet" else {"channels": (16, 16, 32, 32)}
        if "resnext" not in name:
            options |= narrow
        model = CREATE(name, zero_init_last=False, **options)
        model(torch.randn(4, options["in_chans"], 32, 32))
        fetched.append(model.eval())
        return model

    monkeypatch.setattr(timm, "create_model", create)
    return fetched


@pytest.mark.parametrize(
    "name", ["resnet18", "resnet50", "resnet26d", "seresnext26t_32x4d", "resnetblur18"]
)
def test_it_starts_as_timms_model_whatever_the_depth_width_and_stem(published, name):
    network = AdaNet(20, 1000, width=2.0, stem="patch", backbone=name).eval()
    images = torch.randn(2, 3, 40, 40)
    torch.testing.assert_close(network(images), published[0](images))


def test_a_timm_name_in_pretrained_is_the_backbone(published):
    network = AdaNet(num_classes=3, pretrained="test_resnet").eval()
    images = torch.randn(2, 3, 32, 32)
    features = network.blocks(network.stem(images))
    torch.testing.assert_close(features, published[0].forward_features(images))
    assert network(images).shape == (2, 3)
    AdaNet(**network.init_args).load_state_dict(network.state_dict())
    assert len(published) == 1


def test_a_file_with_other_classes_serves_grey_images():
    plain = CREATE("test_resnet", num_classes=7, zero_init_last=False).eval()
    torch.save(plain.state_dict(), "plain.pt")
    network = AdaNet(num_classes=7, in_channels=1, backbone="test_resnet", pretrained="plain.pt")
    grey = torch.randn(2, 1, 32, 32)
    torch.testing.assert_close(network.eval()(grey), plain(grey.expand(-1, 3, -1, -1)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone": "resnetv2_50"}, "cannot be gated"),
        ({"backbone": "vit_tiny_patch16_224"}, "cannot be gated"),
        ({"backbone": "resnet19"}, "nearest ResNets are .*resnet18"),
        ({"backbone": "resnet18", "pretrained": "resnet34"}, "Give one"),
        ({"backbone": "resnet18", "conv": type("Other", (nn.Conv2d,), {})}, "leave out conv"),
    ],
)
def test_what_cannot_be_expressed_is_refused_before_a_download(published, options, message):
    with pytest.raises(ValueError, match=message):
        AdaNet(**options)
    assert not published


@pytest.mark.parametrize("pretrained", [True, False])
def test_only_pretrained_layers_learn_slowly_and_without_muon(published, pretrained):
    network = AdaNet(backbone="test_resnet", pretrained=pretrained)
    muon = partial(ConvMuon, lr=1.0)
    module = AdaNetClassifier(network, pretrained_lr_factor=0.1, optimizer=muon)
    groups = {p: group for group in module.build_optimizer().param_groups for p in group["params"]}
    for name, parameter in network.named_parameters():
        is_slow = pretrained and not name.startswith("head.")
        assert groups[parameter]["lr"] == (0.5 if ".gate." in name else 0.1 if is_slow else 1)
        assert groups[parameter]["use_fallback"] == (pretrained or parameter.ndim < 4)


@pytest.mark.parametrize("flag", ["backbone", "pretrained"])
def test_one_flag_starts_a_run_that_reopens_and_resumes_without_a_download(
    published, tmp_path, flag
):
    write_images(tmp_path / "photos", {"a": 12, "b": 12})
    fit = "fit -c adanet/small --data.root photos --trainer.accelerator cpu --trainer.max_steps 1"
    main(f"{fit} --model.network.{flag} test_resnet".split())
    last = "runs/adanet-small/version_0/checkpoints/last.ckpt"
    assert Run.open(last).model.network.is_pretrained
    main(f"fit --ckpt_path {last} --trainer.max_steps 2".split())
    assert torch.load(last)["global_step"] == 2
    assert len(published) == 1
