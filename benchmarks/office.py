"""Write a Zeek log folder as a small company's sensor would: a folder a day, gzipped by the hour.

    office.py OUT_DIR [--hosts 150] [--days 7] [--seed N]

It is for speed, memory and history, never for accuracy: its machines are copies of three recorded
ones, each with unfamiliar sites of its own. Its http, ssl and x509 logs have Zeek's default
columns, with JA3 and JA4. Their values are generated, and half of the request paths are unique.
planted.json names what else is in it:

    slow       one host calls three times a day, which shows only over several days
    new        one host starts calling through a CDN on the last day
    outbreak   eight hosts start calling one server on the last day
    supplier   harmless: a quarter of the hosts have always polled a site that no list knows
"""

import argparse
import gzip
import hashlib
import json
import random
from collections import defaultdict
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from disguise import (
    BROWSING,
    CHANNELS,
    DAYS,
    ENDS,
    FIELDS,
    Day,
    Row,
    read_channel,
    read_day,
    read_log,
)
from disguise import unfamiliar_sites as browse
from field import DATA

START, DAY = 1_772_409_600, 86400  # Monday, 2 March 2026
RESOLVER = "10.1.0.2"
LOG_FIELDS = FIELDS | {
    "ssl": (
        *(*ENDS, "version", "cipher", "curve", "server_name", "resumed", "last_alert"),
        *("next_protocol", "established", "ssl_history", "cert_chain_fps"),
        *("client_cert_chain_fps", "sni_matches_cert", "ja3", "ja3s", "ja4"),
    ),
    "http": (
        *(*ENDS, "trans_depth", "method", "host", "uri", "referrer", "version", "user_agent"),
        *("origin", "request_body_len", "response_body_len", "status_code", "status_msg"),
        *("info_code", "info_msg", "tags", "username", "password", "proxied", "orig_fuids"),
        *("orig_filenames", "orig_mime_types", "resp_fuids", "resp_filenames", "resp_mime_types"),
    ),
    "x509": (
        *("ts", "fingerprint", "certificate.version", "certificate.serial", "certificate.subject"),
        *("certificate.issuer", "certificate.not_valid_before", "certificate.not_valid_after"),
        *("certificate.key_alg", "certificate.sig_alg", "certificate.key_type"),
        *("certificate.key_length", "certificate.exponent", "certificate.curve", "san.dns"),
        *("san.uri", "san.email", "san.ip", "basic_constraints.ca", "basic_constraints.path_len"),
        *("host_cert", "client_cert"),
    ),
}
USER_AGENTS = (
    "Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko)"
    " Chrome/126.0.0.0 Safari/537.36",
    "Microsoft-CryptoAPI/10.0",
    "Microsoft-Delivery-Optimization/10.0",
)


@cache
def compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


@cache
def build_tls_fields(name: str) -> Row:
    """Half of the servers use TLS 1.2, in which the sensor sees the certificate."""
    digest = compute_digest(name)
    client = compute_digest(f"client {digest[0]}")
    fields = {"version": "TLSv13", "cipher": "TLS_AES_128_GCM_SHA256", "ssl_history": "CsiI"}
    if int(digest[1], 16) % 2 and name != "-":
        fields = {"version": "TLSv12", "cipher": "TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384"}
        fields |= {"ssl_history": "CsxknGIi", "sni_matches_cert": "T", "next_protocol": "h2"}
        fields |= {"cert_chain_fps": f"{digest},{compute_digest('issuer')}"}
    fields |= {"ja3": client[:32], "ja3s": client[32:], "client_cert_chain_fps": "(empty)"}
    fields |= {"ja4": f"t13d1516h2_{client[:12]}_{client[12:24]}"}
    return fields | {"curve": "x25519", "resumed": "F", "established": "T"}


def build_certificate_fields(name: str) -> Row:
    digest = compute_digest(name)
    fields = {"fingerprint": digest, "certificate.version": 3, "certificate.serial": digest[:32]}
    fields |= {"certificate.subject": f"CN={name},O=Example Corporation,L=Redmond,ST=WA,C=US"}
    fields |= {"certificate.issuer": "CN=Example TLS Issuing CA 04,O=Example Trust,C=US"}
    return fields | {"san.dns": f"{name},*.{name}", "host_cert": "T", "client_cert": "F"}


def build_http_fields(name: str, rng: random.Random) -> Row:
    digest = compute_digest(name)
    query = rng.choice(["", f"?session={rng.randbytes(24).hex()}"])
    agent = USER_AGENTS[int(digest[0], 16) % len(USER_AGENTS)]
    fields = {"uri": f"/static/{digest[:12]}/{rng.randrange(8)}{query}", "user_agent": agent}
    fields |= {"referrer": f"http://{name}/" if agent == USER_AGENTS[0] else "-", "version": "1.1"}
    fields |= {"status_code": "200", "status_msg": "OK", "tags": "(empty)"}
    return fields | {"resp_fuids": f"F{rng.randbytes(8).hex()}", "resp_mime_types": "text/plain"}


def format_line(kind: str, row: Row) -> str:
    return "\t".join(str(row.get(key, "-")) for key in LOG_FIELDS[kind]) + "\n"


def write_hour(out: Path, hour: int, logs: dict[str, list[str]]) -> None:
    begin = datetime.fromtimestamp(START + 3600 * hour, UTC)
    folder = out / f"{begin:%Y-%m-%d}"
    folder.mkdir(parents=True, exist_ok=True)
    for kind, lines in logs.items():
        head = f"#separator \\x09\n#path\t{kind}\n#fields\t" + "\t".join(LOG_FIELDS[kind]) + "\n"
        name = f"{kind}.{begin.hour:02}:00:00-{(begin.hour + 1) % 24:02}:00:00.log.gz"
        (folder / name).write_bytes(gzip.compress((head + "".join(sorted(lines))).encode(), 4))


def build(out: Path, hosts: int = 150, days: int = 7, seed: int = 0) -> None:
    rng, field = random.Random(seed), DATA / "field"
    known = json.loads((field / "cases.json").read_text())
    machines = [read_day(field / case, host, known[case]) for case, host in DAYS]
    channel = read_channel(field / CHANNELS[0][0], CHANNELS[0][1])
    visits = {kind: list(read_log(field / BROWSING, kind)) for kind in ("conn", "ssl")}
    hours: dict[int, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    addresses = [f"10.1.{1 + number // 200}.{10 + number % 200}" for number in range(hosts)]
    namer = Day(machines[0], channel, rng)
    planted = {
        kind: {"hosts": rng.sample(addresses, count), "domain": namer.domain(), "servers": servers}
        for kind, count, servers in (
            ("slow", 1, [namer.address()]),
            ("new", 1, [namer.address("104.21") for _ in range(40)]),
            ("outbreak", 8, [namer.address()]),
            ("supplier", hosts // 4, [namer.address()]),
        )
    }
    path_rng = random.Random(seed)
    for date in range(days):
        certified_names = set[str]()  # Zeek logs each certificate once a day
        for number, address in enumerate(addresses):
            day = Day({k: rows.copy() for k, rows in machines[number % 3].items()}, channel, rng)
            midnight = day.end - DAY
            browse(day, visits)
            for kind, plant in planted.items():
                if address in plant["hosts"] and (kind in ("slow", "supplier") or date == days - 1):
                    thrice = [
                        (midnight + 8 * 3600 * (n + rng.uniform(0.4, 0.6)), channel[n])
                        for n in range(3)
                    ]
                    day.call_home(
                        thrice if kind == "slow" else day.beats(), plant["domain"], plant["servers"]
                    )
            turn = random.Random(number).uniform(0, DAY)  # so that the copies are not in step
            for kind, rows in day.logs.items():
                for row in rows:
                    time = DAY * date + (row["ts"] - midnight + turn) % DAY
                    own = {"ts": f"{START + time:.6f}", "id.orig_h": address}
                    own["uid"] = f"{row['uid']}{number:x}x{date:x}"
                    if row["id.resp_h"] == day.resolver:
                        own["id.resp_h"] = RESOLVER
                    if kind == "http":
                        own |= build_http_fields(row["host"], path_rng)
                    elif kind == "ssl":
                        own |= build_tls_fields(name := row["server_name"])
                        if "cert_chain_fps" in own and name not in certified_names:
                            certified_names.add(name)
                            certificate = format_line("x509", own | build_certificate_fields(name))
                            hours[int(time // 3600)]["x509"].append(certificate)
                    line = format_line(kind, row | own)
                    # Zeek logs a connection when it ends.
                    ended = time + float(str(row.get("duration", 0)).strip("-") or 0)
                    hours[int(ended // 3600)][kind].append(line)
        for hour in range(24 * date, 24 * date + 24):
            write_hour(out, hour, hours.pop(hour))
    (out / "planted.json").write_text(json.dumps(planted) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("--hosts", type=int, default=150)
    parser.add_argument("--days", type=int, default=7)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    build(args.out_dir, args.hosts, args.days, args.seed)
