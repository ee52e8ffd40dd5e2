from collections import OrderedDict
from dataclasses import dataclass

import pytest
import torch
from scipy.optimize import minimize_scalar
from torch import nn

from lightning_tricks.networks import Ensemble
from lightning_tricks.optim.outputs import concatenate_outputs


def test_probabilities_are_averaged_not_logits():
    members, x = [nn.Linear(3, 4), nn.Linear(3, 4)], 9 * torch.randn(5, 3)
    first, second = (member(x).softmax(1) for member in members)
    torch.testing.assert_close(Ensemble(members)(x).softmax(1), (first + second) / 2)
    torch.testing.assert_close(Ensemble(members, [3, 1])(x).exp(), 0.75 * first + 0.25 * second)


def test_predicting_uses_running_statistics_and_leaves_the_members_alone():
    member = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout())
    x = torch.randn(5, 3)
    predicted = Ensemble([member], kind="logits").predict(x)
    assert member[1].training
    assert member[1].num_batches_tracked == 0
    torch.testing.assert_close(predicted, member.eval()(x).softmax(1))


def test_fitted_weights_minimise_the_likelihood():
    members, x = [nn.Linear(3, 4), nn.Linear(3, 4)], 5 * torch.randn(400, 3)
    labels = torch.multinomial(Ensemble(members, [4, 1])(x).exp(), 1)[:, 0]

    def loss(share):
        return nn.functional.nll_loss(Ensemble(members, [share, 1 - share])(x), labels).item()

    best = minimize_scalar(loss, bounds=(0, 1)).x
    fitted = Ensemble(members).fit_weights(zip(x.split(64), labels.split(64), strict=True))
    assert fitted.weights.tolist() == pytest.approx([best, 1 - best], abs=2e-3)


def test_checkpoints_of_independent_runs_load_into_their_network():
    members, x = [nn.Linear(3, 4), nn.Linear(3, 4)], torch.randn(5, 3)
    for index, member in enumerate(members):
        state = {f"network._orig_mod.{key}": value for key, value in member.state_dict().items()}
        torch.save({"state_dict": state}, f"{index}.ckpt")
    loaded = Ensemble.from_files(lambda: nn.Linear(3, 4), ["0.ckpt", "1.ckpt"])
    torch.testing.assert_close(loaded(x), Ensemble(members)(x))
    with pytest.raises(ValueError, match=r"0\.ckpt holds 0 networks"):
        Ensemble.from_files(nn.Linear(3, 4, bias=False), ["0.ckpt"])


@pytest.mark.parametrize("arguments", [([],), ([nn.Identity()], [1, 1]), ([nn.Identity()], [-1])])
def test_an_empty_or_badly_weighted_ensemble_is_refused(arguments):
    with pytest.raises(ValueError, match=r"member|weights"):
        Ensemble(*arguments)


@dataclass
class ModelOutput(OrderedDict):
    logits: torch.Tensor = None
    hidden: tuple = None
    cache: object = None

    def __post_init__(self):
        self.update({key: value for key, value in vars(self).items() if value is not None})


class LanguageModel(nn.Embedding):
    def forward(self, input_ids=None, attention_mask=None):
        logits = super().forward(input_ids) * attention_mask[..., None]
        return ModelOutput(logits, (logits, -logits), object())


@pytest.mark.filterwarnings("error")
def test_dict_batches_and_structured_outputs():
    members = [LanguageModel(7, 5), LanguageModel(7, 5)]
    inputs = {"input_ids": torch.randint(7, (3, 4)), "attention_mask": torch.ones(3, 4)}
    logits = torch.stack([member(**inputs).logits for member in members])
    ensemble, batch = Ensemble(members), inputs | {"names": ["a", "b", "c"]}
    outputs = ensemble.outputs(batch)
    torch.testing.assert_close((outputs.logits, outputs.hidden), (logits, (logits, -logits)))
    torch.testing.assert_close(ensemble.predict(batch), logits.softmax(-1).mean(0))


def test_what_may_not_be_logits_is_asked_for_or_announced():
    members, x = [nn.Linear(3, 1), nn.Linear(3, 1)], torch.randn(50, 3)
    outputs = torch.stack([member(x) for member in members])
    with pytest.raises(ValueError, match="may not be logits"):
        Ensemble(members)(x)
    with pytest.warns(UserWarning, match="logits of 4 classes"):
        Ensemble([nn.Linear(3, 4)])(x)
    binary = Ensemble(members, kind="binary_logits")
    torch.testing.assert_close(binary(x).sigmoid(), outputs.sigmoid().mean(0))
    assert binary.fit_weights([(x, (outputs[0] > 0).float())]).weights[0] > 0.9
    regression = Ensemble(members, kind="values")
    expected = outputs.mean(0), outputs.std(0, correction=0)
    torch.testing.assert_close(regression.mean_and_spread(x), expected)
    torch.testing.assert_close(regression(x), expected[0])
    soft = nn.Sequential(nn.Linear(3, 4), nn.Softmax(1))
    torch.testing.assert_close(Ensemble([soft]).predict(x), soft(x))


def test_batches_of_unequal_length_are_filled_up():
    joined = concatenate_outputs([(torch.ones(1, n), torch.tensor(0.5)) for n in (1, 2)])
    expected = torch.tensor([[1, torch.nan], [1, 1]]), torch.tensor([0.5, 0.5])
    torch.testing.assert_close(joined, expected, equal_nan=True)
