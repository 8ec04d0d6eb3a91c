import ipaddress

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoutflow import InputError
from stoutflow.flows.networks import LocalNetworks, is_in_networks

ADDRESSES = st.ip_addresses().filter(lambda ip: not getattr(ip, "ipv4_mapped", None))


def inferred(pairs):
    frame = pl.DataFrame(pairs, schema=["src_ip", "dst_ip"], orient="row")
    return LocalNetworks.infer(frame).names()[:-1]


@given(st.lists(ADDRESSES, min_size=1), st.integers(0, 32))
def test_membership_agrees_with_the_standard_library(addresses, length):
    network = ipaddress.ip_network((addresses[0], length), strict=False)
    found = is_in_networks(pl.Series(map(str, addresses)), [network])
    assert found.to_list() == [address in network for address in addresses]


def test_a_public_site_is_found_from_its_traffic():
    outward = [(f"198.18.{n % 9}.{n % 200}", f"{20 + n % 70}.1.2.3") for n in range(500)]
    assert inferred(outward + [(b, a) for a, b in outward]) == ("198.18.0.0/16",)


def test_a_laptops_busiest_server_is_not_local():
    assert inferred([("192.168.1.5", "203.0.113.9")] * 500) == ()


def test_one_public_server_does_not_claim_its_neighbours():
    assert inferred([(f"{20 + n}.0.0.1", "203.0.113.9") for n in range(70)]) == ("203.0.113.9/32",)


def test_a_homes_ipv6_prefix_is_found_beside_private_ipv4():
    v6 = [(f"2001:db8:1:2::{n % 3 + 1}", f"3fff:{n + 1:x}::1") for n in range(100)]
    assert inferred([("192.168.1.5", "203.0.113.9")] * 500 + v6) == ("2001:db8:1:2::/64",)


def test_a_mistyped_network_is_named():
    with pytest.raises(InputError, match=r"10\.0\.0/8"):
        LocalNetworks.given(["10.0.0/8"])


def test_a_little_ipv6_is_not_lost_among_ipv4():
    v6 = [("2001:db8:1::10", "2001:db8:bad::1")] * 20
    assert inferred([("192.168.1.5", "203.0.113.9")] * 5000 + v6) == ("2001:db8:1::/64",)


def test_the_one_server_of_several_subnets_is_not_local():
    pairs = [(f"2001:db8:1:{n % 4 + 1}::5", "2001:db8:bad::1") for n in range(200)]
    assert inferred(pairs) == ("2001:db8:1::/48",)
