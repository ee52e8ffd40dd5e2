"""`compile=True` makes whole graphs, and changes nothing but the speed."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.data import DataLoader

from lightning_tricks.callbacks import EMA, SWAG, FineTuning, NaturalGradient
from lightning_tricks.networks import ConvNet
from lightning_tricks.tasks import Classifier, step_parts
from tests.devices import steps
from tests.helpers import make_trainer

SGD = partial(torch.optim.SGD, lr=1e-3, momentum=0.5)


@pytest.fixture
def use_backend(monkeypatch):
    """Return a function that makes any graph break an error, and counts the graphs."""

    def use(name):
        counter = CompileCounterWithBackend(name)
        monkeypatch.setattr(
            torch, "compile", partial(torch.compile, backend=counter, fullgraph=True)
        )
        return counter

    yield use
    torch.compiler.reset()


@pytest.mark.parametrize("name", steps.TASKS)
def test_every_task_compiles_without_a_break_and_trains_as_before(name, use_backend):
    # Tracing the backward pass too is slow, so only the step with the most side effects does it.
    counter = use_backend("aot_eager" if name == "AdaNetClassifier" else "eager")
    keys = ["generator_optimizer", "discriminator_optimizer"] if name == "GAN" else ["optimizer"]
    states = []
    for compiles in False, True:
        module = steps.build(name, compile=compiles, **dict.fromkeys(keys, SGD))
        length = 2 if name.startswith("Detector") else steps.STEPS
        make_trainer(max_steps=length).fit(module, steps.loader(name))
        assert (counter.frame_count > 0) == compiles
        states.append(module.state_dict())
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-4)
    assert counter.frame_count <= 4


def test_the_number_of_boxes_does_not_compile_the_detector_again(use_backend):
    counter = use_backend("eager")
    rng = torch.Generator().manual_seed(0)
    targets = [[steps.boxes(n, rng), *[steps.boxes(0, rng)] * 7] for n in (2, 2, 5, 3, 9, 4)]
    batches = [(torch.rand(8, 3, 32, 32), boxes) for boxes in targets]
    module = steps.build("Detector", compile=True)
    make_trainer(max_epochs=1).fit(module, DataLoader(batches, batch_size=None))
    assert counter.frame_count <= 2


def batch_normed(**options):
    torch.manual_seed(0)
    return Classifier(ConvNet(steps.CLASSES, 1, [4, 4]), SGD, **options)


@pytest.mark.parametrize(
    "make_callbacks",
    [
        lambda: [EMA(0.5, serve=False), SWAG(0, rank=2)],
        lambda: [FineTuning(1)],
        lambda: [NaturalGradient(every=3)],
    ],
    ids=["averages and their replay", "thawing", "hooks"],
)
def test_callbacks_checkpoints_and_copies_notice_nothing(make_callbacks, use_backend):
    use_backend("eager")
    data = steps.loader("Classifier")
    plain = batch_normed()
    make_trainer(max_epochs=2, callbacks=make_callbacks()).fit(plain, data, data)
    module = batch_normed(compile=True)
    trainer = make_trainer(max_epochs=2, callbacks=make_callbacks())
    trainer.fit(module, data, data)
    trainer.save_checkpoint("compiled.ckpt")
    loaded = Classifier.load_from_checkpoint("compiled.ckpt")
    assert loaded.compiles
    for other in module, loaded, copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        torch.testing.assert_close(other.state_dict(), plain.state_dict())


def test_only_training_is_compiled(use_backend):
    counter = use_backend("eager")
    module = batch_normed(compile=True)
    data = steps.loader("Classifier")
    make_trainer(max_epochs=1).fit(module, data, data)
    graphs = counter.frame_count
    images = torch.randn(3, 1, 8, 8)
    module.train()(images)
    program = torch.export.export(module.eval(), (images,))
    torch.testing.assert_close(program.module()(images), module(images))
    assert counter.frame_count == graphs <= 2


def test_a_lasting_hook_is_run_and_reported(use_backend, monkeypatch):
    counter = use_backend("eager")
    monkeypatch.setattr(step_parts, "HOOKED_CALLS_BEFORE_WARNING", 2)
    module = batch_normed(compile=True)
    calls = []
    module.network.register_forward_hook(lambda *_: calls.append(1))
    with pytest.warns(UserWarning, match="compile=True has no effect"):
        make_trainer(max_epochs=1).fit(module, steps.loader("Classifier"))
    assert (len(calls), counter.frame_count) == (steps.STEPS, 0)
