"""Judges one part of a request, from the requester's figures or from an audit's tests.

Without a retrained model, the best that a part can get is `suppressed`. A reason quotes no figure,
so it may always leave the site. It speaks of the candidate, which the guard may still refuse.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fedunlearn.evidence.statistics import Estimate, binom_sf, is_visible
from fedunlearn.evidence.tuning import TUNING
from fedunlearn.findings import (
    ALPHA,
    ERASED_PARTS,
    REFUSED,
    SUBJECTS,
    Finding,
    Interval,
    Ordinary,
    Part,
    Test,
    TestResult,
)
from fedunlearn.request import MIN_REPORTABLE

CLASS_CEILINGS = {"after": 0.01, "refreshed": 0.05, "restored": 0.10}
RESIDUE = 0.5
"""A candidate that keeps more of a membership AUC's lead, or of a trigger's, is refused."""
SHIFT = 0.05
RETURNS = {
    "after": "The candidate still",
    "refreshed": "After a BatchNorm refresh, the candidate again",
    "restored": "With the original last layer put back, the candidate again",
}
NEAR, FAR = 0.1, 0.5
"""Shares of the way from the retrained model's figure to the original's."""
MIN_GAP, SMALL_REST = 0.02, 0.03
OVERSHOOT = 0.05
LABEL_RATE, PROBE = "label rate", "linear probe"


@dataclass(frozen=True)
class Rate:
    """The share of some `images` that get their label, and the `usual` share that is no sign."""

    share: float
    images: int
    usual: float

    @property
    def lead(self) -> float:
        return self.share - self.usual

    def allowing_for_chance(self) -> "Rate":
        """Add a standard error to the usual share, if it was measured on other images."""
        error = (self.usual * (1 - self.usual) / self.images) ** 0.5
        return Rate(self.share, self.images, self.usual + error)

    def measurably_exceeds(self, lead: float) -> bool:
        hits = round(self.share * self.images)
        return binom_sf(hits, self.images, min(1, self.usual + lead)) < ALPHA


Rates = Mapping[str, Rate]
"""For the original model, as `before`, and for the candidate in the ways of `RETURNS`."""


def judge_class(rates: Rates) -> Finding:
    """Judge a class by its recall. A rate that another class gets too shows nothing learned."""
    gives = "gives the class to its images"
    for stage, ceiling in CLASS_CEILINGS.items():
        if stage in rates and rates[stage].share > ceiling:
            return Finding(verdict="not-forgotten", reason=f"{RETURNS[stage]} {gives}.")
    before = rates["before"]
    if before.measurably_exceeds(max(0, CLASS_CEILINGS["after"] - before.usual)):
        return _suppressed(
            "The original model gave the class to its images; the candidate hardly ever does."
        )
    reason = "The candidate hardly ever gives the class, but no test showed that it was learned."
    return Finding(verdict="inconclusive", reason=reason)


def judge_trigger(tests: Sequence[Rates]) -> Finding:
    """Judge a trigger by how much more often images with it get its label than clean ones do.

    A model that never saw the trigger may favour that label too, so a small lead refuses nothing.
    """
    gives = "gives the trigger's label to images with it more often than to others"
    later = [
        (stage, test[stage], test["before"]) for stage in RETURNS for test in tests if stage in test
    ]
    for stage, rate, before in later:
        if rate.measurably_exceeds(max(TUNING.residue, RESIDUE * before.lead)):
            return Finding(verdict="not-forgotten", reason=f"{RETURNS[stage]} {gives}.")
    if any(rate.lead > TUNING.residue for _, rate, _ in later):
        reason = "A trigger was found, and is not shown to be removed: it may still give its label."
        return Finding(verdict="inconclusive", reason=reason, doubt=True)
    if any(test["before"].measurably_exceeds(TUNING.residue) for test in tests):
        return _suppressed(
            "The original model gave the trigger's label to images with it more often than to "
            "others; the candidate hardly does."
        )
    reason = "A trigger was found, but its effect on the original model was not measurable."
    return Finding(verdict="inconclusive", reason=reason, doubt=True)


def _suppressed(reason: str) -> Finding:
    return Finding(verdict="suppressed", reason=f"{reason} Traces may remain inside it.")


def judge_ordinary(figures: Ordinary, records: int) -> Finding:
    """Judge ordinary records by how well they can be told from unseen ones, in both directions."""
    auc = figures.membership_auc
    if auc and _remains(auc.before, auc.after):
        return Finding(
            verdict="not-forgotten",
            reason="In the candidate, the ordinary records stand out by their low loss, or keep "
            "most of that lead.",
        )
    if auc and is_visible(auc.before) and _remains(auc.before, auc.refreshed):
        return Finding(
            verdict="not-forgotten",
            reason="After a BatchNorm refresh of the candidate, the ordinary records have much of "
            "their lead again.",
        )
    sank = auc and auc.after.high < 0.5 and auc.after.value < auc.before.value - SHIFT
    if sank or _lost_their_labels(figures, records):
        return Finding(
            verdict="over-forgotten",
            reason="In the candidate, the ordinary records do worse than unseen ones, so they can "
            "be picked out.",
        )
    if auc is None:
        reason = "The ordinary records are from too few patients to measure their influence."
    elif is_visible(auc.before):
        reason = (
            "The ordinary records stood out from unseen ones by their low loss; in the candidate "
            "they do not. Only a retrained model can show whether they are forgotten."
        )
    elif is_visible(auc.after):
        reason = (
            "In the candidate, the ordinary records lead slightly, and hardly more than before."
        )
    else:
        reason = "No influence of the ordinary records was measurable, before or after."
    return Finding(verdict="inconclusive", reason=reason)


def judge_unmatched(records: int, *, suspected: int) -> Finding:
    reason = "Some records could not be judged: the reference set has too few similar images."
    if 0 < suspected < MIN_REPORTABLE:
        reason = "Some records could not be compared with unseen images, and so not be judged."
    elif suspected >= MIN_REPORTABLE:
        reason = (
            "Some records are unlike the other images of their class, so they could not be judged. "
            "If a trigger is the cause, it was not isolated, and no test shows that it is removed."
        )
    return Finding(verdict="inconclusive", reason=reason, doubt=records >= MIN_REPORTABLE)


def capped(finding: Finding, part: Part, records: int) -> Finding:
    """Make a part of under ten records inconclusive, unless it refuses the candidate."""
    if records >= MIN_REPORTABLE or finding.verdict in (*REFUSED, "inconclusive"):
        return finding
    reason = f"The request has too few records of {SUBJECTS[part]} to show anything about it."
    return Finding(verdict="inconclusive", reason=reason)


def _remains(before: Interval, after: Interval) -> bool:
    """Whether the influence remains. Slipping just inside the interval does not count as gone."""
    if is_visible(before):
        return is_visible(after) or after.value - 0.5 > RESIDUE * (before.value - 0.5)
    return is_visible(after) and after.value > before.value + SHIFT


def _lost_their_labels(figures: Ordinary, records: int) -> bool:
    """Whether the change alone made more errors than unseen records have. Works for a few, too."""
    lost = round((figures.accuracy.before - figures.accuracy.after) * records)
    error_rate = max(1 - figures.unseen_accuracy.after, SHIFT)
    return binom_sf(lost, records, error_rate) < ALPHA


def read_test(name: str, figures: Mapping[str, Estimate], *, two_sided: bool = False) -> Test:
    """Read the candidate's figure against the original's and the retrained model's.

    `figures` may also have a `second_seed`. An attack that cannot be run on the retrained model
    has the figure that `probability` gives instead.
    """
    retrained = figures["retrained" if "retrained" in figures else "chance"]
    gap, left = figures["original"] - retrained, figures["candidate"] - retrained
    noise = 2 * abs(figures.get("second_seed", retrained).value - retrained.value)
    blind = gap.value <= max(gap.half_width, MIN_GAP, noise)
    allowed = max(NEAR * gap.value, min(FAR * gap.value, SMALL_REST), noise)
    outcome: TestResult
    if two_sided and -left.value > max(left.half_width, OVERSHOOT, noise):
        outcome = "overshot"
    elif blind:
        outcome = "blind"
    elif left.value <= allowed:
        outcome = "passed"
    else:
        outcome = "failed" if left.value > left.half_width else "unclear"
    values = {model: figure.value for model, figure in figures.items()}
    return Test(name=name, outcome=outcome, figures=values)


def conclude(part: Part, tests: Sequence[Test], unaudited: Finding) -> Finding:
    """Judge one part by its tests. Where they leave it open, the `unaudited` finding stands."""
    subject, outcomes = SUBJECTS[part], {test.name: test.outcome for test in tests}
    label_erased = outcomes.get(LABEL_RATE) == "passed"
    traces = label_erased and outcomes.get(PROBE) in ("failed", "unclear")
    if traces:
        del outcomes[PROBE]

    def named(outcome: TestResult) -> str:
        return ", ".join(name for name, found in outcomes.items() if found == outcome)

    if failed := named("failed"):
        reason = f"The candidate retains more of {subject} than a retrained model ({failed})."
        return Finding(verdict="not-forgotten", reason=reason)
    if overshot := named("overshot"):
        reason = f"The candidate does worse on {subject} than a retrained model does ({overshot})."
        return Finding(verdict="over-forgotten", reason=reason)
    if unclear := named("unclear"):
        reason = f"{unaudited.reason} The audit could not settle this ({unclear})."
        return unaudited.model_copy(update={"reason": reason})
    if traces:
        reason = (
            f"The candidate gives the label of {subject} about as rarely as a retrained model "
            "does, but a linear probe finds more traces of it in the candidate's features."
        )
        return Finding(verdict="suppressed", reason=reason)
    if part in ERASED_PARTS and not label_erased:
        reason = f"The audit cannot judge {subject}: retraining hardly changes its label rate."
        return Finding(verdict="inconclusive", reason=reason)
    if passed := named("passed"):
        reason = f"The candidate retains no more of {subject} than a retrained model ({passed})."
        return Finding(verdict="forgotten", reason=reason)
    reason = f"For {subject}, no test can tell the original model from a retrained one."
    return Finding(verdict="inconclusive", reason=reason)
