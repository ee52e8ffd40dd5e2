"""YOLOv3 beside PyTorch-YOLOv3, OpenCV 4 and ONNX Runtime: `python -m benchmarks yolo`."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision.ops import batched_nms, box_convert

from benchmarks.fitting import fit_in_turns
from benchmarks.timing import DEVICE, Turns, compare_in_processes, count_flops, tune_process
from lightning_tricks.core.hardware import autocast, fastest_dtype
from lightning_tricks.data import DetectionData
from lightning_tricks.deploy import freeze, load_darknet, save_darknet, save_onnx
from lightning_tricks.deploy.engines.onnx_runtime import onnx_session
from lightning_tricks.deploy.onnx_files import Decoded
from lightning_tricks.networks import YOLOv3
from lightning_tricks.tasks import Detector

SCORE, OVERLAP, SIDE, BOXES = 0.3, 0.45, 416, 7


def _flops(variant: str, side: int) -> int:
    with torch.no_grad():
        return count_flops(lambda: YOLOv3(variant=variant)(torch.zeros(1, 3, side, side)))


def _their_cfg(network: YOLOv3, path: Path) -> str:
    """Write a .cfg with the training settings that the peers' parsers insist on."""
    settings = {"batch": 1, "subdivisions": 1, "momentum": 0.9, "decay": 0, "learning_rate": 1e-3}
    network.sections[0].set(
        **settings, burn_in=1, max_batches=1, policy="steps", steps="1,2", scales=".1,.1"
    )
    path.write_text(network.cfg_text())
    return str(path)


def _tune(model: nn.Module) -> None:
    """Give PyTorch-YOLOv3 the allocator setting and channels-last layout."""
    tune_process()
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.to(memory_format=torch.channels_last)
    # Its heads call `view`.
    for head in model.yolo_layers:
        head.register_forward_pre_hook(lambda _, args: (args[0].float().contiguous(), *args[1:]))


def train(rival: str, variant: str, batch: int, side: int, turns: Turns) -> None:
    """Tuned means bf16, channels-last, fused Adam and the allocator. Each has its own loss."""
    torch.manual_seed(0)
    images = torch.rand(batch, 3, side, side, device=DEVICE)
    labels = torch.randint(80, (batch, BOXES))
    shares = torch.cat(
        [0.25 + torch.rand(batch, BOXES, 2) / 2, 0.05 + torch.rand(batch, BOXES, 2) / 3], 2
    )
    if rival == "ours":
        boxes = box_convert(shares * side, "cxcywh", "xyxy")
        targets = [
            {"boxes": own, "labels": classes} for own, classes in zip(boxes, labels, strict=True)
        ]
        fit_in_turns(Detector(YOLOv3(variant=variant), torch.optim.Adam), (images, targets), turns)
        return
    from pytorchyolo.models import load_model
    from pytorchyolo.utils.loss import compute_loss

    with tempfile.TemporaryDirectory() as folder:
        model = load_model(_their_cfg(YOLOv3(variant=variant), Path(folder, "a.cfg"))).train()
    if tuned := "tuned" in rival:
        _tune(model)
        images = images.to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), fused=tuned or None)
    owners = torch.arange(batch).repeat_interleave(BOXES)
    rows = torch.column_stack([owners, labels.flatten(), shares.flatten(0, 1)]).to(DEVICE)
    for _ in turns:
        with autocast(DEVICE, fastest_dtype(DEVICE) if tuned else torch.float32):
            outputs = model(images)
        optimizer.zero_grad()
        compute_loss(outputs, rows, model)[0].backward()
        optimizer.step()


def training() -> None:
    for variant, batch, side, rounds in ("tiny", 8, 416, 7), ("full", 4, 256, 5):
        names = "ours", "PyTorch-YOLOv3 as shipped", "PyTorch-YOLOv3 tuned"
        rivals = {name: partial(train, name, variant, batch, side) for name in names}
        title = f"YOLOv3 {variant} step, {batch} x {side} px"
        compare_in_processes(title, rivals, rounds, 3 * batch * _flops(variant, side))


def ours(rival: str, folder: Path, photo: Path, turns: Turns) -> None:
    tune_process()
    _, loader = DetectionData(image_size=SIDE).unlabelled_dataloader(photo)
    fetch = partial(loader.dataset.__getitems__, [0])
    if rival == "ONNX Runtime":
        session = onnx_session(folder / "a.onnx")
        for _ in turns:
            outputs = session.run(None, {"images": fetch()[0].contiguous().numpy()})
            boxes, scores = (torch.from_numpy(output[0]) for output in outputs)
            rows, labels = (scores > SCORE).nonzero().T
            turns.answer = labels[batched_nms(boxes[rows], scores[rows, labels], labels, OVERLAP)]
        return
    model = Detector(
        load_darknet(folder / "a.cfg", folder / "a.weights"), score_threshold=SCORE
    ).to(DEVICE)
    model.network = freeze(
        model.network, fetch()[0].to(DEVICE), calls=0 if "uncompiled" in rival else 1e9
    )
    with torch.inference_mode():
        for _ in turns:
            batch = model.transfer_batch_to_device(fetch(), DEVICE, 0)
            turns.answer = model.predict_step(batch, 0)[0]["labels"].cpu()


def opencv(folder: Path, photo: Path, turns: Turns) -> None:
    import cv2

    tune_process()
    model = cv2.dnn.DetectionModel(str(folder / "a.weights"), str(folder / "a.cfg"))
    model.setInputParams(1 / 255, (SIDE, SIDE), swapRB=True)
    for _ in turns:
        turns.answer = model.detect(cv2.imread(str(photo)), SCORE, OVERLAP)[0]


def pytorch_yolo(tuned: bool, folder: Path, photo: Path, turns: Turns) -> None:
    from pytorchyolo.detect import detect_image
    from pytorchyolo.models import load_model

    model = load_model(str(folder / "a.cfg"), str(folder / "a.weights"))
    if tuned:
        _tune(model)
        model.forward = autocast(DEVICE, fastest_dtype(DEVICE))(model.forward)
    for _ in turns:
        turns.answer = detect_image(model, np.array(Image.open(photo)), SIDE, SCORE, OVERLAP)[:, 5]


def _mostly_the_same_classes(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """The peers stretch or pad the photo in their own ways, so their scores differ a little."""
    first, second = set(ours.tolist()), set(theirs.tolist())
    return 2 * len(first & second) >= len(first | second)


def inference(darknet: str) -> None:
    """The full network has random weights, and so finds nothing."""
    photo = Path(darknet, "data/dog.jpg")
    for variant in "tiny", "full":
        weights = Path(darknet, "yolov3-tiny.weights") if variant == "tiny" else None
        network = Detector(YOLOv3(variant=variant), weights=weights).network.eval()
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            save_darknet(network, folder / "a.weights")
            _their_cfg(network, folder / "a.cfg")
            save_onnx(
                Decoded(network),
                folder / "a.onnx",
                {"images": torch.rand(3, 3, SIDE, SIDE)},
                ["boxes", "scores"],
            )
            rivals = {
                name: partial(ours, name, folder, photo)
                for name in ("ours", "ours, uncompiled", "ONNX Runtime")
            }
            rivals["OpenCV"] = partial(opencv, folder, photo)
            rivals["PyTorch-YOLOv3 as shipped"] = partial(pytorch_yolo, False, folder, photo)
            rivals["PyTorch-YOLOv3 tuned"] = partial(pytorch_yolo, True, folder, photo)
            title = f"YOLOv3 {variant}, from a file to boxes"
            compare_in_processes(title, rivals, 15, _flops(variant, SIDE), _mostly_the_same_classes)
