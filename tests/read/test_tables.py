"""The ASNM tables: column names, labels and the repair of shifted rows."""

import gzip
import lzma

import numpy as np
import pandas as pd
import pytest
from asnm_tables import npbo_columns, synthetic_npbo, write_rows

from stoutflow.errors import InputError
from stoutflow.read.tables import read_table

TUN = "tables/asnm/ASNM-TUN.csv.xz"
SHIFTED_ROWS = [15, 223, 230, 232, 300]
CDX_ROWS = [
    ["id", "label_2", "label_poly", "SrcIP", "Bytes3WH2FIN", "CorClosed", "SessDuration"],
    ["1", "True", "1_apache", "10.0.0.1", "1200", "TRUE", "0.5"],
    ["2", "False", "0_other", "10.0.0.2", "74", "false", "1.234"],
]


@pytest.fixture(scope="module")
def tun(data):
    return read_table(data / TUN)


def test_tun_matches_pandas_except_for_reported_repairs(data, tun):
    assert dict(tun.classes.value_counts().rows()) == {
        "direct": 130,
        "obfuscated": 87,
        "legitimate": 177,
    }
    expected = pd.read_csv(data / TUN)
    assert tun.malicious.to_list() == expected["label_2"].tolist()
    values = expected[tun.features.columns].drop(SHIFTED_ROWS).to_numpy(float)
    max_float32 = float(np.finfo(np.float32).max)
    actual = tun.features.to_numpy()
    np.testing.assert_allclose(
        np.delete(actual, SHIFTED_ROWS, 0), values.clip(-max_float32, max_float32)
    )
    assert np.isfinite(actual.astype(np.float32)).all()
    assert [warning.split(": ", 1)[1] for warning in tun.ledger.warnings] == [
        "rows with shifted cells, moved back: 5",
        f"values beyond float32, clipped: {(abs(values) > max_float32).sum()}",
    ]
    assert len(tun.dropped) == 18
    assert {"SrcIP", "DstPort", "TSesStart", "MedTTLIn", "DstIPInVlan"} < set(tun.dropped)


def test_repaired_rows_satisfy_the_fourier_identity(tun):
    rows = tun.features[SHIFTED_ROWS]
    assert rows["FourGonModulIn[0]"].to_list() == rows["SumPktLenIn"].to_list() == [0] * 5
    assert rows["FourGonModulOut[0]"].equals(rows["SumPktLenOut"])
    assert rows["FourGonModulAllN[0]"].equals(rows["SumPktLenOut"])


def test_shifted_rows_without_trailing_fields_are_repaired(data, tun, tmp_path):
    lines = lzma.decompress((data / TUN).read_bytes()).decode().splitlines()[:30]
    path = write_rows(tmp_path / "t.csv", [line.rstrip(",").split(",") for line in lines])
    assert read_table(path).features.equals(tun.features.head(29))
    with pytest.raises(InputError, match="in their order"):
        read_table(write_rows(path, [line.split(",")[::-1] for line in lines]))


@pytest.mark.parametrize("separator", ";,")
def test_npbo_columns_are_renamed_to_tun_names(data, tun, tmp_path, separator):
    rows = synthetic_npbo(npbo_columns(data), 2, 1, 1)
    table = read_table(write_rows(tmp_path / "n.csv", rows, separator))
    npbo_only = {"ModTdiff2Pkts", "ModTdiff2PktsIn", "ModTdiff2PktsOut", "SumSessPerPort"}
    assert [
        name for name in table.features.columns if name not in npbo_only
    ] == tun.features.columns
    assert {"id", "id.1", "SrcMAC", "PartOfDay"} < set(table.dropped)
    assert table.classes.to_list() == ["legitimate", "legitimate", "direct", "obfuscated"]
    assert table.aside.columns == ["label", "label_2", "label_poly", "label_poly_o"]


def test_cdx_has_two_classes_and_another_label_can_be_chosen(tmp_path):
    path = write_rows(tmp_path / "c.csv", CDX_ROWS)
    table = read_table(path)
    assert table.features.rows() == [(1200, 1, 0.5), (74, 0, 1.234)]
    assert (table.classes.to_list(), table.dropped) == (["attack", "legitimate"], ["id", "SrcIP"])
    other = read_table(path, "label_poly")
    assert other.classes.to_list() == ["1_apache", "0_other"]
    assert other.malicious.to_list() == [True, False]
    with pytest.raises(InputError, match="choose from: label_2, label_poly"):
        read_table(path, "SrcIP")


def test_spreadsheet_export_gives_equal_features(tmp_path):
    text = "A title\r\n\r\n" + "".join(";".join(r).replace(".", ",") + ";\r\n" for r in CDX_ROWS)
    path = tmp_path / "saved"
    path.write_bytes(gzip.compress(text.encode("utf-16")))
    assert read_table(path).features.rows() == [(1200, 1, 0.5), (74, 0, 1.234)]


def test_malformed_rows_are_counted(tmp_path):
    rows = [*CDX_ROWS, ["3", "True"], ["4", "maybe", *CDX_ROWS[1][2:]]]
    ledger = read_table(write_rows(tmp_path / "d.csv", rows)).ledger
    assert (ledger.used, ledger.skipped) == (2, 2)
    assert set(ledger.reasons) == {"wrong number of fields", "bad label"}


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([], "not a known table"),
        (CDX_ROWS[:1], "no usable row"),
        ([CDX_ROWS[0], ["1", "2"]], "line 2: wrong number of fields"),
        ([*CDX_ROWS, [*CDX_ROWS[1][:4], "1,200", "1", "0.5"]], ":4: Bytes3WH2FIN is '1,200'"),
    ],
)
def test_errors_state_the_cause(tmp_path, rows, cause):
    with pytest.raises(InputError, match=cause):
        read_table(write_rows(tmp_path / "bad.csv", rows))
