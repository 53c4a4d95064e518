import numpy as np

from fedunlearn import guard
from fedunlearn.store.events import Trained
from fedunlearn.store.federation import Federation
from tests.conftest import id_file, ids_at, marked_ids, model_of


def objections(labels, wrong, *, gone=()):
    correct = np.ones(len(labels), bool)
    correct[wrong] = False
    baseline = np.ones_like(correct)
    return guard.objections(
        labels=labels, baseline=baseline, correct=correct, classes="abc", gone=gone, budget=2
    )


def test_two_errors_in_78_images_are_not_damage():
    assert objections(np.arange(78) % 2, [0, 1]) == []


def test_a_loss_beyond_the_budget_is_refused():
    labels = np.arange(1000) % 2
    assert objections(labels, slice(19)) == []
    assert "2.5 points" in objections(labels, slice(25))[0]


def test_halving_a_small_classs_recall_is_refused_unless_it_is_gone():
    labels = np.repeat([2, 0], [12, 988])
    assert objections(labels, slice(6)) == ['Recall of class "c" would fall from 100% to 50%.']
    assert objections(labels, slice(12), gone=[2]) == []


def test_a_class_that_the_server_still_sees_is_not_forgotten():
    labels = np.arange(200) % 2
    found = guard.surviving_classes(labels=labels, correct=labels == 1, classes="ab", erased=[0, 1])
    assert [(f.verdict, '"b"' in f.reason) for f in found] == [("not-forgotten", True)]


def test_the_budget_is_counted_from_the_last_round(cli, marked, tmp_path):
    """So a candidate no worse than the current model is refused once the budget is spent."""
    cli.forget(marked, "client-1", "--records", id_file(tmp_path, ids_at(marked, "client-1")[:3]))
    federation = Federation(marked)
    assert federation.state.baseline == federation.state.rounds[-1].val_correct

    weights = federation.checkpoints.load(federation.state.model)
    weights["fc.bias"][5] = -99
    spent = federation.checkpoints.save(weights, "spent")
    perfect = "1" * len(federation.split("validation"))
    fields = dict(federation.state.rounds[-1]) | {
        "model": spent,
        "val_correct": perfect,
        "round": 9,
    }
    federation.record(Trained(**fields))

    receipt = cli.forget(marked, "client-0", "--records", marked_ids(marked), code=3)
    assert (receipt["status"], receipt["verdict"]) == ("open", "forgotten")
    assert "the budget is 2" in receipt["refusals"][0]
    assert "--method retrain" in receipt["next_steps"][0]
    assert model_of(marked) == spent.sha256
