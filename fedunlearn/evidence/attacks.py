"""Attacks a model's outputs: membership inference, the difference attack and a linear probe."""

import numpy as np
from scipy.special import expit, log_expit
from scipy.stats import entropy, ks_2samp
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fedunlearn.data.records import Floats, Mask
from fedunlearn.evidence.outputs import Outputs

OFFLINE_A = 0.3
REPEATS = 10


def forgetting_score(forget: Outputs, unseen: Outputs, rng: np.random.Generator) -> float:
    """Return how far from chance a classifier on the loss is (the thesis's score)."""
    size, accuracies = min(len(forget), len(unseen)), []
    sides, asked = np.repeat([1, 0], size), np.tile(np.arange(size) % 2 == 1, 2)
    for _ in range(REPEATS):
        losses = np.concatenate([rng.permutation(side.losses)[:size] for side in (forget, unseen)])
        attack = LogisticRegression().fit(losses[~asked, None], sides[~asked])
        accuracies.append(attack.score(losses[asked, None], sides[asked]))
    return abs(float(np.mean(accuracies)) - 0.5)


def forgetting_error(forget: Outputs, unseen: Outputs) -> float:
    """Return the score's standard error, for a model that shows no difference."""
    return float(0.5 / np.sqrt(2 * min(len(forget), len(unseen))))


def loss_distance(forget: Outputs, unseen: Outputs) -> float:
    """Return the most that any threshold on the loss beats chance by.

    It is on the forgetting score's scale. That score's own threshold lies near the mean, where two
    unlike distributions may cross.
    """
    return float(ks_2samp(forget.margins, unseen.margins, method="asymp").statistic / 2)


def mia_success_rate(forget: Outputs, members: Outputs, unseen: Outputs) -> float:
    """Return the share of forget records that an entropy attack calls members (Maverick's ASR)."""

    def entropies(seen: Outputs) -> Floats:
        return np.reshape(entropy(seen.probabilities, axis=1), (-1, 1))

    sides = np.repeat([1, 0], [len(members), len(unseen)])
    attack = LogisticRegression(class_weight="balanced").fit(entropies(members + unseen), sides)
    return float(attack.predict(entropies(forget)).mean())


def rmia_scores(target: Outputs, shadow: Outputs) -> Floats:
    """Return log Pr(x | model) / Pr(x): offline RMIA (Zarifzadeh et al., 2024).

    `shadow` is its one reference model. With gamma = 1, RMIA's score is this ratio's rank among
    unseen records, which an AUC is too.
    """
    marginal = ((1 + OFFLINE_A) * expit(shadow.margins.astype(float)) + 1 - OFFLINE_A) / 2
    scores: Floats = log_expit(target.margins.astype(float)) - np.log(marginal)
    return scores


def difference_scores(after: Outputs, before: Outputs) -> Floats:
    """Return how far each label's log-odds fell from one model to the next."""
    return before.margins - after.margins


def probe(fitted_on: Outputs, asked: Outputs) -> Mask:
    """Fit a new last layer on a model's features, and say which records get their label from it."""
    head = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=1000))
    head.fit(fitted_on.features, fitted_on.labels)
    correct: Mask = head.predict(asked.features) == asked.labels
    return correct
