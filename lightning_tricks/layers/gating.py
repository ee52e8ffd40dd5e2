"""Blocks that decide for each sample whether to run (Veit and Belongie, arXiv 1711.11503)."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_tricks.layers.blocks import ResidualBlock

Inference = Literal["deterministic", "stochastic", "all_open"]
THRESHOLD_MOMENTUM = 0.1


class Gate(nn.Module):
    """Map a feature map to 1 (execute) or 0 (skip) for each sample.

    Training draws the decision by straight-through Gumbel-softmax. Deterministic inference opens
    the gate where the log-odds exceed `threshold`. A threshold of 0 would open a gate of
    probability 0.6 always, so it follows the quantile that keeps the sampled rate instead.
    """

    threshold: Tensor
    always_open: Tensor

    def __init__(self, channels: int, hidden: int = 16, temperature: float = 1.0) -> None:
        super().__init__()
        self.temperature = temperature
        self.inference: Inference = "deterministic"
        #: Lists that collect the decisions. Unlike hooks, they come and go around compiled code.
        self.records: list[list[Tensor]] = []
        self.embed = nn.Linear(channels, hidden)
        self.norm = nn.BatchNorm1d(hidden)
        self.decide = nn.Linear(hidden, 2)
        # At the start a block runs for 87% of the samples, whatever they show.
        nn.init.normal_(self.decide.weight, std=0.001)
        self.decide.bias.data.copy_(torch.tensor([0.1, 2.0]))
        self.register_buffer("threshold", torch.zeros(()))
        self.register_buffer("always_open", torch.tensor(False))

    def log_odds(self, x: Tensor) -> Tensor:
        """Return log P(execute) − log P(skip)."""
        # Samples can differ by less than half precision resolves.
        with torch.autocast(x.device.type, enabled=False):
            hidden, norm = self.embed(x.mean((2, 3)).to(self.embed.weight.dtype)), self.norm
            if norm.training and len(x) == 1:
                statistics = norm.running_mean, norm.running_var
                hidden = F.batch_norm(hidden, *statistics, norm.weight, norm.bias, eps=norm.eps)
            else:
                hidden = norm(hidden)
            skip, execute = self.decide(hidden.relu()).float().unbind(1)
            return execute - skip

    def forward(self, x: Tensor) -> Tensor:
        decisions = self._decisions(x)
        for record in self.records:
            record.append(decisions)
        return decisions

    def _decisions(self, x: Tensor) -> Tensor:
        if not self.training and self.inference == "all_open":
            return torch.ones(len(x), device=x.device)
        log_odds = self.log_odds(x)
        if self.training or self.inference == "stochastic":
            # The difference of two Gumbel variables is logistic, and their softmax a sigmoid.
            noisy = log_odds + torch.rand_like(log_odds).logit(eps=1e-7)
            soft = (noisy / self.temperature).sigmoid()
            decisions = (noisy > 0).float() + (soft - soft.detach())
        else:
            decisions = (log_odds > self.threshold).float()
        if self.training:
            with torch.no_grad():
                cut = threshold_for_rate(log_odds, log_odds.sigmoid().mean())
                # A batch that overflowed must not spoil the threshold for good.
                cut = torch.where(cut.isfinite(), cut, self.threshold).to(self.threshold.dtype)
                self.threshold.lerp_(cut, THRESHOLD_MOMENTUM)
        # This keeps a forced gate in the graph, so that DDP finds no unused parameters.
        return torch.where(self.always_open, 1.0, decisions)


def threshold_for_rate(log_odds: Tensor, rate: Tensor | float) -> Tensor:
    """Return the threshold that the share of `log_odds` nearest to `rate` exceeds."""
    values = log_odds.sort().values
    cuts = torch.cat([values[:1] - 1, (values[:-1] + values[1:]) / 2, values[-1:] + 1])
    shares = torch.linspace(1, 0, len(cuts), device=cuts.device)
    # There is no cut between equal values.
    tied = F.pad(values[:-1] == values[1:], (1, 1))
    return cuts.gather(0, ((shares - rate).abs() + 2 * tied).argmin()[None])[0]


class GatedBlock(ResidualBlock):
    """Compute relu(shortcut + z · branch(x)), where z is the gate's decision for each sample.

    Training runs the branch on every sample, since a closed gate learns from what it missed.
    Evaluation runs it only on the samples whose gate is open. x must not be negative.
    """

    def __init__(self, branch: nn.Module, projection: nn.Module | None, gate: Gate) -> None:
        super().__init__(branch, projection, post=nn.ReLU(inplace=True))
        self.gate = gate

    def forward(self, x: Tensor) -> Tensor:
        decisions = self.gate(x)
        shortcut = x if self.projection is None else self.projection(x)
        if not self.training and torch.compiler.is_compiling() and torch.onnx.is_in_onnx_export():
            return self._gathered(x, shortcut, decisions)
        if self.training or torch.compiler.is_compiling() or torch.jit.is_tracing():
            return self.masked(x, shortcut, decisions)

        chosen = decisions.nonzero()[:, 0]
        if len(chosen) == len(x):
            return self.post(self.branch(x) + shortcut)
        # An identity shortcut is past a ReLU already.
        output = x if self.projection is None else shortcut.relu()
        if len(chosen) == 0:
            return output
        inputs = _samples(x, chosen)
        kept = inputs if self.projection is None else _samples(shortcut, chosen)
        return _with_samples(output, chosen, self.post(self.branch(inputs) + kept))

    def _gathered(self, x: Tensor, shortcut: Tensor, decisions: Tensor) -> Tensor:
        """Skip without an `if`, so that one graph saves the work at any batch size."""
        chosen = decisions.nonzero()[:, 0]
        # The tracer asks this to pick a layout. The graph drops the check, and takes any count.
        torch._check(chosen.shape[0] > 1)
        return self.post(shortcut.index_put((chosen,), shortcut[chosen] + self.branch(x[chosen])))

    def masked(self, x: Tensor, shortcut: Tensor, decisions: Tensor) -> Tensor:
        residual = self.branch(x)
        return self.post(shortcut + residual * decisions.to(residual.dtype).view(-1, 1, 1, 1))


def _samples(x: Tensor, indices: Tensor) -> Tensor:
    """Return x[indices] in the layout of x, by copying whole samples."""
    if x.is_contiguous():
        return x.index_select(0, indices)
    return x.permute(0, 2, 3, 1).index_select(0, indices).permute(0, 3, 1, 2)


def _with_samples(x: Tensor, indices: Tensor, samples: Tensor) -> Tensor:
    """Return a copy of x in which `samples` stand at `indices`."""
    return x.clone().index_copy_(0, indices, samples.to(x.dtype))


def find_gates(network: nn.Module) -> dict[str, Gate]:
    return {name: module for name, module in network.named_modules() if isinstance(module, Gate)}


@contextmanager
def recorded_decisions(network: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list that collects each gate's decisions, in the order in which the gates run."""
    decisions: list[Tensor] = []
    gates = find_gates(network).values()
    for gate in gates:
        gate.records.append(decisions)
    try:
        yield decisions
    finally:
        for gate in gates:
            gate.records = [record for record in gate.records if record is not decisions]
