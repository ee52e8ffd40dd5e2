"""What a run remembers of its split, and what follows from that for today's images."""

from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from lightning_tricks.data.identities import Identities, Keys, Mask
from lightning_tricks.data.sides import SPARE, TRAIN, VAL, Sides, SplitSettings

GROUPS = "trained", "val", "test", "spare"


@dataclass(frozen=True)
class SplitRecord:
    """The split with which a run last trained.

    An image is in two groups where the dataset had copies of it on both sides, or where it
    trained before a resume changed the settings.

    Attributes:
        settings: The arguments that made the split.
        trained: Every image that the run has trained on, before any resume too.
        val: Its validation images.
        test: Its test images.
        spare: The images among the training files that it neither trained nor validated on.
    """

    settings: SplitSettings
    trained: Identities
    val: Identities
    test: Identities
    spare: Identities

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"settings": asdict(self.settings)}
        for name, group in self._groups().items():
            state[name] = {"keys": torch.tensor(group.keys), "paths": torch.tensor(group.paths)}
        return state

    @classmethod
    def read(cls, state: Any) -> Self:
        """Undo `state`, trusting nothing about it."""
        names = ("settings", *GROUPS)
        if not (isinstance(state, dict) and all(isinstance(state.get(n), dict) for n in names)):
            raise ValueError(f"The stored split is damaged: it needs {', '.join(names)}.")
        groups = {name: _read_group(state[name], name) for name in GROUPS}
        return cls(SplitSettings.read(state["settings"]), **groups)

    def _groups(self) -> dict[str, Identities]:
        return {name: getattr(self, name) for name in GROUPS}

    def also_trained_on(self, images: Identities) -> Self:
        """Add training images, which thereby stop being held out."""
        new_keys = np.setdiff1d(images.keys, self.trained.keys)
        groups = {
            name: group.select(~np.isin(group.keys, new_keys))
            for name, group in self._groups().items()
        }
        groups["trained"] = self.trained.joined(images)
        return type(self)(self.settings, **groups)

    def _among(self, images: Identities, group: Identities) -> Mask:
        """Mark the members of a group. A path counts only where the content is unknown."""
        known_keys = np.concatenate([each.keys for each in self._groups().values()])
        saved_again = images.share_a_path_with(group) & ~np.isin(images.keys, known_keys)
        return np.isin(images.keys, group.keys) | np.isin(images.keys, images.keys[saved_again])

    def trained_on(self, images: Identities) -> Mask:
        return self._among(images, self.trained)

    def leaks(self, images: Identities, split: str) -> Mask:
        """Mark the images that trained, but for those that the run itself scored in this split."""
        return self.trained_on(images) & ~np.isin(images.keys, self._groups()[split].keys)

    def only_held_out(self, images: Identities) -> Mask:
        """Mark the images that the run scored and never trained on."""
        held = self._among(images, self.val) | self._among(images, self.test)
        return held & ~self.trained_on(images)

    def restore_sides(self, images: Identities, by_rule: Sides, has_own_val: bool) -> Sides:
        """Put known images on their recorded side, and leave new ones where the rule put them."""
        groups = {TRAIN: self.trained, SPARE: self.spare}
        if not has_own_val:
            groups[VAL] = self.val
        sides = by_rule.copy()
        memberships = np.zeros(len(sides), int)
        for side, group in groups.items():
            members = self._among(images, group)
            sides[members] = side
            memberships += members

        # A split by order may have parted the copies of an image. Each side gets as many again.
        keys, counts = np.unique(images.keys[memberships > 1], return_counts=True)
        at_trained_path = images.share_a_path_with(self.trained)
        for key in keys[counts > 1]:
            rows = np.flatnonzero(images.keys == key)
            rows = rows[np.lexsort((by_rule[rows], at_trained_path[rows]))]
            val_count = 0 if has_own_val else np.count_nonzero(self.val.keys == key)
            spare_count = np.count_nonzero(self.spare.keys == key)
            sides[rows] = SPARE
            sides[rows[:val_count]] = VAL
            if key in self.trained.keys:
                sides[rows[val_count + spare_count :]] = TRAIN
        return sides


def _read_group(state: dict[str, Any], name: str) -> Identities:
    keys = _read_keys(state.get("keys"), name)
    paths = _read_keys(state.get("paths"), name)
    if len(keys) != len(paths):
        raise ValueError(f"The stored split is damaged: {name} needs a path hash for each key.")
    return Identities(keys, paths)


def _read_keys(value: Any, name: str) -> Keys:
    # A sparse or expanded tensor can claim any length in a few bytes.
    dense = isinstance(value, Tensor) and value.layout == torch.strided and value.is_contiguous()
    if not dense or value.is_meta or value.is_nested or value.dtype != torch.int64:
        raise ValueError(f"The stored split is damaged: {name} must hold int64 tensors.")
    if value.ndim != 1:
        raise ValueError(f"The stored split is damaged: {name} must hold vectors.")
    return value.cpu().numpy().copy()
