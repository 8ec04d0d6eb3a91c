"""The graph method: hosts whose graph features differ from the majority's."""

from collections.abc import Iterator

from stoutflow.context.assets import ROLES
from stoutflow.features.channel.activity import Activity
from stoutflow.features.graph import FEATURES
from stoutflow.flows.selector import Selector
from stoutflow.formatting import format_count
from stoutflow.signals.core.finding import Finding, Subject, compute_short_id
from stoutflow.signals.core.signal import Signal
from stoutflow.signals.core.thresholds import Limit

_FEATURE_DESCRIPTIONS = {
    "in_degree": "how many addresses contact it",
    "out_degree": "how many addresses it contacts",
    "in_weight": "the packets that it receives",
    "out_weight": "the packets that it sends",
    "betweenness": "how many paths run through it",
    "clustering": "how much its neighbours talk to each other",
    "eigenvector": "how central its neighbours are",
}


class Graph(Signal):
    name, title, signature_id = "graph", "Graph outlier", 1900007
    finds = "A host outside the largest cluster of the graph method, hour by hour"
    techniques = ("T1046",)  # only of a host that contacts far more addresses than the rest
    subject = "host"
    benign_explanation = "A server, or a person who is busier than the rest."
    needs, supporting = ("many hosts", "every packet"), True
    measures = ("cluster_size", *FEATURES)

    max_score = Limit(
        0.25, "Every network has outliers, its servers first, so this stays low", key="best_score"
    )
    min_degree_ratio = Limit(
        10, "Times as many addresses in an hour as nine in ten hosts contact", key="truly_apart"
    )
    max_supporting_score = Limit(
        0.19, "The best score of any other, which counts only beside another finding", key="support"
    )
    role_divisor = Limit(
        3,
        "Divides the score if a role, or having many clients, explains the place",
        key="explained",
    )

    def find_in_aggregates(self, activity: Activity) -> Iterator[Finding]:
        assert activity.outliers is not None
        period = activity.period
        for row in activity.outliers.iter_rows(named=True):
            host, size, first = row["ip"], row["cluster_size"], max(row["first_seen"], period.start)
            is_explained = any(row[role] for role in ROLES) or row["standout"] == "in_degree"
            is_extreme = (
                row["apart"] >= self.min_degree_ratio and row["out_degree"] >= self.min_degree_ratio
            )
            max_score = self.max_score if is_extreme else self.max_supporting_score
            score = min(max_score / size**0.25 / (self.role_divisor if is_explained else 1), 1)
            comparison = "stands apart" if is_extreme else "differs from the rest"
            cluster_text = format_count(size - 1, "other address is", "other addresses are")
            yield Finding(
                id=compute_short_id(self.name, host, host),
                signal=self.name,
                subject=Subject("host", host),
                selector=Selector(host),
                score=round(score, 4),
                summary=f"{host} {comparison} in the graph of {row['addresses']:,} addresses, most"
                f" by {_FEATURE_DESCRIPTIONS[row['standout']]}"
                f" ({format_count(row['out_degree'], 'server')},"
                f" {format_count(row['in_degree'], 'client')}), in {row['windows_flagged']} of"
                f" {format_count(row['windows_present'], 'hour')} since {period.clock(first)}."
                + (
                    f" {cluster_text if size > 1 else 'No other is'} like it." if is_extreme else ""
                ),
                harmless=self.benign_explanation,
                techniques=self.techniques if is_extreme else (),
                first_seen=first,
                last_seen=min(row["last_seen"], period.end),
                flows=row["flows"],
                other_hosts=size - 1,
                measures={name: round(float(row[name]), 6) for name in self.measures},
            )
