"""An output layer that scores only the classes that a hash suggests (arXiv 1412.7479)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# The logit of a class that was not retrieved. Unlike −∞, it leaves a loss finite.
UNSCORED = -1e4
WINDOW = 4


def _counts(values: Tensor, length: int) -> Tensor:
    """Return `bincount`, which on a device would wait to learn the largest value."""
    if values.is_cpu:
        return values.bincount(minlength=length)
    return values.new_zeros(length).index_add_(0, values, torch.ones_like(values))


class HashedLinear(nn.Linear):
    """A linear layer whose rows are filed in tables by their winner-take-all codes.

    A code says which of four random entries of a vector is the largest. The rows that share the
    most buckets with an input are scored. The tables follow the weights by themselves.

    Args:
        in_features: Length of the inputs.
        out_features: Classes.
        bias: As in `nn.Linear`. The hash does not see it.
        retrieved: Rows that are scored for each input.
        tables: More find the best row more often, and take longer.
        codes: Codes that make one table's key; by default so many that a bucket has about 16 rows.
        rehash_every: Training passes between two builds of the tables.
    """

    windows: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        retrieved: int = 100,
        tables: int = 128,
        codes: int | None = None,
        rehash_every: int = 10,
    ) -> None:
        super().__init__(in_features, out_features, bias)
        codes = codes or max(1, out_features.bit_length() // 2 - 2)
        if in_features < WINDOW or min(retrieved, tables, rehash_every) < 1 or codes > 10:
            raise ValueError(
                "HashedLinear needs 4 or more inputs, positive sizes and up to 10 codes"
            )
        self.retrieved, self.rehash_every = min(retrieved, out_features), rehash_every
        windows = torch.rand(tables, codes, in_features).topk(WINDOW).indices
        self.register_buffer("windows", windows)
        self._index: tuple[Tensor, Tensor] | None = None
        self._passes = 0
        self.register_load_state_dict_post_hook(HashedLinear._forget)

    def _forget(self, *_: object) -> None:
        self._index = None

    def train(self, mode: bool = True) -> "HashedLinear":
        if mode != self.training:
            self._forget()
        return super().train(mode)

    def keys(self, vectors: Tensor) -> Tensor:
        """Return each vector's bucket in each table, numbered through all tables."""
        tables, codes, _ = self.windows.shape
        entries = vectors.index_select(1, self.windows.flatten()).view(-1, tables, codes, WINDOW)
        digits = WINDOW ** torch.arange(codes, device=vectors.device)
        offsets = WINDOW**codes * torch.arange(tables, device=vectors.device)
        return (entries.argmax(3) * digits).sum(2) + offsets

    def _tables(self) -> tuple[Tensor, Tensor]:
        """Return the rows sorted by bucket, and where each bucket starts among them."""
        if self._index is None or self._index[0].device != self.weight.device:
            tables, codes, _ = self.windows.shape
            keys = torch.cat([self.keys(rows).int() for rows in self.weight.split(1024)]).flatten()
            sizes = _counts(keys, tables * WINDOW**codes)
            self._index = (keys.argsort() // tables).int(), F.pad(sizes.cumsum(0), (1, 0))
        return self._index

    @torch.no_grad()
    def retrieve(self, inputs: Tensor) -> Tensor:
        """Return, for each input, the rows that collide with it most often."""
        (rows, starts), keys = self._tables(), self.keys(inputs)
        first, sizes = starts[keys].flatten(), (starts[keys + 1] - starts[keys]).flatten()
        buckets = torch.repeat_interleave(sizes)
        places = (
            torch.arange(len(buckets), device=keys.device)
            + (first + sizes - sizes.cumsum(0))[buckets]
        )
        hits = rows[places] + buckets // keys.shape[1] * self.out_features
        votes = _counts(hits, len(inputs) * self.out_features).view(len(inputs), -1)
        return votes.topk(self.retrieved, sorted=False).indices

    def candidates(self, inputs: Tensor, labels: Tensor | None = None) -> Tensor:
        """Return the retrieved classes, which include any `labels`."""
        if self.training:
            self._passes += 1
            self._index = self._index if self._passes % self.rehash_every else None
        classes = self.retrieve(inputs)
        if labels is not None:
            present = (classes == labels[:, None]).any(1)
            classes[:, 0] = torch.where(present, classes[:, 0], labels)
        return classes

    def logits_of(self, classes: Tensor, inputs: Tensor) -> Tensor:
        logits = (F.embedding(classes, self.weight) @ inputs[:, :, None]).squeeze(2)
        return logits if self.bias is None else logits + self.bias[classes]

    def scores(self, inputs: Tensor, labels: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the `candidates` and their logits."""
        classes = self.candidates(inputs, labels)
        return classes, self.logits_of(classes, inputs)

    def forward(self, inputs: Tensor, labels: Tensor | None = None) -> Tensor:
        """Return logits for all classes, of which those that were not retrieved are very low."""
        classes, logits = self.scores(inputs, labels)
        unscored = logits.new_full((len(inputs), self.out_features), UNSCORED)
        return unscored.scatter(1, classes, logits)
