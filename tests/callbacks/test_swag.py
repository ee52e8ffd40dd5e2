import pytest
import torch
from torch import nn

from lightning_tricks.callbacks import SWAG
from lightning_tricks.optim.averaging import add_to_variance_, sample_swag
from tests.callbacks import toys
from tests.callbacks.scenarios import assert_statistics_fit
from tests.callbacks.subjects import epoch_ends
from tests.callbacks.toys import Toy, X, Y, fit
from tests.helpers import make_trainer


class WithForward(Toy):
    def forward(self, x):
        return self.net(x)


def flat(state):
    return torch.cat([value.flatten().double() for value in state.values()])


def test_moments_equal_the_authors_example():
    class Scripted(Toy):
        def on_before_optimizer_step(self, optimizer):
            self.net[3].bias.grad = None
            self.net[3].bias.data.fill_([1, 2, 4, 9][self.current_epoch])

    swag = SWAG(0, rank=3)
    fit([swag], Scripted())
    state = swag.state_dict()
    mean, variance = (state[key]["net.3.bias"][0].item() for key in ("average", "variance"))
    assert (mean, variance + mean**2) == pytest.approx((4, 25.5))
    deviations = [column["net.3.bias"][0].item() for column in state["deviations"]]
    assert deviations == pytest.approx([0.5, 5 / 3, 5])


def test_a_small_variance_survives_a_large_mean():
    values, mean, variance = 100 + 1e-2 * torch.randn(20, 50), torch.zeros(50), torch.zeros(50)
    for count, value in enumerate(values, 1):
        add_to_variance_(variance, value - mean.lerp_(value, 1 / count), count)
    torch.testing.assert_close(
        variance, values.double().var(0, correction=0).float(), rtol=0.01, atol=0
    )


@pytest.mark.parametrize("rank", [0, 3, 20])
def test_the_sample_covariance_matches_the_formula_across_layers(rank):
    swag = SWAG(0, rank=rank)
    path = torch.stack([flat(w) for w in epoch_ends(fit([swag], max_epochs=6).recorder).values()])
    expected = path.var(0, correction=0).diag()
    if rank:
        deviations = (path - path.cumsum(0) / torch.arange(1, 7)[:, None])[-rank:]
        expected = (expected + deviations.T @ deviations / (len(deviations) - 1)) / 2
    state = swag.state_dict()
    moments = state["average"], state["variance"], state["deviations"]
    samples = torch.stack([flat(sample_swag(*moments)) for _ in range(4000)])
    spread = expected.diag().sqrt()
    assert ((samples.T.cov() - expected) / spread.outer(spread)).abs().max() < 0.1
    assert ((samples.mean(0) - path.mean(0)) / spread).abs().max() < 0.1


def test_the_model_average_is_the_mean_of_sampled_networks_with_their_own_statistics():
    swag = SWAG(0)
    module = fit([swag], WithForward(nn.BatchNorm1d)).module
    before = flat(module.state_dict())
    generator, probabilities = torch.Generator().manual_seed(0), []
    for _ in range(3):
        with swag.sampled(generator):
            assert_statistics_fit(module.state_dict())
            probabilities.append(module.eval()(X).softmax(1))
    assert not torch.allclose(*probabilities[:2])
    predicted = swag.predict(toys.loader(), samples=3, kind="logits")
    torch.testing.assert_close(predicted, sum(probabilities) / 3)
    assert torch.equal(flat(module.state_dict()), before)


def test_a_new_trainer_samples_from_a_checkpoint():
    trained, loaded = SWAG(0), SWAG(0)
    fit([trained, toys.every_epoch()], WithForward())
    make_trainer(callbacks=loaded).validate(WithForward(), toys.loader(), "epochs/epoch=3.ckpt")
    torch.testing.assert_close(loaded.predict(X, 4), trained.predict(X, 4))


def test_sampling_works_after_the_trainer_has_tested():
    run = fit([swag := SWAG(0), toys.every_epoch()], WithForward(nn.BatchNorm1d))
    expected = swag.outputs(X, 2)
    run.trainer.test(run.module, toys.loader(), ckpt_path="best", verbose=False)
    torch.testing.assert_close(swag.outputs(X, 2), expected)


def test_a_cut_epoch_leaves_no_trace_in_the_moments():
    whole, resumed = SWAG(0, rank=3), SWAG(0, rank=3)
    fit([whole], max_epochs=5)
    fit([SWAG(0, rank=3), toys.every_step()], data=toys.ResumableLoader(), max_steps=14)
    fit([resumed], data=toys.ResumableLoader(), ckpt_path="steps/step=14.ckpt", max_epochs=5)
    torch.testing.assert_close(*(swag.sample(torch.Generator()) for swag in (whole, resumed)))


def test_sampling_too_early_is_an_error():
    with pytest.raises(RuntimeError, match="averaged nothing"):
        SWAG().sample()


class Headed(WithForward):
    """Takes dict batches, returns a dict, and is trained with any loss."""

    def __init__(self, criterion, outputs, norm=nn.Identity):
        super().__init__(norm)
        self.net[3], self.criterion = nn.Linear(6, outputs), criterion

    def forward(self, x):
        return {"scores": self.net(x)}

    def loss(self, batch):
        return self.criterion(self.net(batch["x"]), batch["y"])


def rows(targets):
    return toys.loader([{"x": x, "y": y} for x, y in zip(X, targets, strict=True)])


@pytest.mark.filterwarnings("error:Assuming that the outputs are logits of")
@pytest.mark.parametrize(
    ("criterion", "targets", "width", "link"),
    [
        (nn.CrossEntropyLoss(label_smoothing=0.1), Y.argmax(1), 2, lambda x: x.softmax(-1)),
        (nn.BCEWithLogitsLoss(), (Y[:, :1] > 0).float(), 1, torch.sigmoid),
        (nn.BCEWithLogitsLoss(), (Y > 0).float(), 2, torch.sigmoid),
        (lambda x, y: (x.softmax(1) - y).pow(2).mean(), Y.softmax(1), 2, lambda x: x.softmax(-1)),
        (nn.MSELoss(), Y, 2, None),
        (lambda x, y: (x - y).abs().mean(), Y[:, :1], 1, None),
    ],
)
def test_the_training_loss_tells_what_the_outputs_are(criterion, targets, width, link):
    fit([swag := SWAG(0)], Headed(criterion, width), rows(targets))
    members = swag.outputs(rows(targets), 5)["scores"]
    assert members.shape == (5, 32, width)
    mean, spread = swag.mean_and_spread({"x": X}, 5)
    torch.testing.assert_close(spread["scores"], members.std(0, correction=0))
    torch.testing.assert_close(mean["scores"], members.mean(0))
    expected = link(members).mean(0) if link else mean
    torch.testing.assert_close(swag.predict(rows(targets), 5), expected)


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm1d])
@pytest.mark.parametrize("serve", [True, False])
def test_samples_come_straight_from_a_checkpoint(norm, serve):
    fit([swag := SWAG(0, serve=serve), toys.every_epoch()], WithForward(norm))
    module, path = WithForward(norm), "epochs/epoch=3.ckpt"
    posterior = SWAG.from_checkpoint(path, module, toys.loader())
    before = flat(module.state_dict())
    torch.testing.assert_close(posterior.outputs(X, 3), swag.outputs(X, 3))
    torch.testing.assert_close(posterior.outputs((X, Y), 3), swag.outputs(X, 3))
    with posterior.sampled(torch.Generator().manual_seed(0)):
        torch.testing.assert_close(module.eval()(X), swag.outputs(X, 1)[0])
    assert torch.equal(flat(module.state_dict()), before)
    if norm is nn.BatchNorm1d:
        with pytest.raises(ValueError, match="training data"):
            SWAG.from_checkpoint(path, module).outputs(X)
