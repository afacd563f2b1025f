import gzip
import io
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from fedcore.api import InputError
from fedcore_clients.tables import Column, ColumnReader, Reading, limits, read_table

CLEAN = "age,weight,town\n61,70.5,Zürich\n48,,Lyon\n75,1082.25,\n"
COLUMNS = {"age": Column(), "weight": Column(), "town": Column(values=("Lyon", "Zürich"))}
EXPECTED = [[61, 70.5, 1], [48, np.nan, 0], [75, 1082.25, np.nan]]
FRAME = pd.read_csv(io.StringIO(CLEAN))


@pytest.fixture
def read(tmp_path):
    def read(contents, columns=COLUMNS, **reading):
        path = tmp_path / "ward"
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        table = read_table(path, list(columns), Reading(**reading))
        values = ColumnReader(table).read(columns)
        table.findings.raise_problems()
        return np.column_stack(list(values.values())), " ".join(table.findings.notes)

    return read


def workbook(merge=None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    if merge:
        sheet.merge_cells(merge)
    book.save(saved := io.BytesIO())
    return saved.getvalue()


ROWS = [["age", "weight", "town"], [61, 70.5, "Zürich"], [48, None, "Lyon"], [75, 1082.25]]
SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", " | "),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "separator hint": "sep=:\n" + CLEAN.replace(",", ":"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "dos end mark": CLEAN + "\x1a",
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")},
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "titles and empty rows": "Ward 3, by age\n\n" + CLEAN.replace("\n48", "\n,,\n\n48") + "\n",
    "comment and footnote": CLEAN.replace("\n48", "\n# checked\n48") + "Exported on Monday\n",
    "two exports joined": CLEAN.replace("\n48", "\n\ufeffage,weight,town\n48"),
    "case and spaces": CLEAN.upper().replace(",", " ,\u00a0"),
    "closing separators": CLEAN.replace("\n", ",\n").replace("town,", "town"),
    "other spellings": 'age,weight,town\n61.0,7.05E+1,Zürich\n+48,N/A,Lyon\n="075","1,082.25",#NULL!\n',
    "other order and more columns": FRAME.assign(note='a,\n"b"')[["town", "note", "weight", "age"]].to_csv(),
    "xlsx": workbook(data=ROWS),
    "xlsx with a title, on the second sheet": workbook(notes=[["age of all"]], data=[["Ward 3"], [], *ROWS]),
    "parquet": FRAME.to_parquet(),
    "parquet with narrow types": FRAME.astype({"age": "int8", "weight": "float32", "town": "category"}).to_parquet(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(read, form):
    np.testing.assert_array_equal(read(SAVED[form])[0], EXPECTED)


def test_a_guessed_encoding_is_noted_with_the_accented_values_as_read(read):
    assert (
        'read as cp1252: "Zürich". If those look wrong, give its encoding with --encoding' in read(SAVED["cp1252"])[1]
    )


def test_a_set_encoding_is_used_for_files_that_are_not_unicode(read):
    word = "Киев"
    for encoding in ("koi8_r", "utf-8"):
        values, _ = read(f"town\n{word}\n".encode(encoding), {"town": Column(values=(word,))}, encoding="koi8_r")
        assert values.tolist() == [[0]]


def test_skipped_rows_are_counted(read):
    assert "skipped 1 title row, on line 1" in (notes := read(SAVED["titles and empty rows"])[1])
    assert "; 3 empty rows, the first on line 5" in notes


def test_lines_count_titles_empty_rows_and_breaks_inside_cells(read):
    text = 'Title\n\nage,weight,town,note\n1,2,Lyon,"two\nlines"\n\n7O,2,Lyon,\n'
    with pytest.raises(InputError, match='ward, line 7, column "age": "7O" is not a number'):
        read(text)


def test_every_problem_is_listed_at_once(read):
    with pytest.raises(InputError) as error:
        read("age,wieght,town\nx,1,Lyon\n1,2,Paris\n1,2,3,Lyon\n")
    for part in (
        'no column "weight"',
        'Is it "wieght"',
        'line 2, column "age"',
        'line 3, column "town"',
        "line 4: this",
    ):
        assert part in str(error.value)


@pytest.mark.parametrize(
    ("contents", "message", "cure"),
    [
        (CLEAN.replace("1082.25,", "1082.25"), "line 4: this row has 2 cells.*\n.*short_rows", {"short_rows": True}),
        (CLEAN + "Total,1152.75,\n", "line 5: this row begins with.*\n.*footer = 1", {"footer": 1}),
        (CLEAN.replace(",", "^"), "none of the job's columns.*\n.*separator", {"separator": "^"}),
        ("title\n" * 300 + CLEAN, "none of the job's columns.*\n.*header", {"header": 301}),
        (workbook(old=ROWS[:2], new=ROWS), 'app.reading.sheet to one of "old", "new"', {"sheet": "New"}),
        (CLEAN.encode("mac_roman"), "is not one of.*\n.*app.reading.encoding", {"encoding": "mac_roman"}),
    ],
    ids=["short row", "totals", "separator", "header", "sheet", "encoding"],
)
def test_an_ambiguous_file_names_the_setting_that_then_settles_it(read, contents, message, cure):
    with pytest.raises(InputError, match=message):
        read(contents)
    np.testing.assert_array_equal(read(contents, **cure)[0], EXPECTED)


def zipped(text):
    with zipfile.ZipFile(saved := io.BytesIO(), "w") as archive:
        archive.writestr("ward.csv", text)
    return saved.getvalue()


REFUSED = {
    "is empty": b"",
    "line 3: this row has 4 cells": "age,weight,town\n1,2,Lyon\n1,70,5,\n1,2,Lyon\n",
    "line 2: a quote opens": 'age,weight,town,note\n1,2,Lyon,"5 ft\n3,4,Lyon,6 ft"\n',
    "line 2: a cell runs on": 'age,weight,town\n1,2,"Lyon\n' + "3,4,Lyon\n" * 20_000,
    "columns 1 and 4 are each named": "age,weight,town,age\n1,2,Lyon,3\n",
    "no row seems to name the columns": "61,70.5,Lyon\n48,80,Lyon\n",
    "gzip file is damaged": SAVED["gzip"][:-12],
    "workbook is damaged": SAVED["xlsx"][:-200],
    "Parquet file is damaged": SAVED["parquet"][:-20],
    "no xlsx workbook": zipped(CLEAN),
    "old or password-protected": b"\xd0\xcf\x11\xe0" + bytes(100),
    "this is rich text": b"{\\rtf1 age,weight,town}",
    "this is not text": bytes(range(256)) * 8,
    "not a table in text": b"plain" + bytes(100),
    "line 4: this is not UTF-16": SAVED["utf-16"][:-3],
    "never calculated": workbook(data=[ROWS[0], [61, "=A2*2", "Lyon"]]),
    "2020-01-02.* is not a number": workbook(data=[ROWS[0], [61, pd.Timestamp("2020-01-02"), "Lyon"]]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_file_that_would_be_misread_is_refused(read, message):
    with pytest.raises(InputError, match=message):
        read(REFUSED[message])


def test_a_merged_cell_holds_for_each_of_its_rows(read):
    assert read(workbook(merge="C3:C4", data=ROWS))[0][:, 2].tolist() == [1, 0, 0]


def test_typed_numbers_with_three_decimals_are_not_taken_for_thousands(read):
    frame = pd.DataFrame({"gravity": [1.015], "text": ["2,5"]})
    columns = {"gravity": Column(), "text": Column()}
    for saved in (frame.to_parquet(), workbook(data=[list(frame), *frame.to_numpy().tolist()])):
        assert read(saved, columns)[0].tolist() == [[1.015, 2.5]]


def test_a_lone_column_keeps_its_missing_values_and_decimal_commas(read):
    np.testing.assert_array_equal(read('dose\n1,5\n""\n2,5\n', {"dose": Column()})[0], [[1.5], [np.nan], [2.5]])


@pytest.mark.parametrize("form", ["clean", "gzip", "xlsx", "parquet"])
@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_ROWS", "MAX_COLUMNS", "MAX_CELLS"])
def test_input_past_a_limit_is_refused(read, monkeypatch, form, limit):
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(InputError, match="at most"):
        read(SAVED[form])


def test_a_small_gzip_file_that_unpacks_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 2**20)
    with pytest.raises(InputError, match="at most 1 MiB"):
        read(gzip.compress(b"1,2,3\n" * 2**18))


def test_many_distinct_values_read_as_pandas_reads_them(read):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"a": random.normal(0, 900, 80_000).round(3), "b": random.integers(0, 9, 80_000)})
    np.testing.assert_array_equal(read(frame.to_csv(index=False), {"a": Column(), "b": Column()})[0], frame)


@pytest.mark.parametrize("form", ["semicolons and decimal commas", "titles and empty rows", "xlsx", "parquet"])
def test_columns_are_found_with_no_job_to_name_them(tmp_path, form):
    (path := tmp_path / "ward").write_bytes(SAVED[form].encode() if isinstance(SAVED[form], str) else SAVED[form])
    table = read_table(path)
    assert (list(table.columns), len(table)) == (["age", "weight", "town"], 3)


def test_with_no_job_an_absent_column_lists_all_the_others_and_proposes_no_sidecar(tmp_path):
    (path := tmp_path / "wide.csv").write_text(",".join(f"lab {n}" for n in range(50)) + "\n" + "1," * 49 + "1\n")
    with pytest.raises(InputError, match=r'"lab 49"\. Correct the name\.$'):
        read_table(path, ["outcome"], everything=True).findings.raise_problems()


def test_a_parquet_file_that_miscounts_its_rows_is_damaged(read):
    # The footer has the count as a field of two bytes, ahead of the list of row groups.
    assert SAVED["parquet"].count(b"\x16\x06\x19\x1c") == 1
    with pytest.raises(InputError, match="Parquet file is damaged"):
        read(SAVED["parquet"].replace(b"\x16\x06\x19\x1c", b"\x16\x08\x19\x1c"))


def test_a_row_below_the_end_of_a_sheet_is_refused_without_going_there(read):
    with zipfile.ZipFile(io.BytesIO(SAVED["xlsx"])) as sound, zipfile.ZipFile(spoilt := io.BytesIO(), "w") as archive:
        for name in sound.namelist():
            archive.writestr(name, sound.read(name).replace(b'<row r="4"', b'<row r="9999999"'))
    with pytest.raises(InputError, match="below a sheet's last"):
        read(spoilt.getvalue())


@pytest.mark.parametrize("footer", [1, 2, 9])
@pytest.mark.parametrize(
    "contents",
    [CLEAN, CLEAN + "Total,1152.75,3\n", CLEAN + "Exported on Monday,,\n", workbook(ward=ROWS)],
    ids=["none", "total", "note", "sheet"],
)
def test_a_jobs_footer_takes_no_data_from_a_table_that_ends_otherwise(read, contents, footer):
    values, notes = read(contents, footer=footer)
    np.testing.assert_array_equal(values, EXPECTED)
    assert footer == 1 or "kept line 4" in notes


@pytest.mark.parametrize("summary", ["Total,1152.75,3\nSD,2,0\n", "Total (n=3),1152.75,3\n", ",1152.75,3\n"])
def test_a_jobs_footer_skips_summaries_however_full(read, summary):
    np.testing.assert_array_equal(read(CLEAN + summary, footer=2)[0], EXPECTED)


@pytest.mark.parametrize(("row", "rows"), [("61,1,,,\n", 9), ("61,,,,\n", 0)])
def test_one_more_patient_brings_no_other_rows_out_of_a_jobs_footer(read, row, rows):
    table, age = "age,b,c,d,e\n" + row * 9, {"age": Column()}
    counts = [len(read(table + "48,1,1,1,1\n" * full, age, footer=1000)[0]) for full in (1, 2)]
    assert counts == [rows + 1, rows + 2]
