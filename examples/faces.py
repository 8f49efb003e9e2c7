"""Age and gender from faces, under five-fold validation in which no subject is on both sides.

The folder holds pictures and labels.csv, with the columns file, subject, age and gender. An age is
the name of a group, such as 25-32, and an empty label is unknown. Or it holds Adience as it is
published: aligned/ and the five files fold_N_data.txt, whose folds are then used.
"""

import argparse
import csv
import itertools
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.model_selection import GroupKFold, cross_val_score

from regdeep_native.estimators import DeepDictionaryClassifier

from .datasets import DataError, read_picture

FOLDS = 5
# The paper's network for each task, and its accuracy on Adience.
TASKS = {"age": ("ddnn2", 50.5), "gender": ("ddnn3", 87.0)}
_ADIENCE_AGES = [(0, 2), (4, 6), (8, 12), (15, 20), (25, 32), (38, 43), (48, 53), (60, 100)]


class Face(NamedTuple):
    path: Path
    group: str  # faces of one group stay in one fold
    age: str
    gender: str


def _label(cell: str) -> str:
    """One spelling for what looks alike: case, kinds of space, accents and invisible marks."""
    visible = (c for c in unicodedata.normalize("NFKC", cell) if c.isprintable() or c.isspace())
    return " ".join("".join(visible).lower().split())


def _header(path: Path, lines: list[str], columns: list[str]) -> tuple[int, str, list[str]]:
    """Its place, delimiter and names. A title or a spreadsheet's `sep=` line may be above it."""
    for (place, line), delimiter in itertools.product(enumerate(lines[:100]), ",;\t|"):
        names = [*map(_label, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))]
        if all(names.count(name) == 1 for name in columns):
            return place, delimiter, names
    raise DataError(f"{path} must begin with {','.join(columns)!r}, each name once.")


def _records(path: Path, columns: list[str]) -> Iterator[list[str]]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = file.readlines()
        place, delimiter, header = _header(path, lines, columns)
        reader = csv.reader(lines[place:], delimiter=delimiter, skipinitialspace=True, strict=True)
        rows = [(place + reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except (OSError, UnicodeError, csv.Error) as error:
        raise DataError(f"{path} cannot be read as a table in UTF-8: {error}") from error
    rows = [(line, row) for line, row in rows if any(row)]
    for line, row in rows[1:]:
        if len(row) != len(header):
            raise DataError(f"{path}, line {line}, has {len(row)} cells for {len(header)} columns.")
        yield [row[header.index(name)] for name in columns]


def read_faces(folder: Path) -> list[Face]:
    files = {path.name.lower(): path for path in folder.glob("*")}
    faces = []
    if "labels.csv" in files:
        for file, *labels in _records(files["labels.csv"], ["file", "subject", *TASKS]):
            if not _label(labels[0]):
                raise DataError(f"{files['labels.csv']} gives no subject for {file}.")
            faces.append(Face(folder / file, *map(_label, labels)))
        return faces
    if "fold_0_data.txt" not in files:
        raise DataError(f"{folder} has neither labels.csv nor Adience's fold_0_data.txt.")
    columns = ["user_id", "face_id", "original_image", *TASKS]
    for name in (f"fold_{fold}_data.txt" for fold in range(FOLDS)):
        for user, face, image, age, gender in _records(files.get(name, folder / name), columns):
            path = folder / "aligned" / user / f"landmark_aligned_face.{face}.{image}"
            known = age if age in map(str, _ADIENCE_AGES) else ""
            faces.append(Face(path, name, known, gender if gender in ("f", "m") else ""))
    return faces


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.faces", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--side", type=int, default=32, help="the pictures' size (default: 32)")
    args = parser.parse_args(argv)
    if not 1 <= args.side <= 256:
        parser.error("--side must be from 1 to 256")
    try:
        faces = read_faces(args.folder)
        pixels = np.array([read_picture(face.path, args.side).ravel() for face in faces])
    except DataError as error:
        parser.error(str(error))

    groups = np.array([face.group for face in faces])
    labels = {task: np.array([getattr(face, task) for face in faces], str) for task in TASKS}
    for task, y in labels.items():
        if len(set(groups[y != ""])) < FOLDS:
            parser.error(f"{FOLDS} folds need at least {FOLDS} subjects whose {task} is known")
    for task, (variant, paper) in TASKS.items():
        y, known = labels[task], labels[task] != ""
        model = DeepDictionaryClassifier(variant, random_state=0, scale="common")
        scores = 100 * cross_val_score(
            model, pixels[known], y[known], groups=groups[known], cv=GroupKFold(FOLDS),
            error_score="raise",
        )  # fmt: skip
        print(
            f"{task}: {scores.mean():.1f} ± {scores.std(ddof=1):.1f}% right with {variant}, on "
            f"{known.sum():,} faces in {len(set(y[known]))} classes (paper, Adience: {paper}%)"
        )


if __name__ == "__main__":
    main()
