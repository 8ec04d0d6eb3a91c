"""Remote execution on any local host: services, scheduled tasks, WMI, DCOM and WinRM."""

import polars as pl

from stoutflow.features.channel.activity import DAY, Activity
from stoutflow.features.channel.conversations import ANSWERED
from stoutflow.features.channel.internal import (
    PAIR,
    count_routine_units,
    find_callbacks,
    is_routine,
    is_rpc_call,
    select_internal_events,
    select_strongest,
)
from stoutflow.flows.direction import IS_TCP
from stoutflow.formatting import format_list
from stoutflow.signals.core.signal import Row, Signal
from stoutflow.signals.core.thresholds import Limit, Weight, apply_sigmoid

_METHOD, _PORT, _RESOURCE = pl.col("method"), pl.col("dst_port"), pl.col("resource")
_SMB_PORTS, _WINRM_PORTS = [139, 445], [5985, 5986]
_ADMIN_SHARE = r"(?i)(^|\\)(admin|[a-z])\$"
_EXECUTABLE = r"(?i)\.(exe|dll|sys|com|scr|bat|cmd|ps1|vbs|js|hta|msi)$"
_IDISPATCH = "IDispatch|00020400-0000-0000-c000-000000000046"
_CALLS = {
    "service": is_rpc_call("svcctl", r"Create(Wow)?Service\w*|44|45|60"),
    "reconfiguration": is_rpc_call("svcctl", "ChangeServiceConfig[AW]"),
    "task": is_rpc_call("ITaskSchedulerService|atsvc", "SchRpcRegisterTask|(Netr)?JobAdd"),
    "wmi": is_rpc_call("IWbemServices", "ExecMethod(Async)?"),
    "dcom": is_rpc_call(_IDISPATCH, "Invoke|6"),
}
_METHODS = {  # the description and the ATT&CK technique
    "service": ("a new service", "T1569.002"),
    "reconfiguration": ("a reconfigured service", "T1569.002"),
    "task": ("a scheduled task", "T1053.005"),
    "wmi": ("WMI methods", "T1047"),
    "dcom": ("DCOM automation", "T1021.003"),
    "winrm": ("WinRM", "T1021.006"),
    "executable": ("an executable on an administrative share", "T1570"),
    "upload": ("an upload over SMB", "T1021.002"),
}
_POLLING_METHODS = ["wmi", "dcom", "winrm"]  # which monitors use all day
_COLUMNS = (*PAIR, "channel", "method", "first", "last", "minute_count")
_MIN_WINRM_BYTES = 2000  # from the client, with its authentication; a port scan sends fewer
_MIN_UPLOAD_BYTES = 50_000


class RemoteExecution(Signal):
    name, title, signature_id = "remote_execution", "Remote execution", 1900023
    finds = "Programs started on another local host by a service, a task, WMI, DCOM or WinRM"
    benign_explanation = "An administrator at work, or software deployment."
    category = "Attempted Administrator Privilege Gain"
    subject = "server"
    measures = ("target_count",)

    max_delay_seconds = Limit(900, "Seconds within which a victim starts to call out")
    max_winrm_client_count = Limit(4, "Local clients of WinRM; an event collector has more")
    base = Weight(-3.0, "Administrators use the same tools")
    installed = Weight(3.3, "It created a service or a scheduled task")
    invoked = Weight(1.5, "It used WMI methods, DCOM or WinRM, or reconfigured a service")
    copied = Weight(2.0, "It put an executable on an administrative share")
    with_smb = Weight(0.8, "It also opened SMB there at that time, as for a command's output")
    spreading = Weight(1.4, "Hosts on which it did so in a day", (1, 4))
    callback = Weight(2.2, "The host then began to contact a suspect target")
    repeated = Weight(2.0, "The client had used that target, or its rare port, before")
    daily = Weight(-5.0, "Days on which it used the method, if they span the input", (1, 3))
    polling = Weight(
        -5.0, "Minutes with a method that monitors use, if they span the input", (3, 12)
    )

    def find(self, activity: Activity) -> pl.DataFrame | None:
        candidates = (_list_calls(activity), self._list_sessions(activity))
        if not (tables := [rows.select(_COLUMNS) for rows in candidates if rows is not None]):
            return None
        actions, period = pl.concat(tables, how="vertical_relaxed"), activity.period
        poll_count = pl.sum("minute_count") * is_routine(period)
        routine = pl.min_horizontal(
            self.daily(count_routine_units(period, DAY).over("src_ip", "method")),
            self.polling(poll_count.over("src_ip", "method")) * _METHOD.is_in(_POLLING_METHODS),
        )
        # An upload counts only with a repeated callback, which no routine explains.
        is_upload = _METHOD == "upload"
        actions = actions.with_columns(routine=routine * ~is_upload, day=pl.col("first") // DAY)
        actions = actions.with_columns(has_smb=self._has_concurrent_smb(activity, actions))
        callbacks = find_callbacks(actions, activity.all_visits, self.max_delay_seconds)
        pairs = actions.group_by(PAIR).agg(
            pl.min("day"),
            pl.col("routine").filter(~is_upload | is_upload.all()).max(),
            pl.col("has_smb").any(),
            methods=_METHOD.unique().sort(),
            members=pl.col("channel").unique(),
        )

        def uses(*methods: str) -> pl.Expr:
            return pl.any_horizontal(pl.col("methods").list.contains(name) for name in methods)

        is_installed = uses("service", "task")
        is_invoked = uses("wmi", "dcom", "winrm", "reconfiguration") & ~is_installed
        is_upload_only = ~(is_installed | is_invoked | uses("executable"))
        pairs = (
            pairs.join(callbacks, on=PAIR, how="left")
            .with_columns(pl.col("is_repeated").fill_null(False))
            .filter(~is_upload_only | pl.col("is_repeated"))
            .with_columns(target_count=pl.len().over("src_ip", "day", pl.col("routine") < 0))
        )
        log_odds = (
            self.base()
            + self.installed(is_installed)
            + self.invoked(is_invoked)
            + self.copied(uses("executable"))
            + self.with_smb(is_invoked & pl.col("has_smb"))
            + self.spreading("target_count")
            + self.callback(pl.col("callback_target").is_not_null())
            + self.repeated("is_repeated")
            + pl.col("routine")
        )
        ids = {method: technique for method, (_, technique) in _METHODS.items()}
        techniques = pl.element().replace_strict(ids, return_dtype=pl.String).unique().sort()
        return select_strongest(
            pairs.sort("dst_ip").with_columns(
                score=apply_sigmoid(log_odds), techniques=pl.col("methods").list.eval(techniques)
            ),
            activity.channels,
        )

    def tell(self, row: Row, target: str) -> str:
        methods = format_list([_METHODS[name][0] for name in row["methods"]], "methods")
        text = f"used {methods} on {target}, which can start programs there"
        if row["callback_target"]:
            text += f"; {row['dst_ip']} then began to contact {row['callback_target']}"
        return text

    def _list_sessions(self, activity: Activity) -> pl.DataFrame | None:
        """Return the WinRM sessions and SMB uploads, which flows alone show, by the minute."""
        sent, is_winrm = pl.col("sent"), _PORT.is_in(_WINRM_PORTS)
        is_session = (is_winrm & (sent >= _MIN_WINRM_BYTES)) | (
            _PORT.is_in(_SMB_PORTS) & (sent >= _MIN_UPLOAD_BYTES)
        )
        is_session &= pl.col("inside") & IS_TCP & ANSWERED
        if (channels := activity.channels.filter(is_session)).is_empty():
            return None
        columns = (*PAIR, "proto", "dst_port", "inside", "sent", "flows", "failures")
        clients = activity.all_visits.select(columns).filter(is_session, is_winrm)
        collectors = clients.filter(
            pl.n_unique("src_ip").over("dst_ip") > self.max_winrm_client_count
        )
        channels = channels.filter(
            ~(is_winrm & pl.col("dst_ip").is_in(collectors["dst_ip"].implode()))
        )
        flows = activity.select_flows(channels, *PAIR, "dst_port", "time", "sent", "received")
        is_upload = (sent >= _MIN_UPLOAD_BYTES) & (sent > pl.col("received"))
        flows = flows.filter(pl.when(is_winrm).then(sent >= _MIN_WINRM_BYTES).otherwise(is_upload))
        method = pl.when(is_winrm).then(pl.lit("winrm")).otherwise(pl.lit("upload"))
        return (
            flows.group_by(*PAIR, "channel", method=method, minute=pl.col("time") // 60)
            .agg(first=pl.min("time"), last=pl.max("time"))
            .with_columns(minute_count=1 / pl.len().over("src_ip", "method", "minute"))
        )

    @staticmethod
    def _has_concurrent_smb(activity: Activity, actions: pl.DataFrame) -> pl.Series:
        """Return for each action whether its pair began an SMB connection within a minute."""
        channels = activity.channels.filter(_PORT.is_in(_SMB_PORTS), ANSWERED)
        channels = channels.join(actions, on=PAIR, how="semi")
        flows = activity.select_flows(channels, *PAIR, "time").drop("channel").sort("time")
        nearest = actions.with_row_index().sort("first").join_asof(
            flows, left_on="first", right_on="time", by=PAIR, strategy="nearest", tolerance=60,
            check_sortedness=False,
        )  # fmt: skip
        return nearest.sort("index")["time"].is_not_null()


def _list_calls(activity: Activity) -> pl.DataFrame | None:
    """Return the events that show a `method`. `minute_count` sums to the minutes with it."""
    is_smb, operation = pl.col("kind") == "smb", pl.col("operation")
    is_on_admin_share = is_smb & _RESOURCE.str.contains(_ADMIN_SHARE)
    is_executable = is_smb & (operation == "write") & _RESOURCE.str.contains(_EXECUTABLE)
    predicate = pl.any_horizontal(*_CALLS.values(), is_on_admin_share, is_executable)
    if (events := select_internal_events(activity, predicate)).is_empty():
        return None
    # A sensor may log a file's name without its share.
    has_admin_share = is_on_admin_share.any().over("channel", pl.col("first") // 3600)
    is_copied = is_executable & (
        is_on_admin_share | (has_admin_share & ~_RESOURCE.str.starts_with("\\\\"))
    )
    cases = _CALLS | {"executable": is_copied}
    method = pl.coalesce(pl.when(is_match).then(pl.lit(name)) for name, is_match in cases.items())
    minutes = pl.col("minutes").bitwise_or().bitwise_count_ones() / pl.len()
    return (
        events.with_columns(method=method)
        .drop_nulls("method")
        .with_columns(minute_count=minutes.over("src_ip", "method", pl.col("first") // 3600))
    )
