"""`peerward data`, against a local server that has small files in each set's published format."""

import dataclasses
import hashlib
import io
import json
import subprocess
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet
from support import ROOT

from peerward import InputError
from peerward.data.public import sets
from peerward.data.public.cache import NAMES
from peerward.lab.experiment import load
from peerward.lab.setup import load_workload
from peerward.lab.sweep import load_sweep

PIXELS = np.random.default_rng(0).integers(256, size=(3, 32, 32), dtype=np.uint8)


def picture(form):
    Image.fromarray(PIXELS.transpose(1, 2, 0)).save(file := io.BytesIO(), form)
    return file.getvalue()


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def tarred(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return file.getvalue()


def records(*labels):
    return b"".join(bytes(label) + PIXELS.tobytes() for label in labels)


def written_by_hand():
    rows = [
        {"image": {"bytes": picture("PNG")}, "writer_id": f"f{n // 2}", "character": n % 62}
        for n in range(500)
    ]
    parquet.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def instructions():
    rows = [{"instruction": f"q{n % 1010}", "context": "", "response": "a"} for n in range(1050)]
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


SIGN = picture("PPM")
FILES = {
    "gtsrb": [
        zipped({f"GTSRB/Final_Training/Images/000{y}/00000_00000.ppm": SIGN for y in ("03", "42")}),
        zipped({"GTSRB/Final_Test/Images/00000.ppm": SIGN, "GTSRB/Readme.txt": "Signs"}),
        zipped({"GT-final_test.csv": "Filename;Width;Height;ClassId\r\n00000.ppm;32;32;16\r\n"}),
    ],
    "cifar10": [
        tarred(
            {f"cifar-10-batches-bin/data_batch_{n}.bin": records([n]) for n in (1, 2)}
            | {"cifar-10-batches-bin/test_batch.bin": records([9]), "../batches.meta.txt": b"cat"}
        )
    ],
    "cifar100": [
        tarred({"c/train.bin": records([1, 70], [2, 99]), "c/test.bin": records([19, 5])}),
    ],
    "femnist": [written_by_hand()],
    "pubmed": [
        b"###1\nOBJECTIVE\tTo test @ drugs .\nRESULTS\tIt works .\n\n###2\nMETHODS\tWe asked .\n\n",
        b"###3\nCONCLUSIONS\tIt is good .\n\n",
    ],
    "dolly": [instructions()],
}


def checksum(data, algorithm):
    if algorithm != "git":
        return hashlib.new(algorithm, data).hexdigest()
    return subprocess.check_output(["git", "hash-object", "--stdin"], input=data).decode().strip()


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A server in the place of the public homes. `spoil` changes what it sends."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            if (data := served.get(self.path[1:])) is None:
                return self.send_error(404)
            body, length = server.spoil(data)
            self.send_response(200)
            self.send_header("Content-Length", str(length))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    server, served = HTTPServer(("127.0.0.1", 0), Handler), {}
    server.asked, server.spoil = [], lambda data: (data, len(data))
    server.address = f"http://127.0.0.1:{server.server_port}"
    for name, public in list(sets.SETS.items()):
        files = []
        for file, data in zip(public.files, FILES[name], strict=True):
            served[file.name], digest = data, checksum(data, file.algorithm)
            address = f"{server.address}/{file.name}"
            files.append(dataclasses.replace(file, address=address, checksum=digest))
        monkeypatch.setitem(sets.SETS, name, dataclasses.replace(public, files=files))
    monkeypatch.setenv("PEERWARD_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("name", "train", "test"),
    [("gtsrb", [3, 42], [16]), ("cifar10", [1, 2], [9]), ("cifar100", [70, 99], [5])],
)
def test_a_task_finds_the_pictures_that_were_fetched(home, cli, tmp_path, name, train, test):
    with pytest.raises(InputError, match=f"Run `peerward data {name}`"):
        load_workload(load({"task": name}))
    status, said, bars = cli("data", name.upper())
    assert status == 0 and "2 training and 1 test samples" in said and "100%" in bars
    loaded = load_workload(load({"task": name}))
    assert (sorted(loaded.train.labels.tolist()), loaded.test.labels.tolist()) == (train, test)
    assert (loaded.test.inputs[0].numpy() == PIXELS).all()
    kept = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.*"))
    assert kept == [f"cache/{name}/test.parquet", f"cache/{name}/train.parquet"]
    asked = len(home.asked)
    assert "already" in cli("data", name)[1] and len(home.asked) == asked


def test_the_other_sets_have_their_splits(home, cli, tmp_path, bert):
    assert cli("data", "pubmed", "femnist", "dolly")[0] == 0
    texts = load_workload(load({"task": {"name": "pubmed", "model": bert["model"]}}))
    assert (sorted(texts.train.labels.tolist()), texts.test.labels.tolist()) == ([1, 2, 3], [4])
    by_writer = {"task": "femnist", "partition": {"name": "column", "column": "writer"}}
    hands = load_workload(load(by_writer))
    assert (len(hands.train), len(hands.test)) == (360, 40)
    folder = load({"task": "dolly"}).task.data
    train, test = (
        parquet.read_table(folder / f"{split}.parquet")["instruction"].to_pylist()
        for split in ("train", "test")
    )
    assert (len(train), len(test), set(train) & set(test)) == (10, 1000, set())


@pytest.mark.parametrize("name", ["gtsrb", "pubmed", "dolly"])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: (data[:-9], len(data)), "cut off after"),
        (lambda data: (data[:-9], len(data) - 9), "cut or changed"),
        (lambda data: (b"x" + data[1:], len(data)), "cut or changed"),
        (lambda data: (data[:9], 1 << 40), "past the limit"),
    ],
)
def test_a_cut_or_changed_download_leaves_nothing(home, cli, tmp_path, name, spoil, cause):
    whole = home.spoil
    home.spoil = lambda data: spoil(data) if data is FILES[name][-1] else whole(data)
    status, _, error = cli("data", name)
    assert status == 1 and cause in error and not list((tmp_path / "cache").iterdir())
    home.spoil = whole
    (tmp_path / f"cache/{name}.partial").mkdir()  # As a kill would leave it.
    assert cli("data", name)[0] == 0
    assert [path.name for path in (tmp_path / "cache").iterdir()] == [name]


def test_a_mirror_may_be_a_server_or_a_folder(home, cli, tmp_path):
    assert "404" in cli("data", "dolly", "--mirror", f"{home.address}/other/")[2]
    assert cli("data", "dolly", "--mirror", tmp_path)[0] == cli("data", "mnist")[0] == 2
    (tmp_path / "databricks-dolly-15k.jsonl").write_bytes(FILES["dolly"][0])
    assert cli("data", "dolly", "--mirror", tmp_path.as_uri())[0] == 0
    assert home.asked == ["/other/databricks-dolly-15k.jsonl"]


def test_every_shipped_file_reads_data_that_can_be_fetched(tmp_path, monkeypatch):
    monkeypatch.setenv("PEERWARD_DATA", str(tmp_path))
    tasks = [load(path).task for path in ROOT.glob("launch/*.yaml")]
    for path in ROOT.glob("launch/*/*.yaml"):
        if path.parent.name in ("sweeps", "papers"):
            tasks += [cell.experiment.task for cell in load_sweep(path, {}, {})]
    assert {task.data for task in tasks} <= {None, *(tmp_path / name for name in NAMES)}
    assert {task.name for task in tasks if task.data is None} == {"digits"}
    assert set(NAMES) == set(sets.SETS)
