"""Indicator lists as they are published, less the entries that would condemn ordinary traffic."""

import io
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_network, summarize_address_range
from itertools import takewhile
from pathlib import Path
from socket import inet_aton
from typing import NamedTuple

import polars as pl

from stoutflow.context.feeds import MOST_ENTRIES, Entry, entries_of
from stoutflow.context.lists import PublicLists
from stoutflow.context.sites import Sites
from stoutflow.errors import InputError
from stoutflow.files.archives import MAX_MEMBERS
from stoutflow.files.inputs import Input
from stoutflow.files.streams import open_stream
from stoutflow.files.text import decode_file
from stoutflow.flows.addresses import IPV4_MAPPED_OFFSET, AddressRange, AddressRanges
from stoutflow.flows.networks import PRIVATE, unmap_ipv4
from stoutflow.formatting import format_count

_LARGEST_FILE = 64_000_000
# A cell that is one indicator and nothing else: [scheme://]host[:port][/path or /prefix length]
_INDICATOR = re.compile(
    r"(?:(?P<scheme>[a-z]+)://(?:[^/@]*@)?)?(?:\*?\.)?"
    r"(?:\[(?P<bracketed>[0-9a-f:.]+)\]|(?P<v6>[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*)|(?P<host>[\w.-]+))"
    r"(?::\d+)?(?P<rest>[/?]\S*)?"
)
_OCTET = r"(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = re.compile(rf"(?:{_OCTET}\.){{3}}{_OCTET}")
_RANGE = re.compile(r"([\d.]{7,15}) ?[-\u2013] ?([\d.]{7,15})(?!\S)")
_NAME = re.compile(r"(?:[a-z0-9_-]+\.)+(?:[a-z]{2,}|xn--[a-z0-9-]+)")
# JA3, a certificate's SHA-1 or SHA-256 with or without colons, or JA4
_FINGERPRINT = re.compile(
    r"[0-9a-f]{32}|[0-9a-f]{40}|[0-9a-f]{64}|(?:[0-9a-f]{2}:){19}(?:(?:[0-9a-f]{2}:){12})?[0-9a-f]{2}"
    r"|[tqd][0-9a-z]{9}_[0-9a-f]{12}_[0-9a-f]{12}"
)
_MIN_FINGERPRINT_LENGTH = 32
_NAT64_NETWORKS = (IPv6Network("64:ff9b::/96"), IPv6Network("64:ff9b:1::/48"))
_SINKHOLES = ("0.0.0.0", "127.0.0.1")  # as in a hosts file: "0.0.0.0 bad.example"
# Lists for firewalls hold the ranges that are never routed, which inside a network are its own.
_PRIVATE = (*PRIVATE, "198.18.0.0/15")
_NO_HOSTS = ("0.0.0.0/8", "127.0.0.0/8", "224.0.0.0/3", "::/127", "ff00::/8")
_EXAMPLES = ("192.0.2.0/24", "198.51.100.0/24", "203.0.113.0/24")
_EVERYTHING: dict[AddressRange | str, str] = {
    AddressRange.of(ip_network(n)): n for n in ("0.0.0.0/0", "::/0")
}
_LONGEST_NAME = 253
_RESERVED = "for private or reserved ranges"
_ON_SHARED_SITE = "for URLs or mentions of popular or shared sites"


class _Found(NamedTuple):
    item: AddressRange | str
    in_url: bool = False


@dataclass(frozen=True)
class Indicators:
    networks: AddressRanges
    domains: frozenset[str]  # each stands for itself and all names below it
    unread: tuple[int, ...]  # lines that hold none
    passed_over: Mapping[str, int] = field(default_factory=dict)  # entries, by reason
    fingerprints: frozenset[str] = frozenset()  # certificate hashes, JA3 and JA4

    def notes(self, names_seen: bool) -> list[str]:
        notes = [f"Looked for {len(self.networks):,} addresses and {len(self.domains):,} names."]
        if self.fingerprints:
            notes.append(
                f"Looked for {format_count(len(self.fingerprints), 'hash', 'hashes')} among"
                " certificates and TLS clients. Hashes of files are not matched."
            )
        notes += (
            f"Passed over {format_count(count, 'entry', 'entries')} of the indicator file {reason}."
            for reason, count in self.passed_over.items()
        )
        if self.unread:
            notes.append(
                f"{len(self.unread):,} lines of the indicator file hold no address or name"
                f" (first: line {self.unread[0]})."
            )
        if self.domains and not names_seen:
            notes.append(
                "The input holds no server names, so the listed names could not be matched."
            )
        return notes


def read_indicators(path: Path, lists: PublicLists | None = None) -> Indicators:
    domains, unread, passed_over = set[str](), dict[int, None](), Counter[str]()
    doubtful = Counter[str]()  # names that count unless the site is everyone's
    fingerprints = set[str]()

    def ranges() -> Iterator[AddressRange]:
        """They go straight to a table. All else is noted on the way."""
        count = 0
        for entry in _entries(path):
            found = [] if entry.excluded else list(_in_entry(entry))
            hashes = [] if entry.excluded else _find_fingerprints(entry)
            fingerprints.update(hashes)
            if (count := count + max(len(found) + len(hashes), 1)) > MOST_ENTRIES:
                raise InputError(
                    f"{path}: it holds more entries than the limit of {MOST_ENTRIES:,}"
                )
            if entry.excluded:
                passed_over[entry.excluded] += 1
            elif not (found or hashes):
                unread[entry.line] = None
            for item, is_doubtful in found:
                if item in _EVERYTHING:
                    raise InputError(
                        f"{path}:{entry.line}: {_EVERYTHING[item]} would match every address"
                    )
                if isinstance(item, AddressRange):
                    yield item
                elif is_doubtful:
                    doubtful[item] += 1
                else:
                    domains.add(item)

    networks = AddressRanges.of(ranges())
    shared = _shared_sites(list(doubtful), lists or PublicLists())
    domains |= doubtful.keys() - shared
    passed_over[_ON_SHARED_SITE] = sum(doubtful[name] for name in shared)
    kept = _without_reserved(networks)
    passed_over[_RESERVED] = len(networks) - len(kept)
    if not (kept or domains or fingerprints or passed_over.total()):
        raise InputError(f"{path}: no address, network or name in it")
    return Indicators(
        kept, frozenset(domains), tuple(unread), dict(+passed_over), frozenset(fingerprints)
    )


def get_embedded_ipv4(address: IPv6Address) -> IPv4Address | None:
    """Return the IPv4 address in a 6to4 address, or in a NAT64 one with a standard /96 prefix."""
    is_nat64 = any(address in network for network in _NAT64_NETWORKS)
    return IPv4Address(address.packed[-4:]) if is_nat64 else address.sixtofour


def _find_fingerprints(entry: Entry) -> list[str]:
    words = (cell.partition(" ")[0] for cell in entry.cells if len(cell) >= _MIN_FINGERPRINT_LENGTH)
    return [word.replace(":", "") for word in words if _FINGERPRINT.fullmatch(word)]


def _entries(path: Path) -> Iterator[Entry]:
    texts = _texts(path)
    try:
        yield from entries_of(texts)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _texts(path: Path) -> list[str]:
    """The file, decompressed; or each file of a zip archive."""
    with open_stream(Input(path)) as stream:
        files = [stream.read(_LARGEST_FILE + 1)]
    if stream.broken:
        raise InputError(f"{path}: {stream.broken}")
    if files[0].startswith(b"PK\x03\x04"):
        try:
            with zipfile.ZipFile(io.BytesIO(files[0])) as archive:
                members = [m for m in archive.infolist() if not m.filename.startswith("__MACOSX")]
                if "[Content_Types].xml" in archive.namelist():
                    raise InputError(f"{path}: this is a workbook; save it as CSV")
                if len(members) > MAX_MEMBERS:
                    raise InputError(f"{path} holds more files than the limit of {MAX_MEMBERS:,}")
                if sum(member.file_size for member in members) > _LARGEST_FILE:
                    raise InputError(f"{path} holds over {_LARGEST_FILE:,} bytes, too large a list")
                files = [_unpacked(archive, member) for member in members]
        except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
            raise InputError(f"{path}: cannot unpack it: {error}") from None
    return [decode_file(data, path, _LARGEST_FILE, "list of indicators") for data in files]


def _unpacked(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    """No more than the index promised. The library bounds only these two methods."""
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise zipfile.BadZipFile(f"{member.filename} is neither stored nor deflated")
    with archive.open(member) as file:
        return file.read(member.file_size + 1)


def _in_entry(entry: Entry) -> Iterator[tuple[AddressRange | str, bool]]:
    """Each indicator, and whether it may be no more than a page or a mention of its site."""
    if len(entry.cells) == 1 and _IPV4.fullmatch(entry.cells[0]):  # the longest lists are of these
        number = IPV4_MAPPED_OFFSET + int.from_bytes(inet_aton(entry.cells[0]))
        if entry.cells[0] not in _SINKHOLES:
            yield AddressRange(False, number, number), False
        return
    cells = [_in_cell(cell) for cell in entry.cells if cell]
    for place, cell in enumerate(filter(None, cells)):
        # Among other text and with no header to go by, a later link is where the row came from.
        aside = place > 0 and not entry.declared and not all(cells)
        yield from ((item, in_url or aside) for item, in_url in cell if not (aside and in_url))


def _in_cell(cell: str) -> list[_Found]:
    """A range of addresses, words that are all indicators, or one with a note after it."""
    if ends := _RANGE.match(cell):
        try:
            networks = summarize_address_range(*map(IPv4Address, ends.groups()))
            return [_Found(AddressRange.of(network)) for network in networks]
        except ValueError:
            return []
    words = [word for word in cell.split() if word not in _SINKHOLES and word not in "-*"]
    found = list(takewhile(bool, map(_indicator, words)))
    return list(filter(None, found if len(found) == len(words) else found[:1]))


def _indicator(word: str) -> _Found | None:
    match = _INDICATOR.fullmatch(word)
    if not match:
        return None
    host, rest = match["bracketed"] or match["v6"] or match["host"].rstrip("."), match["rest"] or ""
    length = rest if rest[1:].isdigit() and not match["scheme"] else ""
    if len(host) > _LONGEST_NAME:  # and encoding it would take time by the square of its length
        return None
    if ":" in host or host[-1:].isdigit():
        with suppress(ValueError):
            return _Found(_range(host + length), bool(match["scheme"]))
    try:
        name = host.encode("idna").decode()
    except UnicodeError:
        return None
    return _Found(name, bool(match["scheme"] or rest)) if _NAME.fullmatch(name) else None


def _without_reserved(networks: AddressRanges) -> AddressRanges:
    """One private address is kept: someone has named a machine of their own."""
    table, is_v6, first, last = networks.table, *map(pl.col, AddressRange._fields)

    def overlaps(texts: Iterable[str]) -> pl.Expr:
        return pl.any_horizontal(
            (is_v6 == other.is_v6)
            & (first <= pl.lit(other.last, pl.UInt128))
            & (last >= pl.lit(other.first, pl.UInt128))
            for other in map(_range, texts)
        )

    examples = AddressRanges.of(map(_range, _EXAMPLES)).table
    # A list that has all the ranges for documentation has them as ranges that are never routed.
    if table.join(examples, on=AddressRange._fields, how="semi").height == len(_EXAMPLES):
        table = table.join(examples, on=AddressRange._fields, how="anti", maintain_order="left")
    return AddressRanges(table.filter(~overlaps(_NO_HOSTS), (first == last) | ~overlaps(_PRIVATE)))


def _range(text: str) -> AddressRange:
    network = unmap_ipv4(ip_network(text, strict=False))
    if (
        isinstance(network, IPv6Network)
        and network.prefixlen == network.max_prefixlen
        and network.subnet_of(_NAT64_NETWORKS[0])
    ):
        network = ip_network(network.network_address.packed[-4:])
    return AddressRange.of(network)


def _shared_sites(names: list[str], lists: PublicLists) -> set[str]:
    """Those that many people use or publish on. One tenant's own name is not among them."""
    if not names:
        return set()
    sites = Sites.from_lists(lists)
    rows = sites.attach(pl.DataFrame({"name": names}))
    is_platform = pl.col("name").is_in(sites.rules["tail"].implode())
    return set(
        rows.filter(pl.col("popular") | (pl.col("hosting") == "service") | is_platform)["name"]
    )
