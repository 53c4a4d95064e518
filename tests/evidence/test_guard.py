import re

import numpy as np
import pytest

from fedunlearn.data.records import Records
from fedunlearn.evidence import guard
from fedunlearn.evidence.outputs import Outputs
from fedunlearn.findings import Finding
from fedunlearn.store.events import Trained
from fedunlearn.store.federation import StoredFederation
from tests.support.federations import id_file, ids_at, marked_ids, model_of


def objections(labels, wrong, *, absent_classes=()):
    correct = np.ones(len(labels), bool)
    correct[wrong] = False
    baseline = np.ones_like(correct)
    return guard.objections(
        labels=labels,
        baseline=baseline,
        correct=correct,
        classes="abc",
        absent_classes=absent_classes,
        budget=2,
    )


def test_two_errors_in_78_images_are_not_damage():
    assert objections(np.arange(78) % 2, [0, 1]) == []


def test_a_loss_beyond_the_budget_is_refused():
    labels = np.arange(1000) % 2
    assert objections(labels, slice(19)) == []
    assert "2.5 points" in objections(labels, slice(25))[0]


def test_halving_a_small_classs_recall_is_refused_unless_it_is_gone():
    labels = np.repeat([2, 0], [12, 988])
    assert objections(labels, slice(6))[-1] == 'Recall of class "c" would fall from 100% to 50%.'
    assert objections(labels, slice(12), absent_classes=[2]) == []


def test_a_loss_of_balanced_accuracy_is_refused_though_accuracy_holds():
    labels = np.repeat([2, 1, 0], [30, 60, 1910])
    assert "Balanced accuracy" in objections(labels, [*range(5), *range(30, 36)])[0]
    assert objections(labels, [0, 1, 30]) == []


def ruling_on(labels, *, given, in_features):
    """The requester found class "c" suppressed. The original head reads features as logits."""
    records = Records.unrelated(np.zeros((len(labels), 1, 1, 1), np.uint8), labels)
    claim = Finding(verdict="suppressed", reason="It is gone.", part="class", records=10)
    return guard.rule(
        [claim],
        validation=Outputs(records, np.eye(3)[given], np.eye(3)[in_features]),
        baseline=np.ones(len(labels), bool),
        original_head=lambda features: features,
        unchanged=False,
        classes="abc",
        absent_classes=[2],
        erased=[2],
        budget=2,
    )


@pytest.mark.parametrize(
    ("output", "features", "verdict"),
    [(2, 2, "not-forgotten"), (0, 2, "not-forgotten"), (0, 0, "suppressed")],
)
def test_the_server_tests_a_class_on_its_own_images(output, features, verdict):
    labels = np.arange(90) % 3
    given, in_features = (np.where(labels == 2, label, labels) for label in (output, features))
    ruling = ruling_on(labels, given=given, in_features=in_features)
    assert [(p.part, p.verdict, p.records) for p in ruling.parts] == [("class", verdict, 10)]
    assert (ruling.verdict, "It is gone." in ruling.reasons) == (verdict, not ruling.refusals)


def test_a_class_that_the_server_could_not_test_is_named():
    labels = np.arange(90) % 2
    assert 'no image of class "c"' in ruling_on(labels, given=labels, in_features=labels).reasons[1]


def test_the_budget_is_counted_from_the_last_round(cli, marked, tmp_path):
    """So a candidate no worse than the current model is refused once the budget is spent."""
    cli.forget(marked, "client-1", "--records", id_file(tmp_path, ids_at(marked, "client-1")[:3]))
    federation = StoredFederation(marked)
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
    assert (receipt["status"], receipt["verdict"]) == ("open", "suppressed")
    assert "the budget is 2" in receipt["refusals"][0]
    assert model_of(marked) == spent.sha256
    # The model in use still has the marker, so what was achieved is said of the candidate alone.
    assert all("candidate" in reason for reason in receipt["reasons"] if "trigger" in reason)
    assert not re.search(r"\b(now|no longer|the model)\b", " ".join(receipt["reasons"]), re.I)
