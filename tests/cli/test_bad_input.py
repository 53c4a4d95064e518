"""Bad input gets one line with the cause and exit code 2, and changes nothing."""

import numpy as np
import pytest

from fedunlearn.runtime import resources
from fedunlearn.store.lock import locked
from tests.support.federations import snapshot


@pytest.fixture
def refused(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(resources, "this_machine", lambda: resources.Machine(cores=2, gpus=0))

    def check(command, cause):
        before = snapshot(tmp_path)
        result = cli(*command.split(), code=2)
        assert cause in result.err
        assert (result.err.count("\n"), result.out) == (1, "")
        assert snapshot(tmp_path) == before
        assert not cli.grid.sent
        assert not (tmp_path / "new").exists()

    return check


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("forget tiny --client east --all", 'Unknown client "east"; choose from north, south'),
        ("forget tiny --client north --records ids", 'no record "scan-40"; 1 of 2 ids are unknown'),
        ("forget tiny --client north --records empty", "names no record"),
        ("forget tiny --client north --records absent", "No such file"),
        ("forget tiny --client north --patient patient-20", "south does"),
        ("forget tiny --client north --class 3", 'Unknown class "3"'),
        ("forget tiny --client north", "exactly one of"),
        ("forget tiny --client north --all --class 1", "exactly one of"),
        ("forget tiny --request r-1", 'Unknown request "r-1"'),
        ("forget tiny --client north --all --method magic", "choose from maverick,"),
        ("forget tiny --client north --all --set method.stepp=1", "method.step"),
        ("forget tiny --client north --all --set guard.budget=-1", "guard.budget"),
        ("forget tiny --client north --all --set runtime.cpus-per-client=3", "has 2 cores"),
        ("forget tiny --client north --all --method fedrecovery", "store-updates=true"),
        (
            "forget tiny --client north --patient patient-3 --method fedcdp",
            "at least 10 of its records",
        ),
        ("forget new --client north --all", "not a federation"),
        ("train tiny --seed 5", "created with seed=0"),
        ("train tiny --rounds 1", "has had 2 rounds"),
        ("train new --set training.bach-size=8", 'nearest valid one is "training.batch-size"'),
        ("train new --set rounds", "key=value"),
        ("train new --config ids", "key: value"),
        ("train new --rounds 0", "rounds"),
        ("train new --rounds many", "--rounds"),
        ("train new --set runtime.device=cuda", "no CUDA device"),
        ("train new --clients 5000", "cannot fill"),
        ("train new --set scenario.marker.share=.4 --set scenario.marker.row=26", "does not fit"),
        ("train new --dataset blodmnist", "bloodmnist"),
        ("train new --dataset chestmnist", "multi-label"),
        ("train new --dataset organmnist3d", "3D"),
        ("train new --dataset absent.npz", "no file"),
        ("train new --dataset=", "it is empty"),
        ("train new --clients 1000000000", "clients"),
        ("train new --seed 1 --seed=2", "--seed is given 2 times"),
        ("forget tiny --client north --class 1 --class 2", "--class is given 2 times"),
        ("client join new file --share a --share b", "--share is given 2 times"),
        ("train new --set training.lr=1 --set Training.LR=2", "training.lr is given twice"),
        ("train new --config twice", "training.batch-size is given twice"),
        ("train new --set images.window=400,-100", "must be below"),
        ("train new --set images.window=400", "two numbers"),
        ("train .", "is no federation"),
        ("export tiny model.pt", ".safetensors"),
        ("export tiny new/model.safetensors", "folder that exists"),
    ],
)
def test_a_bad_command_is_refused(command, cause, refused, tiny, tmp_path):
    (tmp_path / "ids").write_text("scan-1\nscan-40\n")
    (tmp_path / "empty").write_text("id\n\n")
    (tmp_path / "twice").write_text("training.batch_size: 8\ntraining: {batch-size: 9}")
    refused(command, cause)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"train_labels": np.zeros((90, 14), np.uint8)}, "multi-label"),
        ({"train_images": np.zeros((90, 28, 28, 28), np.uint8)}, "3D"),
        ({"train_images": np.zeros((90, 28, 28))}, "float64"),
        ({"train_labels": np.full(90, -1)}, "whole numbers"),
        ({"val_labels": np.zeros(3, int)}, "60 val_images and 3 val_labels"),
        ({"train_ids": np.zeros(90, int)}, "more than once"),
        ({"train_ids": np.arange(90).astype(object)}, "pickles are never loaded"),
    ],
)
def test_a_bad_npz_is_refused(change, cause, refused, tiny_arrays, tmp_path):
    np.savez(tmp_path / "bad.npz", **tiny_arrays | change)
    refused("train new --dataset bad.npz", cause)


def test_a_truncated_npz_is_refused(refused, tiny_file, tmp_path):
    (tmp_path / "cut.npz").write_bytes(tiny_file.read_bytes()[:5000])
    refused("train new --dataset cut.npz", "truncated")


def test_a_failed_download_says_where_to_put_the_file(refused, monkeypatch):
    def download(url, root, filename, md5):
        (root / filename).write_bytes(b"half")
        raise OSError

    monkeypatch.setattr("torchvision.datasets.utils.download_url", download)
    refused("train new --dataset bloodmnist --set data-dir=sets", "save it as sets/bloodmnist.npz")


@pytest.mark.parametrize(
    "command",
    ["train tiny --rounds 3", "forget tiny --client west --all", "export tiny m.safetensors"],
)
def test_a_second_command_on_a_busy_federation_is_refused(command, refused, cli, tiny):
    with locked(tiny):
        refused(command, "busy")
        assert cli.status(tiny)["round"] == 2


def test_help_marks_a_required_argument_in_plain_text(cli):
    assert "  [required]" in cli("status", "--help").out
