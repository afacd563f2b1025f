import csv
from itertools import combinations

import numpy as np
import pytest

from fedcore.api import InputError
from fedcore_clients.tables import Column, ColumnReader, natural_order, read_table


@pytest.fixture
def reader(tmp_path):
    def reader(cells, other="0", separator=",", **options):
        with (path := tmp_path / "lab.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=separator).writerows([["x", "other"], *([cell, other] for cell in cells)])
        return ColumnReader(read_table(path, ["x", "other"]), **options)

    return reader


def values(reader, **column):
    read = reader.read({"x": Column(**column), "other": Column()})["x"]
    reader.table.findings.raise_problems()
    return [None if np.isnan(value) else value for value in read]


@pytest.mark.parametrize(
    ("text", "number"),
    [
        *[(".7", 0.7), ("5.", 5), ("-0,25", -0.25), ("\u22123", -3), ("1e-3", 0.001), ("1,5E+2", 150)],
        *[("0,125", 0.125), ("1,234.5", 1234.5), ("1.234,5", 1234.5), ("1\u202f234,5", 1234.5), ("1'234", 1234)],
        *[("1,234,567", 1234567), ("1.234.567", 1234567), ("12,34,567", 1234567), ("\uff11\uff0e5", 1.5)],
    ],
)
def test_numbers_are_read_in_any_usual_spelling(reader, text, number):
    assert values(reader([text])) == [number]


@pytest.mark.parametrize(
    "text", ["7O", "<5", "12%", "1_000", "inf", "10²", "1.2.3", "1,2,3", "12 5", "1.2.2020", "0x1"]
)
def test_what_only_looks_like_a_number_is_refused(reader, text):
    with pytest.raises(InputError, match=r'line 3, column "x": .* is not a number'):
        values(reader(["1", text]))


@pytest.mark.parametrize(
    ("cells", "setting", "expected"),
    [
        (["1,234", "2,5"], {}, 1.234),
        (["1,234"], {"other": "2,5"}, 1.234),
        (["1,234", "1,234.5"], {}, 1234),
        (["1.234", "950"], {}, 1.234),
        (["1.234", "2.5"], {"separator": ";", "other": "2,5"}, 1.234),
        (["1,234"], {"decimal": "."}, 1234),
        (["1,234"], {"decimal": ","}, 1.234),
        (["1.234"], {"decimal": ","}, 1234),
    ],
)
def test_a_number_that_reads_two_ways_follows_the_others_or_the_setting(reader, cells, setting, expected):
    assert values(reader(cells, **setting))[0] == expected


@pytest.mark.parametrize(
    ("cells", "setting"),
    [(["1,234", "950"], {}), (["1,234", "2.5"], {}), (["1.234", "2,5"], {}), (["1.234", "950"], {"separator": ";"})],
)
def test_a_number_that_nothing_settles_asks_for_the_decimal_mark(reader, cells, setting):
    with pytest.raises(InputError, match=r"line 2, .*\n.*app.reading.decimal"):
        values(reader(cells, **setting))


@pytest.mark.parametrize("text", ["1,234", "1.234"])
def test_one_more_row_never_changes_another_rows_value(reader, text):
    def value(others):
        try:
            return values(reader([text, *others]))[0]
        except InputError:
            return None

    pool = ["2,5", "2.5", "1,234.5", "1.234,5"]
    for others in (others for size in range(4) for others in combinations(pool, size)):
        for extra in pool:
            assert len({value(others), value([*others, extra])} - {None}) <= 1


def test_marks_for_missing_are_read_and_counted(reader):
    lab = reader(["", "NA", "?", "#DIV/0!", "-999.0", "0.0", "not done", "5"], missing=["Not done", -999])
    assert values(lab, missing=[0]) == [None] * 7 + [5]
    assert "as missing, in 7 cells" in lab.table.findings.notes[0]


def test_a_declared_category_wins_over_a_mark_for_missing(reader):
    assert values(reader(["None", "na", "-", "null"]), values=["NA", "None", "-"]) == [1, 0, 2, None]


def test_categories_match_across_case_spaces_and_number_forms(reader):
    assert values(reader([" high  RISK", "1.0", "2,50", "TRUE"]), values=[1, 2.5, "High risk", True]) == [2, 0, 1, 3]


def test_categories_that_differ_only_in_spelling_stay_apart(reader):
    assert values(reader(["Aa", "aa", "250.00"]), values=["aa", "Aa", "250.0", "250.00"]) == [1, 0, 3]
    with pytest.raises(InputError, match='"AA" is not one of'):
        values(reader(["AA"]), values=["aa", "Aa"])


def test_numbers_out_of_range_are_clamped_and_counted(reader):
    lab = reader(["5", "130", "-1", "999"])
    assert values(lab, min=0, max=100) == [5, 100, 0, 100]
    assert '; 2 values above 100 in "x" (first: "130" on line 3)' in lab.table.findings.notes[0]


def test_a_number_too_large_to_train_on_is_refused(reader):
    with pytest.raises(InputError, match="is beyond"):
        values(reader(["1e999"]))


def test_a_column_of_bad_cells_gives_a_short_message_that_counts_them(reader):
    with pytest.raises(InputError, match="97 more such cells") as error:
        values(reader([f"x{number}" for number in range(100)]))
    assert len(str(error.value).splitlines()) == 8


def test_long_identifiers_stay_distinct(reader):
    identifiers = reader(["90071992547409931", "90071992547409932", "12E3", "12000", "12000.0"]).identifiers("x")
    assert len(set(identifiers)) == 4


def test_names_sort_naturally():
    assert natural_order(["site 10", "10", "Site 2", "-1", "9.5"]) == ["-1", "9.5", "10", "Site 2", "site 10"]


@pytest.mark.parametrize("column", [{"values": [0, 1]}, {}], ids=["category", "number"])
def test_other_values_can_be_read_as_missing_and_are_counted(reader, column):
    lab = reader(["1", "see notes", "0", "<5"])
    assert values(lab, others="missing", **column) == [1, None, 0, None]
    assert '2 cells in "x" (first: "see notes" on line 3)' in lab.table.findings.notes[0]
    assert lab.present("x", Column(others="missing", **column)).tolist() == [True, False, True, False]


def test_a_files_missing_cells_share_one_note_under_its_short_name(reader, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lab = reader(["?", "", "5"], other="?")
    values(lab)
    assert lab.table.findings.notes == [
        'lab.csv: read as missing, in 5 cells: "?" in x (1), other (3); empty cells in x (1).',
        'lab.csv: has no value in any row of "other".',
    ]


def test_a_cell_of_very_many_digits_takes_no_time_by_its_square(reader):
    """At the square, these few cells would take many minutes."""
    with pytest.raises(InputError, match="is not a number"):
        values(reader([f"{'9' * 130_000}{letter}" for letter in "abc"]))


@pytest.mark.parametrize("order", [1, -1])
def test_a_name_has_its_commonest_spelling_in_any_order_of_rows(reader, order):
    cells = ["LYON", "Lyon", "Lyon ", "oslo", "Oslo"]
    assert reader(cells[::order]).names("x")[0] == ["Lyon", "Oslo"]
