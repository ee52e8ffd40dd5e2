import pytest
import torch
from torch import nn

from lightning_tricks.storage.allocation import TooLargeError, build_within


@pytest.mark.parametrize("shape", [(128, 128, 3, 3), (1, 20_000), (20_000, 1)])
def test_an_orthogonal_initialisation_fits_in_the_size_of_its_weight(shape):
    stored = torch.empty(shape).nbytes
    weight = build_within(lambda: nn.init.orthogonal_(torch.empty(shape)), stored, 1)
    assert torch.linalg.matrix_norm(weight.flatten(1), 2).item() == pytest.approx(1, abs=1e-4)


def test_a_table_of_two_short_vectors_is_stopped_before_it_exists():
    with pytest.raises(TooLargeError):
        build_within(lambda: torch.arange(10**5)[:, None] * torch.arange(10**5), 10**6, 1)
