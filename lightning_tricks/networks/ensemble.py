"""An ensemble of classifiers."""

import copy
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from lightning_tricks.optim.ensembling import fit_mixture_weights, mix_log_probabilities
from lightning_tricks.storage.weight_files import load_weights, read_weights


class Ensemble(nn.Module):
    """Average the probabilities of networks that return logits.

    The output is the logarithm of that average, so it serves as logits in turn.

    Args:
        members: The networks.
        weights: Relative weight of each; equal by default.
    """

    weights: Tensor

    def __init__(
        self, members: Sequence[nn.Module], weights: Sequence[float] | None = None
    ) -> None:
        super().__init__()
        shares = torch.ones(len(members)) if weights is None else torch.as_tensor(weights).float()
        if len(members) == 0:
            raise ValueError("An ensemble needs at least one member.")
        if (
            shares.shape != (len(members),)
            or (shares < 0).any()
            or not 0 < shares.sum() < torch.inf
        ):
            raise ValueError(f"Give {len(members)} weights, none negative and not all 0: {weights}")
        self.members = nn.ModuleList(members)
        self.register_buffer("weights", shares / shares.sum())

    @classmethod
    def from_files(
        cls,
        network: nn.Module | Callable[[], nn.Module],
        paths: str | Path | Iterable[str | Path],
        weights: Sequence[float] | None = None,
    ) -> Self:
        """Load snapshots or the checkpoints of independent runs, in evaluation mode.

        Args:
            network: A module to copy for each member, or a function that makes one. It may be
                the LightningModule that was saved, or the network within it.
            paths: `.safetensors` and `.ckpt` files, or a folder of snapshots.
            weights: Relative weight of each; equal by default.
        """
        if isinstance(paths, str | Path):
            folder, paths = Path(paths), sorted(Path(paths).glob("*.safetensors"))
            if not paths:
                raise ValueError(f"{folder} is not a folder with .safetensors files.")
        members = []
        for path in paths:
            member = copy.deepcopy(network) if isinstance(network, nn.Module) else network()
            load_weights(member, read_weights(Path(path)), str(path))
            members.append(member)
        return cls(members, weights).eval()

    def member_log_probabilities(self, inputs: Tensor) -> Tensor:
        return torch.stack([member(inputs).float().log_softmax(1) for member in self.members])

    def forward(self, inputs: Tensor) -> Tensor:
        return mix_log_probabilities(self.member_log_probabilities(inputs), self.weights)

    @torch.no_grad()
    def fit_weights(self, batches: Iterable[tuple[Tensor, Tensor]]) -> Self:
        """Fit the weights to validation batches, and stay in evaluation mode. Score elsewhere."""
        self.eval()
        device = self.weights.device
        pairs = [(self.member_log_probabilities(x.to(device)), y.to(device)) for x, y in batches]
        members, labels = zip(*pairs, strict=True)
        self.weights.copy_(fit_mixture_weights(torch.cat(members, 1), torch.cat(labels)))
        return self
