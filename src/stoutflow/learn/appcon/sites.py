"""Envelopes from a network's own logs: one application for each site that its hosts use most."""

import polars as pl

from stoutflow.context.lists import PublicLists
from stoutflow.context.sites import Sites
from stoutflow.errors import InputError
from stoutflow.execution.flows import FlowDataset
from stoutflow.flows.aggregates import FlowPartition
from stoutflow.learn.appcon.profiles import Recording

MOST_SITES = 8  # each adds a classifier for every family
TRIM = 0.02  # of each size at either end: one stray transfer would widen an envelope for good
_FEWEST_FLOWS = 30
_SEVERAL = 3  # hosts
_SIZES = ("duration", "packets", "src_packets", "dst_packets", "src_bytes", "dst_bytes")


def site_recordings(store: FlowDataset) -> list[Recording]:
    """Outbound flows by site; in a log with no names, by service, such as "tcp/443"."""
    sites = Sites.from_lists(PublicLists.given(None)) if store.has_events else None

    local = store.local

    def answered(part: FlowPartition) -> pl.DataFrame:
        flows = part.flows
        if sites:
            flows = sites.attach(part.attach_names()[0].filter("logged"))
        else:
            flows = flows.with_columns(site=pl.format("{}/{}", "proto", "dst_port"), popular=False)
        wanted = pl.col("label").ne_missing("malicious") & (pl.col("dst_bytes") > 0)
        outbound = local.holds(flows["src_ip"]) & ~local.holds(flows["dst_ip"])
        return flows.filter(wanted, outbound, pl.col("site").is_not_null()).select(
            "start", "byte_layer", "popular", *_SIZES, pl.col("src_ip", "proto", "site") + ""
        )

    flows = pl.concat(store.map_partitions("profiling", answered))
    usage = flows.group_by("site").agg(pl.len(), pl.any("popular"), hosts=pl.n_unique("src_ip"))
    # Something must vouch for a site, or an infection would get an envelope of its own.
    vouched = pl.col("popular") | (pl.col("hosts") >= _SEVERAL)
    usage = usage.filter(vouched, pl.col("len") >= _FEWEST_FLOWS)
    if usage.is_empty():
        raise InputError(
            f"no site or service has {_FEWEST_FLOWS} answered flows and is well known or used by"
            f" {_SEVERAL} hosts: give more logs, or check --local"
        )
    chosen = usage.sort("hosts", "len", "site", descending=True)["site"].head(MOST_SITES)
    return [Recording(site, None, flows.filter(site=site)) for site in chosen]
