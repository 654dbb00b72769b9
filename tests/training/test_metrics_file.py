"""Parsing metrics.csv after truncation or after editing in a spreadsheet or text editor."""

import pytest

from bellmax.errors import SettingError
from bellmax.training.metrics_file import MetricsFile, read_rows

TEXT = "steps,return_mean,loss,seconds\n1000,-1.5,,0.25\n2000,1234.5,0.125,2.5\n"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "metrics.csv"


@pytest.mark.parametrize(
    "text",
    [
        TEXT.replace(",", ", "),
        TEXT.replace("\n", ",\r\n") + ",,,,\r\n",
        TEXT.replace("steps,return_mean", "Steps ,Return Mean").replace("-", "\N{MINUS SIGN}"),
        TEXT.replace("000,", "000.0,").replace(",,", ",NA,"),
        "sep=;\nsteps;return_mean;loss;seconds\n1.000;-1,5;;0,25\n2.000;1.234,5;0,125;2,5\n",
        'steps,return_mean,loss,seconds\n"1,000",-1.5,,0.25\n"2,000","1,234.5",0.125,2.5\n',
        "return_mean,loss,steps,seconds\n1234.5,0.125,2000,2.5\n-1.5,,1000,0.25",
        *(TEXT + "3000,7.5,0.5,"[:length] for length in (2, 5, 10, 13)),
        TEXT + "\0\0\0",
    ],
)
def test_a_resaved_or_truncated_file_is_read_and_resumed_the_same(file, text):
    file.write_bytes(text.encode())
    header, *rows = (line.split(",") for line in TEXT.splitlines())
    assert read_rows(file) == (header, rows)
    MetricsFile(file, 5000)
    assert file.read_text() == TEXT


def test_blank_last_cells_and_the_users_columns_are_kept(file):
    header, rows = b"steps,seconds,My Note,,My Note\n", b'10,1,,,\n20,2,"caf\xe9, 1.000\nmore",a,b\n'
    file.write_bytes(header + rows + b"30,3\n")
    metrics = MetricsFile(file, 30)
    assert file.read_bytes() == header + rows + b"30,3,,,\n"
    metrics.append_row({"steps": 40})
    metrics.append_row({"steps": 50, "loss": None})
    header, rows = read_rows(file)
    assert header == ["steps", "My Note", "", "My Note", "loss", "seconds"]
    assert [row[0] for row in rows] == ["10", "20", "30", "40", "50"] and rows[1][2:] == ["a", "b", "", "2"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT.replace("1000", "1.000"), "line 2: steps is '1.000'"),
        (TEXT.replace("-1.5", "(1.5)"), r"line 2: return_mean is '\(1.5\)'"),
        (TEXT.replace("-1.5", "-1,5"), "line 2: the row has 5 cells"),
        (TEXT.replace("-1.5,", ""), "line 2: the row has 3 cells"),
        (TEXT.replace("-1.5", '"-1.5'), "line 2: invalid CSV"),
        (TEXT + "Total,3,,\n", "line 4: steps is 'Total'"),
        ("My run\n" + TEXT, "line 1: expected the header, which is on line 2"),
    ],
)
def test_an_unreadable_line_is_named_and_the_file_is_unchanged(file, text, message):
    file.write_text(text)
    with pytest.raises(SettingError, match=f"metrics.csv, {message}"):
        MetricsFile(file, 5000)
    assert file.read_text() == text
