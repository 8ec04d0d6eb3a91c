from ipaddress import ip_address

import polars as pl
import pytest

from stoutflow.demo.network import INFECTED, demo_flows
from stoutflow.flows.schema import FLOW_SCHEMA


@pytest.fixture(scope="module")
def flows():
    return demo_flows()


def test_is_a_small_consistent_flow_table(flows):
    assert flows.schema == FLOW_SCHEMA
    assert 10_000 < flows.height < 30_000
    assert flows["start"].is_sorted()
    assert flows.filter(pl.col("outcome") == "unanswered")["dst_bytes"].max() == 0
    for end in ("src", "dst"):
        assert (flows[f"{end}_bytes"] >= 28 * flows[f"{end}_packets"]).all()
        assert (flows[f"{end}_bytes"] <= 1500 * flows[f"{end}_packets"]).all()


def test_seed_determines_the_flows(flows):
    assert demo_flows(0).equals(flows)
    assert not demo_flows(1).equals(flows)


def test_no_address_is_globally_routable(flows):
    addresses = [ip_address(ip) for ip in {*flows["src_ip"], *flows["dst_ip"]}]
    assert not any(address.is_global for address in addresses)
    assert {address.version for address in addresses} == {4, 6}


def test_infected_hosts_are_labelled_and_also_have_benign_flows(flows):
    assert set(flows.filter(label="malicious")["src_ip"]) == set(INFECTED)
    assert set(flows.filter(label="benign")["src_ip"]) > set(INFECTED)
