"""Endpoint fields other than addresses: MAC addresses, VLANs and local flags."""

from collections.abc import Iterable

import polars as pl

from stoutflow.flows.bpf import Framing
from stoutflow.flows.mac_observations import parse_mac_address
from stoutflow.read.columns import RawColumns
from stoutflow.read.format import Columns

ZEEK_HOST_FIELDS = (
    *("orig_l2_addr", "resp_l2_addr", "local_orig", "local_resp", "vlan", "inner_vlan"),
)
EVE_HOST_FIELDS = ("ether/src_macs", "ether/dest_macs", "vlan")
# Zeek before 2.6 wrote `assigned_ip`, and only for an ACK.
ZEEK_LEASE_FIELDS = ("mac", "assigned_addr", "assigned_ip", "msg_types")


def is_dhcp_log(fields: Iterable[str]) -> bool:
    names = set(fields)
    return {"ts", "mac"} <= names and not names.isdisjoint(ZEEK_LEASE_FIELDS[1:])


def read_zeek_host_fields(columns: RawColumns) -> Columns:
    _record_vlan_tags(columns, sum(_has_values(columns, name) for name in ("vlan", "inner_vlan")))
    local_fields = {"src_local": "local_orig", "dst_local": "local_resp"}
    return _read_macs(columns, "orig_l2_addr", "resp_l2_addr") | {
        column: columns.get_raw(name).is_in(["T", "true", "True", "TRUE"])
        for column, name in local_fields.items()
        if columns.has(name)
    }


def read_eve_host_fields(columns: RawColumns) -> Columns:
    if _has_values(columns, "vlan"):
        _record_vlan_tags(
            columns, 1 + columns.get_raw("vlan").str.contains(",", literal=True).any()
        )
    return _read_macs(columns, "ether/src_macs", "ether/dest_macs")


def _read_macs(columns: RawColumns, *names: str) -> Columns:
    return {
        column: parse_mac_address(pl.lit(columns.get_raw(name)))
        for column, name in zip(("src_mac", "dst_mac"), names, strict=True)
        if columns.has(name)
    }


def _has_values(columns: RawColumns, name: str) -> bool:
    return columns.has(name) and columns.get_text(name).is_not_null().any()


def _record_vlan_tags(columns: RawColumns, tag_count: int) -> None:
    columns.context.ledger.framing |= Framing(tags=tag_count)
