import csv
import json
import lzma
import random
import statistics
from collections import Counter, defaultdict
from contextlib import contextmanager
from io import StringIO

import polars as pl
import pytest
from browser import chromium
from command import refusal, stoutflow
from reports import HOSTILE, HOSTILE_SHOWN
from rich.console import Console
from traffic import HOUR, T0, UNANSWERED, browsing, flow, table

import stoutflow as api
from stoutflow.execution.flows import FlowDataset
from stoutflow.flows.hostnames import HostnameIndex
from stoutflow.report.html import shown_evidence, write_html
from stoutflow.report.show_output import print_show, sparkline, write_show_html
from stoutflow.run import scan, show
from stoutflow.run.scanner import ScanOptions

BOT, SECOND_BOT, C2 = "10.0.0.5", "10.0.0.6", "203.0.113.9"
MIXED_FLOWS = table(
    [
        flow(0),
        flow(10, port=80, **UNANSWERED),
        flow(20, SECOND_BOT),
        flow(30, "198.51.100.7", BOT, 22),
        flow(40, SECOND_BOT, BOT, 445),
        flow(50, "fd00::5", "2001:db8::1", 53, proto="udp"),
        flow(60, BOT, "224.0.0.251", 5353, proto="udp", **UNANSWERED),
    ]
)


@contextmanager
def patch_input(rows, server_name=None, partition_rows=400):
    """Make the commands read `rows` in many small partitions. `server_name` also owns C2."""

    def open_flows(_, options, assets):
        dataset = FlowDataset(options, assets, partition_rows)
        dataset.read(table(rows))
        if server_name:
            row = {"src_ip": BOT, "dst_ip": C2, "name": server_name, "is_answer": True, "count": 1}
            row |= dict.fromkeys(("first", "last"), T0.timestamp())
            dataset.hostnames = HostnameIndex(pl.DataFrame([row], HostnameIndex().table.schema))
        return dataset

    with pytest.MonkeyPatch.context() as patch:
        for module in (show, scan):
            patch.setattr(module, "open_flows", open_flows)
        patch.setattr(show, "read_owners", lambda _: {C2: server_name}.get)
        yield


def list_ports(result):
    return {name: sorted(c.port for c in side.conversations) for name, side in result.sides.items()}


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ({"host": BOT}, {"as_client": [80, 443, 5353], "as_server": [22, 445]}),
        ({"peer": C2}, {"as_server": [80, 443, 443]}),
        ({"peer": "198.51.100.0/24"}, {"as_client": [22]}),
        ({"host": BOT, "peer": SECOND_BOT}, {"as_server": [445]}),
        ({"host": BOT, "peer": C2, "port": 80}, {"as_client": [80]}),
        (
            {"host": "10.0.0.0/24", "port": ["22", "444-445"]},
            {"as_client": [445], "as_server": [22]},
        ),
        ({"port": "udp/53,443"}, {"all": [53, 443, 443]}),
        ({"port": "tcp/53"}, {}),
        ({"host": "[FD00:0:0::0005%eth0]"}, {"as_client": [53]}),
        ({"peer": "2001:0DB8::/32"}, {"as_server": [53]}),
        ({"host": "::ffff:10.0.0.6"}, {"as_client": [443, 445]}),
    ],
)
def test_selectors_combine(selection, expected):
    assert list_ports(api.show(MIXED_FLOWS, **selection)) == expected


def test_an_unanswered_multicast_is_not_a_failure():
    assert api.show(MIXED_FLOWS, host=BOT).sides["as_client"].failures == 1


def test_any_address_of_a_machine_selects_it(tmp_path):
    assets = tmp_path / "assets.txt"
    assets.write_text("10.0.0.5,fd00::5 name=desk\n")
    side = api.show(MIXED_FLOWS, host="fd00::5", assets=assets).sides["as_client"]
    assert (side.flows, {conversation.client_owner for conversation in side.conversations}) == (
        4,
        {"desk"},
    )


def test_many_partitions_match_a_reference_count():
    rng = random.Random(1)
    rows = [
        flow(
            at,
            f"10.0.0.{rng.randrange(12)}",
            f"203.0.113.{int(rng.expovariate(0.1))}",
            rng.choice([80, 443]),
            origin_id=f"C{at}",
            **(UNANSWERED if rng.random() < 0.2 else {}),
        )
        for at in rng.sample(range(HOUR), 3000)
    ]
    rows_by_pair, users = defaultdict(list), defaultdict(set)
    for row in sorted(rows, key=lambda row: row["start"]):
        users[row["dst_ip"]].add(row["src_ip"])
        if row["dst_port"] == 80:
            rows_by_pair[row["src_ip"], row["dst_ip"]].append(row)
    with patch_input(rows):
        side = api.show([], port=80, top=15).sides["all"]
    assert side.conversation_count == len(rows_by_pair)
    assert side.flows == sum(side.timeline) == sum(map(len, rows_by_pair.values()))
    assert [c.flows for c in side.conversations] == sorted(map(len, rows_by_pair.values()))[::-1][
        :15
    ]
    for conversation in side.conversations:
        pair_rows = rows_by_pair[conversation.client, conversation.server]
        starts = [row["start"].timestamp() for row in pair_rows]
        assert conversation.failures == sum(row["outcome"] == "unanswered" for row in pair_rows)
        assert conversation.sent == sum(row["src_bytes"] for row in pair_rows)
        assert conversation.usual_gap == statistics.median(
            map(float.__sub__, starts[1:], starts, strict=False)
        )
        assert (conversation.first_seen, conversation.last_seen) == (starts[0], starts[-1] + 0.4)
        assert conversation.other_hosts == len(users[conversation.server]) - 1
        assert [f.origin_id for f in conversation.first_flows] == [
            row["origin_id"] for row in pair_rows[:15]
        ]


def test_sparkline_shows_one_flow_beside_thousands():
    assert sparkline([5000, 0, 0, 0, 0, 1], 4) == "█ ▁"


def test_command_lists_flows_and_counts_omitted_ones(tmp_path):
    log, output_path = tmp_path / "flows.parquet", tmp_path / "show.json"
    rows = [flow(60 * n, origin_id=f"C{n}") for n in range(5)]
    table([*rows, flow(7, port=80), flow(8, port=81)]).write_parquet(log)
    text = stoutflow(
        "show", log, "--host", BOT, "--top", 2, "--flows", "--json", output_path
    ).stdout
    for expected in ("7 flows in 3 conversations", "usual gap 60 s", "C1\n", "3 later flows"):
        assert expected in text
    assert "1 more conversation with 1 flow" in text
    conversation = json.loads(output_path.read_text())["sides"]["as_client"]["conversations"][0]
    assert conversation["first_flows"][1]["start"] == "2024-05-17T08:01:00.000000Z"
    assert "No flow matches port 9, of 7" in stoutflow("show", log, "--port", 9).stdout
    assert "say what to show" in refusal("show", log)
    assert "--host 'desk' is not an address" in refusal("show", log, "--host", "desk")


def patch_infected_office(text):
    """An office in which two hosts call one server, with `text` wherever an attacker can put it."""
    rows = [row for n in range(1, 14) for row in browsing(f"10.0.0.{n}")]
    for host in (BOT, SECOND_BOT):
        rows += [flow(at, host, port=4444, origin_id=text) for at in range(0, 4 * HOUR, 60)]
    rows.append(flow(5, "10.0.0.2", BOT, 445))
    return patch_input(rows, text, 1200)


def test_drill_down_has_the_flows_and_neighbours_of_a_finding():
    with patch_infected_office("c2.example"):
        assert not api.scan([]).details
        detail = scan.scan([], ScanOptions(details=True)).details[BOT]
    (conversation,) = detail.findings[0].conversations
    assert (
        conversation.server,
        conversation.flows,
        conversation.usual_gap,
        conversation.other_hosts,
    ) == (C2, 240, 60, 1)
    suspect, *others = detail.servers
    assert (suspect.ip, suspect.name, suspect.sharers) == (C2, "c2.example", (SECOND_BOT,))
    assert {peer.score for peer in others} == {0}
    assert [client.ip for client in detail.clients] == ["10.0.0.2"]


def test_names_are_escaped_in_pages_and_the_terminal(tmp_path):
    tags = "Array.from(document.querySelectorAll('*'), e => [e.tagName, e.getAttributeNames()])"
    hostile, escaped = HOSTILE.replace("\udcff", ""), HOSTILE_SHOWN.replace(r"\udcff", "")
    structures = []
    with chromium() as page:
        for text in ("harmless", hostile):
            with patch_infected_office(text):
                write_html(scan.scan([], ScanOptions(details=True)), tmp_path / "scan.html")
                result = api.show([], peer=C2)
            write_show_html(result, tmp_path / "show.html")
            for name in ("scan.html", "show.html"):
                page.open(tmp_path / name, 375)
                structures.append(page.evaluate(tags))
                page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
                assert page.evaluate("document.documentElement.scrollWidth") <= 375
                assert (len(page.requests()), page.complaints()) == (1, [])
        assert page.texts(".called")[0] == f"{C2} is {escaped} ({escaped})"
    assert structures[:2] == structures[2:]
    terminal = StringIO()
    print_show(result, Console(file=terminal, width=300), flows=True)
    assert escaped in terminal.getvalue()
    assert not set("\x1b\u202e") & set(terminal.getvalue())


def test_scenario_6(data, tmp_path):
    log = data / "ctu13" / "s06-menti.binetflow.xz"
    report = scan.scan(log, ScanOptions(details=True))
    write_html(report, tmp_path / "report.html")
    assert (tmp_path / "report.html").stat().st_size < 5_000_000
    for host in (report.hosts[0], report.outside[0]):
        assert report.details[host.ip].findings[0].flows == shown_evidence(host)[0].flows
    with lzma.open(log, "rt") as text:
        lines = csv.DictReader(
            line for n, line in enumerate(text) if not n or ",90.177.113.3," in line
        )
        targets = Counter(row["DstAddr"] for row in lines if row["Dport"] == "3389")
    assert "90.177.113.3" in [host.ip for host in report.outside[:20]]  # it guesses at RDP
    traffic = report.details["90.177.113.3"].sides["as_client"]
    assert (traffic.conversation_count, traffic.flows) == (len(targets), targets.total())
    assert all(
        conversation.flows == targets[conversation.server] for conversation in traffic.conversations
    )
