"""Zones: networks that each have their own private addresses.

With several zones, a private address is qualified as `10.0.0.5%branch` from the join until the
report, so that every grouping keeps the zones apart.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath

import polars as pl

from stoutflow.errors import InputError
from stoutflow.files.inputs import expand_inputs
from stoutflow.flows.encoding import TEXT, map_text
from stoutflow.flows.networks import is_private

ZONE_SEPARATOR = "%"
SENSOR_SEPARATOR = "\x1f"  # between the log's path and the sensor name that the log gives
_ZONE_NAME = r"\w(?:[\w.-]{0,62}\w)?"  # punctuation after it belongs to the sentence
_ZONE_IN_TEXT = re.compile(
    rf"\b((?:\d{{1,3}}\.){{3}}\d{{1,3}}|f[c-e][\da-f]{{2}}:[\da-f:]{{1,34}})%({_ZONE_NAME})"
)
_MIN_OVERLAP_SECONDS = 60.0  # a shorter overlap may be a lease that changed hands
_MIN_CONFLICT_COUNT = 2  # addresses; one may be a duplicate assignment or a failover


def split_zone(address: str) -> tuple[str, str | None]:
    bare_address, _, zone = address.partition(ZONE_SEPARATOR)
    return bare_address, zone or None


def join_zone(address: str, zone: str | None) -> str:
    return f"{address}{ZONE_SEPARATOR}{zone}" if zone else address


def strip_zone(address: str) -> str:
    return address.partition(ZONE_SEPARATOR)[0]


def strip_zones(addresses: Iterable[str]) -> tuple[str, ...]:
    return tuple(map(strip_zone, addresses))


def format_zones(text: str) -> str:
    """Rewrite each qualified address in `text` for display, as `10.0.0.5 (branch)`."""
    return _ZONE_IN_TEXT.sub(r"\1 (\2)", text) if ZONE_SEPARATOR in text else text


def parse_zone_name(text: str) -> str:
    if not re.fullmatch(_ZONE_NAME, text):
        raise ValueError("is not a zone name: use up to 64 letters and digits, with . - _ inside")
    return text


def check_zone_paths(
    zones: Iterable[tuple[str, str | Path]], inputs: Sequence[str | Path], *, follow: bool = False
) -> list[tuple[str, Path]]:
    """Validate (name, path) pairs. With `follow`, a path may have no logs yet."""
    name_by_path: dict[Path, str] = {}
    if not (pairs := [(name, Path(path)) for name, path in zones]):
        return pairs
    files = _list_input_paths(inputs, follow)
    for name, path in pairs:
        try:
            parse_zone_name(name)
        except ValueError as error:
            raise InputError(f"{name[:70]!r} {error}") from None
        if (other := name_by_path.setdefault(path.resolve(), name)) != name:
            raise InputError(f"{path} is given for two zones, {other} and {name}")
        is_followed = follow and path.exists() and any(_is_under(path, root) for root in files)
        if not (is_followed or any(_is_under(file, path) for file in files)):
            raise InputError(f"zone {name}: no input is under {path}")
    return pairs


def _list_input_paths(inputs: Sequence[str | Path], follow: bool) -> list[Path]:
    paths = [Path(name) for name in inputs if follow and name != "-"]
    for name in inputs:
        with suppress(*[InputError] * follow):
            paths += (item.path for item in expand_inputs([name]) if item.path)
    return paths


def _is_under(path: Path, root: Path) -> bool:
    return any(form(path).is_relative_to(form(root)) for form in (Path.absolute, Path.resolve))


def get_zone(address: pl.Expr) -> pl.Expr:
    return map_text(address, lambda text: text.str.extract(f"{ZONE_SEPARATOR}(.*)"), TEXT)


def qualify_addresses(rows: pl.DataFrame, zone: pl.Expr, *columns: str) -> pl.DataFrame:
    """Append each row's `zone` to the private addresses in `columns`."""
    for column in columns:
        address, dtype = pl.col(column), rows.schema[column]
        suffix = pl.when(is_private(rows[column])).then(ZONE_SEPARATOR + zone.cast(pl.String))
        qualified = pl.coalesce(address.cast(pl.String) + suffix, address.cast(pl.String))
        rows = rows.with_columns(qualified.cast(dtype).alias(column))
    return rows


def unqualify_endpoints(flows: pl.DataFrame) -> pl.DataFrame:
    """Remove the zones from `src_ip` and `dst_ip`, which are String columns."""
    return flows.with_columns(
        flows[column].str.replace(f"{ZONE_SEPARATOR}.*", "")
        for column in ("src_ip", "dst_ip")
        if flows[column].str.contains(ZONE_SEPARATOR, literal=True).any()
    )


@dataclass(frozen=True)
class ZoneMap:
    """The zones of an input. A row's `zone` from --zone overrides the zone of its `sensor`."""

    names: frozenset[str | None] = frozenset()  # None stands for inputs that are in no zone
    zone_by_sensor: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def infer(cls, names: Iterable[str | None], mac_observations: pl.DataFrame) -> ZoneMap:
        """Add to `names` a zone for each group of sensors whose MAC addresses conflict."""
        zone_by_sensor = _infer_sensor_zones(mac_observations.filter(pl.col("zone").is_null()))
        return cls(frozenset({*names, *zone_by_sensor.values()}), zone_by_sensor)

    @property
    def only_zone(self) -> str | None:
        return next(iter(self.names)) if len(self.names) == 1 else None

    def list_qualified(self, address: str) -> tuple[str, ...]:
        """Return a bare private `address` in each named zone, if addresses are qualified."""
        if len(self.names) < 2 or split_zone(address)[1] or not is_private(pl.Series([address]))[0]:
            return ()
        return tuple(join_zone(address, name) for name in sorted(filter(None, self.names)))

    def qualify(self, rows: pl.DataFrame, *columns: str) -> pl.DataFrame:
        if len(self.names) < 2 or rows.is_empty():
            return rows
        sensor_zone = map_text(pl.col("sensor"), self._get_sensor_zone, TEXT)
        return qualify_addresses(rows, pl.col("zone").cast(TEXT).fill_null(sensor_zone), *columns)

    def _get_sensor_zone(self, sensor: pl.Expr) -> pl.Expr:
        """A log that omits the sensor's name takes the zone of the named logs beside it."""
        zones_by_path: dict[str, set[str]] = {}
        for name, zone in self.zone_by_sensor.items():
            zones_by_path.setdefault(name.partition(SENSOR_SEPARATOR)[0], set()).add(zone)
        mapping = {path: min(zones) for path, zones in zones_by_path.items() if len(zones) == 1}
        mapping |= self.zone_by_sensor
        return sensor.replace_strict(mapping, default=None, return_dtype=pl.String)


def _infer_sensor_zones(observations: pl.DataFrame) -> dict[str, str]:
    """Separate the sensors that see one address with different MAC addresses at the same time."""
    clients = observations.filter(seen_as="client").drop_nulls("sensor")
    if clients["sensor"].n_unique() < 2:
        return {}
    clients = clients.with_columns(hour=pl.col("first") // 3600)
    clients = clients.filter(is_private(clients["address"]), ~pl.col("address").str.contains(":"))
    # A sensor behind a router sees that router's MAC address for every host.
    is_router = (pl.n_unique("address").over("sensor", "mac", "hour") > 1).alias("is_router")
    clients = clients.with_columns(is_router).filter(
        ~pl.col("is_router").any().over("sensor", "mac")
    )
    overlap = pl.min_horizontal("last", "last_right") - pl.max_horizontal("first", "first_right")
    is_same_mac = pl.col("mac") == pl.col("mac_right")
    pairs = (
        clients.join(clients, on=["address", "hour"])
        .filter(pl.col("sensor") < pl.col("sensor_right"), overlap >= _MIN_OVERLAP_SECONDS)
        .group_by("sensor", "sensor_right")
        .agg(
            matches=pl.col("address").filter(is_same_mac).n_unique(),
            conflicts=pl.col("address").filter(~is_same_mac).n_unique(),
        )
    )
    groups: dict[str, set[str]] = {}
    conflicting: set[str] = set()
    for sensor, other, match_count, conflict_count in pairs.iter_rows():
        if match_count >= conflict_count:
            merged = groups.get(sensor, {sensor}) | groups.get(other, {other})
            groups |= dict.fromkeys(merged, merged)
        elif conflict_count >= _MIN_CONFLICT_COUNT:
            conflicting |= {sensor, other}
    leaders = sorted({min(groups.get(sensor, {sensor})) for sensor in conflicting})
    names = dict(zip(leaders, _name_zones(leaders), strict=True))
    return {sensor: names[leader] for leader in leaders for sensor in groups.get(leader, {leader})}


def _name_zones(sensors: list[str]) -> list[str]:
    """Name each by the sensor name in its log, or else by the part of its path that is unique."""
    parts = [PurePath(sensor.replace(SENSOR_SEPARATOR, "/")).parts for sensor in sensors]
    names = []
    for index, own_parts in enumerate(parts):
        shared = {part for other in parts if other is not own_parts for part in other}
        unique = [part for part in own_parts if part not in shared] or [f"zone-{index + 1}"]
        name = re.sub(r"[^\w.-]+", "-", unique[-1])[:60].strip("-._") or "zone"
        names.append(f"{name}-{index + 1}" if name in names else name)
    return names
