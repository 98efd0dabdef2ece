import csv
import functools
import gzip
import io
import shutil
import warnings

import numpy as np
import pyarrow.csv
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.server import serving
from tests.contract import check_source
from tests.table_files import right, rows
from towerfeed import DataError, from_csv
from towerfeed.datasets.tables import csv as csv_files
from towerfeed.datasets.tables import csv_syntax
from towerfeed.datasets.tables.table_files import indexed
from towerfeed.inputs.files.files import File
from towerfeed.inputs.files.index_cache import beside_data
from towerfeed.inputs.sources.fingerprint import fingerprint_of

NAN = float("nan")
BIG = str(2**53 + 1)
CLEAN = {"name": [b"a", "é b".encode()], "n": [1, -20], "x": [0.5, 1234.25]}


@pytest.fixture
def opened(tmp_path):
    def open_text(text, *arguments, **options):
        (tmp_path / "t.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        with warnings.catch_warnings():
            warnings.simplefilter("default" if options.pop("warns", False) else "error")
            return from_csv(tmp_path / "t.csv", *arguments, **options)

    return open_text


@pytest.fixture
def short_runs(monkeypatch):
    monkeypatch.setattr(csv_files, "_RUN_BYTES", (64, 64))
    monkeypatch.setattr(csv_files, "_COLUMN_BYTES", 1)
    monkeypatch.setattr(csv_files, "_JUDGED_BYTES", 200)


@pytest.mark.parametrize(
    "text",
    [
        "name,n,x\na,1,0.5\né b,-20,1234.25",
        "\ufeffname,n,x\r\na,1,0.5\r\né b,-20,1234.25\r\n",
        "name,n,x\ra,1,0.5\ré b,-20,1234.25\r",
        "name\tn\tx\na\t1\t.5\né b\t-20\t1.23425E+03\n",
        "name;n;x\na;1;0,5\né b;-20;1.234,25\n",
        "\ufeffsep=|\r\nname|n|x\na|+1|0.5\né b|\N{MINUS SIGN}20|1 234.25\n",
        '"name","n","x"\n"a","1","0.5"\n"é b","-20","1,234.25"\n',
        "name, n, x\na, 1, 0.5\né b, -20, 1234.25\n  \n",
        ",,,\n,name,n,x\n,a,1,0.5\n,,,\n\n,é b,-20,1234.25\n,,,\n",
        "name,n,x,,\na,1,0.5,,\né b,-20,1234.25,,\n",
        gzip.compress("name,n,x\na,1,0.5\né b,-20,1234.25\n".encode()),
    ],
)
def test_ways_of_saving_one_table_give_the_same_rows(opened, text):
    assert rows(opened(text)) == CLEAN


@pytest.mark.parametrize("title", ["Sales\n", "Sales,,\n,,\n", "# made today\n", "By, me\n\n"])
def test_a_title_is_skipped_with_a_warning_unless_the_header_is_given(opened, title):
    text, line = title + "name,n,x\na,1,0.5\né b,-20,1234.25\n", title.count("\n") + 1
    with pytest.warns(UserWarning, match=f"line {line}: this is taken as the header"):
        assert rows(opened(text, warns=True)) == CLEAN
    assert rows(opened(text, header=line)) == CLEAN


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["007", "12"], {}, [b"007", b"12"]),
        (["007", "12"], {"schema": {"a": "int16"}}, [7, 12]),
        (["1", "2"], {"schema": {"a": bytes}}, [b"1", b"2"]),
        ([str(2**63 - 1), "1"], {}, [2**63 - 1, 1]),
        ([str(2**63), "1"], {}, [str(2**63).encode(), b"1"]),
        (["TRUE", "false"], {}, [True, False]),
        (["NA", "", "DE"], {}, [b"NA", b"", b"DE"]),
        (["", "DE"], {"fill": {"a": "?"}}, [b"?", b"DE"]),
        (["1.5", "", "#N/A", "-inf"], {}, [1.5, NAN, NAN, -np.inf]),
        (["1e3", "nan"], {}, [1000, NAN]),
        (["", ""], {}, [NAN, NAN]),
        (["", ""], {"fill": {"a": b"?"}}, [b"?", b"?"]),
        (["007", "NA"], {"schema": {"a": "int16"}, "fill": {"a": -1}}, [7, -1]),
        ([BIG, "NaN"], {"schema": {"a": "int64"}, "fill": {"a": -1}}, [int(BIG), -1]),
        ([BIG, "NaN"], {"schema": {"a": "float64"}}, [2.0**53, NAN]),
        ([BIG, ""], {"fill": {"a": -1}}, [int(BIG), -1]),
        ([str(2**64 - 1), "1"], {"schema": {"a": "uint64"}}, [2**64 - 1, 1]),
        ([str(2**53 + 2), "1e300", "0e-999", "0.5"], {}, [2**53 + 2, 1e300, 0, 0.5]),
        (["1", "NA"], {"fill": {"a": -1}}, [1, -1]),
        (["1", ""], {"schema": {"a": "float32"}}, [1, NAN]),
        (["1.234", "2"], {}, [1.234, 2]),
        (["1.234", "2"], {"decimal": ","}, [1234, 2]),
        (['"1,234"', "2"], {"decimal": "."}, [1234, 2]),
        (['"1,5"', "2"], {"decimal": ","}, [1.5, 2]),
        (["01/02/2024", "0x1F"], {}, [b"01/02/2024", b"0x1F"]),
        (['5" nail', '"a ""b"",\nc"'], {}, [b'5" nail', b'a "b",\nc']),
        (['"Hi" she said', "x"], {"quotes": False}, [b'"Hi" she said', b"x"]),
    ],
)
def test_what_cells_become(opened, cells, options, expected):
    source = opened("k,a\n" + "".join(f"x,{cell}\n" for cell in cells), **options)
    np.testing.assert_equal(rows(source)["a"], expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('a,b\n"x\ny",1\n\n,\nz,\n', "line 6 has a null in 'b'. Pass fill="),
        ("a;b\nx;2\ny;1.234\n", "line 3: '1.234' can be read in two ways. Pass decimal="),
        ('a,b\nx,"1,2"\n', "line 2: '1,2' can be read in two ways. Pass decimal=',', or schema"),
        ("Title\n1,2\n3,4\n", r"header=\[names\], and delete the lines above"),
        (b"\xd0\xcf\x11\xe0 a workbook" + bytes(9000), "byte 0xd0 is not UTF-8"),
        ('a,b\n"x\ny",1\nz,1,2\nw,3\n', "line 4: 'z,1,2' has 3 values, and the header 2"),
        ('a,b\nx,1\n"y,2\nz,3\n', "line 3: a quoted value does not end"),
        ('a\tb\n"x\t1\n"y\t2\n', "line 2: a quoted value does not end.*quotes=False"),
        ("1,2.5\n3,4.5\n", r"line 1: the header has a number.*header=\[names\]"),
        ("a,b\nx,1\né,2\n".encode("cp1252"), "line 3: byte 0xe9 is not UTF-8"),
        ("a,b\nx,1\n".encode("utf-16"), "not UTF-8 text"),
        (gzip.compress(b"a,b\nx,1\n")[:-6], "t.csv is cut short"),
        (b"PK\x03\x04 a workbook", "zip archive"),
        ("index,b\n1,2\n", "'index'.*Rename it"),
        ("a,b\n", "no rows"),
    ],
)
def test_what_is_bad_or_ambiguous_is_named(opened, text, message):
    with pytest.raises(DataError, match=message):
        opened(text)


def test_a_row_of_totals_is_pointed_out(opened):
    with pytest.warns(UserWarning, match="line 4: 'Total' is read as a row of data"):
        opened("a,b\nx,1\ny,2\nTotal,3\n,\n", warns=True)


def test_names_that_are_missing_or_repeated(opened):
    assert list(opened(",a,a\n0,1,2\n").schema) == ["column_1", "a", "a_3"]
    assert rows(opened("1,2\n", header=["a", "b"])) == {"a": [1], "b": [2]}
    with pytest.warns(UserWarning, match="the header has a number"):
        opened("a.jpg,0\nb.jpg,1\n", warns=True)


def test_the_last_cell_of_the_last_file_still_decides_a_type(tmp_path, short_runs):
    lines = "a,b,c,d\n" + "".join(f"{n},{n},{n},{n}\n" for n in range(300))
    (tmp_path / "0.csv").write_text(lines)
    (tmp_path / "1.csv").write_text(lines + "0.5,007,many,4\n")
    with pytest.warns(UserWarning, match="1.csv, line 302: 'many' is no number"):
        found = rows(from_csv(tmp_path))
    assert [values[5] for values in found.values()] == [5.0, b"5", b"5", 5]
    assert [values[-1] for values in found.values()] == [0.5, b"007", b"many", 4]


def test_the_contract_holds_over_plain_gzip_and_empty_files(tmp_path, short_runs):
    text = "id,x,note\n" + "".join(f'{n},{n / 4},"a,\n""{n}"""\n' for n in range(24))
    (tmp_path / "0.csv").write_text(text)
    (tmp_path / "1.csv").write_text("id,x,note\n")
    (tmp_path / "2.csv.gz").write_bytes(gzip.compress(text.encode()))
    options = pyarrow.csv.ParseOptions(newlines_in_values=True)
    table = right(pyarrow.csv.read_csv(tmp_path / "0.csv", parse_options=options))
    source = from_csv(tmp_path)
    assert len(source.access.units) > 6 and source.access.units[-2] == 24
    with serving(tmp_path) as server:
        remote = from_csv(server.url + "/{0.csv,1.csv,2.csv.gz}")
        assert remote.fingerprint == source.fingerprint and rows(remote) == rows(source)
    check_source(source, {name: values * 2 for name, values in table.items()})
    assert source.origin(24) == str(tmp_path / "2.csv.gz")
    (tmp_path / "0.csv").write_text(text.replace("23", "32"))
    with pytest.raises(DataError, match=r"0\.csv.* changed"), source.reader(None) as read:
        read(np.arange(2))
    assert from_csv(tmp_path).fingerprint != source.fingerprint


@pytest.mark.filterwarnings("ignore:.*spans lines")  # In runs this short, that may be chance.
@given(
    st.lists(st.text('a\ufeff",;\t\r\n ', max_size=40).map(lambda cell: cell + "é"), min_size=1),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_runs_are_never_cut_inside_a_record(tmp_path_factory, cells, delimiter, quoting):
    path, text = tmp_path_factory.mktemp("csv") / "t.csv", io.StringIO()
    records = [("text", "n"), *zip(cells, range(len(cells)), strict=True)]
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(records)
    path.write_bytes(text.getvalue().encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(csv_files, "_RUN_BYTES", (7, 7))
        patch.setattr(csv_files, "_COLUMN_BYTES", 1)
        assert rows(from_csv(path)) == right({"text": cells, "n": range(len(cells))})


@pytest.mark.parametrize("text", ["a.jpg,cat\nb.jpg,dog\n", "x,cat\ny,cat\n", "0,1\n0,2\n"])
def test_a_first_row_that_is_like_the_rest_is_doubted(opened, text):
    with pytest.warns(UserWarning, match=r"line 1: .* like the values below.*header=\[names\]"):
        opened(text, warns=True)
    assert len(opened(text, header=1)) == 1
    assert len(opened("sep=,\n" + text, header=["a", "b"])) == 2


def test_integers_with_spaces_may_be_lists(opened):
    text = "id,tags\n1,310\n2,101 205\n"
    with pytest.warns(UserWarning, match="line 3: '101 205' is read as one number"):
        opened(text, warns=True)
    assert rows(opened(text, schema={"tags": bytes}))["tags"] == [b"310", b"101 205"]
    assert rows(opened(text, schema={"tags": "int32"}))["tags"] == [310, 101205]


def test_a_lone_column_keeps_its_quoted_empty_cells(opened):
    text = 'x\n1\n\n \n""\n2\n'
    assert rows(opened(text, fill={"x": -1})) == {"x": [1, -1, 2]}
    with pytest.raises(DataError, match="line 5 has a null"):
        opened(text)


def test_one_file_s_decimal_comma_does_not_decide_for_a_file_of_commas(tmp_path):
    (tmp_path / "1.csv").write_text("a;b\n1;2,5\n")
    (tmp_path / "2.csv").write_text("a,b\n3,1.234\n")
    with pytest.raises(DataError, match="can be read in two ways"):
        from_csv(tmp_path)


@pytest.mark.parametrize(
    ("cells", "expected", "message"),
    [
        (["12345678", "7e123456"], None, "cannot hold '7e123456', so all of 'a' is read as text"),
        (["nan", BIG], None, f"cannot hold '{BIG}', so all of 'a' is read as text"),
        (["1e3", str(2**63 - 1)[:-1]], None, "is read as text"),
        (["0.5", BIG], [0.5, 2**53], f"float64, which cannot hold '{BIG}'"),
        (["0.5", "1.2e999"], [0.5, np.inf], "float64, which cannot hold '1.2e999'"),
        (["1e-5", "1e-400"], [1e-5, 0], "float64, which cannot hold '1e-400'"),
        (["12345678", "123456e7"], [12345678, 123456e7], "'123456e7' looks like an id"),
    ],
)
def test_what_a_float_cannot_hold_is_pointed_out(opened, cells, expected, message):
    text = "k,a\n" + "".join(f"x,{cell}\n" for cell in cells)
    with pytest.warns(UserWarning, match=f"line 3: .*{message}"):
        found = rows(opened(text, warns=True))["a"]
    assert found == (expected or [cell.encode() for cell in cells])
    assert rows(opened(text, schema={"a": bytes}))["a"] == [cell.encode() for cell in cells]
    np.testing.assert_equal(rows(opened(text, schema={"a": "f8"}))["a"], list(map(float, cells)))


def test_one_files_nan_does_not_round_another_files_ids(tmp_path):
    (tmp_path / "0.csv").write_text(f"k,a\nx,{2**63 - 1}\n")
    (tmp_path / "1.csv").write_text("k,a\nx,nan\n")
    with pytest.warns(UserWarning, match=r"0\.csv, line 2: float64 cannot hold"):
        assert rows(from_csv(tmp_path))["a"] == [b"%d" % (2**63 - 1), b"nan"]


def reviews(delimiter, opens, closes, end="\n"):
    texts = [f"review {n}" for n in range(200)]
    texts[opens], texts[closes] = '"Great film he said', 'it is 15"'
    lines = [f"{text}{delimiter}{n % 2}" for n, text in enumerate(texts)]
    return end.join([f"text{delimiter}label", *lines]), [text.encode() for text in texts]


@pytest.mark.parametrize("delimiter", "\t,;")
@pytest.mark.parametrize(
    ("opens", "closes", "end"), [(0, 1, "\r"), (3, 150, "\n"), (198, 199, "\r\n")]
)
def test_stray_quotes_that_join_rows_are_pointed_out(
    opened, short_runs, delimiter, opens, closes, end
):
    text, texts = reviews(delimiter, opens, closes, end)
    with pytest.warns(UserWarning, match=f"line {opens + 2}: a quoted value spans.*quotes=False"):
        opened(text, warns=True)
    assert rows(opened(text, quotes=False))["text"] == texts


def test_a_stray_quote_in_the_header_is_pointed_out(opened):
    with pytest.warns(UserWarning, match="line 1: a quoted value spans"):
        opened('"a\tb\nx\ty\nz"\tw\nv\tu\n', warns=True)


def test_numbers_that_become_text_by_another_file_or_by_decimal_are_pointed_out(tmp_path):
    (tmp_path / "0.csv").write_text("k,a\nx,1.5\n")
    (tmp_path / "1.csv").write_text("k,a\nx,many\n")
    with pytest.warns(UserWarning, match=r"1\.csv has values of another type than .*0\.csv"):
        assert rows(from_csv(tmp_path))["a"] == [b"1.5", b"many"]
    with pytest.warns(UserWarning, match="line 2: '1.5' does not fit decimal=','"):
        assert rows(from_csv(tmp_path / "0.csv", decimal=","))["a"] == [b"1.5"]


def test_a_stray_quote_that_leaves_too_few_values_names_the_way_out(opened):
    text = 'a\tb\n"x\t1\ny\t2"\nz\t3\n'
    with pytest.raises(DataError, match=r"line 2: .* has 1 values.*quotes=False"):
        opened(text)
    assert rows(opened(text, quotes=False, schema={"b": bytes}))["a"] == [b'"x', b"y", b"z"]


@pytest.mark.parametrize("form", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("start", "stop"), [(0, None), (7, None), (4096, 8192), (8192, None), (-3, None)]
)
def test_a_part_that_was_never_written_is_refused(opened, form, start, stop):
    text = bytearray(b"label,text\n" + b"".join(b"1,review %d\n" % n for n in range(1000)))
    text[start:stop] = bytes(len(text[start:stop]))
    line = text[:start].count(b"\n") + 1
    with pytest.raises(DataError, match=f"t.csv(, line {line}: it is damaged: zero| .*zero)"):
        opened(form(text))


def test_a_few_zero_bytes_in_a_cell_are_kept(opened):
    assert rows(opened(b"name,n\na\0\0\0,1\n"))["name"] == [b"a\0\0\0"]


@pytest.mark.parametrize("blank", [0, 1])
def test_a_column_that_is_empty_in_one_file_takes_the_others_type(tmp_path, blank):
    (tmp_path / f"{blank}.csv").write_text("k,n,x,ok,word\na,,,,\nb,NA,,,\n")
    (tmp_path / f"{1 - blank}.csv").write_text("k,n,x,ok,word\nc,5,0.5,true,hi\n")
    found = rows(from_csv(tmp_path, ["n", "x", "ok", "word"], fill={"n": -1, "ok": False}))
    columns = [[-1, -1, 5], [NAN, NAN, 0.5], [False, False, True], [b"", b"", b"hi"]]
    np.testing.assert_equal(list(found.values()), [c[:: 1 - 2 * blank] for c in columns])


@pytest.fixture
def indexed_early(tmp_path, monkeypatch):
    """Writes a file, with the index that release 09bda0f made of it. Gives later passes too."""
    index, passes = csv_files._index, []

    def early(options, file):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(csv_syntax, "has_zeros", lambda *_: False)
            found = index(options, file)
        del found.facts["stray"]
        for column in found.facts["columns"]:
            del column["lost"], column["code"]
        return found

    def write(text):
        (path := tmp_path / "t.csv").write_text(text)
        indexed([File.at(path)], "CSV", early_version, functools.partial(early, options))
        monkeypatch.setattr(csv_files, "_index", lambda *given: passes.append(1) or index(*given))
        return path, passes

    options = csv_syntax.CsvOptions(None, None, True)
    early_version = "csv2-" + fingerprint_of(options)[:12]
    return write


def test_an_early_index_of_a_sound_file_spares_the_pass(indexed_early):
    path, passes = indexed_early('name,x\n"a\nb",0.5\nc,1e300\n')
    with warnings.catch_warnings(action="error"):
        assert rows(from_csv(path)) == {"name": [b"a\nb", b"c"], "x": [0.5, 1e300]}
    assert not passes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (reviews("\t", 3, 150)[0], "line 5: a quoted value spans"),
        ("k,a\nx,0.5\nx,1e999\n", "line 3: 'a' is read as float64, which cannot hold"),
        ("k,a\nx,12\nx,7e123456\n", "line 3: .*read as text"),
    ],
    ids=["quotes", "overflow", "ids"],
)
def test_an_early_index_hides_no_doubt(indexed_early, text, message):
    with pytest.warns(UserWarning, match=message):
        rows(from_csv(indexed_early(text)[0]))


def test_an_early_index_hides_no_zeros(indexed_early):
    with pytest.raises(DataError, match="line 3: it is damaged"):
        rows(from_csv(indexed_early("n,text\n1,a\n2,b" + "\0" * 100)[0]))


def test_a_copys_warnings_name_the_copy(tmp_path):
    (old := tmp_path / "old").mkdir()
    (old / "a.csv").write_text("Sales\na,b\nx,1\nTotal,1\n")
    with beside_data(), pytest.warns(UserWarning, match="title"):
        from_csv(old)
    with pytest.warns(UserWarning, match=r"new/a.csv, line 2: .*new/a.csv, line 4: 'Total'"):
        from_csv(shutil.copytree(old, tmp_path / "new", copy_function=shutil.copy))
