"""A site's copy of the model."""

from safetensors import safe_open

from tests.support.pages import letter_of


def fetch(deployed, name):
    """With no node to wait for, the command leaves its wish for the next poll."""
    assert "not running" in deployed.cli("client", "fetch", deployed.site(name), code=1).err
    deployed.run(1)
    return deployed.site(name) / "model.safetensors"


def copies(deployed):
    return deployed.cli("copies", deployed.directory, "--json").json["copies"]


def test_a_fetched_model_is_an_export_and_a_request_replaces_it(deployed, _deployed, tmp_path):
    cli, model = deployed.cli, fetch(deployed, "south")
    cli("verify", deployed.directory, "--against", model)
    image = _deployed / "south/secret-south-0.png"
    cli("predict", deployed.site("south"), image, "--out", tmp_path / "p.csv")
    request = deployed.file("north", "--patient", "secret-north-p1")
    deployed.serve()

    deployed.nodes["south"].status = "offline"
    cli("retrain", deployed.directory, "--without", "south")
    assert "at south (export of" in letter_of(cli, deployed.directory, request)
    deployed.nodes["south"].status = "online"
    deployed.run(1)
    assert "knows of no export" in letter_of(cli, deployed.directory, request)
    assert [copy["model"] for copy in copies(deployed)] == [deployed.state.model.sha256]
    with safe_open(model, "numpy") as export:
        assert export.metadata()["outstanding_requests"] == "[]"


def test_a_model_is_not_sent_while_a_request_is_open_and_goes_with_a_withdrawal(deployed):
    deployed.nodes["west"].status = "offline"
    deployed.cli("forget", deployed.directory, "--client=west", "--all", code=1)
    assert not (model := fetch(deployed, "south")).exists()
    deployed.cli("retrain", deployed.directory)
    deployed.run(1)
    assert model.exists()
    deployed.file("south", "--all")
    deployed.serve()
    assert (model.exists(), copies(deployed)) == (False, [])


def test_a_site_takes_no_model_without_the_signature(deployed, monkeypatch):
    monkeypatch.setattr(type(deployed.federation.signer), "sign", lambda *_: "AAAA")
    assert not fetch(deployed, "south").exists()
    assert not list(deployed.site("south").glob("model.safetensors*"))
