"""The flow table, and the records that it is joined from. Null means "the source did not say"."""

from collections.abc import Mapping

import polars as pl

TIME = pl.Datetime("us", "UTC")
OUTCOME = pl.Enum(["unanswered", "refused", "open", "closed", "reset", "unknown"])
BYTE_LAYER = pl.Enum(["ip", "frame"])
LABEL = pl.Enum(["benign", "malicious"])

FLOW_SCHEMA = pl.Schema(
    {
        "start": TIME,  # never null; a log that counts from zero lands in January 1970
        "duration": pl.Float64(),  # seconds
        "src_ip": pl.String(),  # the client, in canonical text; never null
        "src_port": pl.UInt16(),  # for ICMP, the message type
        "dst_ip": pl.String(),
        "dst_port": pl.UInt16(),  # for ICMP, the code
        "proto": pl.String(),  # lower-case name, else the number; "icmp" covers ICMPv6
        "packets": pl.Int64(),  # both directions; CTU-13 gives only this
        "src_packets": pl.Int64(),
        "dst_packets": pl.Int64(),
        "src_bytes": pl.Int64(),  # as the source counted them, so they match the user's log
        "dst_bytes": pl.Int64(),
        "byte_layer": BYTE_LAYER,
        "outcome": OUTCOME,  # the coarse state that every exporter can give
        "state": pl.String(),  # the source's own, from the flow's first record
        "direction": pl.String(),  # Argus's Dir
        "src_tos": pl.UInt8(),
        "dst_tos": pl.UInt8(),
        "service": pl.String(),
        "label": LABEL,
        "family": pl.String(),  # the source's own name for the label
        "origin_id": pl.String(),  # the source's id, to pivot on: Zeek uid, Suricata flow_id
    }
)

# What some exporters say of the two ends. They are not part of the flow table.
HOST_HINTS: dict[str, pl.DataType] = {
    "src_mac": pl.UInt64(),
    "dst_mac": pl.UInt64(),
    "src_local": pl.Boolean(),
    "dst_local": pl.Boolean(),
}

# What a reader gives. Here `src` is whichever end the exporter wrote first, and `outcome` is null
# unless the row is a finished flow of our own, which is then neither joined nor turned round.
RECORD_SCHEMA = pl.Schema(
    {
        **FLOW_SCHEMA,
        "src_flags": pl.UInt8(),  # union of the TCP flags that this end sent
        "dst_flags": pl.UInt8(),
        "one_way": pl.Boolean(),  # the exporter writes the reply as a record of its own
        "opened": pl.Boolean(),  # the exporter saw `src` open this TCP connection
        "continues": pl.Boolean(),  # the exporter marks this as a later piece of a flow
        "totals": pl.Boolean(),  # the counters run from the flow's start, not from its last record
        "interim": pl.Boolean(),  # the connection is open, and will be logged again when it ends
        "coarse": pl.Boolean(),  # its times are an aggregation interval's, up to a minute off
        "sampling": pl.UInt32(),  # one packet in this many was seen; the counters are scaled up
        "observer": pl.UInt32(),  # a checksum of where it was seen: exporter, interface, VLAN, log
        **HOST_HINTS,
    }
)

# Where a record or event was read. The reader adds these, and the join consumes them.
PROVENANCE_SCHEMA: dict[str, pl.DataType] = {
    "source": pl.UInt32(),  # identifies one reading of one file
    "sensor": pl.Categorical(),  # the log's path without its rotation and kind, and any sensor name
    "zone": pl.Categorical(),  # from --zone
}

# Only where a frame's rows are traced: a record's place there, and the places of a flow's records.
ROW_INDEX, ROW_INDICES = "#place", "#places"

LABELS = ("label", "family")
DESCRIPTIONS = ("state", "direction", "src_tos", "dst_tos", "service")  # the exporter's own

FIN, SYN, RST, PSH, ACK = 0x01, 0x02, 0x04, 0x08, 0x10

# Far past any real flow, yet thousands of them can be summed in 64 bits.
MAX_COUNT = 10**15
MAX_DURATION = 5 * 365 * 86400

ETHERNET_HEADER = 14
MIN_FRAME_BYTES = 60

START_SECONDS = pl.col("start").dt.epoch("us") / 1e6
START_HOUR = (pl.col("start").to_physical() // 3_600_000_000).cast(pl.Int32)  # since 1970
END_SECONDS = START_SECONDS + pl.col("duration").fill_null(0)


def conform_to_schema(frame: pl.DataFrame, schema: Mapping[str, pl.DataType]) -> pl.DataFrame:
    """Return exactly the columns of `schema`. Absent ones are null, and encoded text stays so."""
    columns = frame.to_dict()

    def convert(name: str, dtype: pl.DataType) -> pl.Series | pl.Expr:
        if (column := columns.get(name)) is None:
            return pl.repeat(None, frame.height, dtype=dtype).alias(name)
        is_encoded = dtype == pl.String and column.dtype == pl.Categorical
        return column if is_encoded or column.dtype == dtype else column.cast(dtype)

    return pl.select(convert(name, dtype) for name, dtype in schema.items())


def select_case(dtype: pl.Enum, cases: Mapping[str, pl.Expr], default: str | None) -> pl.Expr:
    """Return the first key of `cases` whose condition holds."""
    codes = {name: code for code, name in enumerate(dtype.categories)}
    result = pl.lit(None if default is None else codes[default], pl.UInt8)
    for value, condition in reversed(list(cases.items())):
        result = pl.when(condition).then(pl.lit(codes[value], pl.UInt8)).otherwise(result)
    return result.cat.to(dtype)


def get_frame_bytes(end: str) -> pl.Expr:
    """Bytes that "src" or "dst" sent, as Ethernet frames. Never falls as a flow grows."""
    size, packets = pl.col(f"{end}_bytes").fill_null(0), pl.col(f"{end}_packets").fill_null(0)
    framed = pl.max_horizontal(size + ETHERNET_HEADER * packets, MIN_FRAME_BYTES * packets)
    return pl.when(pl.col("byte_layer") == "ip").then(framed).otherwise(size)
