"""What is a copy, and what only looks like one."""

import pytest
from traffic import flow, records

from stoutflow.flows.encoding import encode_text
from stoutflow.flows.join import join_and_count
from stoutflow.flows.schema import ACK, FIN, RST, SYN
from stoutflow.read.rotation import get_rotation_series

WHOLE = {"src_flags": SYN | ACK | FIN, "dst_flags": SYN | ACK | FIN}
REFUSED = {"src_flags": SYN, "dst_flags": RST | ACK, "src_packets": 1, "dst_packets": 1}
SILENT = {"dst_packets": 0, "dst_bytes": 0}


def seen(at, observer=1, **changes):
    return flow(at, src_port=50000, observer=observer, **changes)


def counted(*rows):
    """Flows, the client's packets, and copies."""
    flows, joining = join_and_count(encode_text(records(*rows)))
    return flows.height, flows["src_packets"].sum(), joining.copies


@pytest.mark.parametrize("skew", [0, 0.001, 0.5, 1, 3])
def test_retries_stay_while_their_copies_go(skew):
    retries = [seen(at, **REFUSED) for at in (0, 0.5, 1)]
    copies = [seen(at + skew, 2, **REFUSED) for at in (0, 0.5, 1)]
    assert counted(*retries) == (1, 3, 0)
    assert counted(*retries, *copies) == (1, 3, 3)


def test_a_reused_port_is_no_copy():
    assert counted(seen(0, **WHOLE), seen(2, **WHOLE)) == (2, 12, 0)
    assert counted(seen(0, **WHOLE), seen(30, 2, **WHOLE)) == (2, 12, 0)
    assert counted(seen(0, **WHOLE), seen(0.8, **WHOLE)) == (1, 6, 1)


def test_a_flood_from_one_port_is_not_its_own_copy():
    assert counted(*(seen(n / 100, **REFUSED) for n in range(300)))[1:] == (300, 0)


def test_routers_may_cut_a_long_flow_at_different_times():
    def pieces(observer, length):
        return [
            seen(
                at,
                observer,
                duration=length - 1.0,
                src_packets=length,
                src_flags=ACK | SYN * (not at),
            )
            for at in range(0, 1800, length)
        ]

    assert counted(*pieces(1, 300), *pieces(2, 60))[:2] == (1, 1800)
    assert counted(*pieces(2, 300), *pieces(1, 60))[:2] == (1, 1800)


def test_each_direction_may_pass_another_router():
    request = seen(0, 1, one_way=True, src_flags=SYN | ACK, **SILENT)
    reply = request | {"src_ip": "203.0.113.9", "dst_ip": "10.0.0.5", "observer": 2}
    assert counted(request, reply | {"src_port": 443, "dst_port": 50000}) == (1, 6, 0)


def test_whole_traffic_is_preferred_to_a_sample():
    assert counted(seen(0, 1, sampling=100, src_packets=100), seen(0.2, 2)) == (1, 6, 1)


@pytest.mark.parametrize(("teardown", "packets"), [(30, 30), (5, 35)])
def test_a_teardown_holds_its_updates_unless_it_is_smaller(teardown, packets):
    def event(size, end, **marks):
        sizes = {"src_packets": size, "src_bytes": 100 * size, "duration": end}
        return seen(0, origin_id="7", opened=True, continues=True, **sizes, **marks)

    updates = [event(10, end) for end in (60.0, 120.0, 180.0)]
    assert counted(*updates)[1] == 30
    assert counted(*updates, event(teardown, 181.0, totals=True))[1] == packets


def test_rotated_files_are_one_observer_and_two_sensors_are_not():
    rotated = ["z/current/conn.log", "z/2024-05-17/conn.08:00:00-09:00:00.log.gz"]
    assert len({get_rotation_series(name) for name in [*rotated, "z/current/conn.log.2.gz"]}) == 1
    assert get_rotation_series("sensor1/conn.log") != get_rotation_series("sensor2/conn.log")
