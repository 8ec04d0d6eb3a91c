"""Command channels: persistent contact with an anomalous target.

An attacker can avoid periodicity, but not presence. Only some terms read sizes and outcomes, so
setting those to their minimum gives a lower bound on the score under padding.
"""

from collections.abc import Iterator

import polars as pl

from stoutflow.context.assets import MAIL
from stoutflow.features.channel.activity import DAY, HOUR, Activity
from stoutflow.features.channel.conversations import SERVICE_KEY
from stoutflow.features.channel.expressions import (
    attach_columns,
    count_distinct,
    has_match,
    hash_keys,
    scale_log,
)
from stoutflow.features.channel.requests import (
    IS_EXECUTABLE,
    measure_requests,
    select_channel_events,
)
from stoutflow.features.channel.timing import measure_concurrency, measure_presence
from stoutflow.formatting import format_bytes, format_count, format_duration
from stoutflow.signals.core.anomaly import AnomalousTargetSignal
from stoutflow.signals.core.signal import TROJAN, Row, get_effective_prevalence, is_p2p_peer
from stoutflow.signals.core.thresholds import Limit, Weight, apply_sigmoid

_MAIL_SUBMISSION_PORTS, _MAIL_RETRIEVAL_PORTS = [25, 465, 587], [110, 143, 993, 995]
_PORT = pl.col("dst_port")
_MESSAGE_FRAME_BYTES = (75, 400)  # the mean: above bare acknowledgements, and below a transfer
_MIN_ALIAS_COUNT, _MIN_DESCRIBED_HEARTBEATS = 3, 4
_MIN_RELATED_LOG_ODDS, _MIN_RELATED_EVIDENCE = -2.0, 0.8


class C2(AnomalousTargetSignal):
    name, title, signature_id = "c2", "Command channel", 1900013
    finds = (
        "A strange target that the host stays in touch with, or that several weak signs point to"
    )
    category = TROJAN
    behaviour = "staying in touch"
    measures = (
        "strangeness",
        "present",
        "coverage",
        "contacts",
        "company",
        "sent",
        "received",
        "messages",
        "related",
    )
    repeats = ("fanout",)
    subsumes = ("beacon", "long", "rare", "upload", "flood", "remote_service")
    techniques = ("T1071",)

    base = Weight(-6.0, "Neither a strange target nor a steady habit is enough by itself")

    gap = Limit(600, "Seconds for which a contact counts as presence")
    duration = Weight(2.2, "Seconds of presence", (1200, DAY / 2), key="lasting")
    always_on = Weight(1.3, "The share of the host's hours with a contact", (0.3, 0.9))
    contacts = Weight(1.8, "Contacts, which include requests inside one connection", (4, 200))
    many_contacts = Weight(0.7, "The same, further on", (500, 5000), key="relentless")

    max_delay_seconds = Limit(600, "Seconds within which one sign follows another", key="soon")
    download = Weight(1.0, "It began soon after bytes came in clear from a stranger", (2e4, 2e5))
    ip_check = Weight(
        1.0, "The host asked for its own public address around then", key="own_address"
    )
    upload = Weight(2.8, "Bytes sent, if they are several times those received", (1e5, 2e6))
    mail = Weight(1.8, "The host sends mail there, but is no mail server and reads none there")
    dead = Weight(1.4, "Attempts a minute on a TCP server that never answers", (2, 10))

    scripted = Weight(1.1, "The share of its requests with no agent, a library's or an old one")
    bare_post = Weight(0.9, "It posts data from no page")
    executable = Weight(1.5, "It fetched a program there, or from a stranger just before")
    certificate = Weight(1.2, "The server's certificate is self-signed, or names no domain")
    heartbeat = Weight(2.0, "Messages inside one connection that keep a period", (3, 20))
    small_packets = Weight(0.8, "Or small packets in a held connection, in a log", (20, 400))
    connection_rate = Weight(1.2, "Connections a minute, kept up for 50 or more", (6, 60))
    related = Weight(1.6, "The host's suspect targets that began within minutes, with this", (1, 5))

    popular = Weight(
        -5.0, "Public lists know the site, and something vouches for its name", key="famous"
    )
    prevalent = Weight(-3.5, "Many local hosts use the target", key="shared")
    concurrent = Weight(
        -1.5,
        "Contacts come with those to famous sites, as a page's do",
        (0.2, 0.7),
        key="in_company",
    )
    bulk = Weight(
        -2.0, "Bytes received briefly from a known site or a network that others use", (2e6, 2e7)
    )
    datagrams = Weight(-2.3, "Cameras, calls, games and VPNs keep UDP ports open; monitors ping")
    p2p_peer = Weight(-3.0, "The host is a peer-to-peer client, and this may be a peer", key="peer")

    def find(self, activity: Activity) -> pl.DataFrame | None:
        external = activity.channels.filter(~pl.col("inside"), ~pl.col("is_resolver"))
        is_popular = pl.col("popularity") >= 1
        channels = external.filter(~is_popular | pl.col("domain").is_null())
        if channels.is_empty():
            return None
        popular_servers = external.select(pl.col("dst_ip").filter(is_popular))
        channels = channels.with_columns(has_popular_site=has_match(popular_servers, "dst_ip"))
        channels = channels.with_columns(
            group=_compute_group(channels),
            strangeness=self.score_anomaly(activity.has("many hosts")),
        ).filter(~is_popular, pl.max("strangeness").over("group") >= 1)
        visits = activity.visits.filter(has_match(channels, "channel"))
        visits = attach_columns(visits, channels.select("channel", "group"), "channel")
        events = select_channel_events(activity.events, visits)
        if (rows := self._summarize_targets(channels, measure_requests(events))).is_empty():
            return None
        channels = channels.select(
            "channel", "group", max_gap=(pl.col("observed") / 8).clip(None, HOUR)
        )
        channels = channels.filter(pl.col("group").is_in(rows["group"].implode()))
        requests = ["requests"] * ("requests" in activity.flows)
        flows = activity.select_flows(
            channels, "group", "max_gap", "client", "time", "duration", *requests
        )
        # A listed name on the wrong server is suspect, and must not be concurrent with itself.
        is_popular_site = (pl.col("list_popularity") > 0) & (pl.col("hostname_mismatch") == 0)
        popular = external.select(
            pl.col("channel").filter(is_popular_site, ~pl.col("single_hostname"))
        )
        concurrency = measure_concurrency(flows, activity.select_flows(popular, "client", "time"))
        rows = rows.join(measure_presence(flows, present=self.gap, hours="max_gap"), on="group")
        rows = rows.join(concurrency.rename({"concurrency": "company"}), on="group")
        return self._score_targets(self._add_loader_steps(rows, external, events))

    def _score_targets(self, rows: pl.DataFrame) -> pl.DataFrame:
        observed, sent, received = pl.col("observed"), pl.col("sent"), pl.col("received")
        uptime = pl.max_horizontal(
            pl.min_horizontal(observed, pl.col("last") - pl.col("first")),
            observed.clip(upper_bound=DAY / 3),
        )
        rows = rows.with_columns(coverage=(pl.col("hours") / uptime).clip(0, 1))
        robust_log_odds = (
            self.base()
            + pl.col("strangeness")
            + (self.duration("present") + self.concurrent("company")).clip(0)
            # In an input of a few minutes, any idle connection has full coverage.
            + self.always_on("coverage") * scale_log(observed, 60, 2 * HOUR)
            + self.contacts("contacts")
            + self.many_contacts("contacts")
            + self.ip_check(pl.col("ip_check").is_not_null())
            + pl.col("reputation")
        )
        rows = rows.with_columns(
            robust_log_odds=robust_log_odds,
            # Its server can send any number of bytes, so they excuse only a server that others use.
            brevity=(1 - scale_log(pl.col("present"), HOUR, 4 * HOUR)) * pl.col("is_known_server"),
        )
        robust_log_odds, brevity = pl.col("robust_log_odds"), pl.col("brevity")
        upload = self.upload(sent) * (sent > 3 * received) * (received > 0)
        size_terms = (
            self.download(pl.col("fetched").fill_null(0)),
            upload,
            self.mail("sends_mail"),
            self.dead(60 * pl.col("contacts") / pl.col("present").clip(300)) * pl.col("dead"),
            self.bulk(received) * brevity,
        )
        weights = (
            *(self.download, self.upload, self.mail, self.dead, self.scripted, self.bare_post),
            *(self.executable, self.certificate, self.heartbeat, self.small_packets),
            *(self.connection_rate, self.related),
        )
        minimum = (
            sum(min(weight.value, 0) for weight in weights) + min(self.bulk.value, 0) * brevity
        )
        requests = self._score_requests()
        log_odds = robust_log_odds + pl.sum_horizontal(*size_terms, requests, self._score_timing())
        evidence = requests + upload
        rows = _count_related(
            rows.with_columns(log_odds=log_odds, evidence=evidence), self.max_delay_seconds
        )
        return rows.with_columns(
            score=apply_sigmoid(pl.col("log_odds") + self.related("related")),
            techniques=_list_techniques(),
            # Padding could produce the sizes of NTP, or the answered flows of a peer.
            proven_score=apply_sigmoid(robust_log_odds + minimum)
            * ~(pl.col("is_ntp_port") | pl.col("may_become_peer")),
        )

    def _score_requests(self) -> pl.Expr:
        """Return the log-odds from the headers and certificates, which the attacker chooses."""
        return (
            self.scripted("scripted")
            + self.bare_post(pl.col("bare_posts") > 0)
            + self.executable(pl.col("executable") | pl.col("program_source").is_not_null())
            + self.certificate(pl.col("certificate").is_not_null())
        )

    def _score_timing(self) -> pl.Expr:
        """Return the log-odds from the messages inside connections, and the connection rate."""
        flows, contacts = pl.col("flows"), pl.col("contacts")
        frame_bytes = (pl.col("sent") + pl.col("received")) / pl.col("packets").clip(1)
        is_held = (pl.col("longest") >= 120) & frame_bytes.is_between(*_MESSAGE_FRAME_BYTES)
        rate = 60 * flows / (pl.col("last") - pl.col("first")).clip(60)
        return (
            pl.max_horizontal(
                self.heartbeat("heartbeats"),
                self.small_packets(pl.col("packets") / flows) * is_held,
            )
            + (self.contacts(contacts + pl.col("messages")) - self.contacts(contacts)).clip(0)
            + self.connection_rate(rate) * (flows >= 50) * ~pl.col("dead")
        )

    def tell(self, row: Row, target: str) -> str:
        contacts, present = row["contacts"], row["present"]
        if row["sends_mail"]:
            action = f"sent mail to {target}, without ever fetching mail from there"
        elif row["dead"]:
            action = f"made {format_count(contacts, 'failed attempt')} to reach {target}"
        elif row["flows"] >= 2 * contacts + 20:
            action = f"made {row['flows']:,} connections to {target}"
        elif contacts > 1:
            action = f"made {contacts:,} contacts with {target}"
        else:
            action = f"connected to {target}"
        if present >= 60:
            action += (
                f", {'keeping on' if row['dead'] else 'staying in touch'} for"
                f" {format_duration(present)}"
            )
        if row["sent"] > max(3 * row["received"], 1e5):
            action += (
                f", and sent {format_bytes(row['sent'])} for {format_bytes(row['received'])}"
                " received"
            )
        if signs := list(_describe_evidence(row)):
            action += f" ({'; '.join(signs)})"
        steps = [(row["first"], action)]
        if row["program_source"] and not row["executable"]:
            steps.append((row["program_at"], f"fetched a program from {row['program_source']}"))
        elif row["fetched"]:
            fetched = f"fetched {format_bytes(row['fetched'])} in clear from {row['source']}"
            steps.append((row["fetched_at"], fetched))
        if row["ip_check"]:
            steps.append(
                (row["ip_check_at"], f"asked {row['ip_check']} for its own public address")
            )
        return ", then ".join(text for _, text in sorted(steps))

    def format_addendum(self, row: Row, target: str) -> str:
        signs = ("sends_mail", "fetched", "ip_check", "program_source")
        is_telling = any(row[name] for name in signs) or any(_describe_evidence(row))
        return self.tell(row, target) if is_telling else ""

    def get_benign_explanation(self, row: Row) -> str:
        if row["sends_mail"]:
            return "A printer or a script that sends notices through its provider."
        if row["dead"]:
            return "Software whose server has been shut down."
        if row["hostname_mismatch"] >= 0.5:
            return "A program that looks its names up over HTTPS, or a VPN that imitates a site."
        if row["single_hostname"]:
            return "A bot or an integration that someone here runs."
        if row["is_named"]:
            return "A supplier's software, or a page that someone has left open."
        return "A device, VPN or remote-support tool whose maker builds the address in."

    def _summarize_targets(self, channels: pl.DataFrame, requests: pl.DataFrame) -> pl.DataFrame:
        """Return one row for each group whose evidence justifies reading its flows."""
        is_tcp = pl.col("proto") == "tcp"
        reputation = (
            self.popular("popularity")
            + self.prevalent(get_effective_prevalence())
            + self.p2p_peer(is_p2p_peer())
            + self.datagrams(~is_tcp & (_PORT >= 1024).fill_null(True))
        )
        attributes = ("src_ip", "observed", "strangeness", "single_hostname", "hostname_mismatch")
        channels = channels.select(
            *attributes,
            *("group", "channel", "dst_ip", "dst_port", "server_hosts", "is_infrastructure"),
            *("sent", "received", "packets", "flows", "first", "last", "longest"),
            is_known_server=pl.max_horizontal(
                (pl.col("popularity") > 0).cast(pl.Float64), "subnet_prevalence"
            ),
            reputation=reputation,
            is_ntp_port=_PORT.eq_missing(123),
            may_become_peer=pl.col("may_be_peer") & ~is_p2p_peer(),
            is_named=pl.col("domain").is_not_null(),
            dead=is_tcp & (pl.col("failures") == pl.col("flows")),
            sends_mail=is_tcp & _PORT.is_in(_MAIL_SUBMISSION_PORTS),
            is_mail_user=_PORT.is_in(_MAIL_RETRIEVAL_PORTS) | (pl.col(MAIL) & _PORT.eq_missing(25)),
        )
        log_odds = pl.col("strangeness") + pl.col("reputation")
        # A target takes the attributes of its most anomalous port with a tenth of the top flows.
        is_significant = pl.col("flows") >= pl.max("flows").over("group") / 10
        ranked = channels.sort(
            pl.when(is_significant).then(log_odds), "flows", "dst_ip", "dst_port"
        )
        targets = ranked.group_by("group").agg(
            pl.last(*attributes, "reputation", "is_known_server"),
            pl.sum("sent", "received", "packets", "flows"),
            pl.min("first"),
            pl.max("last", "longest", "server_hosts"),
            pl.all("is_infrastructure", "is_ntp_port", "dead"),
            pl.any("may_become_peer", "is_named", "sends_mail", "is_mail_user"),
            members="channel",
        )
        targets = attach_columns(targets, requests, "group").with_columns(
            pl.col("scripted", "bare_posts", "messages", "heartbeats").fill_null(0),
            pl.col("executable").fill_null(False),
        )
        is_brief = (pl.col("flows") < 4) & (pl.col("longest") < 60) & (pl.col("sent") < 1e5)
        is_brief &= ~pl.col("executable") & (pl.col("bare_posts") + pl.col("scripted") == 0)
        return targets.with_columns(
            pl.col("sends_mail") & ~pl.col("is_mail_user"), other_hosts=pl.col("server_hosts") - 1
        ).filter(
            ~pl.col("is_infrastructure"),
            log_odds > 0,
            ~is_brief | (log_odds > 4 - 2 * pl.col("sends_mail")),
        )

    def _add_loader_steps(
        self, rows: pl.DataFrame, external: pl.DataFrame, events: pl.DataFrame
    ) -> pl.DataFrame:
        """Add the download, program and public-address check nearest to the start of each row."""
        is_anomalous = (pl.col("unlisted") | pl.col("ip_literal_host")) & (
            pl.col("popularity") == 0
        )
        is_download = pl.col("cleartext") & is_anomalous & (pl.col("received") >= 2e4)
        downloads = external.select(
            "src_ip", at=pl.col("first") + 1e-6, source="target", fetched="received"
        )
        downloads = downloads.filter(external.select(is_download).to_series())
        checks = external.select("src_ip", at="first", ip_check="name").filter(
            external["is_ip_echo"]
        )
        source = pl.coalesce("site", "dst_ip").alias("program_source")
        programs = events.filter(IS_EXECUTABLE).select(
            "src_ip", pl.col("first").alias("at"), source
        )
        rows = rows.sort("first")
        for steps, name, strategy in (
            (downloads, "fetched_at", "backward"),
            (programs, "program_at", "backward"),
            (checks, "ip_check_at", "nearest"),
        ):
            rows = rows.join_asof(
                steps.rename({"at": name}).sort(name, steps.columns[2]),
                left_on="first",
                right_on=name,
                by="src_ip",
                strategy=strategy,  # type: ignore[arg-type]
                tolerance=self.max_delay_seconds,
                check_sortedness=False,
            )
        return rows


def _describe_evidence(row: Row) -> Iterator[str]:
    if row["heartbeats"] >= _MIN_DESCRIBED_HEARTBEATS:
        yield f"a message about every {format_duration(row['message_gap'])} in one connection"
    elif row["messages"] >= 2 * row["contacts"] + 10:
        yield f"{row['messages']:,} messages inside its connections"
    if row["scripted"] >= 0.5:
        yield f"as the agent {row['agent'][:60]!r}" if row["agent"] else "with no user agent"
    if row["bare_posts"]:
        yield f"{format_count(row['bare_posts'], 'upload')} with no referrer"
    if row["executable"]:
        yield "it fetched a program"
    if row["certificate"] is not None:
        yield f"its certificate is self-signed or names no domain: {row['certificate'][:60]!r}"
    if row["related"] > 1:
        yield f"one of {row['related']} suspect targets within minutes"


def _list_techniques() -> pl.Expr:
    conditions = {
        "T1071": pl.lit(True),
        "T1105": pl.col("executable") | pl.col("program_source").is_not_null(),
        "T1041": pl.col("sent") > pl.max_horizontal(3 * pl.col("received"), 1e5),
        "T1016": pl.col("ip_check").is_not_null(),
    }
    ids = (pl.when(condition).then(pl.lit(name)) for name, condition in conditions.items())
    return pl.concat_list(ids).list.drop_nulls()


def _count_related(rows: pl.DataFrame, max_delay_seconds: float) -> pl.DataFrame:
    """Add `related`: the host's suspect targets that began about then, if this one is suspect.

    A page calls several unlisted sites at once too, so a target needs evidence of a program.
    """
    is_suspect = (pl.col("log_odds") >= _MIN_RELATED_LOG_ODDS) & (
        pl.col("evidence") >= _MIN_RELATED_EVIDENCE
    )
    suspects = rows.filter(is_suspect).select(
        "group", "src_ip", time=pl.col("first").cast(pl.Int64)
    )
    seconds = int(max_delay_seconds)
    windows = suspects.sort("src_ip", "time").rolling(
        "time", period=f"{2 * seconds + 1}i", offset=f"{-seconds - 1}i", group_by="src_ip"
    )
    counts = windows.agg(related=pl.len()).unique(["src_ip", "time"])
    related = suspects.join(counts, on=["src_ip", "time"]).select("group", "related")
    return attach_columns(rows, related, "group").with_columns(pl.col("related").fill_null(0))


def _compute_group(channels: pl.DataFrame) -> pl.Series:
    """Key each channel by host and target.

    Unnamed servers on one anomalous service share a key, and so do the names of one server that has
    several unlisted sites and no listed one.
    """
    is_rotating = pl.col("ip_literal_host") | pl.col("no_sni") | (pl.col("port_rarity") >= 0.5)
    is_rotating &= pl.col("domain").is_null() & (pl.col("last") - pl.col("first") >= 600)
    is_rotating &= (pl.col("popularity") == 0) & ~is_p2p_peer()
    server_key = hash_keys("src_ip", "dst_ip")
    is_aliased = (count_distinct("target", server_key) >= _MIN_ALIAS_COUNT) & (
        pl.col("server_hosts") == 1
    )
    is_aliased &= (
        (pl.col("unlisted") & ~pl.col("via") & ~pl.col("has_popular_site")).all().over(server_key)
    )
    rows = channels.select(
        "flows",
        *SERVICE_KEY,
        target_key=hash_keys("src_ip", "target"),
        service_key=pl.when(is_rotating)
        .then(hash_keys("src_ip", *SERVICE_KEY))
        .when(is_aliased)
        .then(server_key),
    )
    busiest = rows.drop_nulls("service_key").sort("flows", *SERVICE_KEY)
    busiest = busiest.select("target_key", "service_key").unique("target_key", keep="last")
    keys = attach_columns(rows, busiest, "target_key")
    return keys["service_key"].fill_null(keys["target_key"])
