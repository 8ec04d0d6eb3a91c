"""Conversions that give the fields of DETAIL_SCHEMA the same values for every source."""

import polars as pl

from stoutflow.flows.encoding import TEXT, map_text
from stoutflow.flows.rpc import INTERFACE_NAMES, OPERATION_NAMES

type Fields = dict[str, pl.Expr]

_EXECUTABLE_TYPE = "application/x-dosexec"
_TYPE_ALIASES = dict.fromkeys(
    (
        "application/x-msdownload",
        "application/x-msdos-program",
        "application/vnd.microsoft.portable-executable",
    ),
    _EXECUTABLE_TYPE,
)
# Patterns for libmagic's descriptions, with the MIME type that Zeek gives the same content
_MAGIC_TYPES = {
    r"^(PE32|MS-DOS executable)": _EXECUTABLE_TYPE,
    r"^ELF .*shared object": "application/x-sharedlib",
    r"^ELF ": "application/x-executable",
    r"^Mach-O": "application/x-mach-o-executable",
    r"^compiled Java class": "application/x-java-applet",
    r"^Java archive": "application/java-archive",
    r"^Zip archive": "application/zip",
    r"^Microsoft Cabinet": "application/vnd.ms-cab-compressed",
    r"^Composite Document File": "application/msword",
    r"^PDF document": "application/pdf",
    r"shell script": "text/x-shellscript",
    r"^HTML document": "text/html",
    r"^PNG image": "image/png",
    r"^JPEG image": "image/jpeg",
    r"^GIF image": "image/gif",
}
# With these errors a KDC asks for another request, so they are not the result of a login.
_KERBEROS_RETRIES = ["KDC_ERR_PREAUTH_REQUIRED", "KRB_ERR_RESPONSE_TOO_BIG"]
_OPERATIONS = {
    f"{interface} {number}": name
    for interface, names in OPERATION_NAMES.items()
    for number, name in names.items()
}


def parse_boolean(text: pl.Expr) -> pl.Expr:
    is_true = text.is_in(["T", "true", "True", "success"])
    return pl.when(is_true | text.is_in(["F", "false", "False", "failure"])).then(is_true)


def fill_absent(value: pl.Expr, is_logged: pl.Expr) -> pl.Expr:
    """Return "" for a null `value` in the rows where the sensor would have logged one."""
    return value.fill_null(pl.when(is_logged).then(pl.lit("")))


def extract_referrer_host(url: pl.Expr) -> pl.Expr:
    """A value that is no URL is retained, because "" means that there was no header."""
    host = url.str.extract(r"^[a-zA-Z][\w+.-]*://(?:[^/?#]*@)?(\[[^\]]*\]|[^/?#:]+)")
    return host.fill_null(url).str.to_lowercase()


def extract_request_path(target: pl.Expr) -> pl.Expr:
    """Remove the scheme and host, which a request to a proxy has in its target."""
    return target.str.replace(r"^(?i:https?)://[^/?#]*/?", "/")


def normalize_mime_type(text: pl.Expr) -> pl.Expr:
    """`text` is a Content-Type header or a list of types, of which the first is returned."""

    def convert(values: pl.Expr) -> pl.Expr:
        return values.str.to_lowercase().str.extract(r"([\w.+-]+/[\w.+-]+)").replace(_TYPE_ALIASES)

    return map_text(text, convert, pl.String())


def convert_magic_to_mime_type(magic: pl.Expr) -> pl.Expr:
    def convert(values: pl.Expr) -> pl.Expr:
        return pl.coalesce(
            pl.when(values.str.contains(pattern)).then(pl.lit(mime_type))
            for pattern, mime_type in _MAGIC_TYPES.items()
        )

    return map_text(magic, convert, pl.String())


def normalize_certificate_hash(text: pl.Expr) -> pl.Expr:
    """`text` is one hash or a chain's list of hashes, which starts with the server's."""

    def convert(values: pl.Expr) -> pl.Expr:
        digits = values.str.to_lowercase().str.replace_all(":", "", literal=True)
        return digits.str.extract(r"\b([\da-f]{64}|[\da-f]{40})\b")

    return map_text(text, convert, pl.String())


def reverse_distinguished_name(text: pl.Expr) -> pl.Expr:
    """Convert Suricata's "C=US, O=A, Inc., CN=b" to RFC 4514's order, separator and escapes."""

    def convert(values: pl.Expr) -> pl.Expr:
        separated = values.str.replace_all(r", ([\w.]+=)", "\n$1")
        escaped = separated.str.replace_all(",", r"\,", literal=True)
        return escaped.str.split("\n").list.reverse().list.join(",")

    return map_text(text, convert, pl.String())


def extract_certificate_names(text: pl.Expr) -> pl.Expr:
    """Convert a list of subject alternative names to comma-separated names without wildcards."""

    def convert(values: pl.Expr) -> pl.Expr:
        names = values.str.to_lowercase().str.extract_all(r"[\w-]+(?:\.[\w-]+)+")
        return names.list.unique(maintain_order=True).list.join(",")

    return map_text(text, convert, TEXT)


def is_sensor_signature(signature: pl.Expr) -> pl.Expr:
    """Exclude stoutflow's own alerts, which may be written beside a sensor's."""
    return ~signature.str.starts_with("stoutflow: ")


def extract_aliases(answers: pl.Expr) -> pl.Expr:
    """Return the hostnames among comma-separated records, such as CNAME targets, or null."""
    is_hostname = pl.element().str.contains(r"^[\w.-]+\.[a-z][\w-]*$")
    records = answers.str.to_lowercase().str.replace_all(r"\.(,|$)", "$1").str.split(",")
    return records.list.filter(is_hostname).list.join(",").replace("", None)


def strip_domain(account: pl.Expr) -> pl.Expr:
    return account.str.replace(r"^.*\\", "").str.replace(r"@.*", "")


def join_smb_path(share: pl.Expr, file_name: pl.Expr) -> pl.Expr:
    r"""Return \\server\share\file, or whichever of the two parts is not null."""
    share = share.str.replace(r"^\\+", r"\\")
    path = pl.concat_str(share, file_name.str.strip_chars_start("\\"), separator="\\")
    return pl.coalesce(path, share, file_name.str.strip_chars_start("\\"))


def build_kerberos_fields(
    request_type: pl.Expr, account: pl.Expr, error: pl.Expr, succeeded: pl.Expr
) -> Fields:
    return {
        "kind": pl.lit("kerberos"),
        "operation": request_type,
        "user": strip_domain(account),
        "status": error,
        "succeeded": pl.when(~error.is_in(_KERBEROS_RETRIES).fill_null(False)).then(succeeded),
    }


def build_rpc_fields(uuid: pl.Expr, operation_number: pl.Expr) -> Fields:
    uuid = uuid.str.to_lowercase()
    interface = uuid.replace_strict(INTERFACE_NAMES, default="unknown-" + uuid)
    key = interface + " " + operation_number
    return {
        "kind": pl.lit("rpc"),
        "resource": interface,
        "operation": key.replace_strict(_OPERATIONS, default="unknown-" + operation_number),
    }
