"""Tables as hospitals, spreadsheets and UCI save them."""

import datetime
import json
import random

import openpyxl
import pytest
import torch
from support import write
from table_data import loans, save

from peerward import InputError
from peerward.lab.experiment import load
from peerward.lab.setup import load_workload

LOANS = loans(60)
RNG = random.Random(0)


def workload(data, **keys):
    return load_workload(load({"task": {"name": "table", "data": str(data)} | keys}))


def columns_of(loaded):
    return {each["name"]: each for each in loaded.description["preprocessing"]["columns"]}


def same_rows(one, other):
    inputs = (each.task.prepare(each.train.inputs) for each in (one, other))
    return torch.equal(*inputs) and torch.equal(one.train.labels, other.train.labels)


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def grid(rows):
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def test_a_workbook_gives_what_its_csv_does(tmp_path):
    dated = [row | {"Opened": datetime.date(2020, 1, 1 + n % 28)} for n, row in enumerate(LOANS)]
    sheet = [["Loans of 2020"], [], *([None, *row] for row in grid(dated)), []]
    sheet += [[None, "Source: the bank's books"], [], [None, None, "1 = late"]]
    file = workbook(tmp_path / "t.xlsx", About=[["Made by the bank"]], Loans=sheet)
    plain = workload(save(tmp_path / "t.csv", LOANS), label_column="late")
    for decimal in (None, "comma"):
        loaded = workload(file, label_column="late", decimal=decimal)
        assert same_rows(loaded, plain) and "Left out, as it holds dates: Opened." in loaded.notes


def test_notes_after_an_empty_line_are_no_rows_but_a_cut_row_is_named(tmp_path):
    file = save(tmp_path / "t.csv", LOANS)
    plain, text = workload(file, label_column="late"), file.read_text()
    file.write_text(f"{text}\nSource: the bank, 2020\nAll amounts in euros\n")
    assert same_rows(workload(file, label_column="late"), plain)
    file.write_text(f"{text}12\n")
    with pytest.raises(InputError, match=f"line {len(text.splitlines()) + 1} has 1 cells"):
        workload(file, label_column="late")


def test_a_patient_that_is_merged_over_their_visits_is_in_each(tmp_path):
    rows = [[None if n % 3 else f"Patient {n}", n / 7 % 1, n // 3 % 2] for n in range(90)]
    book = openpyxl.load_workbook(
        workbook(tmp_path / "t.xlsx", A=[["patient", "x", "label"], *rows])
    )
    for first in range(2, 92, 3):
        book.active.merge_cells(f"A{first}:A{first + 2}")
    book.save(tmp_path / "t.xlsx")
    loaded = workload(tmp_path / "t.xlsx")
    assert len(loaded.test) == 18 and "one 'patient' stay together" in "".join(loaded.notes)


def test_a_sheet_in_doubt_and_a_bad_cell_are_named(tmp_path):
    other = grid([*LOANS[:30], LOANS[0] | {"Age": "unknown"}])
    file = workbook(tmp_path / "t.xlsx", North=grid(LOANS), South=other)
    with pytest.raises(InputError, match=r"'North', 'South'.*task\.sheet"):
        workload(file, label_column="late")
    assert len(workload(file, label_column="late", sheet="north").train) == 48
    with pytest.raises(InputError, match="sheet 'South', row 32, 'Age': 'unknown'"):
        workload(file, label_column="late", sheet=1)


@pytest.mark.parametrize(
    "line",
    [
        "{} {} {} {}",
        "  {}   {:>6}  {} {}  ",
        "{} {}\t{} {}",
        "{}, {}, {}, {}",
        '"{}", "{}", "{}", "{}"',
        "{}|{}|{}|{}",
    ],
)
@pytest.mark.parametrize("has_header", [False, True])
def test_columns_set_apart_in_other_ways(tmp_path, line, has_header):
    rows = [(f"A{n % 4}", n * 37 % 101, n * 0.25 % 3, 1 + n % 2) for n in range(40)]
    if "\t" in line and not has_header:
        rows = [(n % 4, *rest) for n, (_, *rest) in enumerate(rows)]
    rows = [("0", "1", "2", "kind")] * has_header + rows
    for name, form in (("a.data", line), ("b.csv", "{},{},{},{}")):
        (tmp_path / name).write_text("".join(form.format(*row) + "\n" for row in rows))
    label = "kind" if has_header else 3
    assert same_rows(
        *(workload(tmp_path / name, label_column=label) for name in ("a.data", "b.csv"))
    )


@pytest.mark.parametrize(
    ("line", "rule", "end"),
    [
        ("{},{},{}", "---,---,----", "\n(40 rows affected)\n"),
        ("{}|{}|{}", "", "(40 rows)\n"),
        (" {} | {} | {}", "-----+-----+------", "(40 rows)\n"),
        ("| {} | {} | {} |", "|:--|--:|---|", ""),
    ],
)
def test_a_table_as_a_database_prints_it(tmp_path, line, rule, end):
    rows = [(n * 37 % 101, n * 0.25 if n % 7 else "", f"k{n % 2}") for n in range(40)]
    plain = ["age,crp,label", *(",".join(map(str, row)) for row in rows)]
    printed = [line.format("age", "crp", "label"), rule]
    printed += [line.format(age, crp or "\\N", label) for age, crp, label in rows]
    (tmp_path / "plain.csv").write_text("\n".join(plain))
    (tmp_path / "printed.txt").write_text("\n".join([*printed, end]))
    assert same_rows(workload(tmp_path / "plain.csv"), workload(tmp_path / "printed.txt"))


def test_rows_of_plus_and_minus_are_no_ruled_lines(tmp_path):
    rows = [",".join("+-"[n >> bit & 1] for bit in range(4)) for n in range(40)]
    (tmp_path / "t.csv").write_text("\n".join(["a,b,c,label", *rows, "(40 rows)"]))
    loaded = workload(tmp_path / "t.csv")
    assert len(loaded.train) + len(loaded.test) == 40


def test_a_table_as_r_writes_it_and_a_separator_that_is_set(tmp_path):
    rows = [f'"{n}" {n % 7}.5 "no {n % 2}"' for n in range(40)]
    (tmp_path / "t.txt").write_text("\n".join(['"dose" "label"', *rows]))
    assert list(columns_of(workload(tmp_path / "t.txt"))) == ["dose"]
    (tmp_path / "t.txt").write_text(
        "dose:label\n" + "".join(f"{n % 7}:{n % 2}\n" for n in range(40))
    )
    with pytest.raises(InputError, match=r"task\.separator"):
        workload(tmp_path / "t.txt")
    assert list(columns_of(workload(tmp_path / "t.txt", separator=":"))) == ["dose"]


@pytest.mark.parametrize(
    ("names", "sizes"),
    [
        ("adult.data adult.test adult.names Index", (40, 40)),
        ("digits.tra digits.tes digits.names README.txt", (40, 40)),
        ("wine.data wine.names notes.txt", (32, 8)),
        ("train.csv test.txt train.json", (40, 40)),
        ("covid_test.csv readme.txt", (32, 8)),
        ("zip/train/a.csv zip/train/b.csv zip/test/a.csv", (80, 40)),
    ],
)
def test_folders_as_uci_and_others_ship_them(tmp_path, names, sizes):
    for name in names.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        end, title = (".", "|1x3 Cross validator\n") if name == "adult.test" else ("", "")
        rows = "".join(f"{n % 9}, {'<>'[n % 2]}50K{end}\n" for n in range(40))
        (tmp_path / name).write_text(title + rows)
    loaded = workload(tmp_path, label_column=1)
    assert (len(loaded.train), len(loaded.test)) == sizes and loaded.task.classes == 2


@pytest.mark.parametrize("codes", [["0117", "117"], ["250.0", "250", "250.00"], ["NA", "na", "ZA"]])
def test_what_is_declared_is_taken_as_written(tmp_path, codes):
    rows = [{"code": code, "label": code} for code in codes * 10]
    classes = {"classes": codes} if codes[0] != "0117" else {}
    loaded = workload(save(tmp_path / "t.csv", rows), categories=["code"], **classes)
    inputs = loaded.task.prepare(loaded.train.inputs)
    assert inputs.shape[1] == loaded.task.classes == len(codes) and inputs.sum(1).eq(1).all()
    assert len(torch.cat([inputs, loaded.train.labels[:, None]], 1).unique(dim=0)) == len(codes)


def test_codes_keep_their_zeros_in_a_table_and_in_yaml(tmp_path):
    rows = [
        {"code": ["0117", "117", "3995"][n % 3], "label": ["0117", "117"][n % 2]} for n in range(60)
    ]
    save(tmp_path / "t.csv", rows)
    (tmp_path / "e.yaml").write_text("task: {name: table, data: t.csv, classes: [117, 0117]}")
    loaded = load_workload(load(tmp_path / "e.yaml"))
    assert loaded.description["classes"] == ["117", "0117"]
    assert columns_of(loaded)["code"]["categories"] == ["117", "0117", "3995"]


def test_values_under_a_limit_of_detection_are_named_and_can_be_given_a_value(tmp_path):
    cells = [RNG.choice(["<0.5", round(1 + 15 * RNG.random(), 1), 7.25]) for _ in range(300)]
    save(
        tmp_path / "t.csv",
        [{"crp": cell, "label": n % 2} for n, cell in enumerate([*cells, ">99"])],
    )
    with pytest.raises(InputError, match=r"line \d+, 'crp'.*cells are not: .*<0.5.*task\.recode"):
        workload(tmp_path / "t.csv")
    text = "task: {name: table, data: t.csv, recode: {crp: {-0.25: ['<0.5'], 99: ['>99']}}}"
    (tmp_path / "e.yaml").write_text(text)
    assert 4 < columns_of(load_workload(load(tmp_path / "e.yaml")))["crp"]["mean"] < 7


def test_a_decimal_mark_that_is_set_wins(tmp_path):
    lines = ["dose;label", *(f"{1 + n % 5}.{n:03};{n % 2}" for n in range(40)), "2.5;1"]
    (tmp_path / "t.csv").write_text("\n".join(lines))
    with pytest.raises(
        InputError, match=r"line 42, 'dose': '2.5' is not a number with a decimal comma"
    ):
        workload(tmp_path / "t.csv", decimal="comma")


def test_a_number_that_stands_for_no_value_in_any_spelling(tmp_path):
    rows = [{"x": ["-999", "-999.0", "4", "6"][n % 4], "label": n % 3} for n in range(60)]
    for code in (-999, "-999"):
        assert columns_of(workload(save(tmp_path / "t.csv", rows), missing=[code]))["x"]["mean"] > 4


def test_lines_are_counted_past_empty_rows_and_repeated_headers(tmp_path):
    rows = [f'{n % 9}.5,"a {n % 2}"' for n in range(30)]
    lines = ["Export", "x,label", *rows, "", ",", "x,label", *rows, 'many,"a 1"']
    (tmp_path / "t.csv").write_text("\r\n".join(lines))
    with pytest.raises(InputError, match="line 66, 'x': 'many'"):
        workload(tmp_path / "t.csv")
    assert len(workload(tmp_path / "t.csv", missing=["many"]).train) == 49


def test_sites_that_spell_a_label_differently_are_told_how_to_map_it(tmp_path, cli):
    def merged(**keys):
        for site, sexes, labels in (("a", "MF", ["yes", "no"]), ("b", ["Male", "Female"], [1, 0])):
            rows = [{"sex": sexes[n // 2 % 2], "label": labels[n % 2]} for n in range(40)]
            task = {"name": "table", "data": str(save(tmp_path / f"{site}.csv", rows))}
            file = write(tmp_path / "e.yaml", {"task": task | keys})
            assert cli("columns", file, "--out", tmp_path / f"{site}.json")[0] == 0
        return cli("schema", tmp_path / "a.json", tmp_path / "b.json", "--out", tmp_path / "s.json")

    status, _, error = merged()
    assert status == 2 and "no, yes in" in error and "task.recode" in error
    status, text, _ = merged(recode={"label": {"1": [True], "0": [False]}})
    assert status == 0 and "warning: The column 'sex' is f, m" in text
    assert json.loads((tmp_path / "s.json").read_text())["label"]["categories"] == ["0", "1"]
