"""Services that give remote access, a tunnel or anonymity, and mining pools.

These are the names that the services' clients connect to. Their web sites and downloads are not
among them. Whoever holds the account controls the channel, however popular the vendor's site is.
"""

import polars as pl

from stoutflow.flows.hostnames import match_domains

TUNNEL, REMOTE_ACCESS, ANONYMITY, MINING = SERVICE_KINDS = (
    "tunnel",
    "remote access",
    "anonymity",
    "mining",
)
# A name matches if it is under one of these domains.
_DOMAINS = {
    TUNNEL: """
        argotunnel.com cftunnel.com tunnels.api.visualstudio.com ngrok-agent.com tunnel.ngrok.com
        tunnel.us.ngrok.com tunnel.eu.ngrok.com tunnel.ap.ngrok.com tunnel.au.ngrok.com
        tunnel.sa.ngrok.com tunnel.jp.ngrok.com tunnel.in.ngrok.com serveo.net localhost.run
        localtunnel.me a.pinggy.io bore.pub pagekite.net ply.gg portmap.io portmap.host
        tunnelto.dev api.zrok.io localto.net gsocket.io gs.thc.org tmate.io uptermd.upterm.dev
    """,
    REMOTE_ACCESS: """
        net.anydesk.com teamviewer.com screenconnect.com relay.splashtop.com api.splashtop.com
        api.splashtop.eu rs-ny.rustdesk.com rs-sg.rustdesk.com rs-cn.rustdesk.com
        remotedesktop-pa.googleapis.com remoteassistance.support.services.microsoft.com
        dwservice.net id.remoteutilities.com rl.ammyy.com ultraviewer.net
        geo.netsupportsoftware.com getscreen.me syncromsp.com agent-api.atera.com
    """,
    ANONYMITY: """
        moat.torproject.org bridges.torproject.org snowflake-broker.torproject.net
        snowflake.torproject.net tor2web.io tor2web.org onion.ws onion.pet onion.ly
        relays.mullvad.net api.mullvad.net protonvpn.net prod.surfshark.com
        privacy.network whiskergalaxy.com opengw.net
    """,
    MINING: """
        supportxmr.com moneroocean.stream hashvault.pro nanopool.org minergate.com minexmr.com
        2miners.com c3pool.com c3pool.org herominers.com xmrpool.eu kryptex.network unmineable.com
        f2pool.com antpool.com viabtc.com viabtc.io ethermine.org nicehash.com woolypooly.com
        zergpool.com zpool.ca braiins.com donate.v2.xmrig.com
    """,
}
_KIND_BY_DOMAIN = {domain: kind for kind, text in _DOMAINS.items() for domain in text.split()}
# The first labels of a vendor's web pages, updates and downloads.
_WEB_LABEL = (
    r"^(www|web|docs?|blog|help|support|community|login|account"
    r"|static|cdn|dl|downloads?|updates?)\d*\."
)


def mark_remote_services(sites: pl.DataFrame) -> pl.DataFrame:
    """Make each service its own unpopular `site`, with its kind as `hosting`.

    `sites` is the result of `Sites.find_sites`. The flow models' features do not use this.
    """
    name, kind = pl.col("name"), pl.col("domain").replace_strict(_KIND_BY_DOMAIN)
    registered = {".".join(domain.split(".")[-2:]) for domain in _KIND_BY_DOMAIN}
    names = sites["name"].filter(sites["name"].str.contains_any(list(registered)))
    if names.is_empty():
        return sites
    matches = match_domains(names, _KIND_BY_DOMAIN).with_columns(kind=kind)
    # A bare domain is a web site, unless the service is a tunnel that has no other name.
    is_web_site = name.str.contains(_WEB_LABEL) | (
        name.is_in(registered) & (pl.col("kind") != TUNNEL)
    )
    rows = sites.join(matches.filter(~is_web_site), on="name", how="left", maintain_order="left")
    return rows.with_columns(
        site=pl.coalesce("domain", "site"),
        hosting=pl.coalesce(pl.col("kind").cast(sites.schema["hosting"]), "hosting"),
        popular=pl.col("popular") & pl.col("kind").is_null(),
    ).drop("domain", "kind")
