"""What a strategy is given to answer a request, and what it hands back to the guard."""

from dataclasses import dataclass, field

from fedunlearn.configuration import Given
from fedunlearn.data.records import Records
from fedunlearn.flower.messages import RequestReply
from fedunlearn.methods import Method
from fedunlearn.progress import Reporter
from fedunlearn.request import Request
from fedunlearn.weights import Weights
from strategies.roster import Roster


@dataclass(frozen=True)
class Assignment:
    roster: Roster
    request: Request
    method: Method
    settings: Given
    weights: Weights
    first_weights: Weights
    reference: Records
    report: Reporter


@dataclass(frozen=True)
class Candidate:
    weights: Weights
    seconds: float
    reply: RequestReply | None = None
    """The requester's measurements, if it made the candidate itself."""
    notes: list[str] = field(default_factory=list)
