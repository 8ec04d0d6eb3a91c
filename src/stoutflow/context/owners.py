"""Who owns an address, from an ASN file in MaxMind DB format. Nothing is asked over the network."""

import stat
from collections.abc import Callable
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

lazy import maxminddb

from stoutflow.errors import InputError
from stoutflow.flows.zones import strip_zone

type GetOwner = Callable[[str], str | None]

# As MaxMind and DB-IP name the fields, and as IPinfo does.
_NUMBER = ("autonomous_system_number", "asn")
_HOLDER = ("autonomous_system_organization", "as_name", "name")
_LARGEST_FILE = 256_000_000  # it is read into memory
_RECORDS_SAMPLED = 1000  # files that also give countries have networks without an owner
# What the reader raises on bytes that are not what the file's own index promised.
_DAMAGE = (RuntimeError, ValueError, TypeError, LookupError, ArithmeticError, AttributeError)


def read_owners(name: str | Path | None) -> GetOwner:
    """Return a function from an address to its owner, such as "AS64500 Example Org"."""
    if not name:
        return lambda ip: None
    path = Path(name)
    try:
        if not stat.S_ISREG((status := path.stat()).st_mode):
            raise InputError(f"{path}: not a file; give one like GeoLite2-ASN.mmdb")
        if status.st_size > _LARGEST_FILE:
            raise InputError(f"{path} is over {_LARGEST_FILE:,} bytes, too large for an ASN file")
        # The reader in Python: a damaged file cannot crash it, and few addresses are looked up.
        reader = maxminddb.open_database(path, maxminddb.MODE_MEMORY)
        has_owners = any(_owner(record) for _, record in islice(reader, _RECORDS_SAMPLED))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except _DAMAGE as error:
        raise InputError(
            f"{path}: not a sound MaxMind DB file; give an unpacked one, like GeoLite2-ASN.mmdb"
        ) from error
    about = reader.metadata()
    if not has_owners:
        raise InputError(f"{path}: a {about.database_type!r} database, which has no AS numbers")

    @cache
    def owner(ip: str) -> str | None:
        try:
            return (
                None if ":" in ip and about.ip_version == 4 else _owner(reader.get(strip_zone(ip)))
            )
        except _DAMAGE as error:
            raise InputError(f"{path}: the file is damaged at the entry for {ip}") from error

    return owner


def _owner(record: Any) -> str | None:
    fields = record if isinstance(record, dict) else {}
    number, holder = (next(filter(None, map(fields.get, keys)), "") for keys in (_NUMBER, _HOLDER))
    return f"AS{str(number).removeprefix('AS')} {holder}".strip() if number else None
