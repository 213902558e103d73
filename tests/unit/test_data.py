import io
import json
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from pyarrow import parquet
from support import tiny

import peerward
from peerward import InputError
from peerward.core.files import locked
from peerward.data.labels import Classes
from peerward.data.options import DataOptions
from peerward.data.pictures.decoding import open_picture
from peerward.data.splits import table_splits
from peerward.data.tables.reader import read_table
from peerward.lab.experiment import load
from peerward.lab.partition import PartitionOptions, partition
from peerward.lab.setup import load_workload

ROWS = [["one, two", "a"], ['say "hi"', "b"]]


def workload(task, **changes):
    return load_workload(load({"task": task}, changes))


def rows_of(path):
    options, wanted = DataOptions(name="text", data=path), ["text", "label"]
    splits = table_splits(options, lambda file: read_table(file, options, wanted))
    columns = (splits.table.column(name).data.take(splits.train).to_pylist() for name in wanted)
    return list(map(list, zip(*columns, strict=True)))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", 'text,label\n"one, two",a\n"say ""hi""",b\n'),
        (
            "t.CSV",
            '\ufeffExport, 1\r\n\r\n Label ;TEXT;\r\na;one, two;\r\n;;\r\nb;"say ""hi""";\r\n\r\n',
        ),
        ("t.csv", 'sep=|\nid|text|label\n1|one, two|a\n2|say "hi"|b'),
        ("t.tsv", 'text\tlabel\none, two\ta\nsay "hi"\tb\n'),
        (
            "t.jsonl",
            "\n\n".join(json.dumps({"Text": text, "label": label}) for text, label in ROWS),
        ),
    ],
)
def test_tables_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_text(text, newline="")
    assert rows_of(tmp_path / name) == ROWS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", "sentence,label\nx,a\n", "no column 'text'. Its columns: 'sentence', 'label'"),
        ("t.csv", "text,label,Label\nx,a,b\n", "more than one column 'label'"),
        ("t.csv", "text,label\nx,a\none, two,b\n", "line 3 has 3 cells"),
        ("t.csv", 'text,label\n"open,a\nx,b\n', "quotes"),
        ("t.csv", "", "no column"),
        ("t.jsonl", '{"text": "x", "label": 1}\n[1]', "line 2 is not a JSON object"),
        ("t.jsonl", '{"text": "x"}', "no column 'label'"),
        ("t.parquet", "text", "as Parquet"),
        ("t.xlsx", "", "as a workbook"),
        ("t.sav", "", "format"),
    ],
)
def test_bad_tables(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        rows_of(tmp_path / name)


def test_labels_by_name_or_number():
    classes = Classes(["Cat", "dog"], {})
    assert list(map(classes.find, [" DOG", "0", "1.0", "cat", "bird"])) == [1, 0, 1, 0, -1]
    assert Classes(None, {"Owl.": 1, "ｏｗｌ": 1, "bat": 1, "": 1}).names == ("bat", "owl")  # noqa: RUF001
    assert Classes(None, {"0": 9, "1": 9, "N/A": 1}).count == 2
    assert Classes(None, {"00002": 1, "10": 1}, renumber=False).count == 11


def png(shade, size=8):
    file = io.BytesIO()
    Image.new("RGB", (size, size), (shade, 0, 255)).save(file, "PNG")
    return file.getvalue()


@pytest.fixture
def pictures(tmp_path):
    """The same pictures as class folders and as Parquet."""
    for split, count in (("train", 12), ("test", 3)):
        rows = [
            (png(100 * label + n, 8 + n), label, f"w{n % 4}")
            for label in range(2)
            for n in range(count)
        ]
        for n, (data, label, _) in enumerate(rows):
            file = tmp_path / "folder" / split.title() / f"{label:05}" / f"{n:02}.PNG"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
            (file.parent / "Thumbs.db").touch()
        table = [{"image": {"bytes": d, "path": ""}, "label": y, "writer": w} for d, y, w in rows]
        (tmp_path / "table").mkdir(exist_ok=True)
        parquet.write_table(pa.Table.from_pylist(table), tmp_path / "table" / f"{split}-0.parquet")
    return tmp_path


@pytest.mark.parametrize("name", ["images", "gtsrb", "cifar10", "cifar100", "femnist"])
def test_a_folder_and_parquet_give_the_same_samples(pictures, name):
    a, b = (workload({"name": name, "data": pictures / kind}) for kind in ("folder", "table"))
    assert (len(a.train), len(a.test)) == (24, 6)
    assert torch.equal(a.train.inputs, b.train.inputs) and torch.equal(
        a.train.labels, b.train.labels
    )
    assert a.task.logits(a.build_model(), a.task.prepare(a.test.inputs)).shape == (
        6,
        a.task.classes,
    )


def test_a_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (4, 2)).save(tmp_path / "p.jpg", exif=exif)
    assert np.asarray(open_picture(tmp_path / "p.jpg", "RGB", "p.jpg")).shape == (4, 2, 3)


def test_the_networks_are_the_papers(pictures):
    sizes = {
        name: sum(
            p.numel()
            for p in workload({"name": name, "data": pictures / "table"}).build_model().parameters()
        )
        for name in ("gtsrb", "cifar10")
    }
    assert sizes == {"gtsrb": 272_907, "cifar10": 545_098}


def test_torchvisions_download_layout_is_read(tmp_path):
    for folder in ("Training/00000", "Training/00001", "Final_Test/Images"):
        (tmp_path / "gtsrb/GTSRB" / folder).mkdir(parents=True)
        Image.new("RGB", (40, 30)).save(tmp_path / "gtsrb/GTSRB" / folder / "0.ppm")
    (tmp_path / "gtsrb/GT-final_test.csv").write_text("Filename;ClassId\n0.ppm;5\n")
    loaded = workload({"name": "gtsrb", "data": tmp_path, "download": True})
    assert loaded.train.inputs.shape == (2, 3, 32, 32) and loaded.test.labels.tolist() == [5]
    offline = workload({"name": "gtsrb", "data": tmp_path})
    assert torch.equal(offline.train.inputs, loaded.train.inputs)


def test_a_download_waits_for_the_process_that_has_begun_it(tmp_path, monkeypatch):
    asked, picture = [], Image.new("RGB", (8, 8))
    monkeypatch.setattr(
        "torchvision.datasets.GTSRB", lambda *_, download: asked.append(download) or [(picture, 0)]
    )
    with ThreadPoolExecutor(1) as pool:
        with locked(tmp_path):
            loading = pool.submit(workload, {"name": "gtsrb", "data": tmp_path, "download": True})
            assert not wait([loading], 1).done and not asked
        assert len(loading.result().train) == 1 and asked == [True, True]


def test_an_unreadable_picture_or_an_unknown_class_is_named(pictures):
    task = {"name": "images", "data": pictures / "folder"}
    (pictures / "folder/Train/00001/bad.jpg").write_bytes(b"not a picture")
    with pytest.raises(InputError, match=r"bad\.jpg"):
        workload(task)
    (pictures / "folder/Test/00001").rename(pictures / "folder/Test/owl")
    with pytest.raises(InputError, match="unknown label 'owl'"):
        workload(task)


def test_a_torchvision_model_trains_under_both_audits(pictures):
    task = {"name": "images", "data": pictures / "table", "model": "shufflenet_v2_x0_5", "size": 16}
    settings = tiny(task=task, graph={"name": "ring", "nodes": 2}, training={"rounds": 1})
    summary = peerward.run(
        settings, pictures / "out", overrides={"defence": {"name": "mab", "defenders": 1.0}}
    )
    assert [node["rounds_done"] for node in summary["nodes"]] == [1, 1]


def test_partitions_deal_every_sample_once(pictures):
    digits = workload({"name": "digits"})

    def deal(data, nodes, seed=0, **options):
        shards = partition(data, nodes, PartitionOptions(**options), seed)
        assert sorted(torch.cat(shards).tolist()) == list(range(len(data.train)))
        return shards

    def skew(shards):
        return np.mean([digits.train.labels[s].bincount().max() / len(s) for s in shards])

    assert skew(deal(digits, 8)) < 0.17 < 0.3 < skew(deal(digits, 8, name="dirichlet", alpha=0.1))
    holders = [(digits.train.labels[s] == 7).any() for s in deal(digits, 4, rare={7: 2})]
    assert holders == [False, False, True, False]
    with pytest.raises(peerward.InputError, match="a node under 4"):
        deal(digits, 4, rare={7: 4})
    assert not torch.equal(deal(digits, 8, 1)[0], deal(digits, 8, 2)[0])
    fixed = [partition(digits, 8, PartitionOptions(seed=5), seed)[0] for seed in (1, 2)]
    assert torch.equal(*fixed)
    column = {"name": "column", "column": "writer"}
    written = workload({"name": "femnist", "data": pictures / "table"}, partition=column)
    assert [len(written.groups[s].unique()) for s in deal(written, 4, **column)] == [1] * 4
