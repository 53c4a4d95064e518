"""What the steps of one Flower run share: the federation, the clients, and the server's model."""

from collections.abc import Mapping

import numpy as np
from flwr.serverapp import Grid

from fedunlearn.data.records import Mask
from fedunlearn.flower.link import Link
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.hardware import Hardware
from fedunlearn.progress import Reporter
from fedunlearn.scoring import score
from fedunlearn.settings import Runtime
from fedunlearn.store.events import Scored
from fedunlearn.store.federation import Federation
from fedunlearn.weights import Weights
from strategies.roster import Roster


class Run:
    def __init__(
        self,
        federation: Federation,
        grid: Grid,
        nodes: Mapping[str, int],
        runtime: Runtime,
        report: Reporter,
    ) -> None:
        self.federation = federation
        self.state = state = federation.state
        self.report = report
        self.link = Link(
            grid,
            nodes,
            timeout=runtime.timeout,
            is_withdrawn=lambda client: state.standing(client) == "withdrawn",
        )
        self.roster = Roster(self.link, state, runtime)
        self.validation = federation.split("validation")
        self.model = Classifier.build(state.blueprint, Hardware.choose(runtime), federation.start())
        self.first_weights = self.model.weights()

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
