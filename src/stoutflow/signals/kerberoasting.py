"""Kerberoasting: service tickets are requested in bulk, to crack their accounts' passwords."""

import polars as pl

from stoutflow.features.channel.activity import DAY, Activity
from stoutflow.features.channel.internal import (
    count_routine_units,
    select_internal_events,
    select_strongest,
)
from stoutflow.formatting import format_count, format_duration
from stoutflow.signals.core.signal import Row, Signal
from stoutflow.signals.core.thresholds import Limit, Weight, apply_sigmoid

# Services of the domain and of computer accounts, whose random passwords cannot be cracked.
_COMPUTER_SERVICE = (
    r"^(krbtgt|kadmin|host|cifs|ldap|gc|dns|rpcss|rpc|wsman|termsrv|restrictedkrbhost|nfs"
    r"|[\da-f-]{36})/|\$(@|$)"
)


class Kerberoasting(Signal):
    name, title, signature_id = "kerberoasting", "Service tickets in bulk", 1900021
    finds = "Kerberos tickets for many service accounts at once, above all with a weak cipher"
    benign_explanation = "A security audit, or a console that opens many databases."
    category = "Attempted User Privilege Gain"
    techniques = ("T1558.003",)
    subject = "server"
    measures = ("service_count", "weak_count")

    window_seconds = Limit(60, "Seconds in which the tickets are counted")
    base = Weight(-3.5, "Every user needs tickets for a few services")
    services = Weight(4.5, "Services; a web service, which WinRM also is, needs RC4", (5, 30))
    weak = Weight(4.5, "Services whose tickets use RC4 or DES, which crack fastest", (2, 6))
    routine = Weight(-4.5, "Days with such a burst, if they span the input", (1, 3))

    def find(self, activity: Activity) -> pl.DataFrame | None:
        is_ticket = (pl.col("kind") == "kerberos") & (pl.col("operation") == "TGS")
        if (
            tickets := select_internal_events(activity, is_ticket & pl.col("succeeded"))
        ).is_empty():
            return None
        service = pl.col("resource").str.to_lowercase()
        is_weak = pl.col("cipher").str.contains("(?i)^(rc4|arcfour|des)").fill_null(False)
        tickets = tickets.filter(
            ~service.str.contains(_COMPUTER_SERVICE), is_weak | ~service.str.starts_with("http/")
        )
        # A terminal server requests tickets for many users, so each user is counted alone.
        tickets = tickets.select(
            "src_ip",
            pl.col("user").fill_null(""),
            "channel",
            "first",
            second=pl.col("first").cast(pl.Int64),
            service=service,
            is_weak=is_weak,
        )
        step = max(1, int(self.window_seconds / 2))  # the windows overlap by half
        bursts = (
            tickets.sort("second")
            .group_by_dynamic(
                "second", every=f"{step}i", period=f"{2 * step}i", group_by=["src_ip", "user"]
            )
            .agg(
                pl.min("first"),
                last=pl.max("first"),
                example=pl.min("service"),
                service_count=pl.n_unique("service"),
                weak_count=pl.col("service").filter("is_weak").n_unique(),
                members=pl.col("channel").unique(),
            )
        )
        evidence = self.services("service_count") + self.weak("weak_count")
        bursts = bursts.filter(evidence > 0).with_columns(log_odds=self.base() + evidence)
        # Only bursts that are suspect by themselves make a routine.
        days = count_routine_units(activity.period, DAY).over("src_ip", pl.col("log_odds") >= 0)
        score = apply_sigmoid(pl.col("log_odds") + self.routine(days))
        return select_strongest(
            bursts.sort("second", "user").with_columns(score=score), activity.channels
        )

    def tell(self, row: Row, target: str) -> str:
        return (
            f"obtained Kerberos tickets for {format_count(row['service_count'], 'service')}"
            " (such as"
            f" {row['example']}) from {target} within {format_duration(self.window_seconds)},"
            f" {row['weak_count']:,} with a weak cipher, as when cracking their passwords"
        )
