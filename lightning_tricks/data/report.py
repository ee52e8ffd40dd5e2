"""What was left out or assumed in reading a dataset, and how much of that is too much."""

from collections import defaultdict
from collections.abc import Mapping

from lightning_tricks.data.decoding import UnreadableImageError

UNREADABLE = "Left out, because the image cannot be read"
NO_IMAGE = "Left out, because the image is missing"
# More losses of one kind than both of these are a fault of the whole dataset, not of some files.
TOLERATED_IMAGES = 5
TOLERATED_SHARE = 0.05
SHOWN_IN_ERRORS = 5


class Report:
    """The places in a dataset where something was clipped, dropped or assumed, by reason."""

    def __init__(self) -> None:
        self.places: dict[str, list[str]] = defaultdict(list)

    def add(self, reason: str, place: str) -> None:
        self.places[reason].append(place)

    def extend(self, other: "Report") -> None:
        for reason, places in other.places.items():
            self.places[reason] += places

    def text(self, limit: int | None = None) -> str:
        lines = []
        for reason, places in self.places.items():
            shown = places[:limit]
            lines += [f"{reason} ({len(places):,}):", *(f"  {place}" for place in shown)]
            if len(shown) < len(places):
                lines.append(f"  and {len(places) - len(shown):,} more")
        return "\n".join(lines)

    def refuse_heavy_losses(self, remedies: Mapping[str, str], kept: int) -> None:
        """Raise if too many images were lost for one of the reasons that have a remedy."""
        for reason, remedy in remedies.items():
            lost = self.places.get(reason, [])
            if lost and (not kept or len(lost) > max(TOLERATED_IMAGES, TOLERATED_SHARE * kept)):
                shown = "\n  ".join(lost[:SHOWN_IN_ERRORS])
                error = UnreadableImageError if reason == UNREADABLE else ValueError
                raise error(
                    f"{len(lost):,} image(s) would be {reason[0].lower()}{reason[1:]}, and "
                    f"{kept:,} would remain:\n  {shown}\n{remedy}"
                )
