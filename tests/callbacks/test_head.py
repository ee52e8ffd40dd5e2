"""Every user of the head finds the same one, wherever it is defined."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_tricks.analysis import initialize
from lightning_tricks.analysis.running import find_heads
from lightning_tricks.callbacks import FineTuning, GradientClipping, Initialization
from lightning_tricks.deploy.fine_tuning import start_classifier_from
from tests.callbacks import toys
from tests.callbacks.transformers_toys import Wrapper, batch_for, bert, gpt2, loader_for


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(4, 4)
        self.outer = nn.Linear(4, 4)

    def forward(self, x):
        return x + self.outer(self.inner(x[None]).relu_())[0]


class HeadsFirst(nn.Module):
    def __init__(self, outputs=2, run=lambda body, x: body(x)):
        super().__init__()
        self.mean = nn.Linear(4, outputs)
        self.shift = nn.Linear(4, outputs)
        self.stem = nn.Linear(4, 4)
        self.body = Block()
        self.run = run

    def forward(self, x):
        features = self.run(self.body, self.stem(x))
        return self.mean(features) + self.shift(features)


def toy(**options):
    module = toys.Toy()
    module.net = HeadsFirst(**options)
    return module


def moved(module, callback, data=None, **options):
    before = toys.weights(module)
    after = toys.weights(toys.fit([callback], module, data, **options).module)
    return {name.rpartition(".")[0] for name in before if not before[name].equal(after[name])}


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_fine_tuning_trains_all_heads_and_nothing_else(reentrant):
    def run(body, x):
        return body(x) if reentrant is None else checkpoint(body, x, use_reentrant=reentrant)

    assert moved(toy(run=run), FineTuning(None)) == {"net.mean", "net.shift"}


def test_a_compiled_network_has_its_last_layer_for_a_head():
    module = toys.Toy()
    module.net.compile(backend="eager", fullgraph=True)
    assert moved(module, FineTuning(None)) == {"net.3"}


def test_each_optimizer_has_a_head():
    assert moved(toys.ToyGAN(), FineTuning(None)) == {"generator.3", "critic.2"}


def test_the_heads_of_transformers():
    assert moved(Wrapper(bert), FineTuning(None), loader_for(bert)) == {"model.classifier"}
    assert moved(Wrapper(gpt2), FineTuning(None), loader_for(gpt2)) == {"model.transformer.wte"}
    body = gpt2().transformer
    assert find_heads(body, batch_for(gpt2)["input_ids"]) == [body.h[-1].mlp.c_proj]


def test_adaptive_clipping_spares_every_head():
    named = GradientClipping(
        0.01, "adaptive", ["net.mean.weight", "net.shift.weight"], clip_head=True
    )
    found = toys.fit([GradientClipping(0.01, "adaptive")], toy()).module
    torch.testing.assert_close(found.state_dict(), toys.fit([named], toy()).module.state_dict())


def test_fixup_zeroes_the_heads_that_run_last_or_says_that_it_guesses():
    module = toy()
    module.make_optimizer = lambda parameters: torch.optim.SGD(parameters, 0)
    network = toys.fit([Initialization("fixup")], module, toys.dict_loader()).module.net
    assert [layer.weight.any() for layer in (network.mean, network.shift)] == [False, False]
    assert network.stem.weight.any()
    with pytest.warns(UserWarning, match=r"Assuming that body\.outer"):
        initialize(HeadsFirst(), "fixup")


def test_fixup_covers_gpt2_and_leaves_a_tied_head():
    initialize(network := gpt2(), "fixup", batch_for(gpt2))
    assert network.lm_head.weight.any()
    assert not network.transformer.h[0].mlp.c_proj.weight.any()


def test_heads_of_another_size_are_known_from_the_shapes(tmp_path):
    saved = HeadsFirst(5)
    torch.save(saved.state_dict(), path := tmp_path / "weights.pt")
    network = HeadsFirst(2)
    fresh = copy.deepcopy(network)
    assert "mean is new" in start_classifier_from(network, path)
    assert network.body.outer.weight.equal(saved.body.outer.weight)
    assert network.shift.weight.equal(fresh.shift.weight)

    torch.save(nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 2)).state_dict(), path)
    with pytest.raises(ValueError, match="another network"):
        start_classifier_from(nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2)), path)
