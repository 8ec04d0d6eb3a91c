"""Lateral movement: one workstation starts to use another's services for remote administration."""

import polars as pl

from stoutflow.features.channel.activity import HOUR, Activity
from stoutflow.features.channel.conversations import ANSWERED
from stoutflow.features.channel.internal import find_callbacks
from stoutflow.flows.direction import IS_TCP
from stoutflow.formatting import format_bytes, format_list
from stoutflow.signals.core.signal import Row, Signal
from stoutflow.signals.core.thresholds import Limit, Weight, apply_sigmoid

_SERVICES = {445: "SMB", 139: "SMB", 135: "RPC", 5985: "WinRM", 5986: "WinRM"}
_SERVICES |= {3389: "RDP", 22: "SSH"}
_DOMAIN_SERVER_PORTS = [53, 88, 389, 636, 3268]  # DNS, Kerberos and LDAP
_FIRST_DYNAMIC_PORT = 49152  # RPC's mapper sends a client on to one of these
_PORT = pl.col("dst_port")


class Lateral(Signal):
    name, title, signature_id = "lateral", "Lateral movement", 1900017
    finds = "New use of SMB, RPC, WinRM, RDP or SSH from one workstation to another"
    benign_explanation = "An administrator or the help desk at work, or a shared folder or printer."
    category = "Attempted Administrator Privilege Gain"
    techniques = ("T1021",)
    subject = "server"
    repeats = ("remote_execution", "worm")
    measures = ("workstations", "sent")
    others_predicate = "contact this server"

    max_client_count = Limit(
        2, "Local hosts that use those services there; a server has more", key="most_clients"
    )
    max_delay_seconds = Limit(900, "Seconds within which a victim starts to call out", key="soon")
    base = Weight(-2.5, "One session alone is mostly an administrator's")
    commands = Weight(2.0, "It made calls by RPC or WinRM, which can start programs")
    copied = Weight(1.0, "Bytes sent over SMB, as when a program is copied", (5e4, 5e5))
    services = Weight(0.7, "Kinds of service used", (1, 3))
    spreading = Weight(2.5, "Workstations reached", (1, 6))
    callback = Weight(2.7, "One of them then began to contact a stranger", key="called_out")
    established = Weight(
        -5.0,
        "Seconds over which it has done so; an intruder moves on",
        (HOUR, 6 * HOUR),
        key="habit",
    )

    def find(self, activity: Activity) -> pl.DataFrame | None:
        all_visits = activity.all_visits
        is_admin_service = pl.col("inside") & IS_TCP & ANSWERED & _PORT.is_in(list(_SERVICES))
        if not activity.channels.select(is_admin_service.any()).item():
            return None
        columns = ("src_ip", "dst_ip", "proto", "dst_port", "inside", "flows", "failures")
        endpoints = all_visits.select(columns)
        clients = endpoints.filter(is_admin_service).group_by("dst_ip").agg(pl.n_unique("src_ip"))
        servers = pl.concat(
            [
                endpoints.filter("inside", ANSWERED, _PORT.is_in(_DOMAIN_SERVER_PORTS))["dst_ip"],
                clients.filter(pl.col("src_ip") > self.max_client_count)["dst_ip"],
            ]
        ).implode()
        # A workstation is a client of external TCP servers or of a domain controller.
        is_workstation_traffic = (~pl.col("inside") & IS_TCP) | _PORT.is_in([88, 389])
        workstations = endpoints.filter(is_workstation_traffic, ~pl.col("src_ip").is_in(servers))
        addresses = workstations["src_ip"].unique().implode()
        between = activity.channels.filter(
            pl.col("src_ip").is_in(addresses), pl.col("dst_ip").is_in(addresses), IS_TCP
        )
        pair = ("src_ip", "dst_ip")
        is_rpc_call = ((_PORT >= _FIRST_DYNAMIC_PORT) & (_PORT == 135).any().over(pair)).fill_null(
            False
        )
        service = _PORT.replace_strict(_SERVICES, default="RPC", return_dtype=pl.String)
        channels = between.filter(is_admin_service | is_rpc_call, is_admin_service.any().over(pair))
        if channels.is_empty():
            return None
        pairs = (
            channels.with_columns(service=service)
            .sort("first", "dst_port")
            .group_by(pair)
            .agg(
                pl.min("first"),
                pl.col("service").unique(maintain_order=True),
                pl.sum("sent"),
                over=pl.max("last") - pl.min("first"),
                commands=(_PORT >= 5985).any(),
                copied=pl.col("sent").filter(pl.col("service") == "SMB").sum(),
                members="channel",
                other_hosts=pl.max("server_hosts") - 1,
            )
        )
        novelty = 1 - self.established.scale("over")
        callbacks = find_callbacks(pairs, all_visits, self.max_delay_seconds)
        pairs = pairs.join(callbacks, on=pair, how="left").with_columns(
            workstations=novelty.sum().over("src_ip")
        )
        log_odds = (
            self.base()
            + self.commands("commands")
            + self.copied("copied")
            + self.services(pl.col("service").list.len())
            + self.spreading("workstations")
            + self.callback(pl.col("callback_target").is_not_null())
            + self.established("over")
        )
        # One finding for each host, which describes its highest-scoring pair.
        ranked = pairs.with_columns(score=apply_sigmoid(log_odds)).sort("score", "dst_ip")
        is_near_top = pl.col("score") >= pl.max("score") / 4
        return ranked.group_by("src_ip").agg(
            pl.exclude("members", "sent").last(),
            pl.col("sent").filter(is_near_top).sum(),
            pl.col("members").filter(is_near_top).explode(),
        )

    def tell(self, row: Row, target: str) -> str:
        text = f"used {format_list(row['service'], 'services')} to reach {target}"
        text += f", as workstations seldom do with each other, and sent {format_bytes(row['sent'])}"
        callback = f"; {row['dst_ip']} then began to contact {row['callback_target']}"
        return text + callback * bool(row["callback_target"])
