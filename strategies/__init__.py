"""Flower strategies: FedAvg, and one file for each way of answering a request."""

from collections.abc import Callable

from fedunlearn.methods import Method, Needs
from strategies import fedcdp, fedrecovery, finetune, requester, retrain
from strategies.assignment import Assignment, Candidate

Answer = Callable[[Assignment], Candidate]
ANSWERS: dict[str, Answer] = {
    "retrain": retrain.answer,
    "fed-finetune": finetune.answer,
    "fedcdp": fedcdp.answer,
    "fedrecovery": fedrecovery.answer,
}


def answer_for(method: Method) -> Answer:
    return requester.answer if method.needs is Needs.REQUESTER else ANSWERS[method.name]
