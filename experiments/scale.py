"""Loading and a round on BloodMNIST's training images as PNG files, once and ten times over."""

import json
import tempfile
import time
from functools import partial
from pathlib import Path

from PIL import Image

from experiments.lab import Lab, Row, fedunlearn, forget, print_table
from fedunlearn.data.npz import read_npz
from fedunlearn.settings import Settings
from fedunlearn.simulation.founding import open_or_found


def case(lab: Lab, copies: int) -> Row:
    dataset = read_npz(lab.data / "bloodmnist.npz")
    with tempfile.TemporaryDirectory(dir=lab.work) as name:
        images, directory = Path(name, "images"), Path(name, "federation")
        for split, times in {"train": copies, "validation": 1, "test": 1}.items():
            records = dataset.part(split).records
            for row, (image, label) in enumerate(zip(records.images, records.labels, strict=True)):
                (first := images / split / str(label) / f"{row}-0.png").parent.mkdir(
                    0o777, True, True
                )
                Image.fromarray(image).save(first)
                for copy in range(1, times):
                    first.with_name(f"{row}-{copy}.png").hardlink_to(first)
        started = time.perf_counter()
        with open_or_found(directory, Settings(dataset=str(images)), lambda _: None) as federation:
            loading = time.perf_counter() - started
            ids = federation.site("client-0").index.columns["ids"][:20]
        fedunlearn("train", directory, "--rounds", 1)
        (trained,) = json.loads(fedunlearn("status", directory, "--json"))["rounds"]
        figures = {"loading": loading, "first_round": trained["seconds"]}
        if copies == 1:
            return figures
        for other in range(1, 10):  # the request must do without them
            (directory / f"clients/client-{other}/records/images.npy").unlink()
        (file := Path(name, "ids.txt")).write_text("\n".join(ids))
        receipt = forget(directory, "--client=client-0", "--records", file)
    return figures | {"unlearning": receipt["seconds"]["unlearning"]}


def main() -> None:
    lab = Lab.from_arguments("scale", __doc__)
    cases = {f"{11_959 * copies:,} images": partial(case, lab, copies) for copies in (1, 10)}
    print_table(lab.run(cases), ["loading", "first_round", "unlearning"])


if __name__ == "__main__":
    main()
