"""Why a target is anomalous, as log-odds and as text, from its reputation columns."""

from collections.abc import Iterator

import polars as pl

from stoutflow.context.remote_services import SERVICE_KINDS
from stoutflow.signals.core.signal import Row, Signal
from stoutflow.signals.core.thresholds import Limit, Weight

ANOMALY_COLUMNS = (
    *(
        "target",
        "name",
        "hosting",
        "unlisted",
        "single_hostname",
        "hostname_mismatch",
        "no_dns_lookup",
        "unknown_dns_server",
    ),
    *("ip_literal_host", "no_sni", "misplaced", "port_rarity", "dst_port", "inside"),
)
_UNLISTED_REASONS = {
    "dynamic": "is a dynamic-DNS name, which anyone can have",
    "tenant": "is one tenant of shared hosting, which anyone can rent",
    "unregistered": "is under no public suffix",
    **dict.fromkeys(SERVICE_KINDS, "is a service that anyone can use"),
}


class AnomalousTargetSignal(Signal):
    """For behaviour that is suspicious only if its target is anomalous."""

    view, one_target = "targets", True

    # The strongest of these counts in full.
    hostname_mismatch = Weight(
        5.0, "A famous name was said to a server that is not the site's", key="forged"
    )
    no_name = Weight(4.5, "The host named the server only by its address, or not at all")
    dynamic_dns = Weight(4.2, "The name is from dynamic DNS")
    misplaced = Weight(4.0, "One protocol is spoken on another's port, or DNS with no resolver")
    unlisted = Weight(
        3.3, "The site is not among the top million, or is a tenant of shared hosting"
    )
    rare_port = Weight(2.8, "The port is no everyday one, and few hosts use it", key="odd_port")
    no_dns_lookup = Weight(3.3, "The host knew the address without a lookup", key="unlooked")
    single_hostname = Weight(
        3.0, "Anyone can use the service, and the host uses little else of it", key="rented"
    )
    rare_subnet = Weight(
        1.5, "With no name to go by, few other hosts use the server's network", key="only_host"
    )
    secondary_share = Limit(
        0.35, "The share of their points that the weaker of those reasons add", key="further"
    )
    max_anomaly = Limit(5.3, "The most points for the target alone", key="strangest")

    def score_anomaly(self, has_prevalence: bool) -> pl.Expr:
        is_unnamed, unlisted = pl.col("domain").is_null(), pl.col("unlisted")
        reasons = [
            self.hostname_mismatch("hostname_mismatch"),
            self.no_name(pl.col("ip_literal_host") | pl.col("no_sni")),
            pl.max_horizontal(
                self.dynamic_dns(unlisted & pl.col("hosting").eq_missing("dynamic")),
                self.unlisted(unlisted),
                self.single_hostname("single_hostname"),
            ),
            self.misplaced(pl.col("misplaced").is_not_null() | pl.col("unknown_dns_server")),
            pl.max_horizontal(
                self.rare_port("port_rarity"),
                self.rare_subnet(is_unnamed * (1 - pl.col("subnet_prevalence")) * has_prevalence),
            ),
            self.no_dns_lookup("no_dns_lookup"),
        ]
        strongest = pl.max_horizontal(reasons)
        log_odds = strongest + self.secondary_share * (pl.sum_horizontal(reasons) - strongest)
        return log_odds.clip(upper_bound=self.max_anomaly)


def explain_anomaly(row: Row) -> Iterator[str]:
    """Yield the reasons as sentences. `row` has ANOMALY_COLUMNS."""
    if row["inside"]:
        return
    if row["hostname_mismatch"] >= 0.5:
        yield f"The host called it {row['name']}, but no lookup ties that site to this address."
    elif row["no_dns_lookup"] >= 0.5 and not row["unknown_dns_server"]:
        yield "No lookup gave this address, though the host looks up its other servers."
    if row["unlisted"]:
        name = row["name"] if row["hosting"] and row["target"][-1].isdigit() else row["target"]
        yield (
            f"{name} {_UNLISTED_REASONS.get(row['hosting'], 'is not among the top million sites')}."
        )
    if row["single_hostname"]:
        yield f"Anyone can have an account at {row['target']}, and the host uses little else of it."
    if row["ip_literal_host"]:
        yield "Its requests name the server only by its address."
    if row["no_sni"]:
        yield "Its TLS handshakes name no server."
    if row["misplaced"]:
        yield f"It speaks {row['misplaced'].upper()} on port {row['dst_port']}."
    if row["unknown_dns_server"]:
        yield "It is on the port of DNS, but nothing shows it to be a resolver."
    elif row["port_rarity"] >= 0.5 and row["dst_port"] is not None:
        yield f"Port {row['dst_port']} is no everyday port."
