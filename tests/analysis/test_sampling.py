import numpy as np
import pytest
import scipy.linalg
import scipy.stats
import timm
import torch
from sklearn.neighbors import NearestNeighbors

from lightning_tricks.analysis import Sampler, quality_scores, seeded_noise
from lightning_tricks.analysis.extractors import load_extractor, metric_name
from lightning_tricks.analysis.sample_quality import class_variety
from lightning_tricks.core.pixels import to_bytes
from lightning_tricks.networks import BigGANGenerator


@pytest.mark.parametrize(("limit", "std"), [(1, 0.5396), (2, 0.8796), (None, 1)])
def test_noise_is_distributed_as_if_large_entries_were_redrawn(limit, std):
    noise, normal = seeded_noise(range(400), 128, limit).flatten(), torch.randn(80_000)
    assert noise.std().item() == pytest.approx(std, rel=0.01)
    assert scipy.stats.ks_2samp(noise, normal[normal.abs() <= (limit or 99)]).pvalue > 0.01
    assert noise.abs().max() <= (limit or 99)


@pytest.mark.parametrize("limit", [0, -1, float("nan")])
def test_a_bad_truncation_is_refused(limit):
    with pytest.raises(ValueError, match="truncation must be positive"):
        seeded_noise([0], 4, limit)


def test_an_image_depends_only_on_seed_class_and_truncation():
    generator = BigGANGenerator(16, 3, 4, split_noise=True)
    sampler = Sampler.of(generator)
    state = {k: v.clone() for k, v in generator.state_dict().items()}
    rng = torch.get_rng_state()
    many = sampler.sample(torch.arange(40) % 3, range(40), 0.5)
    torch.testing.assert_close(generator.state_dict(), state, rtol=0, atol=0)
    assert generator.training
    assert torch.get_rng_state().equal(rng)
    generator.norm.running_mean += 5
    torch.testing.assert_close(sampler.sample(torch.tensor([1]), [37], 0.5)[0], many[37])
    assert not torch.allclose(sampler.sample(torch.tensor([1]), [37], 1.0)[0], many[37], atol=0.01)


@pytest.mark.parametrize("limit", [0.2, None])
def test_standing_statistics_normalise_the_noise_of_their_truncation(limit):
    generator, seen = BigGANGenerator(8, 3, 4), []
    sampler = Sampler.of(generator)
    with sampler.standing(limit):
        first_norm = generator.stages[0][0].rectifiers[0].norm.norm
        first_norm.register_forward_hook(lambda *args: seen.append(args[2]))
        sampler.generate(seeded_noise(range(600), 128, limit), torch.arange(600) % 3)
    variance, mean = torch.var_mean(torch.cat(seen), (0, 2, 3))
    assert (variance - 1).abs().max() < 0.1
    assert mean.abs().max() < 0.1


def test_bytes_survive_the_round_trip_and_nothing_wraps():
    levels = torch.arange(256)
    assert to_bytes(levels / 127.5 - 1, black=-1).tolist() == levels.tolist()
    assert to_bytes(torch.tensor([-1.5, 1.5]), black=-1).tolist() == [0, 255]


def test_scores_equal_their_formulas():
    real, fake, logits = torch.randn(90, 5), 0.7 * torch.randn(90, 5) + 0.5, 2 * torch.randn(90, 4)
    scores = quality_scores(real, fake, logits)
    x, y = real.double().numpy(), fake.double().numpy()
    a, b = np.cov(x.T), np.cov(y.T)
    frechet = ((x.mean(0) - y.mean(0)) ** 2).sum() + np.trace(a + b - 2 * scipy.linalg.sqrtm(a @ b))
    xx, yy, xy = ((p @ q.T / 5 + 1) ** 3 for p, q in ((x, x), (y, y), (x, y)))
    apart = ~np.eye(90, dtype=bool)
    p = logits.double().softmax(1).numpy()

    def covered(points, support):
        radii = NearestNeighbors(n_neighbors=3).fit(support).kneighbors()[0][:, -1]
        return (scipy.spatial.distance.cdist(points, support) <= radii).any(1).mean()

    expected = {
        "frechet": frechet.real,
        "kernel": xx[apart].mean() + yy[apart].mean() - 2 * xy.mean(),
        "score": np.exp(scipy.stats.entropy(p, p.mean(0), axis=1).mean()),
        "precision": covered(y, x),
        "recall": covered(x, y),
    }
    assert scores == pytest.approx(expected, rel=1e-5)


def test_variety_is_the_ratio_of_spreads_in_each_class():
    real, labels = torch.randn(9, 6), torch.tensor([0, 0, 0, 1, 1, 2, 2, 2, 2])
    fake = real * torch.tensor([0.5, 1, 0])[labels, None] + 3
    assert class_variety(real, fake, labels) == pytest.approx({0: 0.5, 2: 0})


def test_only_the_standard_inception_is_called_fid():
    names = [metric_name("frechet", name) for name in ("inception", "inception_v3.tv_in1k")]
    assert names == ["fid", "frechet_inception_v3_tv_in1k"]


def test_a_timm_extractor_sees_what_timms_own_preprocessing_shows(monkeypatch):
    network = timm.create_model("test_resnet").eval()
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: network)
    config = timm.data.resolve_model_data_config(network)
    images = torch.randint(256, (2, *config["input_size"]), dtype=torch.uint8)
    features, logits = load_extractor("test_resnet")(images)
    mean, std = torch.tensor([config["mean"], config["std"]])[..., None, None]
    torch.testing.assert_close(logits, network((images / 255 - mean) / std))
    torch.testing.assert_close(logits, network.fc(features))


def test_the_standard_inception_equals_torchmetrics(monkeypatch):
    from torchmetrics.image.fid import NoTrainInceptionV3

    port = pytest.importorskip("torch_fidelity.feature_extractor_inceptionv3")
    # Its weights are a download, so both get the same untrained ones.
    monkeypatch.setattr(port, "load_state_dict_from_url", lambda *args, **kwargs: {})
    monkeypatch.setattr(port.FeatureExtractorInceptionV3, "load_state_dict", lambda *args: None)
    networks = []
    for make in (
        lambda: load_extractor("inception"),
        lambda: NoTrainInceptionV3("", ["2048"], None, False),
    ):
        torch.manual_seed(0)
        networks.append(make())
    images = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    features, logits = networks[0](images)
    torch.testing.assert_close(features, networks[1](images))
    assert logits.shape == (2, 1008)


def test_an_unknown_extractor_is_named():
    with pytest.raises(ValueError, match="Cannot load the extractor 'nonsense'"):
        load_extractor("nonsense")
