"""`fedunlearn check`, and through it the tables and folders that users bring."""

import csv
import shutil
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pydicom
import pytest
from PIL import Image

from fedunlearn.data.sources import load_dataset
from fedunlearn.data.summary import file_names, summary_lines
from fedunlearn.federation.evaluation import marker_figures
from fedunlearn.settings import Source
from fedunlearn.store.federation import StoredFederation
from tests.support.federations import SMALL, ids_at, sets, snapshot
from tests.support.images import dicom, wide

COUNT = 24
NAMES = [f"{row}.png" for row in range(COUNT)]
AB = ["a", "b"] * (COUNT // 2)


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def check(cli):
    def run(dataset, *arguments, code=0):
        return cli(
            "check", "--dataset", dataset, "--clients=2", "--json", *arguments, code=code
        ).json

    return run


def pixels(name):
    return np.random.default_rng(zlib.crc32(name.encode())).integers(
        256, size=(8, 8, 3), dtype="u1"
    )


def save(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels(name)).save(name, "PNG")


def folders(*names):
    save(*(f"data/{name}/{row}.png" for name in names for row in range(12)))
    return "data"


def table(*, files=NAMES, header=True, encoding="utf-8", **columns):
    save(*files)
    columns = {"image": NAMES} | columns
    with Path("data.csv").open("w", newline="", encoding=encoding) as file:
        csv.writer(file).writerows([*[columns] * header, *zip(*columns.values(), strict=True)])
    return "data.csv"


def repeated(*cells):
    return list(cells) * (COUNT // len(cells))


def test_check_counts_what_train_then_deals(cli, check):
    file = table(label=AB, patient=[f"P{row // 2}" for row in range(COUNT)])
    found = check(file)
    assert (found["classes"], found["records"], found["patients"]) == ({"a": 12, "b": 12}, 24, 12)
    assert (found["duplicates"], found["problems"]) == (0, [])
    cli("train", "f", "--dataset", file, "--clients=2", "--rounds=1", *SMALL)
    for client in ("client-0", "client-1"):
        labels = [AB[NAMES.index(name)] for name in ids_at(Path("f"), client)]
        assert found["clients"][client] == {label: labels.count(label) for label in "ab"}


@pytest.mark.parametrize("classes", [("-1.0", "0.0", "1.0"), ("grade 1", "grade 2")])
def test_a_marker_is_scored_with_the_label_that_it_was_planted_with(classes, cli):
    flags = ["--clients=2", "--rounds=1", *SMALL, *sets("scenario.marker.share=1")]
    cli("train", "f", "--dataset", table(label=repeated(*classes)), *flags)
    federation = StoredFederation(Path("f"))
    (planted,) = federation.site("client-0").records.classes
    test = federation.split("validation") + federation.split("test")
    stub = SimpleNamespace(predict=lambda records: np.full(len(records), planted))
    assert marker_figures(stub, federation.state, test)["marker_success"] == 1


def test_every_problem_and_doubt_is_shown_at_once(cli):
    splits = ["train"] * 18 + ["val"] * 4 + ["test"] * 2
    patients = [f"P{row % 23}" for row in range(COUNT)]
    file = table(label=["", *AB[1:]], split=splits, patient=patients)
    shutil.copy("2.png", "4.png")
    Image.new("RGB", (8, 8), "grey").save("5.png")
    Path("6.png").unlink()
    result = cli("check", "--dataset", file, "--clients=99", code=2)
    for text in (
        "a (10), b (12)",
        "2.png = 4.png",
        "Nearly flat: 1.\n  5.png",
        "splits: 1.\n  P0",
    ):
        assert text in result.out
    for text in ("label is empty", "6.png is missing", "splits overlap", "cannot fill 99"):
        assert text in result.err


def test_a_model_that_train_would_refuse_is_a_problem(check):
    assert "resnet18" in check("digits", *sets("model.name=resnet19"), code=2)["problems"][0]


def test_the_decoded_images_and_the_sheet_are_written_for_their_owner_alone(check):
    for _ in range(2):
        check(folders("a", "b"), "--save=out")
    assert np.array_equal(Image.open("out/b/3.png.png"), pixels("data/b/3.png"))
    written = [Path("contact-sheet.png"), Path("out"), *Path("out").rglob("*")]
    assert (len(written), {path.stat().st_mode & 0o077 for path in written}) == (28, {0})
    shown = {colour for _, colour in Image.open(written[0]).getcolors(10_000)}
    assert tuple(pixels("data/b/3.png")[0, 0]) in shown


def test_no_id_leaves_the_folder_or_takes_anothers_file(check, tmp_path):
    odd = ["../up", "/root", "a", "A", "a.png/b", "..", "%2E.", "b//c", "b/./c", "é" * 300]
    check(table(label=AB, id=odd + NAMES[len(odd) :]), "--save=deep/out")
    assert len([*Path("deep/out").rglob("*.png")]) == len([*Path("deep").rglob("*.png")]) == COUNT
    assert len({name.casefold() for name in file_names(odd)}) == len(odd)


@pytest.mark.parametrize("flag", ["--save=.", "--sheet=0.png"])
def test_check_overwrites_none_of_the_users_files(flag, cli, tmp_path):
    file = table(label=AB, id=range(COUNT))
    before = snapshot(tmp_path)
    assert "did not write it" in cli("check", "--dataset", file, flag, code=2).err
    assert snapshot(tmp_path) == before


def test_loading_reports_its_progress_and_has_a_summary(tmp_path):
    events = []
    dataset = load_dataset(Source(dataset=folders("a", "b")), report=events.append)
    assert [(event.done, event.total) for event in events] == [(0, 24), (24, 24)]
    assert summary_lines(dataset) == ["24 images, at 8 x 8 px.", "2 classes: a (12), b (12)."]


def test_1_and_1_point_0_are_one_value_in_every_column(check):
    patients = [f"{row // 2}{'.0' * (row % 2)}" for row in range(COUNT)]
    labels, clients = repeated("0", "0.0", "1e+00", "1"), repeated("1", "1.0", "2.0", "2")
    found = check(table(label=labels, patient=patients, client=clients))
    assert (found["classes"], found["patients"]) == ({"0": 12, "1": 12}, 12)
    assert list(found["clients"]) == ["1", "2"]
    (problem,) = check(table(label=AB, id=["7", "007", "7.0", *NAMES[3:]]), code=2)["problems"]
    assert "row 4" in problem
    assert "row 2" in problem


@pytest.mark.parametrize("column", ["label", "id", "patient", "client", "split"])
def test_na_is_a_blank_in_every_column(column, check):
    cells = {"label": AB, "client": AB, "split": repeated("train")}.get(column, NAMES)
    found = check(table(**{"label": AB, column: ["NA", "nan", "#N/A", *cells[3:]]}), code=2)
    assert sum(f"it has no {column}" in problem for problem in found["problems"]) == 3
    assert list(found["classes"]) == ["a", "b"]


@pytest.mark.parametrize(
    ("columns", "classes"),
    [
        ({"label": repeated("bénin", "malin"), "encoding": "cp1252"}, ["bénin", "malin"]),
        ({"label": repeated("bénin", "肿瘤"), "encoding": "utf-16"}, ["bénin", "肿瘤"]),
        ({"label": repeated("None", "normal, benign")}, ["None", "normal, benign"]),
        ({"label": repeated("3+4", "4+3")}, ["3+4", "4+3"]),
        ({"label": repeated("HER2+", "HER2-")}, ["HER2+", "HER2-"]),
        ({"label": repeated("[1. 0.]", "[0, 1]")}, ["0", "1"]),
        ({"MEL": repeated(1.0, 0.0), "NV": repeated(0, 1), "UNK": repeated(0)}, ["MEL", "NV"]),
        ({"a": repeated(True, False), "b": repeated(False, True), "age": range(24)}, ["a", "b"]),
    ],
)
def test_labels_are_read_as_people_write_them(columns, classes, check):
    assert check(table(**columns))["classes"] == dict.fromkeys(classes, 12)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"label": repeated("a", "b", "a|c")}, "multi-label"),
        ({"label": repeated("a", "b", "a, b")}, "multi-label"),
        ({"label": repeated("0", "1", "0 1")}, "multi-label"),
        ({"label": repeated("0", "16 0", "7 1 2")}, "multi-label"),
        ({"label": repeated("['a']", "['a', 'b']")}, "multi-label"),
        ({"a": repeated(1, 0, 1), "b": repeated(0, 1, 1)}, "multi-label"),
        ({"image": NAMES[:-1] + NAMES[:1], "label": AB}, "multi-label"),
        ({"label": AB, "header": False}, "no header row"),
        ({"image": range(COUNT), "label": AB, "header": False}, "no header row"),
        ({"label": repeated("0.5", "0.50", "1")}, "how it is typed"),
        ({"label": AB, "patient": ["1.23457E+11", *NAMES[1:]]}, "lost digits"),
        ({"label": [*AB[1:], "c"], "split": repeated("train", "val", "test")}, "no training image"),
        ({"image": [f"/gone/x{name}" for name in NAMES], "label": AB}, "absolute paths"),
    ],
)
def test_a_table_that_cannot_be_used_is_refused_with_the_cause(columns, cause, check):
    assert cause in " ".join(check(table(**columns), code=2)["problems"])


def test_records_above_the_header_are_not_taken_for_a_title(check):
    first, second, *rest = Path(file := table(label=AB)).read_text().splitlines()
    Path(file).write_text("\n".join([second, first, *rest]))
    assert "row 1: this record is above the header" in check(file, code=2)["problems"][0]


@pytest.mark.parametrize(
    "names",
    [("Training set", "dev", "TEST_DATA"), ("train", "eval", "test"), ("tr", "Val", "evaluation")],
)
def test_splits_have_their_usual_spellings(names, check):
    found = check(table(label=AB, split=np.repeat(names, [12, 8, 4])))
    counts = {split: counts["a"] for split, counts in found["splits"].items()}
    assert counts == {"train": 6, "validation": 4, "test": 2}


@pytest.mark.parametrize("cell", ["{}.png", "{}", "{}.0", "C:\\study\\{}.png", "/kaggle/{}.png"])
def test_images_are_found_below_the_folder(cell, check):
    files = [f"images/part_{row % 2}/{row}.png" for row in range(COUNT)]
    save(*(f"images/masks/{name}" for name in NAMES))
    file = table(files=files, image=map(cell.format, range(COUNT)), label=AB, id=range(COUNT))
    check(file, "--save=out", *sets("images.folder=images"))
    assert np.array_equal(Image.open("out/3.png"), pixels(files[3]))


@pytest.mark.parametrize("cell", ["D:\\study\\P{}\\ct\\1.png", "P{}/ct/1", "scans/P{}/ct/1.png"])
def test_files_of_one_name_are_told_apart_by_their_folders(cell, check):
    files = [f"scans/P{row}/ct/1.png" for row in range(COUNT)]
    file = table(files=files, image=map(cell.format, range(COUNT)), label=AB, id=range(COUNT))
    check(file, "--save=out", *sets("images.folder=scans"))
    assert np.array_equal(Image.open("out/3.png"), pixels(files[3]))


def test_no_image_is_guessed(check):
    save("x/twice.png", "y/twice.png", "y/other.png")
    file = table(image=["twice.png", "x/other.png", *NAMES[2:]], label=AB)
    ambiguous, missing = check(file, code=2)["problems"]
    assert ("name its folder" in ambiguous, "x/other.png is missing" in missing) == (True, True)


def crossed(outer, inner):
    return [f"{first}/{second}" for first in outer.split() for second in inner.split()]


@pytest.mark.parametrize(
    ("layout", "classes", "note"),
    [
        (crossed("seg_train seg_test", "a b"), "a b", ""),
        (crossed("TrainingSet Validation test", "a b"), "a b", ""),
        (crossed("training validation evaluation", "a b"), "a b", ""),
        (["TR", "TS"], "TR TS", ""),
        (["valid", "invalid"], "invalid valid", ""),
        (crossed("pre_training post_training", "x"), "post_training pre_training", ""),
        (["mask", "no_mask"], "mask no_mask", ""),
        (["a/P1", "a/P2", "b/P3"], "a b", "not taken for patients"),
        (crossed("a b", "40X 100X"), "a b", "same subfolders"),
    ],
)
def test_a_layout_gives_the_classes_that_the_user_meant(layout, classes, note, check):
    found = check(folders(*layout))
    assert (list(found["classes"]), found["records"]) == (classes.split(), 12 * len(layout))
    assert note in " ".join(found["warnings"])


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        (["a", "b", "cells/a", "cells/b"], "nested copy"),
        (crossed("train test all/train all/test", "a b"), "nested copy"),
        (["train_images", "test_images"], "split folders"),
        (crossed("seg_train/seg_train seg_test/seg_test", "a b"), "split folders"),
        (crossed("a b", "train test"), "split folders"),
        (crossed("9001 9002 9003", "0 1"), "patient folders"),
        (["patient_1", "patient_2"], "patient folders"),
        (["images", "masks"], "their masks"),
        (crossed("cells", "a b"), "Give that folder"),
        ([*crossed("train test", "a b"), "test/c"], 'no training image of the class "c"'),
    ],
)
def test_a_layout_whose_classes_cannot_be_meant_is_refused(layout, cause, cli):
    assert cause in cli("train", "f", "--dataset", folders(*layout), code=2).err


def test_an_empty_class_folder_is_named(check):
    Path(folders("a", "b"), "c").mkdir()
    assert 'is no class: "c"' in " ".join(check("data")["warnings"])


def test_a_folders_files_are_told_by_what_they_are(check):
    folders("a/images", "a/masks", "b")
    save("data/b/0_mask.png", "data/b/photo.jfif")
    dicom(Path("data/b/scan.img"), wide(12))
    report = pydicom.dcmread("data/b/scan.img")
    del report.PixelData
    report.SOPClassUID = pydicom.uid.BasicTextSRStorage
    report.save_as("data/b/report.dcm")
    Path("data/b/README").write_text("no image")
    Path("data/b/patients.txt").write_text("P1\nP2\nP3\n")
    Path("data/b/loop").symlink_to(".")
    assert check("data")["classes"] == {"a": 12, "b": 14}
    Path("data/b/cut.dcm").write_bytes(Path("data/b/scan.img").read_bytes()[:-524])
    assert "truncated" in check("data", code=2)["problems"][0]


def test_train_shows_its_decoding_and_the_classes(cli):
    shown = cli("train", "f", "--dataset", folders("a", "b"), "--clients=2", "--rounds=1", *SMALL)
    assert "Decoding images 24/24" in shown.err
    assert "2 classes: a (12), b (12)." in shown.out


def test_a_client_name_that_is_too_long_for_a_folder_is_refused(cli, check):
    file = table(label=AB, client=repeated("a", "Больница" * 8))
    assert "too long" in check(file, code=2)["problems"][0]
    assert "too long" in cli("train", "f", "--dataset", file, code=2).err
    assert not Path("f").exists()


@pytest.mark.parametrize("flag", ["--records", "--patients"])
def test_a_list_finds_numbers_that_the_manifest_has_as_floats(flag, cli):
    numbers = [f"{row}.0" for row in range(COUNT)]
    file = table(label=AB, id=numbers, patient=numbers)
    cli("train", "f", "--dataset", file, "--clients=2", "--rounds=1", *SMALL)
    first = ids_at(Path("f"), "client-0")[0]
    Path("list").write_text(first.removesuffix(".0"))
    result = cli("forget", "f", "--client=0", flag, "list", "--dry-run")
    assert "1 record at client-0" in result.out + result.err


def test_a_site_takes_its_operators_scale_and_classes(cli):
    for party, top, labels in [("server", 4000, ["0", "1"]), ("site", 2000, ["0.0", "1.0"])]:
        for name in crossed(" ".join(labels), "1.tif 2.tif 3.tif 4.tif"):
            (file := Path(f"{party}-images", name)).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.full((8, 8), top, np.float32)).save(file)
    cli("deploy", "create", "server", "--address=127.0.0.1:9443", "--dataset=server-images")
    joined = cli("client", "join", "site", "server/invitation.json", "--dataset=site-images")
    assert "2 classes: 0 (4), 1 (4)." in joined.out
    assert np.load("site/records/images.npy").max() == pytest.approx(127.5, abs=0.5)


def test_check_refuses_a_site_that_is_too_small_for_ridge(check):
    (problem,) = check(folders("a", "b"), *sets("strategy=ridge"), code=2)["problems"]
    assert "ridge needs 50" in problem
