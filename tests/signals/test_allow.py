from ipaddress import ip_address, ip_network
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reports import evidence

from stoutflow.errors import InputError
from stoutflow.flows.services import PortRange
from stoutflow.triage.allow import AllowList, AllowRule, read_allow
from stoutflow.triage.result import Hidden

HOST = "10.0.0.5"
SCAN = evidence(signal="fanout", peers=("203.0.113.7", "2001:db8::1"), ports=(22, 443))


@pytest.fixture
def allow(tmp_path):
    def read(text):
        (tmp_path / "allow.txt").write_text(text)
        return read_allow(tmp_path / "allow.txt")

    return read


@pytest.mark.parametrize(
    ("rules", "hides_beacon", "hides_scan"),
    [
        ("", False, False),
        ("10.0.0.0/24", True, True),
        ("203.0.113.7", True, False),
        ("host=203.0.113.7", False, False),
        ("peer=10.0.0.5", False, False),
        ("host=10.0.0.5 peer=203.0.113.0/24", True, False),
        ("host=10.0.0.6 peer=203.0.113.7", False, False),
        ("peer=203.0.113.7\npeer=2001:DB8::/32", True, True),
        ("peer=0.0.0.0/0", True, False),
        ("port=tcp/443", True, False),
        ("port=443/udp", False, False),
        ("port=443\nport=20-25", True, True),
        ("peer=203.0.113.7 port=443\npeer=2001:db8::1 port=22", True, False),
        ("10.0.0.5 signal=FanOut,graph", False, True),
    ],
)
def test_rules_hide_matching_findings(allow, rules, hides_beacon, hides_scan):
    retained, _ = allow(rules).apply({HOST: [evidence(), SCAN]})
    assert retained == {HOST: [evidence()] * (not hides_beacon) + [SCAN] * (not hides_scan)}


def test_finding_without_peers_or_ports_needs_a_host_rule(allow):
    findings = {HOST: [evidence(signal="graph", peers=(), ports=(), proto=None)]}
    assert allow("peer=0.0.0.0/0\nport=0-65535").apply(findings)[0] == findings
    assert allow("host=10.0.0.5").apply(findings)[0] == {HOST: []}


def test_matches_are_counted_by_rule(allow):
    rules = allow('203.0.113.7 # updates\nport=53 reason="names"')
    _, hidden = rules.apply({HOST: [evidence(), SCAN], "10.0.0.6": [evidence()]})
    assert hidden == (Hidden("203.0.113.7", "updates", 2), Hidden("port=53", "names", 0))


@pytest.mark.parametrize(
    ("rule", "trusted"),
    [
        ("10.0.0.0/8", True),
        ("host=10.0.0.5", True),
        ("host=10.0.0.5 signal=graph", True),
        ("host=10.0.0.6 signal=graph", False),
        ("host=10.0.0.5 signal=beacon", False),
        ("10.0.0.5 port=53", False),
        ("peer=10.0.0.5", False),
        ("host=10.0.0.5 peer=203.0.113.7", False),
    ],
)
def test_host_rules_make_a_host_trusted(allow, rule, trusted):
    assert allow(rule).trusts(HOST) is trusted


@pytest.mark.parametrize(
    ("rule", "fix"),
    [
        ("host=10.0.0.5/24", "10.0.0.5 for the address, or 10.0.0.0/24 for its network"),
        ("example.org", "not an address"),
        ('host="" port=53', "not an address"),
        ("port=70000", "not a port"),
        ("port=90-80", "not a port"),
        ("port=udp/53,123", "every port its protocol"),
        ("signal=beacons", "did you mean beacon"),
        ("10.0.0.5 peer=10.0.0.6", "name both ends"),
    ],
)
def test_invalid_rule_reports_line_and_fix(allow, rule, fix):
    with pytest.raises(InputError, match=rf"allow\.txt:2: .*{fix}"):
        allow(f"# noise\n{rule}")


def build_tuple_strategy(values, max_size=2):
    return st.lists(st.sampled_from(values), max_size=max_size, unique=True).map(tuple)


ADDRESSES = ["10.0.0.1", "10.0.0.2", "10.0.1.1", "::a00:1"]
NETWORKS = build_tuple_strategy([ip_network(text) for text in (*ADDRESSES, "10.0.0.0/24", "::/0")])
COMMON = {
    "text": st.just(""),
    "ports": build_tuple_strategy(
        [PortRange(1, 1), PortRange(2, 3, "tcp"), PortRange(1, 3, "udp")]
    ),
    "signals": build_tuple_strategy(["beacon", "long"], 1),
}
RULES = st.builds(AllowRule, hosts=NETWORKS, peers=NETWORKS, **COMMON) | st.builds(
    AllowRule, either_end=NETWORKS, **COMMON
)


@settings(max_examples=300)
@given(
    st.lists(RULES, max_size=4),
    st.sampled_from(ADDRESSES),
    build_tuple_strategy(ADDRESSES),
    build_tuple_strategy([1, 2, 3]),
)
def test_matching_agrees_with_brute_force(rules, host, peers, ports):
    def is_in_networks(networks, *ips):
        return not networks or any(ip and ip_address(ip) in n for ip in ips for n in networks)

    def is_allowed(rule, peer, port):
        return (
            is_in_networks(rule.hosts, host)
            and is_in_networks(rule.peers, peer)
            and is_in_networks(rule.either_end, host, peer)
            and (not rule.ports or any(port and p.holds("tcp", port) for p in rule.ports))
            and "long" not in rule.signals
        )

    pairs = product(peers or [None], ports or [None])
    covered = all(any(is_allowed(rule, *pair) for rule in rules) for pair in pairs)
    retained, _ = AllowList(rules).apply({host: [evidence(peers=peers, ports=ports)]})
    assert (not retained[host]) == covered
