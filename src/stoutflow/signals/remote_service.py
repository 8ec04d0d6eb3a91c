"""Use of a tunnel, remote-access or anonymity service, or of a mining pool."""

import polars as pl

from stoutflow.context.remote_services import (
    ANONYMITY,
    MINING,
    REMOTE_ACCESS,
    SERVICE_KINDS,
    TUNNEL,
)
from stoutflow.features.channel.activity import HOUR, Activity
from stoutflow.formatting import format_count, format_duration
from stoutflow.signals.core.signal import Row, Signal, each_channel
from stoutflow.signals.core.thresholds import Weight, apply_sigmoid

# By kind: what the service is, its technique, and the likeliest benign explanation.
_DESCRIPTIONS = {
    TUNNEL: ("a service that opens the host to the Internet", "T1572", "A developer's tunnel."),
    REMOTE_ACCESS: ("a remote-access service", "T1219", "Your own or a supplier's support tool."),
    ANONYMITY: ("an anonymity service", "T1090.003", "A private VPN, or the Tor browser."),
    MINING: ("a mining pool", "T1496", "Someone who mines on purpose, or reads the pool's pages."),
}


class RemoteService(Signal):
    name, title, signature_id = "remote_service", "Tunnel, remote access or mining", 1900035
    finds = "A connection to a tunnel, remote-access or anonymity service, or to a mining pool"
    view, one_target = "targets", True
    behaviour = "staying in touch"
    techniques = tuple(technique for _, technique, _ in _DESCRIPTIONS.values())
    benign_explanation = "A tool that someone here runs on purpose."
    measures = ("flows", "over")

    tunnel = Weight(0.2, "A tunnel lets outsiders past the firewall")
    remote_access = Weight(-1.0, "Many firms use a remote-access tool, and so do intruders")
    anonymity = Weight(-1.2, "People use such services for their privacy")
    mining = Weight(1.0, "The host speaks to a mining pool")
    web_port = Weight(-1.8, "But on the web's ports, as a browser would")
    duration = Weight(1.1, "Seconds from its first contact to its last", (300, 4 * HOUR))
    prevalent = Weight(-3.0, "Many local hosts use the service, so it is probably approved")

    def find(self, activity: Activity) -> pl.DataFrame | None:
        kind = pl.col("hosting").cast(pl.String)
        channels = activity.channels.filter(kind.is_in(SERVICE_KINDS), ~pl.col("inside"))
        if channels.is_empty():
            return None
        weights = (self.tunnel, self.remote_access, self.anonymity, self.mining)
        base = kind.replace_strict(SERVICE_KINDS, [float(weight.value) for weight in weights])
        over = pl.max_horizontal(pl.col("last") - pl.col("first"), "longest")
        is_web = (kind == MINING) & pl.col("dst_port").is_in([80, 443]).fill_null(False)
        log_odds = base + self.web_port(is_web) + self.prevalent("prevalence")
        technique = kind.replace_strict({name: row[1] for name, row in _DESCRIPTIONS.items()})
        return each_channel(
            channels,
            over=over,
            score=apply_sigmoid(log_odds + self.duration(over)),
            proven_score=apply_sigmoid(log_odds + min(self.duration.value, 0)),
            techniques=pl.concat_list(technique),
        )

    def tell(self, row: Row, target: str) -> str:
        span = f" over {format_duration(row['over'])}" * (row["over"] >= 60)
        connections = format_count(row["flows"], "connection")
        return f"used {target}, {_DESCRIPTIONS[row['hosting']][0]}: {connections}{span}"

    def get_benign_explanation(self, row: Row) -> str:
        return _DESCRIPTIONS[row["hosting"]][2]
