"""Flower strategies: FedAvg, and one file for each way of answering a request."""

from collections.abc import Callable

from fedunlearn.methods import Needs
from strategies import central, fedcdp, fedrecovery, finetune, requester, retrain
from strategies.assignment import Assignment, Candidate

Answer = Callable[[Assignment], Candidate]
ANSWERS: dict[str, Answer] = {
    "retrain": retrain.answer,
    "fed-finetune": finetune.answer,
    "fedcdp": fedcdp.answer,
    "fedrecovery": fedrecovery.answer,
}


def answer_for(method: str, needs: Needs) -> Answer:
    by_need = {Needs.REQUESTER: requester.answer, Needs.POOLED: central.answer}
    return by_need.get(needs) or ANSWERS[method]
