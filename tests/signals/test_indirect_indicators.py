"""An indicator matches every name and form of address that ties a flow to its server."""

import pytest
from zeek import DAY, HOST, Logs

import stoutflow

SERVER, PROXY, SHA1 = "203.0.113.9", "10.0.0.8", "b2" * 20
JA3, JA4 = "a1" * 16, "t13d1516h2_8daaf6152771_b1ff8ab2d16f"


def list_hits(logs, tmp_path, text):
    (tmp_path / "ioc.txt").write_text(text + "\n")
    logs.write(tmp_path / "logs", list(logs.rows))
    report = stoutflow.scan(tmp_path / "logs", ioc=tmp_path / "ioc.txt")
    findings = (item for host in (*report.hosts, *report.outside) for item in host.evidence)
    return [item for item in findings if item.signal == "ioc"]


@pytest.fixture
def logs():
    logs = Logs().browse(seconds=3600)
    logs.tls(100, "a.example", SERVER)
    return logs


def add_certificate(logs, subject, names):
    logs.rows["ssl"][-1] |= {"cert_chain_fps": [SHA1], "ja3": JA3, "ja4": JA4}
    fields = {"certificate.subject": subject, "certificate.issuer": "CN=Root", "san.dns": names}
    logs.rows["x509"].append({"ts": logs.rows["ssl"][-1]["ts"], "fingerprint": SHA1} | fields)


@pytest.mark.parametrize(
    "text",
    [
        *("subject.example", "other.example", SHA1, ":".join(["B2"] * 20), JA3, JA4),
        f"# Listingdate,SHA1,Listingreason\n2024-01-01 10:00:00,{SHA1},Some C&C",
        f"#fields\tindicator\tindicator_type\n{SHA1}\tIntel::CERT_HASH",
        f'[{{"type": "ja3-fingerprint-md5", "value": "{JA3}", "to_ids": true}}]',
    ],
)
def test_certificate_and_client_hashes_match(logs, tmp_path, text):
    add_certificate(logs, "CN=*.subject.example", ["a.example", "www.other.example"])
    (hit,) = list_hits(logs, tmp_path, text)
    assert (hit.peers, hit.score, hit.domains) == ((SERVER,), 0.95, ())
    assert "listed" in hit.summary


def test_other_tenant_of_shared_certificate_does_not_match(logs, tmp_path):
    add_certificate(logs, "CN=cdn.example", ["a.example", *(f"t{n}.example" for n in range(30))])
    assert not list_hits(logs, tmp_path, f"t1.example\n{'c3' * 20}\n198.51.100.1")


def test_cname_target_matches_only_flows_of_its_alias(logs, tmp_path):
    logs.rows["dns"][-1]["answers"] = ["edge.listed.example", SERVER]
    logs.tls(200, "b.example", SERVER, host="10.0.0.6")
    (hit,) = list_hits(logs, tmp_path, "listed.example")
    assert (hit.selector.host, hit.score) == (HOST, 0.95)
    assert "an alias of the listed name listed.example" in hit.summary


def test_listed_answer_without_connection_is_a_lookup(logs, tmp_path):
    logs.look_up(300, "b.example", "198.51.100.7")
    (hit,) = list_hits(logs, tmp_path, "198.51.100.7")
    assert hit.score == 0.6
    assert "b.example, which resolves to the listed address 198.51.100.7" in hit.summary


def test_contacted_address_gives_one_finding(logs, tmp_path):
    assert [hit.score for hit in list_hits(logs, tmp_path, SERVER)] == [0.95]


@pytest.mark.parametrize(
    ("method", "target"),
    [("CONNECT", "198.51.100.7:443"), ("GET", "198.51.100.7"), ("CONNECT", "b.example:443")],
)
def test_proxy_target_matches(logs, tmp_path, method, target):
    logs.look_up(300, "b.example", "198.51.100.7", host=PROXY)
    logs.http(300, target, PROXY, 3128, method=method)
    logs.http(400, "c.example:443", PROXY, 3128, method="CONNECT", host="10.0.0.6")
    hits = list_hits(logs, tmp_path, "198.51.100.7")
    assert {hit.selector.host: hit.score for hit in hits} == {HOST: 0.95, PROXY: 0.6}


@pytest.mark.parametrize(
    ("server", "text"),
    [
        ("64:ff9b::c633:6407", "198.51.100.7"),
        ("2002:c633:6407::1", "198.51.100.0/28"),
        ("::ffff:198.51.100.7", "198.51.100.7"),
        ("198.51.100.7", "64:ff9b::198.51.100.7"),
    ],
)
def test_embedded_address_matches(logs, tmp_path, server, text):
    logs.connect(300, server, host="fd00::5")
    logs.connect(300, "64:ff9b::c633:64ff", host="fd00::6")
    assert [hit.selector.host for hit in list_hits(logs, tmp_path, text)] == ["fd00::5"]


def test_lookup_followed_by_another_name_is_reported(logs, tmp_path):
    logs.look_up(300, "listed.example", SERVER)
    logs.tls(301, "outer.example", SERVER, ask=False)
    (hit,) = list_hits(logs, tmp_path, "listed.example")
    assert "under another name" in hit.summary


def test_inbound_hash_matches_but_host_header_does_not(logs, tmp_path):
    logs.http(300, "listed.example", HOST, host="198.51.100.7")
    logs.tls(300, "b.example", HOST, host="198.51.100.8", ask=False)
    logs.rows["ssl"][-1]["ja3"] = JA3
    (hit,) = list_hits(logs, tmp_path, f"listed.example\n{JA3}")
    assert hit.summary.startswith(f"198.51.100.8 has the listed TLS hash {JA3}")


def test_hash_matches_in_history_of_state(logs, tmp_path):
    add_certificate(logs, "CN=subject.example", [])
    for day in range(1, 10):
        logs.tls(day * DAY, "www.google.com", "198.18.0.1")
    stoutflow.scan(logs.write(tmp_path / "logs", list(logs.rows)), state=tmp_path / "state")
    (tmp_path / "ioc.txt").write_text(SHA1)
    report = stoutflow.scan(state=tmp_path / "state", ioc=tmp_path / "ioc.txt")
    assert [item.peers for item in report.hosts[0].evidence if item.signal == "ioc"] == [(SERVER,)]


def test_private_server_outside_local_networks_is_external(tmp_path):
    logs = Logs().browse()
    for time in logs.at_random(120):
        logs.connect(time, "192.168.77.4", 8443)
    scores = [
        logs.scan(tmp_path, local=networks).hosts[0].score
        for networks in (["10.0.0.0/16"], ["10.0.0.0/16", "192.168.0.0/16"])
    ]
    assert scores[0] >= 0.5 > scores[1]
