"""Password guessing and spraying by a local host, from logged results or from flows alone."""

import polars as pl

from stoutflow.features.channel.activity import DAY, HOUR, Activity
from stoutflow.features.channel.conversations import ANSWERED, is_login
from stoutflow.features.channel.internal import (
    ACTIVE_MINUTES,
    KERBEROS_PORT,
    PAIR,
    count_routine_units,
    is_rpc_call,
    select_internal_events,
    select_strongest,
)
from stoutflow.flows.direction import IS_TCP
from stoutflow.formatting import format_count
from stoutflow.signals.core.signal import Row, Signal
from stoutflow.signals.core.thresholds import Limit, Weight, apply_sigmoid

_KIND, _OPERATION, _PORT = pl.col("kind"), pl.col("operation"), pl.col("dst_port")
_IS_LOGIN = (
    _KIND.is_in(["ntlm", "ssh"])
    | ((_KIND == "smb") & (_OPERATION == "session_setup"))
    | ((_KIND == "kerberos") & (_OPERATION == "AS"))
) & pl.col("succeeded").is_not_null()
# Kerberos also fails to negotiate pre-authentication, and on clock skew.
_WRONG_CREDENTIALS = "PREAUTH_FAILED|C_PRINCIPAL_UNKNOWN|CLIENT_REVOKED"
_IS_REJECTED = ~pl.col("succeeded") & (
    (_KIND != "kerberos") | pl.col("status").str.contains(_WRONG_CREDENTIALS)
).fill_null(False)
_IS_NETLOGON_ATTEMPT = is_rpc_call("netlogon", "NetrServerAuthenticate[23]?")
_FTP_PORT, _RPC_MAPPER_PORT, _LDAP_PORTS = 21, 135, [389, 636]
# FTP, SSH, Telnet, SMB, RDP and VNC. Clients of other services often connect for each request.
_SESSION_PORTS = [21, 22, 23, 445, 2222, 3389, 5900, 5901]
_MIN_LOGIN_BYTES = 400  # from the client; a check of the port or the banner sends fewer
_MIN_DATA_PORT_COUNT = 10
_SIZE_TOLERANCE = 0.15
_SUMMARIES = {
    "logins": "had {attempts} rejected by {target}{accounts}, up to {rate} a minute, as when"
    " guessing passwords",
    "netlogon": "made {attempts} to open a Netlogon channel with {target}, up to {rate} a minute,"
    " as when exploiting Zerologon",
    "flows": "made {attempts} of nearly equal size to {target}, up to {rate} a minute, as when"
    " guessing passwords",
}
_NOUNS = {"logins": "login", "netlogon": "attempt", "flows": "brief connection"}


class InternalGuessing(Signal):
    name, title, signature_id = "internal_guessing", "Internal password guessing", 1900020
    finds = "Rejected logins from a local host, for one account or many, or bursts of brief logins"
    benign_explanation = "A service with an old password, a script, or a vulnerability scanner."
    category = "Attempted User Privilege Gain"
    subject = "server"
    measures = ("attempt_count", "account_count", "peak_rate")

    min_attempt_count = Limit(20, "Brief connections to one server, or Netlogon attempts")
    max_login_bytes = Limit(30_000, "Bytes of a rejected login, with its key exchange")
    base = Weight(-4.0, "People mistype, and programs retry an old password")
    rejections = Weight(3.0, "Rejected logins in a day; an old password alone stays low", (10, 100))
    rejection_rate = Weight(3.0, "The most in a minute", (6, 60))
    accounts = Weight(6.5, "Accounts that never succeeded, less those that did", (2, 10))
    servers = Weight(3.0, "Servers that rejected it", (3, 20))
    netlogon = Weight(7.0, "Netlogon attempts in a minute; Zerologon needs about 256", (4, 40))
    connections = Weight(2.5, "Brief connections of equal size, if no result is logged", (30, 500))
    connection_rate = Weight(3.0, "The most in a minute", (4, 30))
    per_request = Weight(-2.0, "Clients of this service often connect for each request")
    routine = Weight(
        -3.5, "Hours with them or one account's rejections, if they span the input", (3, 8)
    )
    daily = Weight(-3.5, "Days with such rejections, if they span the input", (1, 4))

    def find(self, activity: Activity) -> pl.DataFrame | None:
        logins = select_internal_events(activity, _IS_LOGIN)
        candidates = (
            self._score_logins(activity, logins),
            self._score_netlogon(activity),
            self._score_flows(activity, logins),
        )
        if not (tables := [rows for rows in candidates if rows is not None]):
            return None
        rows = pl.concat(tables, how="diagonal_relaxed")
        return select_strongest(rows.sort("source", *self.measures), activity.channels)

    def tell(self, row: Row, target: str) -> str:
        account_count = row["account_count"]
        return _SUMMARIES[row["source"]].format(
            attempts=format_count(row["attempt_count"], _NOUNS[row["source"]]),
            target=target,
            accounts=f", for {format_count(account_count, 'account')}" * bool(account_count),
            rate=f"{row['peak_rate']:,.0f}",
        )

    def _score_logins(self, activity: Activity, logins: pl.DataFrame) -> pl.DataFrame | None:
        if logins.is_empty():
            return None
        user = pl.col("user").str.to_lowercase()
        # Windows tries anonymous and guest sessions by itself.
        logins = logins.filter(~user.is_in(["", "guest"]).fill_null(False))
        logins = logins.with_columns(user, day=pl.col("first") // DAY, hour=pl.col("first") // HOUR)
        # A server that passes on its users' logins has many that succeed, which needs passwords.
        valid = logins.filter("succeeded").drop_nulls("user").select("src_ip", "user").unique()
        rejected = logins.filter(_IS_REJECTED).join(
            valid.with_columns(is_valid=True), on=["src_ip", "user"], how="left"
        )
        # A sensor may log one SMB login as an NTLM event too.
        is_duplicate = (_KIND == "smb") & (_KIND == "ntlm").any().over("channel", "hour")
        active_minutes = pl.col("minutes").bitwise_or().bitwise_count_ones()
        rate = (pl.sum("count") / active_minutes).over("src_ip", "hour")
        routine_hours = count_routine_units(activity.period, HOUR).over("src_ip")
        days = (
            rejected.filter(~is_duplicate)
            .with_columns(rate=rate, routine_hours=routine_hours)
            .group_by("src_ip", "day")
            .agg(
                pl.min("first"),
                pl.max("last", "routine_hours"),
                attempt_count=pl.sum("count"),
                peak_rate=pl.max("rate"),
                account_count=pl.col("user").drop_nulls().n_unique(),
                invalid_count=pl.col("user")
                .filter(pl.col("is_valid").is_null())
                .drop_nulls()
                .n_unique(),
                server_count=pl.n_unique("dst_ip"),
                members=pl.col("channel").unique(),
            )
            .join(valid.group_by("src_ip").len("valid_count"), on="src_ip", how="left")
        )
        valid_count = pl.col("valid_count").fill_null(0).cast(pl.Int64)
        spraying = self.accounts(pl.col("invalid_count") - (valid_count - 2).clip(0))
        guessing = self.rejections(pl.col("attempt_count") / valid_count.clip(1))
        guessing += self.rejection_rate("peak_rate")
        breadth = self.servers("server_count")
        log_odds = self.base() + spraying + pl.max_horizontal(guessing, breadth + guessing / 2)
        # Only days that are suspect by themselves make a routine, so typing errors do not.
        days = days.with_columns(log_odds=log_odds)
        routine_days = count_routine_units(activity.period, DAY).over(
            "src_ip", pl.col("log_odds") >= 0
        )
        old_password = self.routine("routine_hours") * (pl.col("account_count") <= 1)
        routine = pl.min_horizontal(self.daily(routine_days), old_password)
        return days.with_columns(
            score=apply_sigmoid(pl.col("log_odds") + routine),
            source=pl.lit("logins"),
            techniques=pl.when(spraying > guessing).then(["T1110.003"]).otherwise(["T1110.001"]),
        )

    def _score_netlogon(self, activity: Activity) -> pl.DataFrame | None:
        if (attempts := select_internal_events(activity, _IS_NETLOGON_ATTEMPT)).is_empty():
            return None
        rows = attempts.group_by("src_ip", "dst_ip").agg(
            attempt_count=pl.sum("count"),
            peak_rate=(pl.col("count") / ACTIVE_MINUTES).max(),
            members=pl.col("channel").unique(),
        )
        return rows.filter(pl.col("attempt_count") >= self.min_attempt_count).with_columns(
            score=apply_sigmoid(self.base() + self.netlogon("peak_rate")),
            account_count=0,
            source=pl.lit("netlogon"),
            techniques=["T1210"],
        )

    def _score_flows(self, activity: Activity, logins: pl.DataFrame) -> pl.DataFrame | None:
        is_domain_service = IS_TCP & _PORT.is_in([KERBEROS_PORT, _RPC_MAPPER_PORT, *_LDAP_PORTS])
        answered_count = pl.col("flows") - pl.col("failures")
        channels = activity.channels.filter(
            "inside", is_login() | is_domain_service, answered_count >= self.min_attempt_count
        )
        if logins.height:  # a connection whose login succeeded is no guess
            successes = logins.filter("succeeded").group_by("channel").agg(pl.sum("count"))
            channels = channels.join(successes, on="channel", how="left").filter(
                2 * pl.col("count").fill_null(0) < answered_count
            )
        if (channels["dst_port"] == _FTP_PORT).any():
            transfers = _count_ftp_transfers(activity.all_visits)
            channels = channels.join(transfers, on=PAIR, how="left").filter(
                (_PORT != _FTP_PORT) | (2 * pl.col("transfer_count").fill_null(0) < answered_count)
            )
        if channels.is_empty() or activity.sampled:
            return None
        sent, received = pl.col("sent"), pl.col("received")
        flows = activity.select_flows(channels, "time", "sent", "received", "failed").filter(
            ~pl.col("failed"), sent >= _MIN_LOGIN_BYTES, sent + received <= self.max_login_bytes
        )
        # The server chooses the size of a rejection. Routine traffic in other minutes has others.
        flows = flows.with_columns(first=pl.col("time") // 60 * 60)
        median = received.quantile(0.5, "lower")
        minutes = flows.group_by("channel", "first").agg(
            count=((received - median).abs() <= _SIZE_TOLERANCE * median).sum()
        )
        assert self.connection_rate.span is not None
        minutes = minutes.join(channels.select("channel", "src_ip", "dst_port"), on="channel")
        rows = (
            minutes.filter(pl.col("count") >= self.connection_rate.span[0])
            .with_columns(last="first")
            .group_by("src_ip", "dst_port")
            .agg(
                attempt_count=pl.sum("count"),
                peak_rate=pl.max("count"),
                routine_hours=count_routine_units(activity.period, HOUR),
                members=pl.col("channel").unique(),
            )
        )
        # One RPC session may need several lookups at the endpoint mapper.
        rate = pl.col("peak_rate") / pl.when(_PORT == _RPC_MAPPER_PORT).then(4).otherwise(1)
        log_odds = self.base() + self.connections("attempt_count") + self.connection_rate(rate)
        log_odds += self.per_request(~_PORT.is_in([*_SESSION_PORTS, _RPC_MAPPER_PORT]))
        return rows.filter(pl.col("attempt_count") >= self.min_attempt_count).with_columns(
            score=apply_sigmoid(log_odds + self.routine("routine_hours")),
            account_count=0,
            source=pl.lit("flows"),
            techniques=["T1110"],
        )


def _count_ftp_transfers(all_visits: pl.DataFrame) -> pl.DataFrame:
    """Count each pair's connections to changing high ports, in either direction.

    An FTP server opens or accepts such data connections only after a successful login.
    """
    visits = all_visits.select(*PAIR, "proto", "dst_port", "inside", "flows", "failures")
    visits = visits.filter("inside", IS_TCP, ANSWERED, _PORT >= 1024)
    return (
        pl.concat([visits, visits.with_columns(src_ip="dst_ip", dst_ip="src_ip")])
        .group_by(PAIR)
        .agg(transfer_count=pl.sum("flows") * (_PORT.n_unique() >= _MIN_DATA_PORT_COUNT))
    )
