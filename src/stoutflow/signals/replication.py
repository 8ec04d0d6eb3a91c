"""DCSync: a host that is no domain controller requests the directory's password hashes."""

import polars as pl

from stoutflow.features.channel.activity import Activity
from stoutflow.features.channel.expressions import has_match
from stoutflow.features.channel.internal import (
    PAIR,
    count_kerberos_clients,
    count_routine_minutes,
    is_rpc_call,
    select_internal_events,
)
from stoutflow.formatting import format_count
from stoutflow.signals.core.signal import Row, Signal
from stoutflow.signals.core.thresholds import Limit, Weight, apply_sigmoid

_IS_REPLICATION = is_rpc_call("drsuapi", "DRSGetNCChanges")
_IS_NOTIFICATION = is_rpc_call("drsuapi", "DRSReplicaSync|2")


class Replication(Signal):
    name, title, signature_id = "replication", "Directory replication", 1900022
    finds = (
        "Replication of Active Directory, with its password hashes, by a host that is no controller"
    )
    benign_explanation = "A new domain controller, Entra Connect, or a password audit."
    category = "Attempted Administrator Privilege Gain"
    techniques = ("T1003.006",)
    subject = "server"
    measures = ("request_count",)
    others_predicate = "do so without being controllers"

    min_client_count = Limit(3, "Local hosts that a domain controller serves with Kerberos")
    base = Weight(2.5, "Only domain controllers and directory synchronization need to replicate")
    routine = Weight(
        -4.5, "Minutes with requests, if they span the input, as Entra Connect's do", (3, 8)
    )

    def find(self, activity: Activity) -> pl.DataFrame | None:
        if (requests := select_internal_events(activity, _IS_REPLICATION)).is_empty():
            return None
        servers = count_kerberos_clients(activity.all_visits)
        # A controller at another site has its clients there, but its partner pulls from it too, or
        # notifies it of changes.
        calls = activity.events.filter(kind="rpc")
        partners = calls.filter(_IS_REPLICATION | _IS_NOTIFICATION)
        partners = partners.select(src_ip="dst_ip", dst_ip="src_ip").unique()
        controllers = servers.filter(pl.col("client_count") >= self.min_client_count)["dst_ip"]
        is_suspect = ~pl.col("src_ip").is_in(controllers.implode()) & ~has_match(partners, *PAIR)
        rows = (
            requests.filter(is_suspect)
            .group_by("src_ip")
            .agg(
                request_count=pl.sum("count"),
                routine_minutes=count_routine_minutes(activity.period),
                members=pl.col("channel").unique(),
            )
        )
        other_hosts = calls.filter(_IS_REPLICATION, is_suspect, "from_inside")
        return rows.with_columns(
            score=apply_sigmoid(self.base() + self.routine("routine_minutes")),
            other_hosts=other_hosts["src_ip"].n_unique() - 1,
        )

    def tell(self, row: Row, target: str) -> str:
        return (
            f"made {format_count(row['request_count'], 'request')} to replicate the directory from"
            f" {target}, which can include password hashes, but does not act as a domain controller"
        )
