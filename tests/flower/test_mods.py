"""A request gets through a user's app that has Flower's DP mods."""

import pytest
import torch
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import LocalDpMod, adaptiveclipping_mod, fixedclipping_mod
from sklearn.datasets import load_digits
from torch import nn

from fedunlearn.flower.client import Holdings, unlearning
from fedunlearn.flower.server import request_unlearning
from tests.support.grid import DirectGrid


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    images, labels = (torch.tensor(array) for array in load_digits(return_X_y=True))
    images = images.float() / 16
    model = nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[:1200]), labels[:1200]).backward()
        optimizer.step()
    return model.eval(), (images[:1200], labels[:1200]), (images[1200:], labels[1200:])


def ask(trained, mods, rows, **options):
    model, (images, labels), unseen = trained
    grid = DirectGrid(ClientApp(mods=mods))
    grid.add_node({"name": "north"})

    @unlearning(grid.app)
    def holdings(request, context):
        return Holdings(model, (images[rows], labels[rows]), (images[~rows], labels[~rows]))

    own = {"validation": unseen, "reference": unseen}
    return request_unlearning(grid, model, client="north", request="r-1", **own, **options)


@pytest.mark.parametrize("mod", [fixedclipping_mod, adaptiveclipping_mod])
def test_a_clipping_mod_lets_the_candidate_through_as_it_is(mod, trained):
    sevens = trained[1][1] == 7
    plain, modded = (ask(trained, mods, sevens, gone=[7]) for mods in ([], [mod]))
    assert modded.verdict == plain.verdict == "suppressed"
    torch.testing.assert_close(modded.model.state_dict(), plain.model.state_dict())

    unchanged = ask(trained, [mod], torch.arange(1200) < 1).model.state_dict()
    torch.testing.assert_close(unchanged, trained[0].state_dict(), rtol=0, atol=0)


def test_a_candidate_that_got_noise_after_it_was_measured_earns_no_verdict(trained):
    noise = LocalDpMod(clipping_norm=1e6, sensitivity=1e-5, epsilon=1, delta=1e-5)
    outcome = ask(trained, [noise], trained[1][1] == 7, gone=[7])
    assert outcome.verdict == "inconclusive"
    assert "added noise" in outcome.reasons[0]
