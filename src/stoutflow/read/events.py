"""Event conversion that the log formats share."""

import re
from collections.abc import Callable, Iterable

import polars as pl

from stoutflow.errors import InputError
from stoutflow.flows.addresses import normalize_addresses
from stoutflow.flows.encoding import TEXT
from stoutflow.flows.events import EVENT_KIND, normalize_events
from stoutflow.flows.ledger import ReadContext
from stoutflow.flows.mac_observations import build_mac_observations, parse_mac_address
from stoutflow.read.columns import RawColumns, map_distinct_values
from stoutflow.read.delimited import LINE
from stoutflow.read.timestamps import read_times

LOCAL_NAME_PORTS = ("137", "5353", "5355")  # NetBIOS, mDNS and LLMNR, which are logged as DNS
# The server controls the code, so every value that a sensor can write must match.
_REPLY_CODES = {
    "0": r"0+|NOERROR|NODATA|SUCCESS",
    "3": r"0*3|NXDOMAIN|NAMEERROR|NONEXISTENTDOMAIN",
    "2": r".*\d.*|FORM(AT)?ERR(OR)?|SERV(ER)?FAIL(URE)?|NOT(IMP.*|AUTH|ZONE)|(QUERY)?REFUSED"
    r"|YXDOMAIN|[NY]XRRSET|DSOTYPENI|BAD[A-Z]+|UNKNOWN|UNASSIGNED|RESERVED|TIMEOUT",
}


def build_events(columns: RawColumns, time: str, parts: list[dict[str, pl.Expr]]) -> pl.DataFrame:
    """Each of `parts` has the columns for `normalize_events`, and a row filter `where`."""
    seconds = read_times(columns, time).dt.epoch("us") / 1e6
    rows = columns.rows.with_columns(time=seconds, usable=columns.usable).lazy()
    selections = (rows.filter("usable", p.pop("where")).select("time", LINE, **p) for p in parts)
    combined = pl.concat(selections, how="diagonal_relaxed").collect(engine="in-memory")
    columns = RawColumns(combined, columns.context)
    if columns.has("rcode"):
        combined = combined.with_columns(rcode=read_reply_codes(columns, combined["rcode"])).filter(
            columns.usable
        )
    events = normalize_events(combined)
    if events.height != combined.height:  # it drops invalid addresses, among others
        for addresses in (columns.get_raw("client"), columns.get_raw("server")):
            columns.reject(normalize_addresses(addresses).is_null(), "bad address", addresses)
    return events


def build_detail_events(
    columns: RawColumns, time: str, parts: list[dict[str, pl.Expr]]
) -> pl.DataFrame:
    """Like `build_events`, for events without a name. Expressions may read the rows before."""
    null = pl.lit(None, pl.String)
    defaults = {"name": null, "proto": pl.lit("tcp")}
    tables = (columns.rows.with_columns(**defaults | part).filter("where") for part in parts)
    names = list({name: None for part in (defaults, *parts) for name in part})
    rows = pl.concat(tables, how="diagonal_relaxed").select(time, LINE, *names)
    fields = {name: pl.col(name) for name in names}
    return build_events(RawColumns(rows, columns.context), time, [fields])


def parse_without_warnings(
    parse: Callable[[ReadContext], Iterable[pl.DataFrame]], context: ReadContext
) -> list[pl.DataFrame]:
    """Call `parse` for optional evidence. Malformed rows cost no flow and no name."""
    try:
        return list(parse(context.fork()))
    except InputError, pl.exceptions.PolarsError:
        return []


def parse_leases(
    columns: RawColumns, time: str, addresses: pl.Series, mac: str, is_granted: pl.Series
) -> pl.DataFrame:
    """Convert DHCP leases to MAC observations. `time` and `mac` name columns."""
    rows = pl.select(
        address=normalize_addresses(addresses),
        mac=parse_mac_address(pl.lit(columns.get_text(mac))),
        seen_as=pl.lit("lease"),
        time=read_times(columns, time).dt.epoch("us") / 1e6,
    )
    return build_mac_observations(rows.filter(is_granted & columns.usable))


def read_reply_codes(columns: RawColumns, texts: pl.Series) -> pl.Series:
    """Return numeric DNS reply codes. Every failure except NXDOMAIN becomes SERVFAIL."""
    codes = map_distinct_values(
        texts if texts.dtype == TEXT else texts.cast(pl.String), _normalize_reply_code, TEXT
    )
    columns.reject(codes == "", "bad reply code", texts)
    return codes


def _normalize_reply_code(text: str) -> str:
    word = re.sub(r"[.,]0+$|\(\d+\)|[\W_]", "", text.upper())
    return next((code for code, words in _REPLY_CODES.items() if re.fullmatch(words, word)), "")


def is_dns_port(port: pl.Expr) -> pl.Expr:
    return ~port.is_in(LOCAL_NAME_PORTS).fill_null(False)


def build_request_fields(method: pl.Expr, host: pl.Expr, target: pl.Expr) -> dict[str, pl.Expr]:
    """Return an HTTP request's kind and name. Without a Host header, `target` gives the name."""
    is_connect = method == "CONNECT"
    absolute = target.str.extract(r"^(?i:https?)://(?:[^/?#]*@)?([^/?#]*)")
    return {
        "kind": pl.when(is_connect)
        .then(pl.lit("connect", EVENT_KIND))
        .otherwise(pl.lit("http", EVENT_KIND)),
        "name": pl.when(host != "").then(host).when(is_connect).then(target).otherwise(absolute),
    }
