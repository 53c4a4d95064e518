"""What one Flower run is to do. Starting Flower is slow, so a run can have several steps."""

from typing import Literal

from fedunlearn.configuration import Given
from fedunlearn.documents import Document
from fedunlearn.methods import DEFAULT, Needs, find_method
from fedunlearn.request import Request
from fedunlearn.settings import Guard, Runtime

JOB_FILE = "job.json"
NEWS_FILE = "news.jsonl"


class Train(Document):
    step: Literal["train"] = "train"
    rounds: int
    """The total to reach."""


class Forget(Document):
    step: Literal["forget"] = "forget"
    request: Request
    guard: Guard
    method: str = DEFAULT
    settings: Given = {}
    dry_run: bool = False


class Job(Document):
    runtime: Runtime
    steps: list[Train | Forget]

    @property
    def needs_every_client(self) -> bool:
        return any(
            isinstance(step, Train) or find_method(step.method).needs is not Needs.REQUESTER
            for step in self.steps
        )
