"""How many local hosts use each server, subnet and port."""

import polars as pl

from stoutflow.features.channel.conversations import DAILY_SENT, SERVICE_KEY
from stoutflow.features.channel.expressions import (
    attach_columns,
    count_distinct,
    scale_linear,
    scale_log,
)
from stoutflow.flows.addresses import get_subnet

# With fewer active hosts nearly every server has one client, so rarity is uninformative.
MIN_HOST_COUNT = 10
# A host with fewer attempts is not rated, and does not count as active.
MIN_FLOW_COUNT = 10
_MIN_MAJORITY_HOST_COUNT = 4  # fewer hosts with one server may be one intrusion
# Ports of common client software. They lower no score: they only get no `port_rarity`, which a
# small network has no other way to estimate.
_COMMON_PORTS = [
    *(21, 22, 25, 53, 80, 110, 123, 143, 443, 465, 500, 587, 853, 993, 995, 1194, 1883, 1935),
    *(3478, 4500, 5060, 5061, 5222, 5223, 5228, 6443, 8883, 19302, 51820),
]


def count_active_hosts(channels: pl.DataFrame) -> int:
    hosts = channels.group_by("src_ip").agg(pl.sum("flows"))
    return int((hosts["flows"] >= MIN_FLOW_COUNT).sum())


def add_prevalence(channels: pl.DataFrame, host_count: int) -> pl.DataFrame:
    """Add these columns to the channels of all local clients, in the same row order:

    subnet              the server's /24 or /48
    server_hosts        clients of the server; `subnet_hosts` and `port_hosts` likewise
    port_upload         90th percentile of the port's clients' daily bytes to one server
    prevalence          0 to 1: how widely other hosts use the server
    subnet_prevalence   0 to 1: how widely they use the rest of its subnet
    port_rarity         0 to 1: how unusual the port is
    """
    port = pl.col("dst_port")
    clients = channels.select("src_ip", *SERVICE_KEY, DAILY_SENT).group_by("src_ip", *SERVICE_KEY)
    ports = (
        clients.max()
        .group_by(SERVICE_KEY)
        .agg(port_hosts=pl.len().cast(pl.Int64), port_upload=pl.quantile("sent", 0.9, "lower"))
    )
    channels = channels.with_columns(subnet=get_subnet(pl.col("dst_ip")))
    channels = attach_columns(channels, ports, *SERVICE_KEY).with_columns(
        server_hosts=count_distinct("src_ip", "dst_ip").cast(pl.Int64),
        # Only well-known ports count, so peer-to-peer traffic makes no subnet prevalent. Replies
        # are not required, because padding can change an outcome.
        subnet_hosts=count_distinct("src_ip", "subnet", where=port < 1024).cast(pl.Int64),
    )
    is_uncommon = ~port.is_in(_COMMON_PORTS) & (pl.col("proto") != "icmp")
    # A server that most hosts use on a common port is the network's own, on its other ports too.
    common_clients = count_distinct("src_ip", "dst_ip", where=port.is_in(_COMMON_PORTS))
    channels = channels.with_columns(prevalence=scale_majority(common_clients, host_count))
    rarity = is_uncommon.fill_null(False) * (1 - pl.col("prevalence"))
    if host_count < MIN_HOST_COUNT:
        return channels.with_columns(subnet_prevalence=0.0, port_rarity=rarity)
    server_hosts = pl.col("server_hosts")
    subnet_hosts, port_hosts = (
        1 + pl.col(n) - server_hosts for n in ("subnet_hosts", "port_hosts")
    )
    return channels.with_columns(
        prevalence=pl.max_horizontal("prevalence", scale_prevalence(server_hosts, host_count)),
        subnet_prevalence=scale_log(subnet_hosts, 1, max(host_count / 20, 5)),
        port_rarity=rarity * (1 - scale_log(port_hosts, 3, max(host_count / 5, 10))),
    )


def scale_majority(client_count: pl.Expr, host_count: int) -> pl.Expr:
    """Return 0 to 1: whether most of the active hosts are clients, in a network of any size."""
    share = client_count / max(host_count, 1)
    return scale_linear(share, 0.5, 0.8) * (client_count >= _MIN_MAJORITY_HOST_COUNT)


def scale_prevalence(client_count: pl.Expr, host_count: int) -> pl.Expr:
    """An outbreak makes its server less rare, so a dozen clients must not give full prevalence."""
    return scale_log(client_count, 2, max(host_count / 3, 30))
