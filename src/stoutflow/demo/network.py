"""A small synthetic office with five infections, to try a scan without any data.

Every address is private or reserved for documentation and benchmarks. Nothing is sent anywhere.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, NDArray

from stoutflow.flows.schema import FLOW_SCHEMA, START_SECONDS, conform_to_schema

BEACON, SPAM_BOT, WORM, THIEF = "10.20.1.23", "10.20.1.31", "10.20.1.17", "10.20.1.42"
IMPLANT = "10.20.1.28"
INFECTED: Mapping[str, str] = {
    IMPLANT: "calls home at random moments through a CDN, and leaks data in lookups",
    BEACON: "calls three command servers in turn, about once a minute",
    SPAM_BOT: "sends spam straight to outside mail servers",
    WORM: "scans the office for port 445",
    THIEF: "uploads a large archive to a server that no other host uses",
}
# The front of a CDN, behind which are both the implant's site and one that everybody uses.
CDN = tuple(f"198.18.200.{n}" for n in range(10, 30))
LICENCE_SERVER = "203.0.113.200"
NAMES: Mapping[str, str] = {
    LICENCE_SERVER: "cad-licences.example",
    "203.0.113.77": "cdn-status.example",
    "203.0.113.140": "edge.cdn-status.example",
    "198.51.100.9": "telemetry-sync.example",
    "198.51.100.201": "drop.files.example",
}

OPENING = datetime(2025, 3, 4, 8, tzinfo=UTC)
HOUR = 3600
LENGTH = 4 * HOUR

WORKSTATIONS = tuple(f"10.20.1.{n}" for n in range(10, 50))
DUAL_STACK = {ip: f"fd00:20:0:1::{n + 10}" for n, ip in enumerate(WORKSTATIONS) if n % 8 == 0}
FILE_SHARER = "10.20.1.36"
RESOLVER, MAIL_SERVER, FILE_SERVER = "10.20.0.53", "10.20.0.25", "10.20.0.40"
TIME_SERVER, CHAT_SERVER = "192.0.2.123", "192.0.2.80"
NAME_SERVERS = tuple(f"192.0.2.{n}" for n in range(1, 61))
MAIL_PARTNERS = tuple(f"192.0.2.{n}" for n in range(200, 230))
WEB_SERVERS = tuple(f"198.18.{n % 29}.{n // 29 * 7 + 3}" for n in range(700))
WEB_SERVERS_V6 = tuple(f"2001:db8:{n + 1:x}::443" for n in range(30))

Times = NDArray[np.float64]
Lookup = tuple[float, str, str, str]  # when, by whom, the answer and the name


def demo_lookups(flows: pl.DataFrame, seed: int = 0) -> list[Lookup]:
    """The lookups that name some of the office's flows, and those of the implant's tunnel."""
    implant, updater = pl.lit("sync.harbor-metrics.example"), pl.lit("updates.office-suite.example")
    front = pl.when(pl.col("family") == "implant").then(implant).otherwise(updater)
    server = pl.col("dst_ip")
    name = (
        pl.when(server.is_in(CDN)).then(front).otherwise(server.replace_strict(NAMES, default=None))
    )
    named = flows.select(START_SECONDS - 0.05, "src_ip", server, name.alias("name")).drop_nulls()
    office = _Office(seed)
    leaks = (
        (
            OPENING.timestamp() + at,
            IMPLANT,
            "192.0.2.254",
            f"{office.random.bytes(24).hex()}.t.relay.example",
        )
        for at in office.at_random(80, 2 * HOUR)
    )
    return sorted([*named.iter_rows(), *leaks])


def demo_flows(seed: int = 0) -> pl.DataFrame:
    """The office's labelled flows, in order of start. The same seed gives the same flows."""
    office = _Office(seed)
    for host in WORKSTATIONS:
        _browse(office, host)
        _run_background_services(office, host)
    _run_servers(office)
    _share_files(office)
    _infect(office)
    return office.flows()


@dataclass(frozen=True)
class _Kind:
    """A kind of flow. Payloads and durations are log-normal about these medians."""

    sent: float
    received: float
    seconds: float
    spread: float = 0.1
    failing: float = 0.0  # the share that gets no answer
    family: str = ""  # of the infection that makes them


class _Office:
    """Collects flows, and makes up the details that no story depends on."""

    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        self._parts: list[pl.DataFrame] = []

    def add(
        self,
        times: Times,
        client: str,
        servers: ArrayLike,
        service: tuple[str, ArrayLike],
        kind: _Kind,
    ) -> None:
        count, (proto, ports) = len(times), service
        part = {
            "at": times,
            "src_ip": np.full(count, client),
            "src_port": self.random.integers(49152, 65536, count),
            "dst_ip": np.broadcast_to(servers, count).copy(),
            "dst_port": np.broadcast_to(ports, count).copy(),
            "proto": np.full(count, proto),
            "sent": self.random.lognormal(np.log(kind.sent), kind.spread / 2, count).round(),
            "received": self.random.lognormal(np.log(kind.received), kind.spread, count).round(),
            "duration": self.random.lognormal(np.log(kind.seconds), kind.spread, count),
            "failed": self.random.random(count) < kind.failing,
            "family": np.full(count, kind.family),
        }
        if count:
            self._parts.append(pl.DataFrame(part))

    def at_random(self, count: int, start: float = 0, end: float = LENGTH) -> Times:
        return np.sort(self.random.uniform(start, end, count))

    def every(self, period: float, jitter: float, start: float = 0) -> Times:
        gaps = period * self.random.uniform(1 - jitter, 1 + jitter, int(2 * LENGTH / period))
        times: Times = start + np.cumsum(gaps) - self.random.uniform(0, gaps[0])
        return times[times < LENGTH]

    def popular(self, servers: tuple[str, ...], count: int) -> NDArray[np.str_]:
        """Servers by Zipf's law: a few that everyone uses, and a long tail."""
        weights = 1 / np.arange(1, len(servers) + 1)
        return self.random.choice(np.array(servers), count, p=weights / weights.sum())

    def strangers(self, count: int) -> NDArray[np.str_]:
        """Outside addresses that are none of the office's usual servers."""
        numbers = self.random.choice(256 * 254, count, replace=False)
        return np.array([f"198.19.{n // 254}.{n % 254 + 1}" for n in numbers])

    def flows(self) -> pl.DataFrame:
        tcp, failed, family = pl.col("proto") == "tcp", pl.col("failed"), pl.col("family")
        header = pl.when(tcp).then(40).otherwise(28) + 20 * pl.col("src_ip").str.contains(":")
        segments = {end: (pl.col(end) / 1400).ceil() for end in ("sent", "received")}
        # TCP adds the handshake, the close, and an acknowledgement for every other segment.
        asked = segments["sent"] + tcp * (3 + segments["received"] // 2)
        answered = segments["received"] + tcp * (2 + segments["sent"] // 2)
        table = (
            pl.concat(self._parts)
            .filter(pl.col("at") < LENGTH)
            .sort("at", maintain_order=True)
            .with_columns(
                src_packets=pl.when(failed).then(1 + 2 * tcp).otherwise(asked),
                dst_packets=pl.when(failed).then(0).otherwise(answered),
            )
            .with_columns(
                start=pl.lit(OPENING) + pl.duration(microseconds=(pl.col("at") * 1e6).cast(int)),
                duration=pl.when(failed).then(3.0 * tcp).otherwise("duration").round(6),
                packets=pl.col("src_packets") + pl.col("dst_packets"),
                src_bytes=header * pl.col("src_packets") + pl.col("sent") * ~(failed & tcp),
                dst_bytes=header * pl.col("dst_packets") + pl.col("received") * ~failed,
                byte_layer=pl.lit("ip"),
                outcome=pl.when(failed)
                .then(pl.lit("unanswered"))
                .when(tcp)
                .then(pl.lit("closed"))
                .otherwise(pl.lit("open")),
                label=pl.when(family == "").then(pl.lit("benign")).otherwise(pl.lit("malicious")),
                family=family.replace("", None),
            )
        )
        return conform_to_schema(table, FLOW_SCHEMA)


def _browse(office: _Office, host: str) -> None:
    """Sittings of a few pages, each a burst of connections that follow name look-ups."""
    random = office.random
    sittings = office.at_random(int(random.integers(4, 12)))
    pages = np.concatenate([at + np.cumsum(random.exponential(50, 5)) for at in sittings])
    times = np.repeat(pages, random.geometric(0.18, len(pages)))
    times = times + random.exponential(1.5, len(times))
    page = _Kind(sent=1500, received=25_000, seconds=4, spread=1.4, failing=0.01)
    for client, servers, chosen in (
        (host, WEB_SERVERS, times),
        (DUAL_STACK.get(host), WEB_SERVERS_V6, times[::4] + 0.2),
    ):
        if client:
            web = "tcp", random.choice([443, 80], len(chosen), p=[0.92, 0.08])
            sites = office.popular(servers, len(chosen))
            office.add(chosen, client, sites, web, page)
    lookups = times[random.random(len(times)) < 0.4] - 0.03
    query = _Kind(sent=40, received=110, seconds=0.02, spread=0.4)
    office.add(lookups, host, RESOLVER, ("udp", 53), query)


def _run_background_services(office: _Office, host: str) -> None:
    """Regular and long-lived traffic that is harmless: what a beacon hides among."""
    add, every, at_random = office.add, office.every, office.at_random
    clock = _Kind(sent=48, received=48, seconds=0.02, spread=0)
    add(every(1024, 0.01), host, TIME_SERVER, ("udp", 123), clock)
    poll = _Kind(sent=900, received=4500, seconds=1, spread=0.5)
    add(every(300, 0.02), host, MAIL_SERVER, ("tcp", 993), poll)
    letter = _Kind(sent=30_000, received=4000, seconds=2, spread=1.0)
    add(at_random(3), host, MAIL_SERVER, ("tcp", 587), letter)
    document = _Kind(sent=40_000, received=300_000, seconds=20, spread=1.2)
    add(at_random(12), host, FILE_SERVER, ("tcp", 445), document)
    updates, check = every(900, 0.05), _Kind(sent=700, received=1200, seconds=0.5)
    add(updates, host, office.random.choice(CDN, len(updates)), ("tcp", 443), check)
    if office.random.random() < 0.5:
        chat = _Kind(sent=90_000, received=250_000, seconds=3 * HOUR)
        add(at_random(1, end=600), host, CHAT_SERVER, ("tcp", 443), chat)


def _run_servers(office: _Office) -> None:
    times, servers = office.at_random(2000), office.popular(NAME_SERVERS, 2000)
    query = _Kind(sent=50, received=220, seconds=0.05, spread=0.5, failing=0.02)
    office.add(times, RESOLVER, servers, ("udp", 53), query)
    times, servers = office.at_random(120), office.popular(MAIL_PARTNERS, 120)
    letter = _Kind(sent=30_000, received=3000, seconds=2, spread=1.0, failing=0.03)
    office.add(times, MAIL_SERVER, servers, ("tcp", 25), letter)
    for partner in MAIL_PARTNERS:
        office.add(office.at_random(5), partner, MAIL_SERVER, ("tcp", 25), letter)


def _share_files(office: _Office) -> None:
    """A peer-to-peer client: hundreds of strangers, each on a port of its own, many gone."""
    peers, ports = office.strangers(400), office.random.integers(10_000, 65_000, 400)
    for proto, count, size in (("udp", 900, 200), ("tcp", 150, 60_000)):
        times, chosen = office.at_random(count), office.random.integers(0, len(peers), count)
        piece = _Kind(sent=size / 2, received=size, seconds=3, spread=1.0, failing=0.35)
        office.add(times, FILE_SHARER, peers[chosen], (proto, ports[chosen]), piece)


def _infect(office: _Office) -> None:
    """The hosts of INFECTED, whose users carry on as usual."""
    times = office.every(60, 0.2, start=0.25 * HOUR)
    servers = np.resize(["203.0.113.77", "203.0.113.140", "198.51.100.9"], len(times))
    call = _Kind(sent=420, received=180, seconds=0.4, family="beacon")
    office.add(times, BEACON, servers, ("tcp", 443), call)

    times, servers = office.at_random(1200, start=1.5 * HOUR), office.strangers(1200)
    spam = _Kind(sent=3000, received=500, seconds=3, failing=0.8, family="spam")
    office.add(times, SPAM_BOT, servers, ("tcp", 25), spam)

    addresses = [f"10.20.{net}.{n}" for net in range(4) for n in range(1, 255)]
    targets = np.array([ip for ip in addresses if ip != WORM])
    times = office.at_random(len(targets), 2.5 * HOUR, 3 * HOUR)
    alive = np.isin(targets, [*WORKSTATIONS, FILE_SERVER])
    for chosen, failing in ((alive, 0.0), (~alive, 1.0)):
        probe = _Kind(sent=350, received=280, seconds=0.1, failing=failing, family="worm")
        office.add(times[chosen], WORM, targets[chosen], ("tcp", 445), probe)

    times = office.at_random(12, 3 * HOUR, 3.7 * HOUR)
    volume = _Kind(sent=150e6, received=5000, seconds=120, family="upload")
    office.add(times, THIEF, "198.51.100.201", ("tcp", 443), volume)

    times = office.at_random(150, 0.2 * HOUR)
    padded = _Kind(sent=3000, received=9000, seconds=2, spread=1.5, family="implant")
    office.add(times, IMPLANT, office.random.choice(CDN, len(times)), ("tcp", 443), padded)


DAYS = 4
DESIGNER = "10.20.1.12"
JOINERS = ("10.20.1.14", "10.20.1.39")  # to which the implant spreads on the last day


def write_days(folder: Path, end: float) -> None:
    """Flows and a DNS log for each day, of which the last stops at `end`.

    The beacon starts a day before the other infections, and one host checks a licence all along.
    """
    family = pl.col("family")
    for day in range(DAYS):
        flows, left = demo_flows(day), DAYS - 1 - day
        licence = flows.filter(family == "beacon").gather_every(3)
        licence = licence.with_columns(
            src_ip=pl.lit(DESIGNER),
            dst_ip=pl.lit(LICENCE_SERVER),
            src_bytes=3 * pl.col("src_bytes"),
        )
        spread = (
            flows.filter(family == "implant")[50 * n :].with_columns(src_ip=pl.lit(host))
            for n, host in enumerate(JOINERS, 1)
        )
        if left:
            flows = flows.filter(family.is_null() | ((family == "beacon") & (left == 1)))
        flows = pl.concat([flows, licence, *([] if left else spread)])
        shift = end - LENGTH - left * 86400 - OPENING.timestamp()
        lookups = pl.DataFrame(
            demo_lookups(flows), ["ts", "id.orig_h", "answers", "query"], orient="row"
        )
        lookups = lookups.filter(~pl.col("query").str.ends_with("relay.example") | (not left))
        ends = {"id.orig_p": pl.lit(50000), "id.resp_h": pl.lit(RESOLVER), "id.resp_p": pl.lit(53)}
        lookups.with_columns(
            pl.col("ts") + shift, pl.concat_list("answers"), **ends, proto=pl.lit("udp"), rcode=0
        ).write_ndjson(folder / f"dns.{day}.log")
        moved = flows.with_columns(pl.col("start") + timedelta(seconds=shift))
        moved.drop("label", "family").write_parquet(folder / f"flows.{day}.parquet")
