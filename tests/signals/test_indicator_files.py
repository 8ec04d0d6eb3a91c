"""Indicator lists in the layouts of public feeds."""

import gzip
import io
import json
import lzma
import os
import zipfile

import pytest

from stoutflow import InputError
from stoutflow.context.indicators import read_indicators
from stoutflow.context.owners import read_owners
from stoutflow.flows.networks import parse_network

TWO_ADDRESSES = ["203.0.113.9/32", "203.0.113.10/32"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("203.0.113.9 203.0.113.10", TWO_ADDRESSES),
        ("203.0.113.9 - 203.0.113.10", TWO_ADDRESSES),
        ("203.0.113.0-203.0.113.255 a botnet", ["203.0.113.0/24"]),
        ("203.000.113.009\t512\n203.000.113.010\t77", TWO_ADDRESSES),
        ("::ffff:203.0.113.9\n203.0.113.10 reported by vendor.example", TWO_ADDRESSES),
        ("# Updated daily, one IP\n203.0.113.9\n203.0.113.10", TWO_ADDRESSES),
        ("0.0.0.0 a.example b.example", ["a.example", "b.example"]),
        (
            "#fields\tindicator\tindicator_type\tmeta.source\n"
            "203.0.113.9\tIntel::ADDR\tfeed.example\na.example\tIntel::DOMAIN\tfeed.example",
            ["203.0.113.9/32", "a.example"],
        ),
    ],
)
def test_only_indicators_are_read(tmp_path, text, expected):
    (tmp_path / "list").write_text(text)
    listed = read_indicators(tmp_path / "list")
    assert [*map(str, listed.networks), *sorted(listed.domains)] == expected
    assert not listed.unread


def test_rules_normalize_ipv4_mapped_addresses():
    assert str(parse_network("::ffff:10.0.0.5")) == "10.0.0.5/32"
    assert str(parse_network("::ffff:10.0.0.0/120")) == "10.0.0.0/24"


def load_indicators(tmp_path, data):
    (tmp_path / "list").write_bytes(data if isinstance(data, bytes) else data.encode())
    listed = read_indicators(tmp_path / "list")
    return [*map(str, listed.networks), *sorted(listed.domains)], sum(listed.passed_over.values())


def build_attribute(kind, value, to_ids=True):
    return {"type": kind, "value": value, "to_ids": to_ids, "comment": "see b.example"}


ADDRESS_AND_NAME = ["203.0.113.9/32", "a.example"]
ATTRIBUTES = [
    build_attribute("domain|ip", "a.example|203.0.113.9"),
    build_attribute("filename", "x.zip"),
]
ATTRIBUTES += [build_attribute("ip-dst", "203.0.113.10", to_ids=False)]
FEEDS = {
    "FireHOL": (
        "# level1\n0.0.0.0/8\n10.0.0.0/8\n192.168.0.0/16\n203.0.113.9\n224.0.0.0/3\n10.1.2.3\n",
        ["203.0.113.9/32", "10.1.2.3/32"],
        4,
    ),
    "Spamhaus": (
        "; Spamhaus DROP List\n; https://drop.example/drop.txt\n203.0.113.0/24 ; SBL1\n",
        ["203.0.113.0/24"],
        0,
    ),
    "Spamhaus JSON": (
        '{"cidr":"203.0.113.0/24","sblid":"SBL1"}\n{"type":"metadata","terms":"https://b.example"}',
        ["203.0.113.0/24"],
        0,
    ),
    "DShield": (
        "# list\n203.0.113.0\t203.0.113.255\t24\t99\tnet.example\tZZ\tabuse@b.example\n",
        ["203.0.113.0/24"],
        0,
    ),
    "DShield with a header": (
        "Start\tEnd\tNetblock\tName\n203.000.113.000\t203.000.113.255\t24\tb.example\n",
        ["203.0.113.0/24"],
        0,
    ),
    "MISP CSV": (
        "uuid,category,type,value,comment,to_ids\nu,Net,domain|ip,a.example|203.0.113.9,,1\n"
        'u,Net,filename,x.zip,,1\nu,Net,ip-dst|port,203.0.113.10|443,"a, b",0\n',
        ADDRESS_AND_NAME,
        2,
    ),
    "MISP JSON": (json.dumps({"Event": {"Attribute": ATTRIBUTES}}, indent=1), ADDRESS_AND_NAME, 2),
    "Zeek": (
        "#fields\tindicator\tindicator_type\tmeta.whitelist\n203.0.113.9\tIntel::ADDR\tF\n"
        "a.example\tIntel::DOMAIN\t-\nb.example\tIntel::DOMAIN\tT\nx.zip\tIntel::FILE_NAME\tF\n",
        ADDRESS_AND_NAME,
        2,
    ),
    "an array": ('["203.0.113.9", "a[.]example"]', ADDRESS_AND_NAME, 0),
    "STIX": (
        json.dumps({"objects": [{"type": "indicator", "pattern": "[url:value = 'a.example/x']"}]}),
        ["a.example"],
        0,
    ),
    "a row": (
        "2025-01-01,203.0.113.9,a.example,botnet,https://b.example/report",
        ADDRESS_AND_NAME,
        0,
    ),
    "URLs": (
        "https://github.com/x/y.exe\nhttps://drive.google.com/uc?id=1\nhttp://a.example/x\n"
        "https://s3.amazonaws.com/bucket/x\nhttps://qzx-tenant.github.io/x\n",
        ["a.example", "qzx-tenant.github.io"],
        3,
    ),
    "a popular site, named outright": ("github.com", ["github.com"], 0),
}


@pytest.mark.parametrize("feed", FEEDS)
def test_feed_formats_are_parsed(tmp_path, feed):
    text, *expected = FEEDS[feed]
    assert list(load_indicators(tmp_path, text)) == expected


def compress_zip(data):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("full.csv", data)
    return packed.getvalue()


@pytest.mark.parametrize("compress", [gzip.compress, lzma.compress, compress_zip])
def test_compressed_list_is_read_unless_truncated(tmp_path, compress):
    data = compress(b"203.0.113.9\na.example\n")
    assert load_indicators(tmp_path, data) == (ADDRESS_AND_NAME, 0)
    with pytest.raises(InputError):
        load_indicators(tmp_path, data[:-25])


def test_oversized_or_non_regular_asn_file_is_rejected(tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(256_000_001)
    os.mkfifo(tmp_path / "pipe")
    for name, cause in (("large", "over 256,000,000 bytes"), ("pipe", "not a file")):
        with pytest.raises(InputError, match=cause):
            read_owners(tmp_path / name)
