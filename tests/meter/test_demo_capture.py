from stoutflow.demo.capture import demo_capture
from stoutflow.demo.network import demo_flows


def test_demo_capture_reproduces_demo_flows(metered):
    expected = demo_flows()
    flows, ledger = metered(demo_capture(expected))
    columns = ["start", "src_ip", "src_port", "dst_ip", "dst_port", "proto", "outcome"]
    assert set(flows.select(columns).rows()) <= set(expected.select(columns).rows())
    assert flows.height > 0.999 * expected.height  # a few randomly reused ports are joined
    assert 0.95 < flows["src_bytes"].sum() / expected["src_bytes"].sum() < 1.05
    assert not ledger.skipped
