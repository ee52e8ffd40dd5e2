"""`freeze`, in float and in int8, beside the float engines: `python -m benchmarks engines`.

The peers run a plain ONNX export of timm's network or, for YOLOv3, of ours, with their own choice
of precision. The weights are random.
"""

import tempfile
from functools import partial
from pathlib import Path

import timm
import torch
from torch import nn

from benchmarks.timing import Turns, compare_in_processes, tune_process
from lightning_tricks.deploy import freeze
from lightning_tricks.deploy.engines.onnx_runtime import onnx_session
from lightning_tricks.deploy.engines.open_vino import imported_openvino
from lightning_tricks.networks import NFResNet, YOLOv3

RESNET_18 = partial(timm.create_model, "resnet18", zero_init_last=False)
TINY = partial(YOLOv3, variant="tiny")
#: Ours, the peer's, and the side of an image.
CASES = {
    "NF-ResNet-50": (
        partial(NFResNet, 50, skip_init=1),
        partial(timm.create_model, "nf_resnet50"),
        224,
    ),
    "ResNet-18": (RESNET_18, RESNET_18, 224),
    "YOLOv3-tiny": (TINY, TINY, 416),
    "YOLOv3": (YOLOv3, YOLOv3, 416),
}


def _images(case: str, count: int = 1) -> torch.Tensor:
    side = CASES[case][2]
    return torch.rand(count, 3, side, side, generator=torch.Generator().manual_seed(0))


def _built(case: str, of_peer: bool) -> nn.Module:
    torch.manual_seed(0)
    return CASES[case][of_peer]().eval()


def ours(case: str, int8: bool, turns: Turns) -> None:
    tune_process()
    images = _images(case)
    calibration = [_images(case, 4)] if int8 else None
    frozen = freeze(_built(case, False), images, calibration=calibration)
    print(f"{case} runs in {frozen.engine}{', in int8' if int8 else ''}.", flush=True)
    for _ in turns:
        frozen(images)


def in_openvino(case: str, path: Path, turns: Turns) -> None:
    tune_process()
    images = _images(case).numpy()
    settings = {"PERFORMANCE_HINT": "LATENCY"}
    request = imported_openvino().Core().compile_model(path, "CPU", settings).create_infer_request()
    for _ in turns:
        request.infer([images], share_inputs=True)


def in_onnx_runtime(case: str, path: Path, turns: Turns) -> None:
    tune_process()
    feed = {"images": _images(case).numpy()}
    session = onnx_session(path)
    for _ in turns:
        session.run(None, feed)


def main() -> None:
    for case, (_, _, side) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "peer.onnx")
            network = _built(case, True)
            torch.onnx.export(
                network, (_images(case),), path, input_names=["images"], verbose=False
            )
            rivals = {
                "ours, int8": partial(ours, case, True),
                "ours, float": partial(ours, case, False),
                "OpenVINO": partial(in_openvino, case, path),
                "ONNX Runtime": partial(in_onnx_runtime, case, path),
            }
            compare_in_processes(f"{case}, 1 x {side} px", rivals, 21)
