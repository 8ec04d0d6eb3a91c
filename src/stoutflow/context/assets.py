"""The asset file: local hosts' names and roles, and which addresses are one machine."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import polars as pl

from stoutflow.context.rules import one_of, read_rules
from stoutflow.flows.encoding import map_distinct
from stoutflow.flows.networks import is_private, parse_network
from stoutflow.flows.zones import ZONE_SEPARATOR, join_zone, split_zone

RESOLVER, MAIL, PROXY, NAT, POLLER, P2P = ROLES = (
    *("resolver", "mail server", "proxy", "NAT gateway", "poller", "peer-to-peer"),
)
_ROLES = {
    "resolver": RESOLVER,
    "mail": MAIL,
    "proxy": PROXY,
    "nat": NAT,
    "poller": POLLER,
    "p2p": P2P,
}


@dataclass(frozen=True)
class Asset:
    addresses: tuple[str, ...]  # findings stand under the first
    name: str | None = None
    roles: tuple[str, ...] = ()


class Assets:
    """An asset's private addresses stand for themselves in each zone."""

    def __init__(self, assets: Iterable[Asset] = ()) -> None:
        self.by_address = {asset.addresses[0]: asset for asset in assets}
        self.aliases = {ip: first for first, a in self.by_address.items() for ip in a.addresses[1:]}

    @cached_property
    def _private_addresses(self) -> frozenset[str]:
        addresses = pl.Series([*self.by_address, *self.aliases], dtype=pl.String)
        return frozenset(addresses.filter(is_private(addresses)))

    def get_asset(self, address: str) -> Asset:
        """Return the asset that starts with `address`, in that zone, or else an unnamed one."""
        bare_address, zone = split_zone(address)
        if not (asset := self.by_address.get(bare_address)):
            return Asset((address,))
        return replace(asset, addresses=tuple(self._qualify(ip, zone) for ip in asset.addresses))

    def _qualify(self, address: str, zone: str | None) -> str:
        return join_zone(address, zone) if zone and address in self._private_addresses else address

    def machine(self, column: str) -> pl.Expr:
        """A column of addresses, with each machine's further ones replaced by its first."""
        if not self.aliases:
            return pl.col(column)
        return pl.col(column).map_batches(
            self._replace_aliases, pl.dtype_of(column), is_elementwise=True
        )

    def _replace_aliases(self, addresses: pl.Series) -> pl.Series:
        def replace_distinct(texts: pl.Series) -> pl.Series:
            zones = texts.str.extract(f"{ZONE_SEPARATOR}(.*)").drop_nulls().unique()
            aliases = self.aliases | {
                join_zone(alias, zone): self._qualify(first, zone)
                for zone in zones
                for alias, first in self.aliases.items()
            }
            return texts.replace(aliases).cast(addresses.dtype)

        return map_distinct(addresses, replace_distinct)

    def merged(self, flows: pl.DataFrame) -> pl.DataFrame:
        """Flows between machines. Their addresses are kept as `logged_src` and `logged_dst`."""
        ends = map(self.machine, ("src_ip", "dst_ip"))
        logged = {"logged_src": "src_ip", "logged_dst": "dst_ip"}
        logged = {name: end for name, end in logged.items() if name not in flows}
        return flows.with_columns(*ends, **logged) if self.aliases else flows

    def with_roles(self, roles: pl.DataFrame) -> pl.DataFrame:
        """Add the declared roles to the recognised ones."""

        def declared(role: str) -> pl.Expr:
            hosts = [ip for ip, asset in self.by_address.items() if role in asset.roles]
            return (
                pl.col("src_ip")
                .str.replace("%.*", "")
                .is_in(pl.Series(hosts, dtype=pl.String).implode())
            )

        return roles.with_columns(pl.col(role) | declared(role) for role in _ROLES.values())


def read_assets(path: str | Path | None) -> Assets:
    assets: list[Asset] = []
    seen: dict[str, str] = {}
    for line in read_rules(Path(path), ("name", "role"), bare="address") if path else ():
        networks = line.values("address", parse_network)
        if not networks or any(network.num_addresses > 1 for network in networks):
            raise line.error("start the line with one machine's addresses: 10.0.0.5,fd00::5")
        addresses = tuple(dict.fromkeys(str(network.network_address) for network in networks))
        for ip in addresses:
            if seen.setdefault(ip, line.where) != line.where:
                raise line.error(f"{ip} is already at {seen[ip]}")
        roles = tuple(_ROLES[role] for role in line.values("role", one_of(_ROLES)))
        assets.append(Asset(addresses, line.fields.get("name"), roles))
    return Assets(assets)
