"""The files of an operator and three sites. Every id and patient has the word `secret` in it."""

from PIL import Image

SITES = ("north", "south", "west")
RECORDS = 160
SETTINGS = """
model: {name: "tests.support.networks:faulty"}
training: {epochs: 4, batch-size: 16, lr: 0.03}
guard: {budget: 15}
"""


def lay_out(root, digits):
    """Give each its own folder with `scans.csv`. `all.csv` is the same data, for a simulation."""
    train, rows = digits.part("train").records, []
    train = train[train.labels < 5]
    parts = {s: [("train", train[n * RECORDS :][:RECORDS])] for n, s in enumerate(SITES)}
    validation, test = (digits.part(split).records for split in ("validation", "test"))
    validation, test = validation[validation.labels < 5], test[test.labels < 5]
    parts["server"] = [
        ("val", validation[:70]),
        ("reference", validation[70:]),
        ("test", test[:40]),
    ]
    header = "image,label,id,patient,split,client\n"
    for owner, splits in parts.items():
        (root / owner).mkdir(parents=True, exist_ok=True)
        own, word = [], "held" if owner == "server" else "secret"
        for split, records in splits:
            for image, label in zip(records.images, records.labels, strict=True):
                name, patient = f"{word}-{owner}-{len(own)}", f"{word}-{owner}-p{len(own) // 2}"
                Image.fromarray(image[..., 0]).save(root / owner / f"{name}.png")
                client = owner if split == "train" else ""
                own.append(f"{name}.png,digit {label},{name},{patient},{split},{client}\n")
        (root / owner / "scans.csv").write_text(header + "".join(own))
        rows += [f"{owner}/{row}" for row in own]
    (root / "all.csv").write_text(header + "".join(rows))
    (root / "server" / "settings.yaml").write_text(SETTINGS)
