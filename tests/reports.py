"""Made-up scan reports for the tests of writers."""

from dataclasses import replace
from ipaddress import ip_network

from stoutflow.features.som import SomCell, SomMap
from stoutflow.flows.ledger import Ledger, SkippedRecords, Source
from stoutflow.flows.networks import PRIVATE, LocalNetworks
from stoutflow.flows.period import TIMELINE_BINS, Period
from stoutflow.flows.selector import Selector
from stoutflow.signals.core.finding import Finding, Subject
from stoutflow.triage.result import Hidden, RankedHost, RankedServer, ScanReport

START = 1_700_000_000.0  # 2023-11-14 22:13:20 UTC
HOSTILE = (
    "\"'></title></svg><script>document.title='run'</script><img src=x>"
    "[/b][link=x]:smile:{{7*7}}\x1b[2J\u202e\udcff\n"
)
HOSTILE_SHOWN = HOSTILE.split("\x1b")[0] + r"\x1b[2J\u202e\udcff\n"


def evidence(peers=("203.0.113.7",), proto="tcp", ports=(443,), domains=(), **changes):
    timeline = tuple(n * 7 % 5 for n in range(TIMELINE_BINS))
    piece = Finding(
        id="0123456789abcdef",
        signal="beacon",
        subject=Subject("channel", "203.0.113.7 tcp/443"),
        selector=Selector("10.0.0.5", tuple(peers), proto, tuple(ports), domains),
        score=0.9,
        summary="10.0.0.5 called 203.0.113.7 on tcp/443 every 60 s for 2 h, since "
        "2023-11-14 22:14:20 UTC. No other host does.",
        first_seen=START + 60.25,
        last_seen=START + 7000,
        flows=116,
        other_hosts=0,
        timeline=timeline,
        plot=timeline,
    )
    return replace(piece, **changes)


def host(ip="10.0.0.5", score=0.9, **changes):
    pieces = (evidence(score=score),) if score else ()
    timeline = tuple(n * n % 37 for n in range(TIMELINE_BINS))
    return replace(RankedHost(ip, score, pieces, flows=500, timeline=timeline), **changes)


def report(**changes):
    cells = SomCell(0, 0, 900, True, ()), SomCell(3, 4, 2, False, ("10.0.0.7", "10.0.0.5"))
    whole = ScanReport(
        hosts=(host(), host("2001:db8:aaaa:bbbb:cccc:dddd:eeee:ffff", 0.6), host("10.0.0.7", 0)),
        input=Ledger(
            used=1500,
            reasons={"bad address": SkippedRecords(2, examples=["conn.log:17", "conn.log:90"])},
            sources=[Source("conn.log", "Zeek", 1502)],
        ),
        flows=1400,
        period=Period(START, START + 7200, 7200),
        local=LocalNetworks(tuple(map(ip_network, PRIVATE)), inferred=True),
        outside=(host("198.51.100.66", 0.55),),
        servers=(RankedServer("203.0.113.7", 0.9, ("10.0.0.5",), ("beacon",), ("tcp/443",)),),
        notes=("Rarity is off.",),
        hidden=(Hidden("port=udp/123", "time service", 4), Hidden("10.9.9.9", "", 0)),
        som=SomMap(START, START + 3600, 1000, 98, cells),
    )
    return replace(whole, **changes)


def hostile_report(text=HOSTILE):
    """A report with `text` in every field that holds text."""
    one = (text,)
    piece = evidence(names={"203.0.113.7": one}, summary=text, origin_ids=one)
    suspect = host(text, evidence=(replace(piece, measures={text: 1.0}),), roles=one)
    return report(
        hosts=(suspect,),
        outside=(suspect,),
        servers=(RankedServer(text, 0.9, one, ("beacon",), one),),
        input=Ledger(
            1, {text: SkippedRecords(1, examples=[text])}, [Source(text, text)], [text], [text]
        ),
        notes=one,
        hidden=(Hidden(text, text, 1),),
        som=SomMap(START, START + 1, 1, 0, (SomCell(0, 0, 1, False, one),)),
    )
