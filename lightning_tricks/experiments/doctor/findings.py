"""What a check concludes."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """What was seen and, unless all is well, what to change.

    Only a check that was made in full, and could have failed, is `ok`. One that could not be made
    is `skipped`, and its message says why.
    """

    status: Literal["ok", "note", "skipped", "fault"]
    check: str
    message: str
