import csv
import re
from html.parser import HTMLParser

import medmnist
import numpy as np

from fedunlearn.store.federation import Federation
from tests.conftest import sets

SCRIPT = "<script>alert(1)</script>"


class Page(HTMLParser):
    def __init__(self, directory):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed((directory / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data

    @property
    def pictures(self):
        return sum(link.startswith("data:image/png") for link in self.links)


def test_names_stay_text(cli, tiny_arrays, tmp_path, monkeypatch):
    clients = np.array([SCRIPT, "=1+1", "../[red]x"]).repeat(30)
    np.savez(tmp_path / "breastmnist.npz", **tiny_arrays | {"train_clients": clients})
    labels = dict(enumerate(["$a", "=2+2", SCRIPT]))
    monkeypatch.setitem(medmnist.INFO["breastmnist"], "label", labels)
    directory, found = tmp_path / "f", sets(f"data-dir={tmp_path}", "guard.budget=100")
    cli("train", directory, "--dataset", "breastmnist", "--rounds", 1, *found)
    cli.forget(directory, "=1+1", "--class", "=2+2", code=None)
    cli.forget(directory, SCRIPT, "--all", code=None)
    cli("report", directory)

    page = Page(directory)
    assert "script" not in page.tags
    assert f"{SCRIPT} asked to withdraw" in page.text
    with (directory / "report.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = {(row["client"], row["label"]) for row in csv.DictReader(file)}
    assert cells == {("'=1+1", "'=2+2"), (SCRIPT, "")}
    assert "../[red]x" in cli("status", directory).out
    assert len(list((directory / "clients").glob("*/index.json"))) == 3


def test_the_report_opens_with_what_is_still_open_and_claims_no_more_than_was_shown(cli, tiny):
    cli.forget(tiny, "north", "--patient", "patient-3")
    cli.grid.tamper = lambda client, reply: None
    cli("forget", tiny, "--client", "west", "--all", code=1)
    cli("report", tiny)
    page = Page(tiny)
    assert re.findall(r"Request \d: (.*)", page.text) == [
        "Not removed yet",
        "Processed, but forgetting is not shown",
    ]
    assert all(link.startswith(("data:", "#")) for link in page.links)
    assert Federation(tiny).head.hash in page.text


def test_a_users_own_images_appear_only_when_asked_for(cli, tiny):
    cli.forget(tiny, "north", "--patient", "patient-3")
    cli("report", tiny)
    assert Page(tiny).pictures == 0
    cli("report", tiny, "--images")
    assert Page(tiny).pictures == 12
