"""The fields of DETAIL_SCHEMA in EVE's events."""

from collections.abc import Callable
from typing import Any, NamedTuple

import polars as pl

from stoutflow.read.details import (
    Fields,
    build_kerberos_fields,
    build_rpc_fields,
    convert_magic_to_mime_type,
    extract_certificate_names,
    extract_referrer_host,
    extract_request_path,
    fill_absent,
    is_sensor_signature,
    join_smb_path,
    normalize_certificate_hash,
    normalize_mime_type,
    reverse_distinguished_name,
    strip_domain,
)

CONNECTION_DETAIL_FIELDS = (
    *("tx_id", "http/http_user_agent", "http/http_refer", "http/http_content_type", "http/status"),
    *("tls/issuerdn", "tls/fingerprint", "tls/ja4", "tls/subjectaltname"),
)
FILE_FIELDS = ("flow_id", "src_ip", "src_port", "fileinfo/tx_id", "fileinfo/magic", "fileinfo/size")
_KERBEROS_PORTS = ["88", "750"]
_SMB_OPERATIONS = {
    **dict.fromkeys(("SESSION_SETUP", "SESSION_SETUP_ANDX"), "session_setup"),
    **dict.fromkeys(("TREE_CONNECT", "TREE_CONNECT_ANDX"), "tree_connect"),
    **dict.fromkeys(("CREATE", "NT_CREATE_ANDX"), "create"),
    **dict.fromkeys(("WRITE", "WRITE_ANDX", "WRITE_AND_CLOSE"), "write"),
}


def _build_struct(*names: str, **nested: Any) -> pl.Struct:
    return pl.Struct(dict.fromkeys(names, pl.String) | nested)


_INTERFACES = pl.List(_build_struct("uuid"))
NESTED_DETAIL_TYPES = {
    "ssh/client": _build_struct("proto_version", "software_version"),
    "smb/ntlmssp": _build_struct("user", "host"),
    "smb/dcerpc": _build_struct("request", "opnum", interfaces=_INTERFACES),
    "dcerpc/req": _build_struct("opnum"),
    "dcerpc/interfaces": _INTERFACES,
}


def attach_files(requests: pl.DataFrame, files: pl.DataFrame) -> pl.DataFrame:
    """Add the response's `magic` and the `request_bytes` from each request's fileinfo events."""
    keys = ["flow_id", "fileinfo/tx_id", "src_ip", "src_port"]
    bodies = files.group_by(keys).agg(
        magic=pl.first("fileinfo/magic"),
        request_bytes=pl.col("fileinfo/size").cast(pl.Int64, strict=False).sum(),
    )
    for sender, column in (("dest", "magic"), ("src", "request_bytes")):
        requests = requests.join(
            bodies.select(*keys, column),
            left_on=["flow_id", "tx_id", f"{sender}_ip", f"{sender}_port"],
            right_on=keys,
            how="left",
            maintain_order="left",
        )
    return requests


def build_http_details() -> Fields:
    # Only the extended form has the method and the referrer. HTTP/2 has its headers elsewhere.
    method, is_http1 = pl.col("http/http_method"), pl.col("http/version").ne_missing("2")
    return {
        "operation": method,
        "resource": extract_request_path(pl.col("http/url")),
        "status": pl.col("http/status"),
        "agent": fill_absent(pl.col("http/http_user_agent"), is_http1 & method.is_not_null()),
        "referrer": extract_referrer_host(
            fill_absent(pl.col("http/http_refer"), is_http1 & method.is_not_null())
        ),
        "file_type": convert_magic_to_mime_type(pl.col("magic")).fill_null(
            normalize_mime_type(pl.col("http/http_content_type"))
        ),
        "request_bytes": pl.col("request_bytes"),
    }


def build_tls_details() -> Fields:
    """`ja3` is an object with a hash. `ja4` is a string, or such an object in some builds."""
    return {
        "ja3": pl.coalesce("tls/ja3", "quic/ja3").str.extract(r"\b([\da-f]{32})\b"),
        "ja4": pl.coalesce("tls/ja4", "quic/ja4").str.extract(r"(\w{10}_[\da-f]{12}_[\da-f]{12})"),
        "subject": reverse_distinguished_name(pl.col("tls/subject")),
        "issuer": reverse_distinguished_name(pl.col("tls/issuerdn")),
        "certificate_hash": normalize_certificate_hash(pl.col("tls/fingerprint")),
        "certificate_names": extract_certificate_names(pl.col("tls/subjectaltname")),
    }


def _build_ssh_fields() -> list[Fields]:
    client = pl.col("ssh/client").struct
    agent = "SSH-" + client["proto_version"] + "-" + client["software_version"]
    return [{"where": agent.is_not_null(), "kind": pl.lit("ssh"), "agent": agent}]


def _build_kerberos_fields() -> list[Fields]:
    def get_name(key: str) -> pl.Expr:
        return pl.col(f"krb5/{key}").replace(["<empty>", "<none>"], None)

    message, error = pl.coalesce("krb5/failed_request", "krb5/msg_type"), pl.col("krb5/error_code")
    request_type = message.str.extract("^KRB_(AS|TGS)_")
    fields = build_kerberos_fields(request_type, get_name("cname"), error, error.is_null())
    return [
        fields
        | {
            "where": error.is_not_null() | message.is_in(["KRB_AS_REP", "KRB_TGS_REP"]),
            "is_swapped": pl.col("src_port").is_in(_KERBEROS_PORTS),
            "resource": get_name("sname"),
            "cipher": get_name("ticket_encryption"),
        }
    ]


def _build_smb_fields() -> list[Fields]:
    command, status = pl.col("smb/command").str.extract("_COMMAND_(.*)"), pl.col("smb/status")
    operation = command.replace_strict(_SMB_OPERATIONS, default=None)
    login, call = pl.col("smb/ntlmssp").struct, pl.col("smb/dcerpc").struct
    is_login, is_ntlm = operation == "session_setup", login["user"].is_not_null()
    share = pl.coalesce("smb/share", "smb/named_pipe").replace("", None)
    file_name = pl.col("smb/filename").replace("<share_root>", None)
    # Only a file's read and write events name its share, so the others take that of their tree.
    share = share.fill_null(share.forward_fill().over("flow_id", "smb/tree_id"))
    message = {
        "where": operation.is_not_null()
        & call["request"].is_null()
        & status.ne_missing("STATUS_MORE_PROCESSING_REQUIRED"),
        "kind": pl.when(is_ntlm).then(pl.lit("ntlm")).otherwise(pl.lit("smb")),
        "operation": pl.when(~is_ntlm).then(operation),
        "resource": pl.when(~is_login).then(join_smb_path(share, file_name)),
        "status": status,
        "succeeded": pl.when(is_login).then(status == "STATUS_SUCCESS"),
        "user": strip_domain(login["user"]),
        "workstation": login["host"],
    }
    return [message, _build_call_fields(call["interfaces"], call["opnum"])]


def _build_dcerpc_fields() -> list[Fields]:
    return [_build_call_fields(pl.col("dcerpc/interfaces"), pl.col("dcerpc/req").struct["opnum"])]


def _build_call_fields(interfaces: pl.Expr, operation_number: pl.Expr) -> Fields:
    """Before Suricata 7, a request has no interface, and takes that of its flow's last bind."""
    uuid = interfaces.list.first().struct["uuid"].forward_fill().over("flow_id")
    is_call = operation_number.is_not_null() & uuid.is_not_null()
    return build_rpc_fields(uuid, operation_number) | {"where": is_call}


def _build_alert_fields() -> list[Fields]:
    return [
        {
            "where": is_sensor_signature(pl.col("alert/signature"))
            & pl.col("src_ip").is_not_null(),
            "is_swapped": pl.col("direction").eq_missing("to_client"),
            "kind": pl.lit("alert"),
            "operation": pl.col("alert/signature"),
            "resource": pl.col("alert/category"),
            "status": pl.col("alert/severity"),
        }
    ]


class DetailEvent(NamedTuple):
    """An event type that gives no hostname."""

    fields: tuple[str, ...]
    # Returns parts for `build_events`. `is_swapped` marks the rows whose source is the server.
    build_parts: Callable[[], list[Fields]]


def _prefix_keys(event_type: str, keys: str) -> tuple[str, ...]:
    return tuple(f"{event_type}/{key}" for key in keys.split())


DETAIL_EVENTS = {
    "ssh": DetailEvent(("ssh/client",), _build_ssh_fields),
    "krb5": DetailEvent(
        _prefix_keys("krb5", "msg_type failed_request error_code cname sname ticket_encryption"),
        _build_kerberos_fields,
    ),
    "smb": DetailEvent(
        _prefix_keys("smb", "command status tree_id share named_pipe filename ntlmssp dcerpc"),
        _build_smb_fields,
    ),
    "dcerpc": DetailEvent(_prefix_keys("dcerpc", "req interfaces"), _build_dcerpc_fields),
    "alert": DetailEvent(
        ("direction", *_prefix_keys("alert", "signature category severity")), _build_alert_fields
    ),
}
