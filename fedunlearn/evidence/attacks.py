"""Attacks from the literature, each on what a model makes of some records."""

import numpy as np
from scipy.special import expit, log_expit, softmax
from scipy.stats import entropy
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedShuffleSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fedunlearn.data.records import Floats, Mask
from fedunlearn.evidence.observation import Observed

OFFLINE_A = 0.3


def forgetting_score(forget: Observed, unseen: Observed, rng: np.random.Generator) -> float:
    """The thesis's score: how far from chance a classifier on the loss is. Lower is better."""
    size = min(len(forget), len(unseen))
    losses = np.concatenate([rng.permutation(side.losses)[:size] for side in (forget, unseen)])
    splits = StratifiedShuffleSplit(10, test_size=max(2, size // 5), random_state=0)
    sides = np.repeat([1, 0], size)
    return abs(
        float(cross_val_score(LogisticRegression(), losses[:, None], sides, cv=splits).mean()) - 0.5
    )


def mia_success_rate(forget: Observed, members: Observed, unseen: Observed) -> float:
    """The Maverick paper's ASR: the share of forget records that entropy calls members."""

    def entropies(seen: Observed) -> Floats:
        return np.reshape(entropy(softmax(seen.logits.astype(float), axis=1), axis=1), (-1, 1))

    sides = np.repeat([1, 0], [len(members), len(unseen)])
    attack = LogisticRegression(class_weight="balanced").fit(entropies(members + unseen), sides)
    return float(attack.predict(entropies(forget)).mean())


def rmia_scores(target: Observed, reference: Observed) -> Floats:
    """Offline RMIA with one reference model (Zarifzadeh et al., 2024): log Pr(x | model) / Pr(x).

    With gamma = 1, RMIA's score is this ratio's rank among unseen records, which an AUC is too.
    """
    marginal = ((1 + OFFLINE_A) * expit(reference.margins.astype(float)) + 1 - OFFLINE_A) / 2
    scores: Floats = log_expit(target.margins.astype(float)) - np.log(marginal)
    return scores


def probe(fitted_on: Observed, asked: Observed) -> Mask:
    """Fit a new last layer on a model's features, and say which records get their label from it."""
    head = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=1000))
    head.fit(fitted_on.features, fitted_on.labels)
    correct: Mask = head.predict(asked.features) == asked.labels
    return correct
