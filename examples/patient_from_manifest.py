"""Forget one patient of two hospitals, whose data is a folder of scans and a spreadsheet.

python examples/patient_from_manifest.py FOLDER
"""

import csv
import subprocess
import sys
from pathlib import Path

from PIL import Image
from sklearn.datasets import load_digits


def fedunlearn(*arguments: object) -> None:
    print("$ fedunlearn", *arguments, flush=True)
    subprocess.run([sys.executable, "-m", "fedunlearn", *map(str, arguments)], check=True)


folder, digits = Path(sys.argv[1]), load_digits()
(folder / "scans").mkdir(parents=True)
with (folder / "scans.csv").open("w", newline="") as file:
    table = csv.writer(file, delimiter=";")
    table.writerow(["Scan", "Diagnosis", "Patient No", "Hospital"])
    for row, (pixels, digit) in enumerate(zip(digits.images[:400], digits.target, strict=False)):
        Image.fromarray((pixels * 15).astype("uint8")).save(folder / "scans" / f"{row}.png")
        table.writerow([row, digit, f"{row // 4:03}", "north" if row < 200 else "south"])

(folder / "settings.yaml").write_text(f"""
dataset: {folder / "scans.csv"}
columns: {{image: Scan, label: Diagnosis, patient: Patient No, client: Hospital}}
images: {{folder: {folder / "scans"}, suffix: .png}}
holdout: {{reference: 0.1}}
rounds: 3
""")
fedunlearn("train", folder / "federation", "--config", folder / "settings.yaml")
fedunlearn("forget", folder / "federation", "--client", "north", "--patient", "007")
