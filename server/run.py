"""What the steps of one Flower run share: the federation, the clients, and the server's model."""

import numpy as np

from fedunlearn.data.records import Mask
from fedunlearn.flower.link import Link
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.hardware import Hardware
from fedunlearn.progress import Reporter
from fedunlearn.scoring import score
from fedunlearn.settings import Runtime
from fedunlearn.store.events import Scored
from fedunlearn.store.federation import Federation
from fedunlearn.store.state import State
from fedunlearn.weights import Weights
from strategies.roster import Roster


class Run:
    def __init__(
        self, federation: Federation, link: Link, runtime: Runtime, report: Reporter
    ) -> None:
        self.federation = federation
        self.link = link
        self.runtime = runtime
        self.report = report
        self.validation = federation.split("validation")
        hardware = Hardware.choose(runtime)
        self.model = Classifier.build(self.state.blueprint, hardware, federation.start())
        self.first_weights = self.model.weights()

    @property
    def state(self) -> State:
        return self.federation.state

    @property
    def roster(self) -> Roster:
        return Roster(self.link, self.state, self.runtime)

    def current_weights(self) -> Weights:
        checkpoint = self.state.model
        return self.federation.checkpoints.load(checkpoint) if checkpoint else self.first_weights

    def validate(self, weights: Weights) -> Mask:
        """Say, for each validation record, whether these weights classify it correctly."""
        correct: Mask = self.model.load(weights).predict(self.validation) == self.validation.labels
        return correct

    def to_digits(self, correct: Mask) -> str:
        """One character for each stored validation row, so that erasing one moves no other."""
        digits = np.full(self.validation.places.max(initial=0) + 1, "0")
        digits[self.validation.places[correct]] = "1"
        return "".join(digits)

    def from_digits(self, digits: str) -> Mask:
        return np.array([digits[place] == "1" for place in self.validation.places], bool)

    def record_test_score(self) -> None:
        if self.state.model and not self.state.score:
            model = self.model.load(self.current_weights())
            figures = score(model, self.federation, self.state.retired)
            self.federation.record(Scored(model=self.state.model.sha256, **dict(figures)))
