import csv
import io
import lzma

import pandas as pd
import pytest

from stoutflow.errors import InputError

# IP packets, frame bytes and IP bytes of each capture, by tshark.
TOTALS = {
    "teams": (2775, 1487687, 1447523),
    "web_wikipedia": (126, 24660, 22896),
    "ssh_zeek": (1797, 1291435, 1266271),
}
EXPORTS = ["argus_S3600_A*", "argus_S5*", "nfdump*", "nfstream*", "suricata*", "zeek_3*"]


@pytest.mark.parametrize("capture", TOTALS)
def test_export_totals_match_the_capture(read, data, capture):
    packets, frame_bytes, ip_bytes = TOTALS[capture]
    paths = [path for name in EXPORTS for path in (data / "exports" / capture).glob(name)]
    assert len(paths) >= 11
    for path in paths:
        records, ledger = read(path)
        size = ip_bytes if records["byte_layer"][0] == "ip" else frame_bytes
        assert records["packets"].sum() == packets, path
        assert records["src_bytes"].sum() + records["dst_bytes"].sum() == size, path
        assert not ledger.warnings and not any(r.damaged for r in ledger.reasons.values()), path


def test_scenario_6_agrees_with_pandas(read, data):
    text = lzma.decompress((data / "ctu13/s06-menti.binetflow.xz").read_bytes())
    records, ledger = read(text)
    table = pd.read_csv(io.BytesIO(text), usecols=["StartTime", "Proto", "SrcBytes"])
    table = table[~table.Proto.isin(["arp", "ipx/spx"])]
    assert ledger.read == 558_919 and (records["label"] == "malicious").sum() == 4630
    assert (records["src_bytes"].to_numpy() == table.SrcBytes).all()
    assert (records["start"].to_numpy() == pd.to_datetime(table.StartTime).to_numpy()).all()


def test_scenario_11(read, data):
    records, _ = read(data / "ctu13/s11-rbot-labelled.2format.csv.xz")
    assert dict(records["label"].value_counts().rows()) == {"malicious": 8164, "benign": 2718}
    with pytest.raises(InputError, match="spreadsheet"):
        read(data / "ctu13/s11-rbot-spreadsheet-damaged.csv.xz")


@pytest.mark.parametrize("name", ["mirai-34_1.conn.log.xz", "torii-20_1.psv.xz"])
def test_iot23_labels(read, data, name):
    records, ledger = read(data / "hosts" / name)
    text = lzma.decompress((data / "hosts" / name).read_bytes()).decode()
    assert (records["label"] == "malicious").sum() == text.count("Malicious") > 0
    assert (records["label"] == "benign").sum() == text.count("Benign")
    assert not ledger.skipped and not ledger.warnings


def test_argus_status_records_continue(read, data):
    path = data / "exports/made_semantics_probe/argus_S5_noA.csv"
    causes = [row["Cause"] for row in csv.DictReader(path.read_text().splitlines())]
    assert read(path)[0]["continues"].to_list() == [cause == "Status" for cause in causes]
