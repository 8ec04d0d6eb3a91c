"""Synthetic command channels, as flows to set among a network's own. Nothing is ever sent.

An implant copies its flows from the network's real ones, so that a detector cannot tell them by
the exporter's habits or by ours. Only their times, repetition and servers are made up.
"""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stoutflow.evade.timing import fresh_addresses
from stoutflow.features.flow.sites import OBSCURITY, UNLISTED, UNVOUCHED, VOUCHED
from stoutflow.flows.direction import IS_LOOKUP
from stoutflow.flows.networks import LocalNetworks
from stoutflow.flows.schema import TIME

Floats = NDArray[np.float64]

BENIGN_TRANSPORT = pl.col("proto").is_in(["tcp", "udp"]) & (pl.col("label") == "benign")
_PERIODS = (4.0, 1500.0)  # seconds
_MOST_SERVERS, _MOST_REQUESTS = 5, 4
_SWEEP = (30, 400)  # servers
_LARGE = 20_000  # bytes; a check-in is seldom larger
_SHORTEST_LIFE = 1200.0  # seconds
_MOST_CHECK_INS = 1200
_IMPLANT_HOSTS, _CONTROL_HOSTS = 1_000_000, 2_000_000  # fresh addresses that no server takes
_CHANCES = {
    "sweep": 0.04,
    "memoryless": 0.1,
    "jittered": 0.3,
    "several requests": 0.25,
    "short life": 0.35,
    "odd port": 0.3,
    "dead": 0.2,
    "flaky": 0.25,
    "sizes vary": 0.25,
    "near": 0.07,
    "wide": 0.25,
}
_NAMED = {UNLISTED: 0.6, UNVOUCHED: 0.35, VOUCHED: 0.05}  # the last hide behind a popular site
SIMULATED = (
    f"check-ins every {_PERIODS[0]:.0f} to {_PERIODS[1]:,.0f} s, on a timer, jittered or at random,"
    f" to 1 to {_MOST_SERVERS} servers that are live, flaky or dead, on usual and odd ports;"
    " and sweeps of one port"
)


def outbound_of(flows: pl.DataFrame, local: LocalNetworks) -> pl.DataFrame:
    """The benign TCP and UDP flows that leave the local networks."""
    benign = flows.filter(BENIGN_TRANSPORT)
    return benign.filter(local.holds(benign["src_ip"]) & ~local.holds(benign["dst_ip"]))


def implants(
    outbound: pl.DataFrame, count: int, window: float, rng: np.random.Generator
) -> pl.DataFrame:
    """The flows of `count` infections, numbered by `implant`, each from a host of its own.

    `outbound` are harmless flows to copy from. Each implant lives for at most `window` seconds.
    """
    donors = _Donors(outbound)
    seconds = outbound["start"].dt.epoch("us").to_numpy() / 1e6
    minutes = np.unique(seconds // 60) * 60  # when the sensor was on
    plans = [_plan(donors, minutes, window, rng) for _ in range(count)]
    plan = pl.DataFrame({name: np.concatenate([p[name] for p in plans]) for name in plans[0]})
    number = pl.Series(np.repeat(np.arange(count), [len(p["time"]) for p in plans]))
    flows, grown = donors.flows[plan["donor"]], plan["growth"]
    channel = (number * _SWEEP[1] + plan["server"]).rank("dense") - 1
    servers = _addresses(donors.flows["dst_ip"], channel.n_unique(), rng)
    if OBSCURITY in flows:
        levels = rng.choice(list(_NAMED), count, p=list(_NAMED.values()))
        flows = flows.with_columns(pl.Series(OBSCURITY, levels, pl.UInt8).gather(number))
    return flows.with_columns(
        (pl.col("src_bytes", "dst_bytes") * grown).round().cast(pl.Int64),
        duration=pl.col("duration") * plan["stretch"],
        start=(plan["time"] * 1e6).cast(pl.Int64).cast(TIME),
        src_ip=fresh_addresses(_IMPLANT_HOSTS + number.to_numpy()),
        src_port=(32768 + pl.int_range(pl.len()) % 28000).cast(pl.UInt16),
        dst_ip=servers.gather(channel),
        dst_port=plan["port"].cast(pl.UInt16),
        implant=number,
    )


def controls(outbound: pl.DataFrame, rng: np.random.Generator) -> pl.DataFrame:
    """Harmless channels with hosts and servers like the implants', so that those say nothing."""
    channel = outbound.select(pl.struct("src_ip", "dst_ip").rank("dense") - 1).to_series()
    servers = _addresses(outbound["dst_ip"].unique().sort(), channel.n_unique(), rng)
    host = outbound["src_ip"].rank("dense").to_numpy().astype(np.int64)
    return outbound.with_columns(
        src_ip=fresh_addresses(_CONTROL_HOSTS + host), dst_ip=servers.gather(channel)
    )


class _Donors:
    """Real flows to copy: one a channel, and small ones if there are any."""

    def __init__(self, outbound: pl.DataFrame) -> None:
        flows = outbound.unique(["src_ip", "dst_ip"], keep="first", maintain_order=True)
        small = flows.filter(pl.col("src_bytes") + pl.col("dst_bytes") < _LARGE, ~IS_LOOKUP)
        self.flows = flows = small if small.height else flows
        self.ports = flows["dst_port"].fill_null(0).to_numpy()
        over_udp = (flows["proto"] == "udp").to_numpy()
        answered = (flows["dst_bytes"].fill_null(0) > 0).to_numpy()
        self._rows = {
            (udp, live): np.flatnonzero((over_udp == udp) & (answered == live))
            for udp in (False, True)
            for live in (False, True)
        }

    def draw(self, udp: bool, live: bool, size: int, rng: np.random.Generator) -> NDArray[np.intp]:
        """Of the kind asked for, or of the nearest kind that the network has."""
        kinds = ((udp, live), (udp, not live), (not udp, live), (not udp, not live))
        return rng.choice(next(self._rows[k] for k in kinds if len(self._rows[k])), size)


def _plan(
    donors: _Donors, minutes: Floats, window: float, rng: np.random.Generator
) -> dict[str, NDArray[np.generic]]:
    """One infection: each flow's time, server, port, donor, and factors for the donor's size."""
    has = {trait: rng.random() < chance for trait, chance in _CHANCES.items()}
    period, udp = _spread(*_PERIODS, rng), rng.random() < 0.1
    middle = rng.choice(minutes)
    begin = minutes[np.searchsorted(minutes, middle - window / 2)]
    life = minutes[np.searchsorted(minutes, begin + window) - 1] + 60 - begin
    if has["short life"] and life > _SHORTEST_LIFE:
        shorter = rng.uniform(_SHORTEST_LIFE, life)
        begin, life = begin + rng.choice([0, life - shorter]), shorter
    servers = min(int(rng.geometric(0.6)), _MOST_SERVERS)
    requests = int(rng.integers(2, _MOST_REQUESTS + 1)) if has["several requests"] else 1
    if has["sweep"]:
        server = np.arange(int(_spread(*_SWEEP, rng)))
        time, request = rng.uniform(0, min(life, len(server) * period), len(server)), 0 * server
    else:
        count = int(np.clip(life / period + 1, 2, _MOST_CHECK_INS // servers))
        jitter = rng.uniform(0.1, 1) if has["jittered"] else _spread(0.005, 0.15, rng)
        shape = servers, count, 1
        sleeps = (
            rng.exponential(1, shape)
            if has["memoryless"]
            else 1 + jitter * rng.uniform(-1, 1, shape)
        )
        sleeps[:, 0] = rng.uniform(0, min(1, life / period), (servers, 1))
        times = period * sleeps.cumsum(axis=1) + np.arange(requests) * _spread(0.2, 10, rng)
        server, _, request = (index[times <= life] for index in np.indices(times.shape))
        time = times[times <= life]
    live, dead = (donors.draw(udp, answered, requests, rng) for answered in (True, False))
    failing = np.where(rng.random(server.max() + 1) < _CHANCES["dead"], 1.0, 0.0)
    if has["flaky"] or has["sweep"]:
        failing[:] = rng.uniform(0.5 if has["sweep"] else 0.1, 1)
    fails = rng.random(len(time)) < failing[server]
    noise = rng.uniform(0.05, 1) if has["sizes vary"] else rng.choice([0, 0.01])
    port = rng.integers(20, 10_000) if has["odd port"] or has["sweep"] else donors.ports[live[0]]
    return {
        "time": begin + time,
        "server": server,
        "port": np.full(len(time), port, np.int64),
        "donor": np.where(fails, dead[0], live[request]),
        "growth": np.where(fails, 1, 1 + noise * rng.exponential(1, len(time))),
        "stretch": np.where(fails, 1, rng.lognormal(0, 0.2, len(time))),
    }


def _addresses(real: pl.Series, count: int, rng: np.random.Generator) -> pl.Series:
    """Fresh addresses. Some lie beside servers in use, as rented ones do."""
    beside, luck = pl.lit(real.gather(rng.integers(len(real), size=count))), rng.random(count)
    last = pl.lit(rng.integers(1, 255, count)).cast(pl.String)
    near = beside.str.extract(r"^((?:\d+\.){3})") + last
    wide = beside.str.extract(r"^((?:\d+\.){2})") + last + ".1"
    share = _CHANCES["near"]
    placed = pl.when(luck < share).then(near).when(luck < share + _CHANCES["wide"]).then(wide)
    return pl.select(pl.coalesce(placed, fresh_addresses(np.arange(count)))).to_series()


def _spread(low: float, high: float, rng: np.random.Generator) -> float:
    """Even over orders of magnitude."""
    return float(low * (high / low) ** rng.random())
