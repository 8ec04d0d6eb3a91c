"""A trained detector's verdicts on flows, as evidence about hosts."""

import math

import numpy as np
import polars as pl
lazy from scipy.special import gammainc

from stoutflow.features.channel.activity import Activity
from stoutflow.features.channel.conversations import SERVICE_KEY
from stoutflow.formatting import format_count
from stoutflow.signals.core.signal import TROJAN, Row, Signal
from stoutflow.signals.core.thresholds import Limit


class Model(Signal):
    name, title, signature_id = "model", "Trained detector", 1900008
    finds = "More flows flagged by the `--model` than its rate of false positives explains"
    category = TROJAN
    techniques = ("T1071",)
    subject = "service"
    needs = ("model", "every packet")
    benign_explanation = "Software that the training traffic did not have."
    measures = ("flagged", "proven", "flows", "certainty")

    overdispersion = Limit(
        6.0,
        "False positives come by whole channels: a clean host may have this many shares",
        key="unevenness",
    )

    def find(self, activity: Activity) -> pl.DataFrame | None:
        assert activity.verdicts is not None
        channels = activity.channels.with_columns(host_flows=pl.sum("flows").over("src_ip"))
        groups = (
            channels.join(activity.verdicts, on="channel")
            .sort("top", "reasons")
            .group_by("src_ip", *SERVICE_KEY)
            .agg(
                pl.sum("flagged", "proven", "flows"),
                pl.last("reasons", "host_flows", "fpr"),
                certainty=pl.sum("score") / pl.sum("flagged"),
                members="channel",
                other_hosts=pl.max("server_hosts") - 1,
            )
        )
        expected = self.overdispersion * (groups["fpr"] * groups["host_flows"]).to_numpy()
        p_value = gammainc(groups["flagged"].to_numpy(), expected)  # Poisson upper tail
        # Orders of magnitude beyond 5% significance, corrected for the number of hosts.
        log_test_count = math.log10(20 * max(activity.hosts, 1))
        excess = (-np.log10(np.maximum(p_value, 1e-30)) - log_test_count).clip(0)
        return groups.with_columns(score=pl.col("certainty") * pl.Series(excess / (excess + 2)))

    def tell(self, row: Row, target: str) -> str:
        return (
            f"made {format_count(row['flagged'], 'flow')} that the model flags"
            f" ({row['proven']:,} proven"
            f" against padding; {row['reasons']}) out of {row['flows']:,} to {target}"
        )
