"""Choosing the metric of a study, and its direction, from its first run."""

from lightning_tricks.core.metrics import choose_metric, direction
from lightning_tricks.experiments.engine.record import RETURNED, Record


def judged_metric(record: Record, metric: str | None, mode: str | None) -> tuple[str, str]:
    """Return the metric to judge by, and whether its `min` or its `max` is best."""
    if metric:
        record.value(metric)
    else:
        metric = _returned_metric(record)
    monitor = record.monitor if record.monitor and record.monitor[0] in record.names else None
    if record.returned and not metric and not (monitor and monitor[0] in record.returned):
        monitor = None
    candidates = list(record.returned) or record.names
    # Any mode will do here: the direction comes next.
    metric = choose_metric(candidates, metric, "min", monitor)[0]
    known = record.directions.get(metric) or direction(metric)
    monitored = monitor[1] if monitor and monitor[0] == metric else None
    if not mode and known and monitored and known != monitored:
        raise ValueError(
            f"{metric} is monitored with mode={monitored!r}, but its name or class says {known!r}. "
            "Lightning's callbacks take 'min' unless they are told. Give the study a mode."
        )
    return choose_metric(candidates, metric, mode or monitored or known)


def _returned_metric(record: Record) -> str | None:
    """Name a bare number after the one logged metric that it equals, if there is one."""
    if list(record.returned) != [RETURNED]:
        return None
    logged = record.tested | record.validated.metrics
    equal = [name for name, value in logged.items() if value == record.returned[RETURNED]]
    return equal[0] if len(equal) == 1 and equal[0] not in ("epoch", "step") else RETURNED
