"""Roles of hosts whose normal traffic resembles an infection: fan-out, polling or volume."""

import polars as pl

from stoutflow.context.assets import MAIL, NAT, P2P, POLLER, PROXY, RESOLVER
from stoutflow.features.channel.conversations import ANSWERED, SERVICE_KEY
from stoutflow.features.channel.expressions import hash_keys
from stoutflow.features.channel.prevalence import MIN_HOST_COUNT

PROXY_PORTS = [1080, 3128, 8080, 8118, 8888]
MIN_PEER_COUNT = 20
_PORT, _SERVER = pl.col("dst_port"), pl.col("dst_ip")
IS_PEER_PORT = (_PORT >= 1024) | (_PORT <= 1)  # a peer that accepts no connections announces 0 or 1


def _is_service(proto: str, *ports: int) -> pl.Expr:
    return (pl.col("proto") == proto) & _PORT.is_in(ports)


def count_polled_servers(channels: pl.DataFrame) -> pl.DataFrame:
    """Count by client and port the local servers that answered for 15 minutes, if 4 or more."""
    is_polled = pl.col("inside") & ANSWERED & (pl.col("flows") >= 4)
    is_polled &= pl.col("last") - pl.col("first") >= 900
    rows = channels.select("src_ip", *SERVICE_KEY, is_polled=is_polled).filter("is_polled")
    counts = rows.group_by("src_ip", *SERVICE_KEY).len("polled_servers")
    return counts.filter(pl.col("polled_servers") >= 4)


def count_client_servers(channels: pl.DataFrame) -> pl.DataFrame:
    """Count each local client's servers by kind, from all of its channels."""
    is_external = ~pl.col("inside")
    is_web = is_external & _is_service("tcp", 80, 443)
    is_peer = is_external & (_PORT >= 1024)
    is_answered = is_peer & ANSWERED
    counts = channels.select(
        "src_ip",
        name_servers=is_external & _is_service("udp", 53) & ANSWERED,
        local_resolvers=~is_external & _is_service("udp", 53) & ANSWERED,
        web_servers=is_web & ANSWERED,
        web_flows=pl.col("flows") * is_web,
        peer_ports=is_peer & hash_keys("src_ip", is_peer, _PORT).is_first_distinct(),
        answered_peers=is_answered & hash_keys("src_ip", is_answered, _SERVER).is_first_distinct(),
        peers=is_peer & hash_keys("src_ip", is_peer, _SERVER).is_first_distinct(),
    )
    pollers = count_polled_servers(channels).group_by("src_ip").len("polled")
    return counts.group_by("src_ip").sum().join(pollers, on="src_ip", how="left")


def count_server_clients(channels: pl.DataFrame) -> pl.DataFrame:
    """Count the clients that each local server answered, from channels of any client."""
    answered = channels.filter(pl.col("inside") & ANSWERED)
    return answered.group_by(ip="dst_ip").agg(
        dns_clients=(_is_service("udp", 53) & pl.col("from_inside")).sum(),
        mail_clients=_is_service("tcp", 25).sum(),
        proxy_clients=(_is_service("tcp", *PROXY_PORTS) & pl.col("from_inside")).sum(),
    )


def assign_roles(clients: pl.DataFrame, servers: pl.DataFrame) -> pl.DataFrame:
    """Return one row for each client, with a Boolean column for each of ROLES."""
    hosts = clients.join(servers.group_by("ip").sum(), left_on="src_ip", right_on="ip", how="left")
    web_flows = pl.col("web_flows")
    browser_flows = web_flows.filter(pl.col("web_servers") >= 10)
    dns_clients = pl.col("dns_clients")
    # Malware can query many name servers, but its host still depends on the local resolver.
    is_stub = (pl.col("local_resolvers") > 0) & (dns_clients == 0)
    return hosts.fill_null(0).select(
        "src_ip",
        ((dns_clients >= 3) | ((pl.col("name_servers") >= 50) & ~is_stub)).alias(RESOLVER),
        (pl.col("mail_clients") >= 3).alias(MAIL),
        ((pl.col("proxy_clients") >= 3) & (pl.col("web_servers") >= 50)).alias(PROXY),
        # One address with the web traffic of 20 typical clients.
        (
            (browser_flows.len() >= MIN_HOST_COUNT)
            & (web_flows >= 20 * browser_flows.median())
            & (pl.col("web_servers") >= 500)
        )
        .fill_null(False)
        .alias(NAT),
        (pl.col("polled") > 0).alias(POLLER),
        # Peers listen on arbitrary ports, whereas malware's servers share a few. Most peers have
        # left, but decoys that none answers cost nothing.
        (
            (pl.min_horizontal("peers", "peer_ports") >= MIN_PEER_COUNT)
            & (pl.col("answered_peers") >= 5)
        ).alias(P2P),
    )
