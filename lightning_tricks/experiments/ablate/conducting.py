"""A whole study, from its first run to its result."""

from collections.abc import Callable, Sequence

from lightning_tricks.experiments.ablate import rows
from lightning_tricks.experiments.ablate.result import Study
from lightning_tricks.experiments.ablate.rounds import MOST_SEEDS, Design, Rounds
from lightning_tricks.experiments.ablate.suggestions import (
    Callbacks,
    call_text,
    finalists,
    python_lines,
    suited_tricks,
)
from lightning_tricks.experiments.engine.subject import Variant
from lightning_tricks.experiments.engine.trainings import Trainings

MOST_VARIANTS = 1000


def conduct(
    trainings: Trainings,
    variants: Sequence[Variant],
    design: Design,
    lines: Callable[[Callbacks], list[str]] = python_lines,
) -> Study:
    """Judge the variants or, if there are none, search for tricks and word them as `lines`."""
    if len(variants) > MOST_VARIANTS:
        raise ValueError(f"A study takes at most {MOST_VARIANTS:,} variants. Search with tune.")
    with trainings:
        if variants:
            study = _judge(trainings, variants, design, trainings.subject.first_seed)
        else:
            study = _search(trainings, design, lines)
        trainings.remove_branch_points()
    study.trainings = trainings.calls
    return study


def _judge(
    trainings: Trainings, variants: Sequence[Variant], design: Design, first_seed: int
) -> Study:
    calls = trainings.calls
    rounds = Rounds(trainings, variants, design, first_seed)
    rounds.run()
    base = rows.described(rounds, trainings.base)
    if not (trainings.is_judged and trainings.metric and trainings.mode):
        cause = "every run diverged" if base["seeds"] else "no run started within max_time"
        raise FloatingPointError(f"There is nothing to judge: {cause}.")
    return Study(
        trainings.metric,
        trainings.mode,
        rounds.rule().margin,
        design.margin is not None,
        list(range(first_seed, first_seed + base["seeds"])),
        base,
        [rows.judged(rounds, variant, base) for variant in variants],
        trainings.calls - calls,
        _notes(rounds),
        trainings.store.folder if trainings.store else None,
    )


def _notes(rounds: Rounds) -> list[str]:
    trainings = rounds.trainings
    notes = list(trainings.notes)
    runs = trainings.outcomes.values()
    notes += dict.fromkeys(note for outcome in runs for note in outcome.record.notes)
    if trainings.store and trainings.store.changed:
        notes.append(f"Earlier runs were not used, since {trainings.store.changed[0]} has changed.")
    for outcome in rounds.outcomes(trainings.base)[:1]:
        if outcome.record.fits > 1 and outcome.record.source(trainings.metric or "") != "returned":
            notes.append(f"A run has {outcome.record.fits} fits, and only the last is judged.")
    if trainings.is_out_of_time:
        notes.append("The time ran out. Run the study again to go on.")
    return notes


def _search(trainings: Trainings, design: Design, lines: Callable[[Callbacks], list[str]]) -> Study:
    subject = trainings.subject
    facts = trainings.alone(trainings.base, subject.first_seed).record.facts
    if not facts:
        raise ValueError("To choose tricks, the base must train in a Trainer, and not diverge.")
    tricks = suited_tricks(facts)
    variants = [subject.with_callbacks(t.name, {t.cls: t.arguments}) for t in tricks]
    study = _judge(trainings, variants, design, subject.first_seed)
    sign = 1 if study.mode == "max" else -1
    chosen = finalists(tricks, study.variants, sign, study.margin)
    if not chosen or trainings.is_out_of_time:
        study.notes.append("No trick was confirmed to help.")
        return study

    names = [" + ".join(call_text(*item) for item in callbacks.items()) for callbacks in chosen]
    variants = list(map(subject.with_callbacks, names, chosen))
    # The winners were chosen for their luck too, and so must not meet the same seeds again.
    fresh = subject.first_seed + MOST_SEEDS
    study.confirmation = _judge(trainings, variants, design, fresh)
    gains = {
        sign * row["difference"]: callbacks
        for row, callbacks in zip(study.confirmation.variants, chosen, strict=True)
        if row["verdict"] == "better"
    }
    if gains:
        study.lines = lines(gains[max(gains)])
    else:
        study.notes.append("No trick was confirmed to help.")
    return study
