"""Address normalization, so that equal addresses have equal text, and address ranges."""

from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache, partial
from ipaddress import IPv4Network, IPv6Address, IPv6Network
from itertools import islice
from typing import NamedTuple, Self

import polars as pl

from stoutflow.flows.encoding import DistinctText, map_distinct, map_text

_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}\.{_OCTET}\.{_OCTET}\.{_OCTET}"
_IPV4_PATTERN = f"^{_IPV4}$"
IPV4_LIST_PATTERN = f"^{_IPV4}(?:,{_IPV4})*$"


def normalize_addresses(texts: pl.Series) -> pl.Series:
    """Return dotted IPv4 or compressed lower-case IPv6, and null for invalid addresses.

    IPv4-mapped IPv6 becomes IPv4. Leading zeros are invalid, because some tools mean octal.
    """
    distinct = DistinctText(texts)
    return distinct.broadcast(normalize_distinct_addresses(distinct).cast(texts.dtype))


def normalize_distinct_addresses(distinct: DistinctText) -> pl.Series:
    def normalize(texts: pl.Series) -> pl.Series:
        texts = texts.str.strip_chars()
        ipv6 = [_normalize_ipv6(text) if ":" in text else None for text in texts]
        return pl.Series(ipv6, dtype=pl.String).fill_null(texts.str.extract(_IPV4_PATTERN, 0))

    return distinct.normalize_values(_IPV4_PATTERN, normalize)


def get_subnet(address: pl.Expr, wide: bool = False) -> pl.Expr:
    """Return a normalized address's /24 or /48, or if `wide` its /16 or /32."""
    return map_text(address, partial(_format_subnet, depth=2 if wide else 3), pl.String())


def _format_subnet(address: pl.Expr, depth: int) -> pl.Expr:
    octets = address.str.extract(rf"^((?:\d+\.){{{depth}}})") + ("0.0/16" if depth == 2 else "0/24")
    # "::" may stand for some of the leading groups, so it is expanded before truncation.
    expanded = pl.when(octets.is_null()).then(address).str.replace("::.*", ":0:0:0:")
    groups = expanded.str.extract(rf"^((?:[^:]*:){{{depth}}})").str.replace("(^|:)(0:|:)*$", "")
    return pl.coalesce(octets, groups + f"::/{16 * depth}")


@lru_cache(1 << 16)
def _normalize_ipv6(text: str) -> str | None:
    try:
        address = IPv6Address(text.strip("[]").partition("%")[0])
    except ValueError:
        return None
    return str(address.ipv4_mapped or address)


IPV4_MAPPED_OFFSET = 0xFFFF << 32  # the offset of IPv4-mapped addresses in the IPv6 space
_SCHEMA = {"is_v6": pl.Boolean, "first": pl.UInt128, "last": pl.UInt128}
_BATCH_ROWS = 100_000


class AddressRange(NamedTuple):
    """A network, by its first and last address."""

    is_v6: bool
    first: int
    last: int

    @classmethod
    def of(cls, network: IPv4Network | IPv6Network) -> Self:
        first = int(network.network_address) + (IPV4_MAPPED_OFFSET if network.version == 4 else 0)
        size = 1 << network.max_prefixlen - network.prefixlen
        return cls(network.version == 6, first, first + size - 1)

    def network(self) -> IPv4Network | IPv6Network:
        host_bits = (self.last - self.first).bit_length()
        if self.is_v6:
            return IPv6Network((self.first, 128 - host_bits))
        return IPv4Network((self.first - IPV4_MAPPED_OFFSET, 32 - host_bits))


class AddressRanges:
    """Distinct networks in input order. `table` has the fields of `AddressRange`."""

    def __init__(self, table: pl.DataFrame) -> None:
        self.table = table

    @classmethod
    def of(cls, ranges: Iterable[AddressRange]) -> Self:
        tables, iterator = [], iter(ranges)
        while batch := list(islice(iterator, _BATCH_ROWS)):
            tables.append(
                pl.DataFrame(dict(zip(_SCHEMA, zip(*batch, strict=True), strict=True)), _SCHEMA)
            )
        return cls(pl.concat([pl.DataFrame(schema=_SCHEMA), *tables]).unique(maintain_order=True))

    def __len__(self) -> int:
        return self.table.height

    def __iter__(self) -> Iterator[IPv4Network | IPv6Network]:
        return (AddressRange(*row).network() for row in self.table.iter_rows())

    def contains(self, addresses: pl.Series) -> pl.Series:
        """Return whether each normalized address is in any of the networks."""
        return map_distinct(addresses, self._contains_distinct)

    def _contains_distinct(self, distinct: pl.Series) -> pl.Series:
        is_v6 = distinct.str.contains(":", literal=True)
        numbers, is_contained = (
            convert_addresses_to_integers(distinct),
            pl.repeat(False, len(distinct), eager=True),
        )
        for version, firsts, max_lasts in self._sorted_bounds:
            # Of the ranges that start at or before an address, one must end at or after it.
            start_count = firsts.search_sorted(numbers, side="right").cast(pl.Int64)
            is_covered = max_lasts.gather((start_count - 1).clip(0)) >= numbers
            is_contained |= (is_v6 == version) & (start_count > 0) & is_covered
        return is_contained

    @cached_property
    def _sorted_bounds(self) -> list[tuple[bool, pl.Series, pl.Series]]:
        tables = self.table.sort("first").partition_by("is_v6")
        return [(part["is_v6"][0], part["first"], part["last"].cum_max()) for part in tables]


def convert_addresses_to_integers(addresses: pl.Series) -> pl.Series:
    addresses = addresses.str.splitn("%", 2).struct[0]  # without any zone
    is_v6 = addresses.str.contains(":", literal=True)
    octets = addresses.str.split_exact(".", 3).struct.unnest().cast(pl.UInt64, strict=False)
    numbers = octets.select(
        pl.sum_horizontal(pl.nth(index) * 256 ** (3 - index) for index in range(4))
        + IPV4_MAPPED_OFFSET
    ).to_series()
    ipv6_numbers = [int(IPv6Address(text)) for text in addresses.filter(is_v6)]
    return numbers.cast(pl.UInt128).scatter(
        is_v6.arg_true(), pl.Series(ipv6_numbers, dtype=pl.UInt128)
    )
