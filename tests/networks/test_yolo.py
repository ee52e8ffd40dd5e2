import struct
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.nn.modules.module import register_module_parameter_registration_hook

from lightning_tricks.data import DetectionData
from lightning_tricks.deploy import load_darknet, save_darknet
from lightning_tricks.networks import Darknet, YOLOv3
from lightning_tricks.tasks import Detector
from tests.data.box_files import write
from tests.helpers import make_trainer

CFG = """[net]
width=32
height=32
# a comment
[convolutional]
batch_normalize=1
filters=6
size=3
stride=2
pad=1
groups=3
activation=leaky
[maxpool]
size=2
stride=1
[dropout]
probability=.5
[shortcut]
from=-3
activation=linear
[convolutional]
filters=7
size=1
activation=linear
[yolo]
mask = 1
anchors = 3,4,  10,12
classes=2
num=2
"""


@pytest.mark.parametrize(
    ("variant", "layers", "parameters"),
    [("full", 107, 61_949_149), ("tiny", 24, 8_852_366), ("spp", 114, 62_998_749)],
)
def test_sizes_equal_darknets(variant, layers, parameters):
    network = YOLOv3(variant=variant)
    assert (len(network.layers), sum(p.numel() for p in network.parameters())) == (
        layers,
        parameters,
    )


@pytest.mark.parametrize("backbone", [None, "test_resnet", "test_vit"])
@pytest.mark.parametrize("variant", ["full", "tiny", "spp"])
def test_every_head_and_the_first_layer_learn(variant, backbone):
    network = YOLOv3(2, variant, backbone, pretrained=False, width=0.05)
    maps = network(torch.rand(2, 3, 64, 96))
    assert [part.shape[1:] for part in maps] == [
        (21, 64 // s, 96 // s) for s in (32, 16, 8)[: len(maps)]
    ]
    sum(part.square().sum() for part in maps).backward()
    assert [
        name for name, p in network.named_parameters() if p.requires_grad and p.grad is None
    ] == []


@pytest.mark.parametrize(
    "header", [struct.pack("<3iq", 0, 2, 5, 2**33), struct.pack("<4i", 0, 1, 0, 9)]
)
def test_a_file_means_what_the_format_says_and_is_written_back_exactly(header):
    parts = [torch.rand(shape) for shape in (6, 6, 6, 6, (6, 1, 3, 3), 7, (7, 6, 1, 1))]
    content = header + b"".join(part.numpy().tobytes() for part in parts)
    Path("a.weights").write_bytes(content)
    network = load_darknet(write("a.cfg", CFG.replace("\n", "\r\n"), "utf-8-sig"), "a.weights")
    shift, scale, mean, variance, filters, bias, last = parts
    x = F.conv2d(images := torch.randn(1, 3, 8, 8), filters, None, 2, 1, groups=3)
    x = F.leaky_relu(F.batch_norm(x, mean, variance, scale, shift), 0.1)
    pooled = F.max_pool2d(F.pad(x, (0, 1, 0, 1), value=-torch.inf), 2, 1)
    torch.testing.assert_close(network(images)[0], F.conv2d(pooled + x, last, bias))
    save_darknet(network, "b.weights", "b.cfg")
    assert Path("b.weights").read_bytes() == content
    torch.testing.assert_close(load_darknet("b.cfg", "b.weights")(images), network(images))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[dropout]", "[reorg]", r"line 16: \[reorg\] is not supported"),
        ("groups=3", "xnor=1", "line 11: xnor=1 is not supported"),
        ("leaky", "plse", "line 12: activation=plse"),
        ("from=-3", "from=9", "line 19: from=9 must name earlier layers"),
        ("classes=2", "classes=3", "line 28: classes=3 needs filters=8"),
        ("size=3", "size 3", "line 8: .* is neither"),
        ("filters=6\nsize=3", "filters=60000\nsize=999", "past 1,000,000,000 parameters"),
        ("3,4,  10,12", "3,4,  10", "line 27: .* must be num=2 pairs"),
        ("mask = 1\nanchors = ", "mask = 2\nanchors = 1,2,", "line 26: .* the first num=2"),
        ("[dropout]", "[upsample]\nstride=4\n[dropout]", "line 16: .* larger than the image"),
        ("[maxpool]", "[route]\nlayers=-1,-1\n" * 14 + "[maxpool]", "65,536 channels"),
    ],
)
def test_what_would_change_the_result_is_refused_by_line(old, new, message):
    with pytest.raises(ValueError, match=message):
        Darknet(CFG.replace(old, new))


def test_spare_anchors_are_passed_over_as_in_darknet():
    (head,) = Darknet(CFG.replace("10,12", "10,12, 20,24, 30")).heads
    assert head.anchors.tolist() == [[3, 4], [10, 12]]


@pytest.mark.parametrize(
    ("layers", "weights", "message"), [(17, None, "parameters"), (3, "a.weights", "network needs")]
)
def test_what_is_refused_takes_no_memory_first(layers, weights, message):
    last = "[convolutional]\nfilters=7"
    cfg = CFG.replace(last, "[convolutional]\nfilters=8192\n" * layers + last)
    Path("a.weights").write_bytes(bytes(20))
    devices = set()
    hook = register_module_parameter_registration_hook(lambda *args: devices.add(args[2].device))
    with hook, pytest.raises(ValueError, match=message):
        load_darknet(cfg, weights)
    assert devices == {torch.device("meta")}


def test_a_short_file_loads_only_as_a_backbone():
    save_darknet(whole := Darknet(CFG), "a.weights")
    content = Path("a.weights").read_bytes()
    for length, backbone_only in (-4, True), (-4 * 49, False), (3, True):
        Path("b.weights").write_bytes(content[:length])
        with pytest.raises(ValueError, match="bytes, but the network needs"):
            load_darknet(CFG, "b.weights", backbone_only)
    Path("b.weights").write_bytes(content[: -4 * 49])
    assert (
        load_darknet(CFG, "b.weights", True)
        .layers[0]
        .conv.weight.equal(whole.layers[0].conv.weight)
    )


def test_the_tiny_weights_find_what_darknet_finds(real_data):
    root = real_data("darknet")
    names = (root / "data/coco.names").read_text().splitlines()
    _, loader = DetectionData().unlabelled_dataloader(root / "data/dog.jpg")
    stock = load_darknet(root / "cfg/yolov3-tiny.cfg", root / "yolov3-tiny.weights")
    for model in (
        Detector(stock),
        Detector(YOLOv3(variant="tiny"), weights=root / "yolov3-tiny.weights"),
    ):
        ((found,),) = make_trainer().predict(model, loader)
        assert [names[label] for label in found["labels"][:5]] == [
            "car",
            "bicycle",
            "dog",
            "truck",
            "car",
        ]
        assert found["scores"][:5].tolist() == pytest.approx(
            [0.618, 0.586, 0.564, 0.553, 0.519], abs=0.01
        )
