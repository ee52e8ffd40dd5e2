"""The engines of `freeze`, and int8."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

from lightning_tricks.analysis import calibrate_gates
from lightning_tricks.deploy import freeze, freezing, frozen
from lightning_tricks.deploy.engines.onnx_runtime import ONNXRuntime
from lightning_tricks.deploy.engines.open_vino import OpenVINO
from lightning_tricks.deploy.onnx_files import checked_graph
from lightning_tricks.layers.gating import recorded_decisions
from lightning_tricks.networks import AdaNet
from tests.helpers import run_python

ENGINES = pytest.mark.parametrize("engine", [ONNXRuntime, OpenVINO], ids=lambda kind: kind.name)
IMAGES = torch.randn(32, 3, 16, 16, generator=torch.Generator().manual_seed(0))


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        self.near = nn.Conv2d(8, 4, 1)
        self.far = nn.Conv2d(8, 2, 3)

    def forward(self, images):
        features = self.body(images)
        return {"near": self.near(features), "far": self.far(features)}


def timed(monkeypatch, *seconds):
    """Let torch and then the engines take so long, and never compile."""
    times = iter(seconds)
    monkeypatch.setattr(freezing, "seconds_of", lambda *_: 1)
    monkeypatch.setattr(freezing, "COMPILE_SECONDS", float("inf"))
    monkeypatch.setattr(frozen, "seconds_of", lambda *_: next(times))


@pytest.mark.parametrize(
    ("seconds", "winner"),
    [((1, 2, 3), "torch"), ((3, 1, 2), "openvino"), ((3, 2, 1), "onnxruntime")],
)
def test_the_fastest_engine_is_kept_and_answers_as_the_network(monkeypatch, seconds, winner):
    timed(monkeypatch, *seconds)
    network = TwoHeads().eval()
    fast = freeze(network, IMAGES[:2], dtype=torch.float32)
    assert fast.engine == winner
    inputs = IMAGES[:2], IMAGES[2:4], IMAGES[:5], IMAGES[:2, :, :9]
    # An engine must not write later answers over earlier ones.
    answers = [fast(images) for images in inputs]
    for images, answer in zip(inputs, answers, strict=True):
        torch.testing.assert_close(answer, network(images), atol=1e-5, rtol=1e-4)


@ENGINES
def test_a_graph_of_a_gated_network_skips_for_any_batch(monkeypatch, engine):
    timed(monkeypatch, 2, 1)
    monkeypatch.setattr(frozen, "GRAPH_ENGINES", [engine])
    network = AdaNet(8).eval()
    images = IMAGES * torch.rand(32, 1, 1, 1) * 4
    calibrate_gates(network, images, 0.5)
    fast = freeze(network, images[:1], dtype=torch.float32)
    assert fast.engine == engine.name
    answers = torch.cat([fast(image[None]) for image in images])
    torch.testing.assert_close(answers, network(images), atol=1e-5, rtol=1e-4)

    # Masking would multiply the NaN of a closed block by zero, and pass it on.
    graph = checked_graph(network, {"images": images[:3]})
    block = network.blocks[-1]
    for tensor in graph.graph.initializer:
        if tuple(tensor.dims) == block.branch[3].weight.shape:
            tensor.raw_data = np.full(tensor.dims, np.nan, np.float32).tobytes()
    with recorded_decisions(network) as decisions:
        network(images)
    (spoilt,) = engine(graph.SerializeToString())(images)
    is_closed = decisions[-1] == 0
    assert 0 < is_closed.sum() < 32
    torch.testing.assert_close(spoilt[is_closed], answers[is_closed], atol=1e-5, rtol=1e-4)
    assert not torch.allclose(spoilt[~is_closed], answers[~is_closed], atol=1e-3)


def test_an_engine_that_answers_otherwise_is_not_used(monkeypatch):
    class Wrong(ONNXRuntime):
        def __call__(self, *inputs):
            return [-output for output in super().__call__(*inputs)]

    timed(monkeypatch, 2, 1)
    monkeypatch.setattr(frozen, "GRAPH_ENGINES", [Wrong])
    assert freeze(TwoHeads(), IMAGES[:2], dtype=torch.float32).engine == "torch"


@ENGINES
def test_int8_is_close_for_any_batch_size_and_survives_a_copy(monkeypatch, capsys, engine):
    monkeypatch.setattr(frozen, "GRAPH_ENGINES", [engine])
    network = TwoHeads().eval()
    labelled = [(images, torch.zeros(8)) for images in IMAGES.split(8)]
    small = freeze(network, IMAGES[:2], dtype=torch.float32, calibration=labelled)
    assert small.engine == engine.name
    assert f"{small.int8_error:.1%}" in capsys.readouterr().out
    expected = network(IMAGES)["far"]
    answer = small(IMAGES)["far"]
    assert 1e-3 < (answer - expected).norm() / expected.norm() < 0.05
    for count in range(1, 8):
        torch.testing.assert_close(small(IMAGES[:count])["far"], answer[:count], atol=0.02, rtol=0)
    for twin in copy.deepcopy(small), pickle.loads(pickle.dumps(small)):
        torch.testing.assert_close(twin(IMAGES)["far"], answer, atol=0.02, rtol=0)
        assert twin.engine == engine.name
    with pytest.raises(ValueError, match="only the batch size"):
        small(IMAGES[:2, :, :9])


@pytest.mark.parametrize(
    ("network", "calibration", "message"),
    [
        (TwoHeads(), [], "no batches"),
        (TwoHeads(), IMAGES, "batches with rows of"),
        (TwoHeads(), [IMAGES.byte()], "batches with rows of"),
        (AdaNet(8), [IMAGES], "gated"),
        (nn.Linear(16, 2), [IMAGES], "has none"),
    ],
)
def test_what_cannot_be_int8_is_refused(network, calibration, message):
    with pytest.raises(ValueError, match=message):
        freeze(network, IMAGES[:2], calibration=calibration)


def test_openvinos_telemetry_is_never_imported(tmp_path):
    # This takes the real package's place, so nothing could be sent even if the test failed.
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('It was imported.')")
    script = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
from lightning_tricks.deploy.engines.open_vino import imported_openvino
print("CPU" in imported_openvino().Core().available_devices, "openvino_telemetry" in sys.modules)
"""
    assert run_python("-c", script).split() == ["True", "False"]


SIGNAL_SCRIPT = """
import gc, signal, torch
from lightning_tricks.deploy.engines.open_vino import OpenVINO
from lightning_tricks.deploy.onnx_files import checked_graph
rows = torch.randn(3, 2)
content = checked_graph(torch.nn.Linear(2, 2), {"rows": rows}).SerializeToString()
engines = [OpenVINO(content), OpenVINO(content)]
for engine in engines:
    engine(rows)
del engine
while engines:
    del engines[0]
    gc.collect()
signal.signal(signal.SIGINT, lambda *_: print("handled"))
signal.raise_signal(signal.SIGINT)
"""


def test_a_signal_is_handled_after_engines_were_freed():
    assert run_python("-c", SIGNAL_SCRIPT).split() == ["handled"]


def test_compiled_code_in_float32_is_held_to_float32s_tolerance(monkeypatch):
    def nearly(network):
        return lambda images: {name: 1.01 * maps for name, maps in network(images).items()}

    timed(monkeypatch, 2, 1)
    monkeypatch.setattr(freezing, "GRAPH_SECONDS", float("inf"))
    monkeypatch.setattr(freezing, "COMPILE_SECONDS", 0)
    monkeypatch.setattr(frozen.inductor, "compiled", nearly)
    assert freeze(TwoHeads(), IMAGES[:2], dtype=torch.float32).engine == "torch"


def test_int8_keeps_a_mask_and_names_what_cannot_be_traced():
    class Masking(TwoHeads):
        def forward(self, images):
            return super().forward(images)["near"] > 0

    class Branching(TwoHeads):
        def forward(self, images):
            return super().forward(images if images.max() > 2 else -images)

    network = Masking().eval()
    mask = freeze(network, IMAGES[:2], dtype=torch.float32, calibration=[IMAGES])(IMAGES)
    assert (mask == network(IMAGES)).float().mean() > 0.95
    with pytest.raises(ValueError, match="must not branch"):
        freeze(Branching(), IMAGES[:2], calibration=[IMAGES])
