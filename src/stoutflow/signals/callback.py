"""A server that opens a connection because an external request made it do so."""

import polars as pl

from stoutflow.features.channel.activity import HOUR, Activity
from stoutflow.features.channel.conversations import ANSWERED, CONVERSATION_KEY, is_login
from stoutflow.features.channel.expressions import has_match
from stoutflow.features.channel.requests import IS_EXECUTABLE
from stoutflow.flows.addresses import get_subnet
from stoutflow.formatting import format_duration, format_list
from stoutflow.signals.core.server import MEMBER, ServerSignal, select_inbound_events
from stoutflow.signals.core.signal import Row
from stoutflow.signals.core.thresholds import Limit, Weight, apply_sigmoid

# Web and application servers, caches and message brokers. Without a request in the log, a flow to
# another port may be a peer's, whose connections go in both directions.
_APPLICATION_PORTS = [80, 443, 1099, 2375, 3000, 4506, 5000, 6379, 7001, 8000, 8008, 8009, 8080]
_APPLICATION_PORTS += [8081, 8088, 8090, 8161, 8443, 8888, 8983, 9000, 9090, 9200, 10000, 61616]
_IDENT_PORT, _WHOIS_PORT = 113, 43  # servers use these to identify a client
_ADDRESS = r"(?:\d{1,3}\.){3}\d{1,3}"


class Callback(ServerSignal):
    name, title, signature_id = "callback", "Call out after a request", 1900026
    finds = "A server's first connection to a rare address, seconds after a request from outside"
    needs = ("every packet",)
    category = "Web Application Attack"
    techniques = ("T1190",)
    benign_explanation = "A webhook, a link preview, or an update that an administrator started."
    measures = (
        "delay",
        "requester",
        "unusual_port",
        "executable",
        "named",
        "coincidences",
        "peer_count",
    )

    max_delay = Limit(10, "Seconds from the request to the connection")
    max_host_count = Limit(3, "Local hosts that use a rare target")
    base = Weight(-2.5, "Servers call other services to answer a request")
    requester = Weight(1.5, "The connection goes to the requester; half for its subnet")
    unusual_port = Weight(2.0, "It goes to an unusual port, which the server does not serve")
    executable = Weight(3.0, "It fetches an executable, a script or a Java class")
    named = Weight(1.5, "The request contains the address")
    coincidences = Weight(
        -4.0, "Unrelated connections that would follow a request by chance", (0.1, 3.0)
    )
    peer_count = Weight(
        -3.0,
        "Addresses that answer it on unusual ports, if no HTTP or TLS request was logged",
        (3, 15),
    )

    def score_attacks(self, activity: Activity) -> pl.DataFrame | None:
        if (requests := _list_requests(activity)).is_empty():
            return None
        calls = self._select_calls(activity, requests)
        if calls.is_empty():
            return None
        requests = requests.filter(has_match(calls, "server")).sort("time", "attacker")
        rows = self._match_requests(calls, requests)
        if rows.is_empty():
            return None
        # A server that is never idle has a request before each of its connections.
        slot_count = max(activity.period.observed, HOUR) / self.max_delay
        busy_share = ((pl.col("time") // self.max_delay).n_unique() / slot_count).clip(0, 1)
        peers = pl.col("dst_ip").filter(ANSWERED, pl.col("port_rarity") > 0.5)
        target_counts = calls.group_by("server").agg(
            targets=pl.n_unique("dst_ip"), peer_count=peers.n_unique()
        )
        chances = requests.group_by("server").agg(busy_share=busy_share)
        chances = chances.join(target_counts, "server")
        downloads = activity.events.filter("from_inside", IS_EXECUTABLE)
        served = activity.inbound_channels.filter(ANSWERED).select("dst_port", server="dst_ip")
        groups = (
            rows.with_columns(
                executable=has_match(downloads, *CONVERSATION_KEY),
                unusual_port=pl.col("port_rarity") * ~has_match(served, "server", "dst_port"),
            )
            .sort("first", "dst_ip", "dst_port")
            .group_by("server", "attacker")
            .agg(
                pl.max("requester", "unusual_port", "executable", "named"),
                pl.first("request_port"),
                delay=(pl.col("first") - pl.col("time")).min(),
                members=MEMBER,
                services=pl.format("{} on port {}", "dst_ip", "dst_port"),
            )
            .join(chances, on="server")
        )
        is_related = (pl.col("requester") > 0) | pl.col("named")
        groups = groups.with_columns(coincidences=pl.col("busy_share") * pl.col("targets"))
        log_odds = self.base() + self.requester("requester") + self.unusual_port("unusual_port")
        log_odds += self.executable("executable") + self.named("named")
        log_odds += self.coincidences("coincidences") * ~is_related
        # Peer-to-peer programs listen on the web's ports too, but do not speak its protocols.
        events = select_inbound_events(activity, "http", "tls")
        has_event = has_match(
            events.select(server="dst_ip", attacker="src_ip"), "server", "attacker"
        )
        log_odds += self.peer_count("peer_count") * ~has_event
        return groups.with_columns(
            score=apply_sigmoid(log_odds),
            techniques=pl.when("executable").then(pl.lit([*self.techniques, "T1105"])),
        )

    def _select_calls(self, activity: Activity, requests: pl.DataFrame) -> pl.DataFrame:
        """Return the servers' conversations with rare targets. Only each one's start is matched."""
        visits = activity.all_visits.filter(pl.col("src_ip").is_in(requests["server"].implode()))
        visits = visits.filter(
            ~pl.col("inside") & ~pl.col("via") & ~pl.col("is_infrastructure"),
            pl.col("proto") == "tcp",
            ~pl.col("dst_port").is_in([_IDENT_PORT, _WHOIS_PORT]),
            pl.col("popularity") < 0.5,
            pl.col("server_hosts") <= self.max_host_count,
        )
        calls = visits.group_by(CONVERSATION_KEY).agg(
            pl.sum("flows", "failures"), pl.min("first"), pl.max("last", "port_rarity")
        )
        return calls.with_columns(server="src_ip").sort("first")

    def _match_requests(self, calls: pl.DataFrame, requests: pl.DataFrame) -> pl.DataFrame:
        """Give each call the latest request that is related to its target, or else the latest."""
        named = requests.with_columns(key=pl.col("text").str.extract_all(_ADDRESS))
        named = named.explode("key", empty_as_null=False, keep_nulls=False)
        target, attacker = pl.col("dst_ip"), pl.col("attacker")
        candidates = [
            (named, target),
            (requests.with_columns(key=attacker), target),
            (requests.with_columns(key=get_subnet(attacker)), get_subnet(target)),
            (requests.with_columns(key="server"), pl.col("server")),
        ]
        matches = (
            calls.with_columns(key=key, named=pl.lit(table is named)).join_asof(
                table,
                left_on="first",
                right_on="time",
                by=["server", "key"],
                tolerance=float(self.max_delay),
                check_sortedness=False,
            )
            for table, key in candidates
        )
        rows = pl.concat(matches).drop_nulls("attacker")
        is_neighbor = get_subnet(target) == get_subnet(attacker)
        return rows.unique(CONVERSATION_KEY, keep="first", maintain_order=True).with_columns(
            requester=0.5 * is_neighbor + 0.5 * (target == attacker)
        )

    def tell(self, row: Row, target: str) -> str:
        return (
            f"connected to {format_list(row['services'], 'services')} within"
            f" {format_duration(max(row['delay'], 1))} of a request from {target} to its port"
            f" {row['request_port']}{' that named the address' * row['named']}"
            f"{', and fetched executable code' * row['executable']}"
        )


def _list_requests(activity: Activity) -> pl.DataFrame:
    """Return the known `time`s of inbound requests: the first and the last of each aggregate."""
    columns = "src_ip", "dst_ip", "dst_port", "first", "last"
    if (channels := activity.inbound_channels).is_empty():
        return channels
    is_application = pl.col("dst_port").is_in(_APPLICATION_PORTS)
    tables = [
        channels.filter(ANSWERED, is_application, proto="tcp").select(*columns, text=pl.lit(""))
    ]
    if (events := select_inbound_events(activity, "http", "tls")).height:
        text = pl.concat_str("resource", "agent", "referrer", separator=" ", ignore_nulls=True)
        events = events.filter((pl.col("kind") == "http") | is_application, ~is_login())
        tables.append(events.select(*columns, text=text.str.replace_all("%[0-9a-fA-F]{2}", " ")))
    return pl.concat(
        table.select("text", server="dst_ip", attacker="src_ip", request_port="dst_port", time=time)
        for table in tables
        for time in ("first", "last")
    )
