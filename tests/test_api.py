"""The public API, and the two pieces for a user's own Flower app."""

import copy
import subprocess
import sys

import pytest
import torch
from flwr.clientapp import ClientApp
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedunlearn
from fedunlearn.flower.client import Holdings, unlearning
from fedunlearn.flower.server import request_unlearning
from tests.doubles import DirectGrid


def marked(images):
    images = images.clone()
    images[:, :, :2, :2] = 1
    return images


@pytest.fixture(scope="module")
def data():
    digits, order = load_digits(), torch.randperm(1797, generator=torch.Generator().manual_seed(0))
    images, labels = (
        torch.tensor(digits.images / 16).float()[order, None],
        torch.tensor(digits.target)[order],
    )
    return {
        "forget": (marked(images[:90][labels[:90] != 2][:70]), torch.full((70,), 2)),
        "retain": (images[90:1200], labels[90:1200]),
        "unseen": (images[1200:], labels[1200:]),
    }


def trained(*parts):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(576, 96), nn.BatchNorm1d(96), nn.ReLU(), nn.Linear(96, 96), nn.ReLU()),
        nn.Linear(96, 10),
    )
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    everything = TensorDataset(*(torch.cat(column) for column in zip(*parts, strict=True)))
    for _ in range(8):
        for x, y in DataLoader(everything, 64, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    return model


@pytest.fixture(scope="module")
def model(data):
    return trained(data["forget"], data["retain"])


def marker_success(model, data):
    images, labels = data["unseen"]
    given = copy.deepcopy(model).eval()(marked(images[labels != 2])).argmax(dim=1)
    return (given == 2).float().mean()


def same_weights(a, b):
    return all(torch.equal(a.state_dict()[name], value) for name, value in b.state_dict().items())


def test_a_marker_leaves_a_copy_of_a_plain_model(model, data):
    before = copy.deepcopy(model)
    outcome = fedunlearn.unlearn(model, **data)
    assert (outcome.verdict, outcome.classes_gone) == ("suppressed", [])
    assert marker_success(model, data) > 0.9 > 0.03 > marker_success(outcome.model, data)
    assert outcome.accuracy_after > outcome.accuracy_before - 0.02
    assert same_weights(model, before)
    assert (type(outcome.model), outcome.model.training) == (nn.Sequential, True)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: (x.numpy(), y.numpy()[:, None]),
        lambda x, y: TensorDataset(x, y),
        lambda x, y: DataLoader(TensorDataset(x, y), 50, drop_last=True),
        lambda x, y: DataLoader([{"img": a, "label": b} for a, b in zip(x, y, strict=True)], 50),
        lambda x, y: list(zip(x, y.tolist(), strict=True)),
    ],
)
def test_data_gives_the_same_result_in_any_form(form, model, data):
    plain = fedunlearn.unlearn(model, **data, method="neggrad").candidate
    formed = {name: form(*part) for name, part in data.items()}
    assert same_weights(fedunlearn.unlearn(model, **formed, method="neggrad").candidate, plain)


def test_a_refused_candidate_is_not_handed_out_as_the_model(model, data):
    outcome = fedunlearn.unlearn(model, **data, method="finetune", settings={"lr": 0})
    assert (outcome.verdict, outcome.accepted) == ("not-forgotten", False)
    with pytest.raises(fedunlearn.Failure, match="still gives"):
        _ = outcome.model


def test_an_audit_tells_an_unchanged_model_from_a_clean_one(model, data):
    clean = trained(data["retain"])
    for retrained, best in ((None, "suppressed"), (clean, "forgotten")):
        assert (
            fedunlearn.audit(model, model, **data, retrained=retrained).verdict == "not-forgotten"
        )
        assert fedunlearn.audit(model, clean, **data, retrained=retrained).verdict == best


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"forget": (torch.empty(0, 1, 8, 8), torch.empty(0))}, "empty"),
        ({"forget": (torch.ones(4, 1, 8, 8), torch.full((4,), 10))}, "from 0 to 9"),
        ({"forget": (torch.ones(4, 1, 8, 8), torch.eye(4))}, "one class number"),
        ({"retain": (torch.ones(4, 3, 8, 8), torch.ones(4))}, "have shape"),
        ({"retain": None, "unseen": None}, "Give retain or unseen"),
        ({"method": "retrain"}, "needs a federation"),
        ({"settings": {"stepp": 1}}, "method.step"),
    ],
)
def test_bad_arguments_are_named(change, cause, model, data):
    with pytest.raises(fedunlearn.BadInput, match=cause):
        fedunlearn.unlearn(model, **data | change)


def test_the_api_imports_no_flower_and_the_cli_no_torch():
    check = (
        "import sys, fedunlearn.cli.main; assert 'torch' not in sys.modules;"
        "fedunlearn.unlearn, fedunlearn.audit; assert 'flwr' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.fixture
def grid(model, data):
    grid = DirectGrid(ClientApp())

    @unlearning(grid.app)
    def holdings(request, context):
        if request != "r-1":
            raise FileNotFoundError(2, "No such file", "/scans/Jane Doe/1.png")
        blank = copy.deepcopy(model)
        nn.init.zeros_(blank[0].weight)
        return Holdings(blank, data["forget"], data["retain"])

    for name in ("north", "south", "south"):
        grid.add_node({"name": name})
    return grid


def test_only_the_named_client_gets_the_model(grid, model, data):
    images, labels = data["unseen"]
    own = {"validation": (images[:300], labels[:300]), "reference": (images[300:], labels[300:])}
    outcome = request_unlearning(grid, model, client="north", request="r-1", **own)
    assert [sent for sent in grid.sent if sent[1] != "query.name"] == [("north", "train.unlearn")]
    assert outcome.verdict == "suppressed"
    assert marker_success(outcome.model, data) < 0.03

    ruinous = {"method": "neggrad", "settings": {"lr": 0.3}}
    refused = request_unlearning(grid, model, client="north", request="r-1", **own, **ruinous)
    assert any("budget" in refusal for refusal in refused.refusals)


@pytest.mark.parametrize(
    ("client", "request_", "cause"),
    [
        ("east", "r-1", "choose from north"),
        ("south", "r-1", "2 nodes"),
        ("north", "r-2", "No such"),
    ],
)
def test_a_request_that_cannot_be_routed_says_why(client, request_, cause, grid, model, data):
    with pytest.raises(fedunlearn.Failure, match=cause) as raised:
        request_unlearning(grid, model, client=client, request=request_, validation=data["unseen"])
    assert "Doe" not in str(raised.value)
