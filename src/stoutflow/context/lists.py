"""Public lists of popular sites, shared hosting and resolvers, read from disk."""

import json
import mmap
import re
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from ipaddress import ip_network
from pathlib import Path

import polars as pl

from stoutflow.errors import InputError
from stoutflow.files.text import check_json_size, read_text
from stoutflow.flows.networks import Network, is_in_networks

# Directories of the MISP project's warning lists.
POPULAR = ("cisco_top20k", "tranco10k")
KNOWN = "tranco"
DYNAMIC_DNS, ABUSED, OWN_ADDRESS = "dynamic-dns", "lots-project", "whats-my-ip"
RESOLVERS = ("public-dns-v4", "public-dns-v6")
# Address ranges in which only their owner runs servers, and ranges in which anyone can rent one.
VENDOR_RANGES = ("apple", "microsoft-office365-ip")
HOSTING_RANGES = ("amazon-aws", "microsoft-azure", "google-gcp", "akamai", "cloudflare", "fastly")
_LIST_NAMES = (
    *(*POPULAR, KNOWN, DYNAMIC_DNS, ABUSED, OWN_ADDRESS),
    *(*RESOLVERS, *VENDOR_RANGES, *HOSTING_RANGES),
)
# Fixed addresses at which a cloud platform serves its own virtual machines.
PLATFORM_ADDRESSES = [
    *("169.254.169.254", "168.63.129.16"),  # instance metadata; Azure's agent, DNS and DHCP
    *("169.254.169.253", "169.254.169.123", "169.254.170.2"),  # AWS DNS, time and ECS tasks
    *("fd00:ec2::254", "fd00:ec2::253", "fd00:ec2::123"),
    *("100.100.100.200", "100.100.2.136", "100.100.2.138"),  # Alibaba Cloud metadata and DNS
]
SUFFIXES = "public_suffix_list.dat"
_MAX_LIST_BYTES, _MAX_ENTRY_COUNT = (
    200_000_000,
    10_000_000,
)  # the largest list has a million, in 22 MB
_MAX_SUFFIX_LIST_BYTES = 4_000_000  # ten times the list's size
_MAX_BISECT_COUNT = 3000  # of values; for more, parsing the million entries is faster


@dataclass(frozen=True)
class PublicLists:
    """Each list comes from `folder` if that has it, and otherwise from an installed package."""

    folder: Path | None = None

    @classmethod
    def given(cls, folder: str | Path | None) -> PublicLists:
        lists = cls(Path(folder) if folder else None)
        if folder and not any(map(lists._find_override, (*_LIST_NAMES, SUFFIXES))):
            raise InputError(
                f"{folder} holds no list: give a copy of MISP's warning lists, with files such as"
                f" lists/{KNOWN}/list.json, or a folder with {SUFFIXES}"
            )
        return lists

    def entries(self, *names: str) -> pl.Series:
        return pl.concat(self._load_list(name)[0] for name in names)

    def select_listed(self, name: str, values: pl.Series) -> pl.Series:
        """Return those of the distinct `values` that are entries of the list `name`."""
        if values.is_empty():
            return values
        if len(values) <= _MAX_BISECT_COUNT and (file := self._open_sorted_list(name)):
            return values.filter([value in file for value in values])
        entries = self.entries(name)
        return entries.filter(entries.is_in(values.implode()))

    def contains_addresses(self, names: Iterable[str], addresses: pl.Series) -> pl.Series:
        """Whether each address is in any of the lists `names`, which may also hold networks."""
        is_listed = addresses.is_null()
        for name in names if len(addresses) else ():
            is_listed |= addresses.is_in(self.select_listed(name, addresses).implode())
            if not (file := self._open_sorted_list(name)) or file.has_networks():
                entries = self.entries(name)
                networks = tuple(entries.filter(entries.str.contains("/", literal=True)))
                is_listed |= is_in_networks(addresses, _parse_networks(networks))
        return is_listed

    def suffixes(self) -> pl.Series:
        """Return the rules of the Public Suffix List, in ASCII. Private ones end in " private"."""
        return self._load_list(SUFFIXES)[0]

    def dates(self) -> str:
        """Format the lists' publication dates."""
        names = {"popular sites": POPULAR[0], "known sites": KNOWN, "suffixes": SUFFIXES}
        return ", ".join(f"{title} of {self._get_date(name)}" for title, name in names.items())

    def _get_date(self, name: str) -> str:
        file = self._open_sorted_list(name)
        return _parse_date(file.version) if file else self._load_list(name)[1]

    def _open_sorted_list(self, name: str) -> _SortedListFile | None:
        """A user's list is always parsed in full, which validates it."""
        if name == SUFFIXES or self._find_override(name):
            return None
        path = _find_installed_list(name)
        return _map_sorted_list(path, path.stat().st_mtime_ns)

    def _find_override(self, name: str) -> Path | None:
        relative_paths = (
            [name] if name == SUFFIXES else [f"lists/{name}/list.json", f"{name}/list.json"]
        )
        paths = (
            [self.folder / relative_path for relative_path in relative_paths] if self.folder else []
        )
        return next(filter(Path.is_file, paths), None)

    def _load_list(self, name: str) -> tuple[pl.Series, str]:
        path = self._find_override(name) or _find_installed_list(name)
        return _read_list(path, path.stat().st_mtime_ns)


@dataclass(frozen=True)
class _SortedListFile:
    """A list in MISP's canonical layout, one sorted entry a line, searched without parsing it."""

    data: mmap.mmap
    offsets: range  # of the entries' lines
    version: str

    def __contains__(self, value: str) -> bool:
        entry = value.encode()
        index = bisect_left(self.offsets, entry, key=self.get_entry)
        return index < len(self.offsets) and self.get_entry(self.offsets[index]) == entry

    def get_entry(self, offset: int) -> bytes:
        """Return the entry on the line that contains `offset`."""
        start = self.data.rfind(b"\n", 0, offset) + 1
        return self.data[start : self.data.find(b"\n", offset)].strip(b' ",')

    def has_networks(self) -> bool:
        return self.data.find(b"/", self.offsets.start, self.offsets.stop) >= 0


@lru_cache(len(_LIST_NAMES))
def _map_sorted_list(path: Path, _mtime_ns: int) -> _SortedListFile | None:
    """Return None unless the layout is canonical and a sample of the entries is sorted."""
    with path.open("rb") as stream:
        data = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    header = re.search(rb'\n  "list": \[\n', data[:4096])
    footer = re.search(rb'"\n  \],\n.*\n  "version": (\d+)\n', data[-4096:], re.DOTALL)
    if not (header and footer):
        return None
    offsets = range(header.end(), max(len(data) - 4096, 0) + footer.start())
    file = _SortedListFile(data, offsets, footer[1].decode())
    sample = [file.get_entry(offset) for offset in offsets[:: len(offsets) // 200 + 1]]
    return file if sample == sorted(sample) else None


def _find_installed_list(name: str) -> Path:
    # Importing the package would parse every list that it has.
    spec = find_spec("publicsuffixlist" if name == SUFFIXES else "pymispwarninglists")
    assert spec and spec.origin
    relative_path = name if name == SUFFIXES else f"data/misp-warninglists/lists/{name}/list.json"
    return Path(spec.origin).parent / relative_path


@lru_cache(2 * len(_LIST_NAMES))
def _read_list(path: Path, _mtime_ns: int) -> tuple[pl.Series, str]:
    """Return a list's entries and its date."""
    if path.name == SUFFIXES:
        text = read_text(path, _MAX_SUFFIX_LIST_BYTES, "list of suffixes")
        return _parse_suffix_rules(path, text), _parse_date(text.partition("VERSION:")[2][:12])
    text = read_text(path, _MAX_LIST_BYTES, "public list")
    check_json_size(text, path, most_values=_MAX_ENTRY_COUNT, most_parts=_MAX_ENTRY_COUNT)
    try:
        document = json.loads(text)
        entries = pl.Series(document["list"], dtype=pl.String).drop_nulls()
        return entries, _parse_date(str(document.get("version")))
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f'{path}: not a warning list, which is JSON with a "list"') from error


def _parse_suffix_rules(path: Path, text: str) -> pl.Series:
    public, _, private = text.partition("===BEGIN PRIVATE DOMAINS===")
    rules = [
        (rule if rule.isascii() else _encode_punycode(rule)) + marker
        for section, marker in ((public, ""), (private, " private"))
        for rule in re.findall(r"^[^\s/]{1,253}", section, re.MULTILINE)
    ]
    if "com" not in rules:
        raise InputError(f"{path}: not the Public Suffix List")
    return pl.Series(rules)


def _encode_punycode(name: str) -> str:
    """The list's names are normalized already, which is the slow step of the `idna` codec."""
    labels = name.split(".")
    return ".".join(
        label if label.isascii() else f"xn--{label.encode('punycode').decode()}" for label in labels
    )


def _parse_date(version: str) -> str:
    match = re.search(r"(20\d\d)-?(\d\d)-?(\d\d)", version)
    return "-".join(match.groups()) if match else "an unknown date"


@lru_cache(len(_LIST_NAMES))
def _parse_networks(texts: tuple[str, ...]) -> list[Network]:
    try:
        return [ip_network(text, strict=False) for text in texts]
    except ValueError as error:
        raise InputError(f"a public list of networks is damaged: {error}") from None
