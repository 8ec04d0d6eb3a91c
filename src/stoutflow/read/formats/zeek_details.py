"""The fields of DETAIL_SCHEMA in Zeek's logs."""

from collections.abc import Callable
from typing import NamedTuple

import polars as pl

from stoutflow.flows.hostnames import UNNAMED_SERVER
from stoutflow.read.details import (
    Fields,
    build_kerberos_fields,
    extract_certificate_names,
    extract_referrer_host,
    extract_request_path,
    fill_absent,
    join_smb_path,
    normalize_certificate_hash,
    normalize_mime_type,
    parse_boolean,
    strip_domain,
)

type GetField = Callable[[str], pl.Expr]  # null if the field is unset, or is not in the log

HTTP_DETAIL_FIELDS = (
    *("user_agent", "referrer", "status_code", "resp_mime_types", "request_body_len"),
)
TLS_DETAIL_FIELDS = ("issuer", "ja3", "ja4", "cert_chain_fps", "resp_certificate_sha1")
_SMB_OPERATIONS = {
    **dict.fromkeys(("SMB::FILE_OPEN", "SMB::PIPE_OPEN"), "create"),
    **dict.fromkeys(("SMB::FILE_WRITE", "SMB::PIPE_WRITE"), "write"),
}


def build_http_details(get_field: GetField, is_logged: Callable[[str], pl.Expr]) -> Fields:
    def get_header(name: str) -> pl.Expr:
        return fill_absent(get_field(name), is_logged(name) & get_field("method").is_not_null())

    return {
        "operation": get_field("method"),
        "resource": extract_request_path(get_field("uri")),
        "status": get_field("status_code"),
        "agent": get_header("user_agent"),
        "referrer": extract_referrer_host(get_header("referrer")),
        "file_type": normalize_mime_type(get_field("resp_mime_types")),
        "request_bytes": get_field("request_body_len").cast(pl.Int64, strict=False),
    }


def build_tls_details(get_field: GetField) -> Fields:
    hashes = pl.coalesce(get_field("cert_chain_fps"), get_field("resp_certificate_sha1"))
    return {
        **{name: get_field(name) for name in ("ja3", "ja4", "subject", "issuer")},
        "certificate_hash": normalize_certificate_hash(hashes),
    }


def _build_ssh_fields(get_field: GetField) -> Fields:
    has_result = pl.coalesce(get_field("auth_attempts"), get_field("auth_success")).is_not_null()
    return {
        "where": has_result | get_field("client").str.starts_with("SSH-"),
        "kind": pl.lit("ssh"),
        "agent": get_field("client"),
        "succeeded": parse_boolean(get_field("auth_success")),
    }


def _build_kerberos_fields(get_field: GetField) -> Fields:
    request_type, account = (
        get_field("request_type"),
        get_field("client").str.replace("/[^/]*$", ""),
    )
    succeeded = parse_boolean(get_field("success"))
    return build_kerberos_fields(request_type, account, get_field("error_msg"), succeeded) | {
        "where": request_type.is_in(["AS", "TGS"]),
        "resource": get_field("service"),
        "cipher": get_field("cipher"),
    }


def _build_ntlm_fields(get_field: GetField) -> Fields:
    succeeded = parse_boolean(get_field("success"))
    names = pl.coalesce(map(get_field, DETAIL_LOGS["ntlm"].markers))
    return {
        "where": names.is_not_null() | (get_field("username") + get_field("success")).is_not_null(),
        "kind": pl.lit("ntlm"),
        # Zeek leaves the name unset in an anonymous login.
        "user": fill_absent(strip_domain(get_field("username")), succeeded.is_not_null()),
        "workstation": get_field("hostname"),
        "succeeded": succeeded,
        "status": "STATUS_" + get_field("status"),  # before Zeek 2.6
    }


def _build_share_fields(get_field: GetField) -> Fields:
    return {
        "where": get_field("share_type").is_not_null() & get_field("path").is_not_null(),
        "kind": pl.lit("smb"),
        "operation": pl.lit("tree_connect"),
        "resource": join_smb_path(get_field("path"), pl.lit(None, pl.String)),
    }


def _build_file_fields(get_field: GetField) -> Fields:
    operation = get_field("action").replace_strict(_SMB_OPERATIONS, default=None)
    return {
        "where": operation.is_not_null(),
        "kind": pl.lit("smb"),
        "operation": operation,
        "resource": join_smb_path(get_field("path"), get_field("name")),
    }


def _build_rpc_fields(get_field: GetField) -> Fields:
    return {
        "where": get_field("endpoint").is_not_null(),
        "kind": pl.lit("rpc"),
        "resource": get_field("endpoint"),
        "operation": get_field("operation"),
    }


def _build_notice_fields(get_field: GetField) -> Fields:
    """A notice about several connections, such as a scan, has at most `src`, `dst` and `p`."""
    client = pl.coalesce(get_field("id_orig_h"), get_field("src"))
    return {
        "where": get_field("note").is_not_null() & client.is_not_null(),
        "kind": pl.lit("alert"),
        "client": client,
        "server": pl.coalesce(get_field("id_resp_h"), get_field("dst"), pl.lit(UNNAMED_SERVER)),
        "server_port": pl.coalesce(get_field("id_resp_p"), get_field("p")),
        "operation": get_field("note"),
        "resource": get_field("msg"),
    }


def _build_certificate_fields(get_field: GetField) -> Fields:
    """Since Zeek 4.1, ssl.log has only a certificate's hash, and x509.log has no endpoints."""
    is_leaf = parse_boolean(get_field("host_cert")).fill_null(True)
    return {
        "where": is_leaf
        & (get_field("fingerprint") + get_field("certificate_issuer")).is_not_null(),
        "kind": pl.lit("certificate"),
        "client": pl.lit(UNNAMED_SERVER),
        "server": pl.lit(UNNAMED_SERVER),
        "certificate_hash": normalize_certificate_hash(get_field("fingerprint")),
        "subject": get_field("certificate_subject"),
        "issuer": get_field("certificate_issuer"),
        "certificate_names": extract_certificate_names(get_field("san_dns")),
    }


class DetailLog(NamedTuple):
    """A log whose events give no hostname."""

    markers: tuple[str, ...]  # fields, of which any identifies the log
    fields: tuple[str, ...]  # the other fields that `build_fields` reads
    build_fields: Callable[[GetField], Fields]


DETAIL_LOGS = {
    "ssh": DetailLog(("auth_attempts", "auth_success", "host_key"), ("client",), _build_ssh_fields),
    "kerberos": DetailLog(
        ("request_type",),
        ("client", "service", "success", "error_msg", "cipher"),
        _build_kerberos_fields,
    ),
    "ntlm": DetailLog(
        ("hostname", "domainname", "server_nb_computer_name"),
        ("username", "success", "status"),
        _build_ntlm_fields,
    ),
    "smb_mapping": DetailLog(("share_type",), ("path",), _build_share_fields),
    "smb_files": DetailLog(("action",), ("path", "name"), _build_file_fields),
    "dce_rpc": DetailLog(("endpoint",), ("operation",), _build_rpc_fields),
    "notice": DetailLog(("note",), ("msg", "src", "dst", "p"), _build_notice_fields),
    "x509": DetailLog(
        ("fingerprint",),
        ("certificate.subject", "certificate.issuer", "san.dns", "host_cert"),
        _build_certificate_fields,
    ),
}
