"""CSV as spreadsheets save it."""

import numpy as np
import pytest

import wmeval_sdk as wm
from wmeval_plugins.driving.readers.csv_table import read_table


def parse_csv(directory, content):
    path = directory / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(path, ("id", "x"), aliases={"sample_id": "id"})


@pytest.mark.parametrize(
    "content",
    [
        "id,x\na,0.5\nb,-1200\n",
        "\ufeffid,x\r\na,0.5\r\nb,-1200",
        "id,x\ra,0.5\rb,-1200\r",
        "Plans; v2, final\n\nID;X;;\na;0,5;;\n;;;\nb;-1200;;\n",
        "sep=;\nid;x\na;0,5\nb;-1.200\n",
        "Sample ID\tx (m)\tnote\n a \t 0.5 \tfine, really\nb\t\u22121200\n",
        '"id", "x"\n"a", "0.5"\n"b", "-1,200.00"\n',
        'id,x\na,"0,5"\nb,"-1 200"\n',
        "id,x_cm\na,50\nb,-120000\n",
        ",x,id\n0,5E-1,a\n,x,id\n1,-1200,b\n",
    ],
)
def test_csv_dialects_give_equal_values(tmp_path, content):
    table = parse_csv(tmp_path, content)
    assert (table.get_text("id"), list(table.parse_numbers("x"))) == (["a", "b"], [0.5, -1200])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id;x\na;1,500\n", "line 2: the comma of '1,500' may mark decimals or thousands"),
        ("id;x\na;0,5\nb;0.5\n", "line 3: '0.5' in the column 'x' is not a number"),
        ("id,x\na,0,5\n", "line 2: the row has more cells"),
        ("id,x\n\na,#DIV/0!\n", "line 3: '#DIV/0!'"),
        ("id,x\na,-\n", "line 2: '-'"),
        ("id,x\na,1\nb\n", "line 3: the column 'x' is empty"),
        ("id,y\na,1\n", "no column x"),
        ("id,x,X\na,1,2\n", "two columns for 'x'"),
        ("id,x (yd)\na,1\n", r"the unit of 'x \(yd\)' is unknown"),
        ("id,x\n", "no rows"),
        ("id,x\na,1\nTotal,1\n", "line 3: this looks like a row of totals"),
        ("", "no column id, x"),
        ("id,x\na,1\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_ambiguous_or_malformed_csv_is_rejected(tmp_path, content, cause):
    with pytest.raises(wm.UserError, match=cause):
        parse_csv(tmp_path, content).parse_numbers("x")


def test_label_with_two_spellings_is_rejected(tmp_path):
    with pytest.raises(wm.UserError, match="line 3: 'North' and 'north' may be one id"):
        parse_csv(tmp_path, "id,x\nnorth,1\nNorth,2\n").get_labels("id")


def test_empty_cell_is_nan_if_blanks_are_allowed(tmp_path):
    np.testing.assert_array_equal(parse_csv(tmp_path, "id,x\na,\nb,2\n").parse_numbers("x", blanks=True), [np.nan, 2])
