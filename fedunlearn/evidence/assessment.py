"""Measures a candidate on the requester's forget set, in the same way for every method."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from fedunlearn.data.records import Mask
from fedunlearn.evidence import verdicts
from fedunlearn.evidence.metrics import classification_metrics
from fedunlearn.evidence.outputs import (
    Outputs,
    compute_outputs,
    correct_with,
    frozen_head,
    refreshed,
)
from fedunlearn.evidence.statistics import membership_auc
from fedunlearn.evidence.triage import Triage
from fedunlearn.evidence.tuning import TUNING
from fedunlearn.evidence.verdicts import Rate
from fedunlearn.findings import (
    ERASED_PARTS,
    Change,
    Erasure,
    Finding,
    Findings,
    Interval,
    Losses,
    Ordinary,
    Part,
    worst,
)
from fedunlearn.models.classifier import Classifier
from fedunlearn.request import MIN_REPORTABLE
from fedunlearn.schema import Document

STAGES = ("before", "after", "refreshed", "restored")
LOSS_EDGES = np.arange(-5, 2.1, 0.5)
NO_RECORDS = Finding(
    verdict="inconclusive",
    reason="The requester has none of the request's images, so nothing was measured on them.",
)
BROKEN = Finding(verdict="not-forgotten", reason="The candidate's outputs are not finite.")
D = TypeVar("D", bound=Document)


def assess(triage: Triage, candidate: Classifier, rng: np.random.Generator) -> Findings:
    """Measure a candidate on each part of the request, and judge each."""
    if not len(triage.forget):
        return Findings(conclusions=[NO_RECORDS])
    models = candidate, refreshed(candidate, triage.remaining, rng)
    # Each list holds what the original, the candidate and the refreshed candidate make of a set.
    forget = [triage.forget, *(compute_outputs(model, triage.forget.records) for model in models)]
    reference = [
        triage.reference,
        *(compute_outputs(model, triage.reference.records) for model in models),
    ]
    if not all(np.isfinite(seen.logits).all() for seen in forget + reference):
        return Findings(conclusions=[BROKEN])

    found, erasures, ordinary = dict[Part, Finding](), dict[Part, Erasure](), None
    for part, rows in triage.parts.items():
        stages, records, count = [f[rows] for f in forget], int(rows.sum()), triage.counts[part]
        if part in ERASED_PARTS:
            finding, erasure = (
                _class_erasure(triage, stages, reference)
                if part == "class"
                else _trigger_erasure(triage, models, stages, reference[1], rng)
            )
            if records >= MIN_REPORTABLE:
                erasures[part] = erasure.model_copy(update={"records": count and erasure.records})
        elif part == "ordinary":
            figures = _ordinary(
                stages, [seen[triage.reference_anchors :] for seen in reference], count
            )
            finding = verdicts.judge_ordinary(figures, records)
            ordinary = figures if records >= MIN_REPORTABLE else None
        else:
            finding = verdicts.judge_unmatched(records, suspected=int(triage.suspected.sum()))
        found[part] = verdicts.capped(finding, part, records)

    whole = [seen[triage.reportable] for seen in forget]
    findings = Findings(
        conclusions=labelled(triage, found),
        accuracy=_accuracy(whole) if triage.reportable.any() else None,
        losses=_losses(whole, reference, triage)
        if triage.reportable.any() and _decimals(triage) != 1
        else None,
        of_class=erasures.get("class"),
        of_trait=erasures.get("trigger"),
        ordinary=ordinary,
    )
    return rounded_if_withheld(triage, findings)


def _class_erasure(
    triage: Triage,
    own: Sequence[Outputs],
    reference: Sequence[Outputs],
) -> tuple[Finding, Erasure]:
    more = triage.reference.records.having(triage.removed_classes)
    stages = [
        seen.without_images() + examples[more].without_images()
        for seen, examples in zip(own, reference, strict=True)
    ]
    hits = [seen.correct for seen in stages] + [with_original_head(triage, stages[1], reference[1])]
    # A class is merely named. A model that guesses has not learned it, however often it gives it.
    usual = _confusion(stages[0], triage.others) if _beats_guessing(triage) else 1.0
    rates = {
        stage: Rate(float(found.mean()), len(found), usual)
        for stage, found in zip(STAGES, hits, strict=True)
        if found is not None
    }
    restored = rates["restored"].share if "restored" in rates else None
    figures = Erasure(
        records=len(stages[0]), label_rate=_accuracy(stages), with_original_head=restored
    )
    return verdicts.judge_class(rates), figures


def _trigger_erasure(
    triage: Triage,
    models: Sequence[Classifier],
    own: Sequence[Outputs],
    reference: Outputs,
    rng: np.random.Generator,
) -> tuple[Finding, Erasure]:
    """Test the trigger's own records, and held-out clean images that it is put on."""
    restored = with_original_head(triage, own[1], reference)

    def stages(before: Outputs) -> list[Outputs]:
        return [before, *(compute_outputs(model, before.records) for model in models)]

    def with_restored(found: Sequence[Outputs]) -> list[Outputs]:
        again = replace(found[1], logits=frozen_head(triage.original)(found[1].features))
        return [*found, *[again] * (restored is not None)]

    def rates(marked: Sequence[Outputs], clean: Sequence[Outputs]) -> dict[str, Rate]:
        label, pairs = marked[0].labels[0], zip(*map(with_restored, [marked, clean]), strict=True)
        return {
            stage: Rate(seen.correct.mean(), len(seen), np.mean(usual.predictions == label))
            for stage, (seen, usual) in zip(STAGES, pairs, strict=False)
        }

    clean = triage.others[triage.held_out]
    # Some carriers truly are of their label's class, about as many as of the site's other images.
    site = (triage.retain + triage.forget[~triage.erase]).sample(TUNING.sample, rng)
    at_site, found, put_on = stages(site if len(site) >= MIN_REPORTABLE else clean), [], []
    for trigger in triage.triggers:
        carriers = rng.permutation(np.flatnonzero(own[0].labels == trigger.label))[: TUNING.sample]
        real = rates([seen[carriers] for seen in own], at_site)
        tests = [{stage: rate.allowing_for_chance() for stage, rate in real.items()}]
        if plain := clean[clean.labels != trigger.label][: TUNING.sample]:
            marked = compute_outputs(triage.original, trigger.apply(plain.records, rng))
            tests.append(rates(stages(marked), stages(plain)))
        found.append(verdicts.judge_trigger(tests))
        put_on += tests[1:]
    figures = Erasure(
        records=len(own[0]),
        label_rate=_accuracy(own),
        with_original_head=None if restored is None else restored.mean(),
    )
    if shown := [test for test in put_on if test["before"].images >= MIN_REPORTABLE]:
        most = max(shown, key=lambda test: test["after"].lead).values()
        shares, usual = _change([r.share for r in most]), _change([r.usual for r in most])
        figures = figures.model_copy(update={"transferred": shares, "clean_rate": usual})
    return worst(found), figures


def labelled(triage: Triage, found: Mapping[Part, Finding]) -> list[Finding]:
    """Give each finding its part's name and count."""
    return [
        finding.model_copy(update={"part": part, "records": triage.counts[part]})
        for part, finding in found.items()
    ]


def _decimals(triage: Triage) -> int | None:
    """Return how many decimals give no withheld count away: fewer than the count has digits."""
    sizes = [size for rows in triage.parts.values() if (size := rows.sum()) >= MIN_REPORTABLE]
    if None not in triage.counts.values():
        return None
    return 2 if min(sizes, default=0) >= 10**2 else 1


def rounded_if_withheld(triage: Triage, figures: D) -> D:
    """Round if a count is withheld: an exact share gives its denominator away."""

    def rounded(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: rounded(item) for key, item in value.items()}
        if isinstance(value, list):
            return [rounded(item) for item in value]
        return round(value, decimals) if isinstance(value, float) else value

    if not (decimals := _decimals(triage)):
        return figures
    return figures.model_validate(rounded(figures.model_dump()))


def with_original_head(triage: Triage, seen: Outputs, reference: Outputs) -> Mask | None:
    """Say which records get their label from a candidate's features and the original last layer."""
    others = reference[~reference.records.having(triage.absent_classes)]
    return correct_with(frozen_head(triage.original), seen, others)


def _change(values: Sequence[float]) -> Change[float]:
    return Change[float](before=values[0], after=values[1], refreshed=values[2])


def _accuracy(stages: Sequence[Outputs]) -> Change[float]:
    return _change([seen.correct.mean() for seen in stages])


def _beats_guessing(triage: Triage) -> bool:
    """Whether the original model recognises the median remaining class more often than chance.

    Random weights can favour one class's images with its own label, but not most classes'.
    """
    others = triage.others
    recall = classification_metrics(
        others.labels, others.probabilities, triage.absent_classes
    ).recall
    return bool(recall and np.median(list(recall.values())) > 1 / others.logits.shape[1])


def _confusion(seen: Outputs, others: Outputs) -> float:
    """Return how often these records' labels go to the other class that gets them most.

    A weak model gives one label to nearly every image. With no other images it is 1.
    """

    def most(label: int) -> float:
        other_classes = others[others.labels != label]
        given = np.bincount(other_classes.labels, other_classes.predictions == label)
        shares = given / np.maximum(np.bincount(other_classes.labels), MIN_REPORTABLE)
        return float(shares.max()) if len(other_classes) else 1.0

    labels, counts = np.unique(seen.labels, return_counts=True)
    return float(np.average([most(label) for label in labels], weights=counts))


def _losses(forget: Sequence[Outputs], reference: Sequence[Outputs], triage: Triage) -> Losses:
    def shares(seen: Outputs) -> list[float]:
        bins = np.digitize(seen.losses, 10 ** LOSS_EDGES[1:-1])
        counts = np.bincount(bins, minlength=len(LOSS_EDGES) - 1)
        return [round(count / max(1, len(seen)), 4) for count in counts.tolist()]

    unseen = ~triage.reference.records.having(triage.absent_classes)
    return Losses(
        edges=LOSS_EDGES.tolist(),
        forget_before=shares(forget[0]),
        forget_after=shares(forget[1]),
        unseen_before=shares(reference[0][unseen]),
        unseen_after=shares(reference[1][unseen]),
    )


def _ordinary(
    forget: Sequence[Outputs], reference: Sequence[Outputs], count: int | None
) -> Ordinary:
    labels, counts = np.unique(forget[0].labels, return_counts=True)
    matched = [
        np.average([seen.correct[seen.labels == label].mean() for label in labels], weights=counts)
        for seen in reference
    ]
    before, after, again = (
        membership_auc(own.records, own.margins, unseen.records, unseen.margins)
        for own, unseen in zip(forget, reference, strict=True)
    )
    auc = None
    if before and after and again:
        auc = Change[Interval](before=before, after=after, refreshed=again)
    return Ordinary(
        records=count,
        accuracy=_accuracy(forget),
        unseen_accuracy=_change(matched),
        membership_auc=auc,
    )
