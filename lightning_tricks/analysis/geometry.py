"""The shape of the loss around one set of weights, and between two."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lightning_tricks.core.preserve import preserved_buffers_and_modes
from lightning_tricks.optim.statistics import recomputed_statistics, tracks_statistics

Shape = Literal["line", "bezier", "polychain"]
Weights = Mapping[str, Tensor]
Batch = Sequence[Tensor]
Loss = Callable[[Tensor, Tensor], Tensor]


def sharpness(network: nn.Module, loss: Loss, batches: Sequence[Batch], steps: int = 20) -> float:
    """Return the largest eigenvalue of the Hessian of the mean loss, in evaluation mode.

    It uses so many steps of Lanczos' method, which unlike power iteration is not drawn to a large
    negative eigenvalue. Rescaling weights changes it, so compare only like networks.
    """
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    sizes, count = [p.numel() for p in parameters], sum(len(batch[0]) for batch in batches)

    def flat(output: Tensor, **options: Any) -> Tensor:
        parts = torch.autograd.grad(output, parameters, materialize_grads=True, **options)
        return torch.cat([part.reshape(-1) for part in parts])

    def product(vector: Tensor) -> Tensor:
        total = torch.zeros_like(vector)
        for inputs, targets in batches:
            gradient = flat(loss(network(inputs), targets), create_graph=True)
            total += flat(gradient @ vector) * (len(inputs) / count)
        return total

    start = torch.randn(sum(sizes), generator=torch.Generator().manual_seed(0)).to(parameters[0])
    vector, previous, beside = start / start.norm(), 0 * start, [0.0]
    diagonal: list[float] = []
    with preserved_buffers_and_modes(network), torch.enable_grad():
        network.eval()
        while len(diagonal) < steps and (not diagonal or beside[-1] > 1e-8):
            image = product(vector) - beside[-1] * previous
            diagonal.append(float(image @ vector))
            image -= diagonal[-1] * vector
            beside.append(float(image.norm()))
            vector, previous = image / beside[-1], vector
    matrix = torch.tensor(diagonal).diag() + torch.tensor(beside[1:-1]).diag(-1)
    return float(torch.linalg.eigvalsh(matrix)[-1]) if matrix.isfinite().all() else torch.nan


def path_coefficients(shape: Shape, t: float) -> tuple[float, float, float]:
    """Return the shares of the start, the bend and the end at t (arXiv 1802.10026).

    >>> path_coefficients("bezier", 0.25), path_coefficients("polychain", 0.25)
    ((0.5625, 0.375, 0.0625), (0.5, 0.5, 0.0))
    """
    if shape == "bezier":
        return (1 - t) ** 2, 2 * t * (1 - t), t**2
    if shape == "polychain":
        return max(0.0, 1 - 2 * t), 1 - abs(1 - 2 * t), max(0.0, 2 * t - 1)
    return 1 - t, 0.0, t


class WeightPath:
    """A path between two state dicts of a network, whose one bend starts midway.

    The network lends its layers and is left as it was.
    """

    def __init__(self, network: nn.Module, start: Weights, end: Weights, shape: Shape) -> None:
        self.network, self.shape = network, shape
        own = dict(network.named_parameters())
        self.start, self.end = (
            {k: ends[k].to(own[k]).clone() for k in own} for ends in (start, end)
        )
        self.bend = {k: self.start[k].lerp(self.end[k], 0.5).requires_grad_() for k in own}

    def at(self, t: float) -> Callable[[Tensor], Tensor]:
        """Return the network at a point of the path, as a function."""
        a, b, c = path_coefficients(self.shape, t)
        weights = {
            k: a * self.start[k] + b * bend + c * self.end[k] for k, bend in self.bend.items()
        }
        return lambda inputs: torch.func.functional_call(self.network, weights, (inputs,))

    def train(
        self, loss: Loss, batches: Iterable[Batch], optimizer: torch.optim.Optimizer
    ) -> Iterator[float]:
        """Move the bend, which `optimizer` holds, for one random t a batch. Yields the losses."""
        with preserved_buffers_and_modes(self.network):
            self.network.train()
            for inputs, targets in batches:
                optimizer.zero_grad()
                (value := loss(self.at(float(torch.rand(())))(inputs).float(), targets)).backward()
                optimizer.step()
                yield float(value.detach())

    @torch.no_grad()
    def outputs(self, t: float, train: Sequence[Batch], scored: Sequence[Batch]) -> Tensor:
        """Return the outputs on `scored` at t, with BatchNorm statistics from `train`."""
        network = self.at(t)
        with preserved_buffers_and_modes(self.network):
            self.network.eval()
            layers = [layer.train() for layer in self.network.modules() if tracks_statistics(layer)]
            with recomputed_statistics(layers):
                for inputs, _ in train if layers else []:
                    network(inputs)
            self.network.eval()
            return torch.cat([network(inputs).float() for inputs, _ in scored])
