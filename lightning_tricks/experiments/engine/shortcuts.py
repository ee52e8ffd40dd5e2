"""Which variants ride on the base's run or branch off it, and which turn out not to."""

from dataclasses import replace

from lightning_tricks.experiments.engine.branching import starts_late
from lightning_tricks.experiments.engine.jumping import Trail
from lightning_tricks.experiments.engine.plan import BRANCHES, Plan
from lightning_tricks.experiments.engine.record import Record, Scores
from lightning_tricks.experiments.engine.riding import Rider
from lightning_tricks.experiments.engine.store import Outcome
from lightning_tricks.experiments.engine.subject import Variant
from lightning_tricks.storage.paths import as_path


class Shortcuts:
    """Takes a shortcut only where it gives the score of a separate run. `notes` gets the others."""

    def __init__(self, notes: list[str]) -> None:
        self.notes = notes
        self._refused: set[Variant] = set()
        self._riders: dict[Variant, Rider | None] = {}

    def _refuse(self, variant: Variant, reason: str) -> None:
        if variant not in self._refused:
            self._refused.add(variant)
            self.notes.append(f"{variant.name} has whole runs of its own, since {reason}.")

    def rider(self, variant: Variant) -> Rider | None:
        if variant.tricks is None or variant in self._refused:
            return None
        if variant not in self._riders:
            self._riders[variant] = Rider.of(variant.tricks, variant.switches)
        return self._riders[variant]

    def branches(self, variant: Variant) -> bool:
        is_late = starts_late(variant.tricks or ()) and not variant.switches
        return is_late and variant not in self._refused

    def carrying(self, plan: Plan, variants: dict[str, Variant]) -> Plan:
        """Return the plan of a base's run that serves these variants, by their keys."""
        riders: dict[str, Rider] = {}
        for key, variant in variants.items():
            rider = self.rider(variant)
            # Lightning takes only one callback under each key.
            taken = [other.averager.state_key for other in riders.values() if other.averager]
            if rider and not (rider.averager and rider.averager.state_key in taken):
                riders[key] = rider
        late = [variant.tricks or () for variant in variants.values() if self.branches(variant)]
        return replace(plan, riders=riders, late_variants=late)

    def ridden(self, variant: Variant, key: str, base: Record, metric: str) -> Record | None:
        """Return a rider's record, if the base's holds what a separate run would have scored."""
        if not self.rider(variant):
            return None
        scores = base.riders.get(key)
        if base.obstacle:
            self._refuse(variant, base.obstacle)
        elif not base.shows_in_validation(metric):
            self._refuse(variant, f"{metric} is worked out after the fit")
        elif scores and metric not in scores.metrics:
            self._refuse(variant, f"{metric} takes more than one validation by the module")
        elif scores or base.diverged:
            return replace(base, validated=scores or Scores(), tested={}, returned={}, rode=True)
        return None

    def branching(self, plan: Plan, variant: Variant, base: Outcome, metric: str) -> Plan:
        """Return the plan of a variant that starts late."""
        record = base.record
        can_branch = (
            record.branch_points and record.fits == 1 and record.shows_in_validation(metric)
        )
        if not (can_branch and base.folder):
            return replace(plan)
        trail = Trail(as_path(base.folder) / BRANCHES, record.branch_points)
        return replace(plan, trail=trail, late_tricks=variant.tricks or ())

    def review(self, variant: Variant, plan: Plan, record: Record) -> None:
        """Learn from a finished run."""
        if record.is_off_track and plan.late_tricks:
            self._refuse(variant, "the run has state that a checkpoint does not hold")
        if plan.riders.keys() - record.riders.keys() and not record.diverged:
            record.obstacle = record.obstacle or "the base's run could not score it"
