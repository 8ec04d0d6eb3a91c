import polars as pl
from polars.testing import assert_frame_equal

from stoutflow.features.flow.context import compute_flow_features
from stoutflow.features.flow.prevalence import NetworkPrevalence
from stoutflow.flows.networks import LocalNetworks
from stoutflow.flows.schema import FLOW_SCHEMA, conform_to_schema


def compute_features(start_seconds):
    starts = [(start_seconds + 60 * minute) * 10**6 for minute in range(100)]
    flows = pl.DataFrame({"start": starts, "src_ip": "10.0.0.1", "dst_ip": "192.0.2.1"})
    flows = flows.with_columns(proto=pl.lit("udp"), dst_port=123, outcome=pl.lit("unanswered"))
    flows = conform_to_schema(flows, FLOW_SCHEMA)
    return compute_flow_features(
        flows, NetworkPrevalence.of(flows, LocalNetworks.given(["10.0.0.0/8"]))
    )


def test_features_are_the_same_in_the_first_hour_of_the_epoch():
    assert_frame_equal(compute_features(0), compute_features(86_400))
