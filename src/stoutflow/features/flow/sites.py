"""How obscure the site is that a host knows a server as, in the form that models read.

Only the names of one address pair count, so no other host's traffic can change it. Whoever runs a
server chooses the name that is said to it, so a name excuses it only if a lookup agrees.
"""

import polars as pl

from stoutflow.context.lists import PublicLists
from stoutflow.context.sites import Sites
from stoutflow.flows.aggregates import FlowPartition
from stoutflow.flows.hostnames import IS_REQUEST

OBSCURITY = "obscurity"  # a column of flows, which they lack if the input has no names
VOUCHED, UNVOUCHED, UNLISTED = range(3)
_PAIR = ["src_ip", "dst_ip"]


def with_obscurity(part: FlowPartition, has_names: bool) -> pl.DataFrame:
    """Return the flows. The installed lists always apply, so that all commands agree."""
    if not has_names:
        return part.flows
    kind, hosting = pl.col("kind"), pl.col("hosting")
    # What is asked of a resolver or a proxy does not name that server.
    events = part.events.filter(~kind.is_in(["dns", "connect"]), IS_REQUEST)
    tables = (
        rows.select(*_PAIR, "name", looked_up=rows is part.answers)
        for rows in (events, part.answers)
    )
    names = Sites.from_lists(PublicLists()).attach(pl.concat(tables).unique())
    # Anyone can have an account with a service, so its fame neither accuses nor excuses.
    famous = (pl.col("popular") & (hosting == "registered")).fill_null(False)
    listed = famous | hosting.eq_missing("service")
    vouched = famous.all() & pl.col("looked_up").any()
    level = pl.when(~listed.all()).then(UNLISTED).when(vouched).then(VOUCHED).otherwise(UNVOUCHED)
    pairs = names.group_by(_PAIR).agg(level.cast(pl.UInt8).alias(OBSCURITY))
    flows = part.flows.join(pairs, on=_PAIR, how="left", maintain_order="left")
    return flows.with_columns(pl.col(OBSCURITY).fill_null(UNVOUCHED))


def site_features(flows: pl.DataFrame) -> dict[str, pl.Expr]:
    """The registry's SITE. An input with no names accuses no server."""
    level = pl.col(OBSCURITY) if OBSCURITY in flows else pl.lit(VOUCHED)
    return {"unvouched": level >= UNVOUCHED, "unlisted": level >= UNLISTED}
