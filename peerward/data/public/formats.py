"""Turns each set's files, as their authors publish them, into a training and a test table.

Archives are read in place, so a name in one is never a path on the disk.
"""

import csv
import io
import json
import tarfile
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from zipfile import ZipFile

import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import compute, parquet

Tables = tuple[pa.Table, pa.Table]
_CIFAR_SHAPE = 3, 32, 32
_WRITERS, _DOLLY_TEST_ROWS = 200, 1000


def gtsrb(training: Path, testing: Path, truth: Path) -> Tables:
    with ZipFile(truth) as archive:
        lines = archive.read("GT-final_test.csv").decode().splitlines()
    classes = {row["Filename"]: row["ClassId"] for row in csv.DictReader(lines, delimiter=";")}
    train = ((data, int(name.parent.name)) for name, data in _signs(training))
    test = ((data, int(classes[name.name])) for name, data in _signs(testing))
    return _pictures(train), _pictures(test)


def _signs(path: Path) -> Iterable[tuple[PurePosixPath, bytes]]:
    with ZipFile(path) as archive:
        for name in sorted(name for name in archive.namelist() if name.endswith(".ppm")):
            yield PurePosixPath(name), archive.read(name)


def cifar(label_bytes: int, path: Path) -> Tables:
    """A record is its labels, of which the last is the finest, and then a plane for each colour."""
    train, test = list[tuple[bytes, int]](), list[tuple[bytes, int]]()
    with tarfile.open(path) as archive:
        for member in sorted(archive, key=lambda member: member.name):
            if not member.name.endswith(".bin") or not (file := archive.extractfile(member)):
                continue
            rows = test if PurePosixPath(member.name).name.startswith("test") else train
            records = np.frombuffer(file.read(), np.uint8)
            for record in records.reshape(-1, label_bytes + np.prod(_CIFAR_SHAPE)):
                pixels = record[label_bytes:].reshape(_CIFAR_SHAPE).transpose(1, 2, 0)
                Image.fromarray(pixels).save(encoded := io.BytesIO(), "PPM")
                rows.append((encoded.getvalue(), int(record[label_bytes - 1])))
    return _pictures(train), _pictures(test)


def _pictures(rows: Iterable[tuple[bytes, int]]) -> pa.Table:
    return pa.Table.from_pylist([{"image": image, "label": label} for image, label in rows])


def femnist(path: Path) -> Tables:
    """A fixed draw of the writers, with a tenth of their pictures to test on."""
    table = parquet.read_table(path, columns=["image", "character", "writer_id"])
    table = table.rename_columns(["image", "label", "writer"])
    writers = sorted(table["writer"].unique().to_pylist())
    drawn = pa.array(np.random.RandomState(0).permutation(writers)[:_WRITERS].tolist())
    table = table.filter(compute.is_in(table["writer"], drawn))
    return _split(table, len(table) // 10)


def pubmed(training: Path, testing: Path) -> Tables:
    """A sentence follows its label and a tab. Other lines number the abstracts, or are empty."""

    def sentences(path: Path) -> pa.Table:
        lines = (line.partition("\t") for line in path.read_text("utf-8").split("\n"))
        return pa.Table.from_pylist([{"text": text, "label": y} for y, tab, text in lines if tab])

    return sentences(training), sentences(testing)


def dolly(path: Path) -> Tables:
    """It has no test set, so one is drawn. A repeated instruction could be on both sides."""
    with path.open(encoding="utf-8") as file:
        rows = {row["instruction"]: row for row in map(json.loads, file)}
    return _split(pa.Table.from_pylist(list(rows.values())), _DOLLY_TEST_ROWS)


def _split(table: pa.Table, test_rows: int) -> Tables:
    order = np.random.RandomState(0).permutation(len(table))
    return table.take(order[test_rows:]), table.take(order[:test_rows])
