import hashlib
import shutil
import tracemalloc
from dataclasses import replace
from pathlib import Path

import medmnist
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedunlearn.configuration import gather, parse
from fedunlearn.data.dataset import Dataset, class_index, find_names, in_classes
from fedunlearn.data.id_list import read_ids, read_patients
from fedunlearn.data.npz import read_npz
from fedunlearn.data.partition import assign_clients
from fedunlearn.data.records import Records
from fedunlearn.data.scenario import give_class, plant
from fedunlearn.data.sources import load_dataset
from fedunlearn.errors import BadInput
from fedunlearn.runtime.processes import environment
from fedunlearn.settings import ClassOwner, Marker, Partition, Settings


def dataset_of(labels, patients):
    records = Records(np.zeros((len(labels), 8, 8, 1), np.uint8), labels, patients)
    blank, ids = np.full(len(labels), ""), np.arange(len(labels)).astype(str)
    return Dataset(list("abc"), records, np.full(len(labels), "train"), ids, blank, blank)


@given(st.integers(0, 99), st.integers(1, 8), st.sampled_from(["iid", "dirichlet"]))
def test_no_patient_is_split_across_clients(seed, clients, kind):
    rng = np.random.default_rng(seed)
    dataset = dataset_of(rng.integers(3, size=200), rng.integers(50, size=200))
    settings = Settings(seed=seed, clients=clients, partition=Partition(kind=kind))
    _, client_of = assign_clients(dataset, settings)
    assert set(client_of) <= set(range(clients))
    for patient in set(dataset.records.patients):
        assert len(set(client_of[dataset.records.patients == patient])) == 1


def test_iid_is_even_and_dirichlet_is_skewed():
    dataset = dataset_of(np.arange(3000) % 3, np.arange(3000))

    def counts(**partition):
        _, client_of = assign_clients(dataset, Settings(partition=Partition(**partition)))
        return np.histogram2d(client_of, dataset.records.labels, [np.arange(11), np.arange(4)])[0]

    assert set(counts(kind="iid").sum(axis=1)) == {300}
    assert counts(kind="dirichlet", alpha=0.1).std() > 5 * counts(kind="iid").std()


def test_the_default_marker_is_the_papers():
    records = Records.unrelated(np.full((10, 28, 28, 3), 200, np.uint8), np.zeros(10, np.int64))
    planted, rows = plant(Marker(share=0.4), records, list("012"), np.random.default_rng(0))
    assert len(rows) == 4
    assert np.array_equal(np.flatnonzero(planted.labels == 1), rows)
    assert (planted.images[rows, 2:7, 2:7] == 0).all()
    assert (planted.images == 0).sum() == 4 * 25 * 3


def test_a_class_owner_gets_the_whole_class():
    train = dataset_of(np.arange(30) % 3, np.arange(30)).records
    owner = ClassOwner(label="b", client="y")
    client_of = give_class(owner, train, np.zeros(30, int), clients=["x", "y"], classes=list("abc"))
    assert np.array_equal(client_of == 1, train.labels == 1)


@pytest.mark.parametrize(
    "content",
    [
        "007\nÄ 1\n",
        "\ufeff007\r\n\r\n  Ä 1 \r\n007",
        '"007"\r"Ä 1"\r',
        "id\n007\nÄ 1\n",
        '#TYPE Selected.System.String\r\n"id"\r\n"007"\r\n"Ä 1"\r\n',
        "label,image\na,007\nb,Ä 1\n",
        "image,id\na.png,007\nb.png,Ä 1\n",
        "id,note\n007,\n\ufeffid,note\nÄ 1,\n",
        'id,note\n007,"two\nlines" \nÄ 1,\n',
        "sep=;\nWithdrawn in March;\n\nid;note\n007;\nÄ 1;\n",
        "\ufeffnote; ID \r\nx;007\r\n;\r\ny;Ä 1\r\n",
        'Id\tnote\n007\t"a\tb"\nÄ 1\t\n',
        '\n"note","id"\n"a, b",007\nc, Ä 1\n',
    ],
)
def test_an_id_list_reads_the_same_however_it_was_saved(content, tmp_path):
    (tmp_path / "ids").write_bytes(content.encode())
    assert read_ids(tmp_path / "ids") == ["007", "Ä 1"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"id,note\n,forgot the id\n", "has no id in row 2"),
        (b"id\n1,2\n", "more cells than columns"),
        (b"id,ID\n1,2\n", "more than one"),
        ("7\n".encode("utf-16-le"), "not plain text"),
        (b"A1\nA2\nid,note\nA3,x\n", "header below row 2"),
        (b"x;A1\nnote;id\ny;A3\n", "header below row 1"),
        (b"No Finding/a.png,x\nid,note\nMass/1.png,x\n", "header below row 1"),
        (b"anna,x\nid,note\nA3,x\n", "header below row 1"),
        (b"A1\nid\nA3\n", "header below row 1"),
        (b'A1\n"A2\nA3\n', "quote in row 2"),
        (b'id,note\nA1,"open\nA2,x', "quote in row 2"),
        (b'id,note\nA1,"open\nA2,"closed"\n', "quote in row 2"),
        (b'id,note\nA1,"\nA2,"\nA3,x\n', "quote in row 2"),
    ],
)
def test_a_doubtful_id_list_is_refused(content, cause, tmp_path):
    (tmp_path / "ids").write_bytes(content)
    with pytest.raises(BadInput, match=cause):
        read_ids(tmp_path / "ids")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["é", "Ä1", "œ€", "12"])
def test_even_a_short_file_is_read_in_each_usual_encoding(encoding, name, tmp_path):
    (file := tmp_path / "file").write_bytes(name.encode(encoding))
    assert read_ids(file) == [name]
    file.write_bytes(f"dataset: {name}".encode(encoding))
    assert gather(file, []) == {"dataset": name}


@pytest.mark.parametrize("text", ["P1\nP2\nP1", "patient\nP1\nP2", "id;Patient_ID\n1;P1\n2;P2"])
def test_a_patient_list_is_one_a_line_or_a_column(text, tmp_path):
    (tmp_path / "patients").write_text(text)
    assert read_patients(tmp_path / "patients") == ["P1", "P2"]


def test_a_name_is_found_by_its_spelling_and_else_by_its_value():
    known = ["1.0", "007", "2", "2.0", "1.0", "", "1.10", "a/b.png", "1.000"]
    expected = {"1": [0, 4], "7": [], "2": [2], "2.00": [2, 3], "": [], "1.1": [], "a\\b.png": [7]}
    assert find_names(expected, known) == expected
    assert find_names(["2"], known, every_spelling=True) == {"2": [2, 3]}


@pytest.mark.parametrize(
    ("label", "classes", "meant"),
    [
        ("1", ["-1.0", "0.0", "1.0"], "1.0"),
        ("-1", ["-1.0", "0.0", "1.0"], "-1.0"),
        ("1.0", ["1", "2"], "1"),
        ("1", ["benign", "malignant"], "malignant"),
        ("1", ["grade 0", "grade 1"], "grade 1"),
        ("2", ["-1.0", "0.0", "1.0"], None),
        ("0", ["0.5", "1.5"], None),
        ("1", ["grade 1", "grade 2"], None),
    ],
)
def test_a_number_never_finds_another_class(label, classes, meant):
    if meant:
        assert classes[class_index(label, classes)] == meant
    else:
        with pytest.raises(BadInput):
            class_index(label, classes)


@pytest.mark.parametrize(
    ("own", "classes", "by_number", "labels"),
    [
        (["0.0", "1.0"], ["-1", "0", "1"], False, [1, 2]),
        (["0", "1"], ["-1.0", "0.0", "1.0"], True, [1, 2]),
        (["0", "1"], ["grade 1", "grade 2"], True, [0, 1]),
        (["0", "1"], ["benign", "malignant"], False, None),
    ],
)
def test_a_sites_labels_become_its_federations(own, classes, by_number, labels, digits):
    rows = [digits.records.labels.tolist().index(label) for label in (0, 1)]
    site = replace(digits[np.array(rows)], classes=own)
    if labels:
        assert in_classes(site, classes, by_number=by_number).records.labels.tolist() == labels
    else:
        with pytest.raises(BadInput, match="Unknown class"):
            in_classes(site, classes, by_number=by_number)


def test_flags_beat_pairs_which_beat_the_file(tmp_path):
    file = tmp_path / "settings.yaml"
    file.write_bytes(
        b"\xef\xbb\xbfseed: 1\r\nrounds: 1\r\nTraining:\r\n  batch_size: 8\r\n  lr: 1e-3"
    )
    settings = parse(Settings, gather(file, ["seed=2", "rounds=2"], rounds=3, clients=None))
    assert (settings.seed, settings.rounds, settings.clients) == (2, 3, 10)
    assert (settings.training.batch_size, settings.training.lr) == (8, 0.001)


@pytest.mark.parametrize(("size", "file"), [(28, "breastmnist.npz"), (64, "breastmnist_64.npz")])
def test_medmnist_is_found_by_name_and_size(size, file, monkeypatch, tmp_path):
    arrays = {f"{s}_images": np.zeros((4, size, size), np.uint8) for s in ("train", "val", "test")}
    arrays |= {f"{s}_labels": np.array([[0], [1], [0], [1]]) for s in ("train", "val", "test")}
    np.savez(tmp_path / file, **arrays)
    settings = Settings(dataset="BreastMNIST", image_size=size, data_dir=str(tmp_path))
    with pytest.raises(BadInput, match=f"MD5 differs.*--dataset {tmp_path / file}"):
        load_dataset(settings)
    checksum = hashlib.md5((tmp_path / file).read_bytes()).hexdigest()
    monkeypatch.setitem(medmnist.INFO["breastmnist"], "MD5" if size == 28 else "MD5_64", checksum)
    dataset = load_dataset(settings)
    assert dataset.classes == ["malignant", "normal, benign"]
    assert dataset.part("train").records.images.shape == (4, size, size, 1)


def test_a_missing_medmnist_file_is_downloaded_by_its_package(tiny_file, tmp_path, monkeypatch):
    def download(url, root, filename, md5):
        shutil.copy(tiny_file, root / filename)

    monkeypatch.setattr("torchvision.datasets.utils.download_url", download)
    dataset = load_dataset(Settings(dataset="bloodmnist", data_dir=str(tmp_path / "new")))
    assert (len(dataset.part("train")), dataset.classes[0]) == (90, "basophil")


def test_an_isolated_download_reaches_a_home_that_had_no_folder_for_it(tmp_path, monkeypatch):
    for name in ("account", "run"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "account"))
    Path(environment(tmp_path / "run")["HOME"], ".medmnist", "set.npz").touch()
    assert (tmp_path / "account/.medmnist/set.npz").exists()


def test_an_npz_is_loaded_with_one_copy_of_its_images(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(300, 224, 224), dtype=np.uint8)
    arrays = {"train_images": images[:200], "train_labels": np.arange(200) % 2}
    np.savez(tmp_path / "a.npz", **arrays, test_images=images[200:], test_labels=np.zeros(100))
    tracemalloc.start()
    dataset = read_npz(tmp_path / "a.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.3 * images.nbytes
    assert np.array_equal(dataset.records.images[..., 0], images)


@pytest.mark.parametrize("order", ["C", "F"])
def test_an_npz_may_be_one_hot_and_in_either_memory_order(order, tmp_path):
    images = np.random.default_rng(0).integers(256, size=(6, 8, 8, 3), dtype=np.uint8)
    labels = [2, 0, 1, 1, 0, 2]
    np.savez(tmp_path / "a.npz", train_images=images.copy(order), train_labels=np.eye(3)[labels])
    records = read_npz(tmp_path / "a.npz").records
    assert records.labels.tolist() == labels
    assert np.array_equal(records.images, images)
