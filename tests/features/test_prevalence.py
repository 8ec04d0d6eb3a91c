import polars as pl

from stoutflow.features.channel.prevalence import add_prevalence


def test_ipv6_subnet_is_the_48_prefix_in_any_notation():
    servers = ["2001:db8::1", "2001:db8:0:1::1", "2001:db8:1::1"]
    channels = pl.DataFrame({"src_ip": ["a", "b", "c"], "dst_ip": servers}).with_columns(
        proto=pl.lit("tcp"), dst_port=443, flows=20, sent=100, first=0, last=9, longest=1
    )
    assert add_prevalence(channels, 3)["subnet_hosts"].to_list() == [2, 2, 1]
