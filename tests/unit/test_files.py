"""Users' files are read as their authors meant, or refused with the place and the setting."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from support import tiny, write

import peerward
from peerward import InputError
from peerward.data.graphs.files import read_graph
from peerward.data.options import DataOptions
from peerward.data.splits import table_splits
from peerward.data.tables.reader import read_table
from peerward.lab.experiment import load
from peerward.lab.reading import data_lines
from peerward.lab.setup import load_workload

ROWS = [(f"a {word} {n}", label) for n in range(6) for word, label in [("plum", "y"), ("axe", "n")]]


def table(path, rows=ROWS, header="text,label", separator=","):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = [header.replace(",", separator), *(separator.join(map(str, row)) for row in rows)]
    path.write_text("\n".join(filter(None, lines)) + "\n")
    return path


def splits(path, columns=("text", "label"), **keys):
    options = DataOptions(name="text", data=path, label_column=columns[1], **keys)
    read = table_splits(options, lambda file: read_table(file, options, columns))
    rows = list(zip(*(read.table.column(c).data.to_pylist() for c in columns), strict=True))
    train, test = ([rows[at] for at in some] for some in (read.train, read.test))
    return SimpleNamespace(train=train, test=test, notes=read.notes)


def workload(**task):
    return load_workload(load({"task": task}))


def test_stray_quotes_never_merge_rows(tmp_path):
    rows = [*ROWS[:3], ('"best, it says', "y"), ROWS[0], ('all of 27"', "n"), *ROWS]
    assert splits(table(tmp_path / "t.tsv", rows, separator="\t")).train == rows
    file = table(tmp_path / "t.csv", rows, separator=";")
    with pytest.raises(InputError, match=r"line 5: a quote opens here and closes on line 7"):
        splits(file)
    assert splits(file, quoted=False).train == rows
    assert len(splits(file, quoted=True).train) == len(rows) - 2


def test_a_quoted_text_may_have_lines_and_separators(tmp_path):
    text = "Dear Al, hello\nAll is well, mostly\nYours, Bo"
    assert splits(table(tmp_path / "t.csv", [(f'"{text}"', "y"), *ROWS])).train[0][0] == text


@pytest.mark.parametrize("separator", ["\t", ",", ";"])
def test_columns_by_position_in_a_table_named_txt(tmp_path, separator):
    bare = table(tmp_path / "bare.txt", header="", separator=separator)
    assert splits(bare, (0, 1)).train == ROWS
    with pytest.raises(InputError, match="give its position from 0"):
        splits(bare)
    headed = table(tmp_path / "headed.txt", separator=separator)
    with pytest.raises(InputError, match=r"line 1 may be a header.*task\.header"):
        splits(headed, (0, 1))
    assert splits(headed, (0, 1), header=True).train == ROWS


def test_another_encoding_and_a_json_list(tmp_path):
    (tmp_path / "t.csv").write_text("text,label\nbrûlée,y\n", encoding="cp1252")
    with pytest.raises(InputError, match=r"task\.encoding"):
        splits(tmp_path / "t.csv")
    assert splits(tmp_path / "t.csv", encoding="cp1252").train == [("brûlée", "y")]
    (tmp_path / "t.json").write_text(
        json.dumps([{"text": t, "label": y} for t, y in ROWS], indent=1)
    )
    assert splits(tmp_path / "t.json").train == ROWS


@pytest.mark.parametrize("mark", ["n/a", "#N/A", "NULL", "NaN", " "])
def test_a_missing_label_is_no_class(tmp_path, mark):
    file = table(tmp_path / "t.csv", [*ROWS, ("late", mark)])
    with pytest.raises(InputError, match=r"line 14 has no label.*task\.unlabelled"):
        splits(file)
    skipped = splits(file, unlabelled="skip")
    assert skipped.train == ROWS and "Skipped 1 rows" in skipped.notes[1]
    assert len(splits(file, classes=["y", "n", mark]).train) == 13


@pytest.mark.parametrize("header", ["text,label", "text,id"])
def test_unlabelled_test_rows_are_no_test_set(tmp_path, header):
    table(tmp_path / "zip/train.csv"), table(tmp_path / "zip/test.csv", [("x", -1)] * 3, header)
    (tmp_path / "zip/README.txt").write_text("hello")
    assert not splits(tmp_path).test and "Skipped 3 of 3" in splits(tmp_path).notes[1]
    table(tmp_path / "zip/dev.csv", ROWS[:2])
    assert splits(tmp_path).test == ROWS[:2]


def test_yes_and_no_in_yaml_and_pairs_of_sentences(tmp_path, bert):
    rows = [("a plum", "old saw", answer) for answer in ["Yes", "No"] * 5]
    task = bert | {"data": str(table(tmp_path / "t.csv", rows, "first,second,label"))}
    write(tmp_path / "e.yaml", {"task": task | {"text_column": ["first", "second"]}})
    with (tmp_path / "e.yaml").open("a") as file:
        file.write("  classes: [no, yes]\n")
    loaded = load_workload(load(tmp_path / "e.yaml"))
    assert loaded.description["classes"] == ["no", "yes"]
    assert loaded.contents.previews()[0]["text"] == "[CLS] a plum [SEP] old saw [SEP]"


@pytest.mark.parametrize("kind", ["multi-label", "regression"])
def test_lists_and_scores_are_learnt_as_what_they_are(tmp_path, bert, kind, no_reports, cli):
    words = {"plum": ["fruit", "red"], "axe": ["tool"], "wave": []}
    labels = words.get if kind == "multi-label" else lambda word: len(words[word]) + 0.5
    rows = [
        {
            "text": f"a {word}",
            "label": labels(word) if kind != "regression" else labels(word) + n / 1e3,
        }
        for n in range(40)
        for word in words
    ]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = tiny(task=bert | {"data": tmp_path / "t.jsonl"}, graph={"name": "ring", "nodes": 2})
    training = {"rounds": 2, "epochs": 15, "lr": 0.01}
    summary = peerward.run(settings | {"training": training}, tmp_path / "out")
    assert summary["accuracy"] == 100 if kind == "multi-label" else summary["metrics"]["rmse"] < 0.3
    assert kind in (tmp_path / "out/data.json").read_text()
    assert cli("export", tmp_path / "out", "--out", tmp_path / "shipped")[0] == 0
    assert kind.replace("-", "_") in (tmp_path / "shipped/config.json").read_text()


def lay_out(root, *folders, suffix=".png", picture=None):
    for folder in folders:
        (root / folder).mkdir(parents=True, exist_ok=True)
        for n in range(5):
            (picture or Image.new("RGB", (8, 8), n)).save(root / folder / f"{n}{suffix}")


@pytest.mark.parametrize(
    ("folders", "sizes", "classes"),
    [
        ("zip/inner/a zip/inner/b __MACOSX/zip", (8, 2), "ab"),
        ("zip/train/a zip/train/b zip/val/a", (10, 5), "ab"),
        ("train_1/a train_2/a train_2/B train_1/b test/a val/a val/b", (20, 5), "aB"),
        ("seg_train/seg_train/a seg_train/seg_train/b seg_test/seg_test/b", (10, 5), "ab"),
        ("train/a train/b test", (8, 2), "ab"),
        ("A a", (8, 2), "Aa"),
        ("train bus", (8, 2), ["bus", "train"]),
    ],
)
def test_folders_of_pictures(tmp_path, folders, sizes, classes):
    lay_out(tmp_path, *folders.split())
    loaded = workload(name="images", data=tmp_path)
    assert (len(loaded.train), len(loaded.test)) == sizes
    assert sorted(loaded.task.class_names) == sorted(
        classes if "A" in classes else map(str.lower, classes)
    )


@pytest.mark.parametrize(
    ("folders", "message"),
    [("train test", "pictures but no classes"), ("train/a train_masks/a", "train, train_masks")],
)
def test_folders_that_are_in_doubt(tmp_path, folders, message):
    lay_out(tmp_path, *folders.split())
    with pytest.raises(InputError, match=message):
        workload(name="images", data=tmp_path)


def test_any_format_that_pillow_reads_and_skipped_files_are_counted(tmp_path):
    lay_out(tmp_path, "a", suffix=".tga"), lay_out(tmp_path, "b", suffix=".jfif")
    (tmp_path / "a/notes.txt").write_text("hello"), (tmp_path / "a/Thumbs.db").touch()
    lines = "\n".join(data_lines(workload(name="images", data=tmp_path)))
    assert "Read 8 training and 2 test" in lines and "2 classes" in lines
    assert f"Skipped 1 files that are no pictures: {tmp_path}/a/notes.txt" in lines


@pytest.mark.parametrize(("suffix", "top"), [(".pgm", 65535), (".png", 4095), (".tif", 1023)])
def test_deep_pictures_keep_their_contrast_and_their_brightness(tmp_path, suffix, top):
    ramp = np.linspace(0, top, 64).reshape(8, 8).astype(np.uint16)
    for name, values in (("bright", ramp), ("dark", ramp // 4)):
        lay_out(tmp_path, name, suffix=suffix, picture=Image.fromarray(values))
    train = workload(name="images", data=tmp_path, size=8).train
    assert [int(train.inputs[train.labels == label].max()) for label in (0, 1)] == [255, 63]


@pytest.mark.parametrize("ink", [0, 255])
def test_ink_shows_on_a_transparent_ground(tmp_path, ink):
    picture = Image.new("RGBA", (8, 8), (ink, ink, ink, 0))
    picture.putpixel((0, 0), (ink, ink, ink, 255))
    lay_out(tmp_path, "a", "b", picture=picture)
    seen = workload(name="images", data=tmp_path, size=8).train.inputs[0, 0]
    assert (seen[0, 0], seen[4, 4]) == (ink, 255 - ink)


RING = [[0, 1], [0, 3], [1, 2], [2, 3]]


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("4\n0 1\n1 2\n2 3\n3 0\n", None),
        ("4 4\n0 1\n1 2\n2 3\n3 0\n", None),
        ("1 2\n2 3\n3 4\n4 1\n", 1),
        ("0 1 1.0 20\n1 2 1.0 35\n2 3 1.0 12\n3 0 1.0 50\n", None),
        ("0 5 0 0\n0 0 7 0\n0 0 0 2\n9 0 0 0\n", None),
        ("Our sites\nw,x\nx,y\ny,z\nz,w\n", "w"),
        ("node1 node2\nw x\nx y\ny z\nz w\n", "w"),
        ("0 1 3\n1 2 12\n2 3 5\n3 0 8\n", None),
        ("0,1,1\n1,2,1\n2,3,1\n3,0,1\n", None),
        ("Our sites\n\nfrom;to;km\nNew York;b;3\nb;c;1\nc;d;2\nd;new york;7\n", "New York"),
        (",km,source,target\n0,3,0,1\n1,2,1,2\n2,0,2,3\n3,1,3,0\n", None),
        ("a -- b\nb -- c\nc -- d\nd -- a\n", "a"),
        ("0.0 1.0 0.0 1.0\n1.0 0.0 1.0 0.0\n0.0 1.0 0.0 1.0\n1.0 0.0 1.0 0.0\n", None),
        (",0,1,2,3\n0,0,1,0,1\n1,1,0,1,0\n2,0,1,0,1\n3,1,0,1,0\n", None),
        (";w;x;y;z\nw;0,4;0,3;0;0,3\nx;0,3;0,4;0,3;0\ny;0;0,3;0,4;0,3\nz;0,3;0;0,3;0,4\n", "w"),
    ],
)
def test_a_ring_as_people_and_programs_save_it(tmp_path, text, first):
    (tmp_path / "g.txt").write_text(text)
    graph = read_graph(tmp_path / "g.txt")
    assert sorted(map(sorted, graph.edges)) == RING and graph.nodes[0].get("name") == first


@pytest.mark.parametrize("text", ["0 1 3\n1 0 2\n2 1 3\n3 2 0\n", "0 1 3\n1 2\n2 3\n3\n"])
def test_an_adjacency_list_is_never_taken_for_weights(tmp_path, text):
    (tmp_path / "g.txt").write_text(text)
    with pytest.raises(InputError, match=r"line 1.*graph\.form"):
        read_graph(tmp_path / "g.txt")
    assert sorted(map(sorted, read_graph(tmp_path / "g.txt", "adjacency").edges)) == RING


@pytest.mark.parametrize("text", ["oslo bergen\nparis lyon\nlyon nice\n", "s1,s2\ns3,s4\ns4,s5\n"])
def test_an_edge_that_is_cut_off_is_no_title(tmp_path, cli, text):
    (tmp_path / "g.txt").write_text(text)
    settings = {"task": "digits", "graph": {"name": "file", "path": "g.txt"}}
    assert "not connected" in cli("plan", write(tmp_path / "e.yaml", settings))[2]


@pytest.mark.parametrize("error", ["#N/A", "#REF!", "#DIV/0!"])
def test_a_spreadsheets_error_is_no_comment(tmp_path, error):
    (tmp_path / "g.csv").write_text(f"from,to\n0,1\n1,2 # far\n2,3\n3,0\n{error},2\n")
    with pytest.raises(InputError, match="line 6"):
        read_graph(tmp_path / "g.csv")


def test_plan_shows_the_users_names_and_what_was_read(tmp_path, cli):
    (tmp_path / "g.csv").write_text("source,target\nnorth,east\neast,south\n")
    settings = {"task": "digits", "graph": {"name": "file", "path": "g.csv"}}
    status, text, _ = cli("plan", write(tmp_path / "e.yaml", settings), "--data")
    assert status == 0 and "Read 1,438 training and 359 test samples." in text
    assert "10 classes" in text and "3 nodes and 2 edges" in text and "1     east" in text
