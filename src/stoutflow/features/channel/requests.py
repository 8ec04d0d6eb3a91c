"""What the protocol events of a channel show: how its client asks, and what its server presents.

An attacker chooses all of this, so each measure can only add suspicion. A field that the sensor did
not log is null, and counts as harmless.
"""

import polars as pl

_EXECUTABLE_TYPE = (
    r"dosexec|msdownload|msdos-program|portable-executable|x-msi$|x-ms-shortcut|/hta$"
    r"|x-executable|x-elf|x-sharedlib|x-pie|x-mach|x-shellscript|java-(applet|archive|vm)"
)
_BROWSER_AGENT = r"^Mozilla/5\.0 \(.*(AppleWebKit/|Gecko/\d|Trident/7)"
# The default agents of HTTP libraries and script hosts. A product that names itself is not one.
_LIBRARY_AGENT = (
    r"(?i)^$|PowerShell|WinHttp|^(curl|wget|python|go-http|java/|libwww|ruby|node|axios|reqwest"
    r"|autoit|certutil|indy|cpp-httplib|cpprestsdk)"
)
# Operating systems fetch these from every certificate authority's own servers.
_REVOCATION_CHECK = r"(?i)\.(crl|crt|cer|p7c)$|ocsp|^/(\w+/)?M[EF][\w+/%]{40}"
_DOMAIN_IN_SUBJECT = r"CN=[\w*-]+(\.[\w-]+)*\.[A-Za-z]{2,}"
_AGENT, _COUNT, _SUBJECT = pl.col("agent"), pl.col("count"), pl.col("subject")

IS_EXECUTABLE = pl.col("file_type").str.contains(_EXECUTABLE_TYPE).fill_null(False)
_IS_REQUEST = (pl.col("kind") == "http") & pl.col("operation").is_not_null()
_IS_OWN_REQUEST = _IS_REQUEST & ~pl.col("resource").str.contains(_REVOCATION_CHECK).fill_null(False)
_IS_OUTDATED_BROWSER = _AGENT.str.starts_with("Mozilla") & ~_AGENT.str.contains(_BROWSER_AGENT)
_IS_SCRIPTED = _AGENT.str.contains(_LIBRARY_AGENT) | (_IS_OUTDATED_BROWSER & ~pl.col("is_browsing"))
_SMTP_PORT = 25  # whose opportunistic TLS verifies no certificate
_IS_BARE_POST = pl.col("operation").is_in(["POST", "PUT"]) & (pl.col("referrer") == "")


def select_channel_events(events: pl.DataFrame, visits: pl.DataFrame) -> pl.DataFrame:
    """Return the events of `visits`, each with its visit's `group`.

    `is_browsing` says that the client has followed a link between servers with the event's agent.
    """
    is_linked = (pl.col("referrer") != "") & (pl.col("referrer") != pl.col("name"))
    events = events.with_columns(is_browsing=is_linked.any().over("src_ip", "agent"))
    endpoints = ["src_ip", "dst_ip", "dst_port"]
    site = pl.col("site") if "site" in visits else pl.lit(None, pl.String)
    rows = events.join(visits.select(*endpoints, "group", visit_site=site).unique(), on=endpoints)
    # One server may have several sites. An event without a name may belong to any of them.
    is_unnamed = pl.col("site").is_null() | (pl.col("site") == pl.col("dst_ip"))
    return rows.filter(is_unnamed | (pl.col("site") == pl.col("visit_site")))


def measure_requests(events: pl.DataFrame) -> pl.DataFrame:
    """Return for each `group`:

    scripted        the share of its HTTP requests with no agent, a library's or an imitated one
    agent           the agent of one of those; "" if it sent none
    bare_posts      the number of uploads that came from no page
    executable      it fetched a program
    certificate     the subject of a certificate that is self-signed or names no domain
    messages        the client's messages inside held connections
    heartbeats      the most messages in one connection that kept a period, and their `message_gap`
    """
    is_scripted = (_IS_OWN_REQUEST & _IS_SCRIPTED).fill_null(False)
    is_invented = (pl.col("issuer") == _SUBJECT) | ~_SUBJECT.str.contains(_DOMAIN_IN_SUBJECT)
    is_invented &= pl.col("dst_port") != _SMTP_PORT
    heartbeats = (pl.col("message_count") - 1) * (2 * pl.col("message_regularity") - 1).clip(0)
    rows = events.with_columns(
        request_count=_COUNT * _IS_OWN_REQUEST.fill_null(False),
        scripted=_COUNT * is_scripted,
        agent=pl.when(is_scripted).then(_AGENT),
        bare_posts=_COUNT * (_IS_OWN_REQUEST & _IS_BARE_POST).fill_null(False),
        executable=IS_EXECUTABLE,
        certificate=pl.when(is_invented).then(_SUBJECT),
        messages=_COUNT * (pl.col("message_count") - 1).fill_null(0),
        heartbeats=heartbeats.fill_null(0),
    )
    return (
        rows.sort("heartbeats", "message_gap")
        .group_by("group")
        .agg(
            pl.sum("bare_posts", "messages"),
            pl.min("agent", "certificate"),
            pl.any("executable"),
            pl.last("heartbeats", "message_gap"),
            scripted=pl.sum("scripted") / pl.sum("request_count").clip(1),
        )
    )
