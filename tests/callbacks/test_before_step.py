"""However a module steps its optimizer, a callback does what it does in automatic optimization."""

import pytest
import torch

from lightning_tricks.callbacks import FineTuning, GradientClipping, NaturalGradient, WeightPenalty
from tests.callbacks import toys

CALLBACKS = {
    "clipping": lambda: GradientClipping(0.01, "adaptive"),
    "penalty": lambda: WeightPenalty(l2=0.3),
    "fine-tuning": lambda: FineTuning(1, 0.1),
    "natural gradient": lambda: NaturalGradient(every=2),
}


class Wrapping(torch.optim.Optimizer):
    """Leaves the update to two inner optimizers."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})
        parameters = self.param_groups[0]["params"]
        self.inner = [toys.SGD(parameters[:1]), toys.SGD(parameters[1:])]

    def second_step(self):
        for inner in self.inner:
            inner.step()

    def step(self, closure=None):
        if closure:
            closure()
        self.second_step()


class Stepping(toys.ManualToy):
    def __init__(self, way, **options):
        super().__init__(**options)
        self.way = way

    def training_step(self, batch, batch_idx):
        def backward():
            self.zero_grad()
            self.manual_backward(self.loss(batch))

        self.way(self.optimizers(), backward)


WAYS = {
    "bare": (toys.SGD, lambda o, backward: (backward(), o.optimizer.step())),
    "bare closure": (toys.SGD, lambda o, backward: o.optimizer.step(backward)),
    "two calls, as SAM": (Wrapping, lambda o, backward: (backward(), o.second_step())),
    "bare wrapper": (Wrapping, lambda o, backward: (backward(), o.optimizer.step())),
    "wrapped wrapper": (Wrapping, lambda o, backward: o.step(backward)),
}


@pytest.mark.parametrize("name", CALLBACKS)
@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_step_gives_the_same_weights(name, way):
    optimizer, step = WAYS[way]
    run = toys.fit([CALLBACKS[name]()], Stepping(step, optimizer=optimizer), max_epochs=2)
    expected = toys.fit([CALLBACKS[name]()], max_epochs=2).module
    torch.testing.assert_close(run.module.state_dict(), expected.state_dict())
    assert not run.trainer.optimizers[0]._optimizer_step_pre_hooks


def test_a_bare_step_with_a_scaler_is_refused_before_it_is_taken():
    module = toys.ManualToy(bare=True)
    with pytest.raises(ValueError, match="still scaled"):
        toys.fit([GradientClipping(1.0)], module, plugins=toys.with_scaler())
    torch.testing.assert_close(module.state_dict(), toys.Toy().state_dict())


def test_an_update_without_any_optimizer_is_refused():
    def by_hand(optimizer, backward):
        backward()
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.data -= parameter.grad

    with pytest.raises(ValueError, match="GradientClipping had no chance"):
        toys.fit([GradientClipping(1.0)], Stepping(by_hand))
