"""What the steps of one Flower run share: the federation, the clients and the server's model."""

import numpy as np

from fedunlearn.data.records import Mask
from fedunlearn.federation.evaluation import score
from fedunlearn.flower.transport import Transport
from fedunlearn.models.classifier import Classifier
from fedunlearn.models.hardware import Hardware
from fedunlearn.models.weights import Weights
from fedunlearn.progress import Reporter
from fedunlearn.settings import Runtime
from fedunlearn.store.events import Scored
from fedunlearn.store.federation import Federation
from fedunlearn.store.state import State
from strategies.context import ClientManager


class ServerContext:
    def __init__(
        self, federation: Federation, transport: Transport, runtime: Runtime, report: Reporter
    ) -> None:
        self.federation = federation
        self.transport = transport
        self.runtime = runtime
        self.report = report
        self.validation = federation.split("validation")
        hardware = Hardware.choose(runtime)
        self.model = Classifier.build(self.state.model_spec, hardware, federation.start())
        self.first_weights = self.model.weights()

    @property
    def state(self) -> State:
        return self.federation.state

    @property
    def manager(self) -> ClientManager:
        return ClientManager(self.transport, self.state, self.runtime)

    def current_weights(self) -> Weights:
        checkpoint = self.state.model
        return self.federation.checkpoints.load(checkpoint) if checkpoint else self.first_weights

    def validate(self, weights: Weights) -> Mask:
        """Say, for each validation record, whether these weights classify it correctly."""
        correct: Mask = self.model.load(weights).predict(self.validation) == self.validation.labels
        return correct

    def to_digits(self, correct: Mask) -> str:
        """Write one character for each stored validation row, so erasing one moves no other."""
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
