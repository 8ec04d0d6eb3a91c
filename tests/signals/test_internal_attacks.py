"""Attacks between local hosts, each beside the routine traffic that resembles it."""

import pytest
from domain import CONTROLLER, DomainLogs
from traffic import HOUR
from zeek import DAY, HOST, serious

SIGNALS = {"internal_guessing", "kerberoasting", "replication", "remote_execution", "worm"}
SERVER, NOON = "10.0.1.9", 12 * HOUR
PEERS = [f"10.0.2.{n}" for n in range(1, 9)]


@pytest.fixture
def logs():
    return DomainLogs().browse([HOST])


@pytest.fixture
def find_attacks(logs, tmp_path):
    def find():
        findings = (item for item in serious(logs.scan(tmp_path)) if item.signal in SIGNALS)
        return sorted((f.selector.host, f.signal, f.peers[0], *f.techniques) for f in findings)

    return find


def test_guessing_one_account(logs, find_attacks):
    for index in range(200):
        logs.log_in(NOON + index, "admin", False)
    assert find_attacks() == [(HOST, "internal_guessing", CONTROLLER, "T1110.001")]


@pytest.mark.parametrize(("start", "gap"), [(NOON, 20), (0, 3)], ids=["slow", "all day"])
def test_old_password_is_not_guessing(logs, find_attacks, start, gap):
    for at in range(start, 14 * HOUR, gap):
        logs.log_in(at, "backup", False)
    assert not find_attacks()


@pytest.mark.parametrize(
    ("error", "is_attack"), [("KDC_ERR_PREAUTH_FAILED", True), ("KRB_AP_ERR_SKEW", False)]
)
def test_slow_kerberos_spraying(logs, find_attacks, error, is_attack):
    fields = {"request_type": "AS", "success": False, "error_msg": error}
    for index in range(15):
        logs.request_ticket(HOUR + 900 * index, "krbtgt/LAB", user=f"user{index}", **fields)
    assert find_attacks() == [(HOST, "internal_guessing", CONTROLLER, "T1110.003")] * is_attack


def test_terminal_server_with_typing_errors_is_not_spraying(logs, find_attacks):
    for index in range(60):
        logs.log_in(HOUR + 60 * index, f"user{index}", False)
        logs.log_in(HOUR + 60 * index + 9, f"user{index}", index % 6 > 0)
    assert not find_attacks()


def test_spraying_that_finds_a_password_is_still_found(logs, find_attacks):
    for index in range(15):
        logs.log_in(NOON + index, f"user{index}", index < 2)
    assert find_attacks() == [(HOST, "internal_guessing", CONTROLLER, "T1110.003")]


@pytest.mark.parametrize(("gap", "is_attack"), [(0.3, True), (300, False)])
def test_netlogon_burst(logs, find_attacks, gap, is_attack):
    for index in range(100):
        logs.call_rpc(NOON + gap * index, "netlogon", "NetrServerAuthenticate3")
    assert find_attacks() == [(HOST, "internal_guessing", CONTROLLER, "T1210")] * is_attack


@pytest.mark.parametrize(
    ("port", "times", "sent", "is_attack"),
    [
        (22, range(NOON, NOON + 1200, 2), 2500, True),
        (3389, range(NOON, NOON + 1200, 2), 2500, True),
        (5432, range(NOON, NOON + 1200, 2), 2500, False),
        (22, range(NOON, NOON + 1200, 2), 250, False),
        (22, range(0, 14 * HOUR, 3), 2500, False),
    ],
    ids=["ssh", "rdp", "database client", "port check", "job that runs all day"],
)
def test_guessing_in_flows_alone(logs, find_attacks, port, times, sent, is_attack):
    for at in times:
        logs.connect(at, SERVER, port, sent=sent, received=3000)
    assert find_attacks() == [(HOST, "internal_guessing", SERVER, "T1110")] * is_attack


@pytest.mark.parametrize("has_transfers", [False, True])
def test_ftp_transfers_show_that_logins_succeeded(logs, find_attacks, has_transfers):
    for index in range(600):
        logs.connect(NOON + index, SERVER, 21)
        if has_transfers:
            logs.connect(NOON + index + 0.1, SERVER, 50_000 + index)
    assert find_attacks() == [(HOST, "internal_guessing", SERVER, "T1110")] * (not has_transfers)


def test_burst_of_successful_logins_is_not_guessing(logs, find_attacks):
    for index in range(600):
        logs.log_in(NOON + index, "scanner", True)
    assert not find_attacks()


@pytest.mark.parametrize(
    ("service", "cipher", "count", "gap", "is_attack"),
    [
        ("MSSQLSvc/db{}", "rc4-hmac", 8, 1, True),
        ("MSSQLSvc/db{}", "aes256-cts-hmac-sha1-96", 40, 0.1, True),
        ("MSSQLSvc/db{}", "rc4-hmac", 8, 600, False),
        ("cifs/desk{}", "rc4-hmac", 40, 0.1, False),
        ("HTTP/desk{}", "aes256-cts-hmac-sha1-96", 40, 0.1, False),
    ],
)
def test_service_tickets_in_bulk(logs, find_attacks, service, cipher, count, gap, is_attack):
    for index in range(count):
        logs.request_ticket(NOON + gap * index, service.format(index), cipher)
    assert find_attacks() == [(HOST, "kerberoasting", CONTROLLER, "T1558.003")] * is_attack


@pytest.mark.parametrize(
    ("times", "is_attack"),
    [([NOON], True), (range(NOON + HOUR, DAY, 120), True), (range(0, DAY, 120), False)],
    ids=["once", "imitated synchronization", "synchronization"],
)
def test_replication_by_a_member(logs, find_attacks, times, is_attack):
    for at in times:
        logs.call_rpc(at, "drsuapi", "DRSGetNCChanges")
    assert find_attacks() == [(HOST, "replication", CONTROLLER, "T1003.006")] * is_attack


@pytest.mark.parametrize("evidence", ["DRSGetNCChanges", "DRSReplicaSync", "clients"])
def test_controllers_may_replicate(logs, find_attacks, evidence):
    logs.call_rpc(NOON, "drsuapi", "DRSGetNCChanges", host=SERVER)
    if evidence == "clients":
        for host in PEERS:
            logs.connect(HOUR, SERVER, 88, host)
    else:
        logs.call_rpc(HOUR, "drsuapi", evidence, SERVER, CONTROLLER)
    assert not find_attacks()


@pytest.mark.parametrize(
    ("endpoint", "operation", "techniques"),
    [
        ("svcctl", "CreateServiceW", ["T1569.002"]),
        ("svcctl", "unknown-60", ["T1569.002"]),
        ("ITaskSchedulerService", "SchRpcRegisterTask", ["T1053.005"]),
        ("IWbemServices", "ExecMethod", ["T1047"]),
        ("unknown-00020400-0000-0000-c000-000000000046", "unknown-6", ["T1021.003"]),
        ("svcctl", "QueryServiceStatus", []),
        ("IWbemServices", "ExecQuery", []),
    ],
)
def test_execution_on_servers(logs, find_attacks, endpoint, operation, techniques):
    for server in PEERS[:3]:
        logs.connect(NOON, server, 445)
        logs.call_rpc(NOON + 1, endpoint, operation, server)
    assert find_attacks() == [(HOST, "remote_execution", PEERS[0], name) for name in techniques]


@pytest.mark.parametrize(("share", "is_attack"), [("ADMIN$", True), ("software", False)])
def test_executables_on_shares(logs, find_attacks, share, is_attack):
    for server in PEERS:
        logs.write_file(NOON, share, "setup.exe", server)
    assert find_attacks() == [(HOST, "remote_execution", PEERS[0], "T1570")] * is_attack


def test_daily_deployment_is_routine(logs, find_attacks):
    for index, server in enumerate(PEERS):
        logs.call_rpc(HOUR + index * NOON, "svcctl", "CreateServiceW", server)
    assert not find_attacks()


@pytest.mark.parametrize("creates_service", [False, True])
def test_monitoring_excuses_only_its_own_method(logs, find_attacks, creates_service):
    for at in range(0, DAY, HOUR):
        for server in PEERS:
            logs.call_rpc(at, "IWbemServices", "ExecMethod", server)
    if creates_service:
        logs.call_rpc(NOON, "svcctl", "CreateServiceW")
    assert find_attacks() == [(HOST, "remote_execution", CONTROLLER, "T1569.002")] * creates_service


def test_event_forwarding_is_not_execution(logs, find_attacks):
    for host in PEERS:
        logs.connect(NOON, SERVER, 5985, host, sent=9000)
        logs.connect(NOON, SERVER, 445, host)
    for index in range(5):
        logs.connect(NOON + 60 * index, "203.0.113.9", 4444, SERVER)
    assert not find_attacks()


@pytest.mark.parametrize(("server_start", "is_attack"), [(NOON + 30, True), (HOUR, False)])
def test_server_repeats_its_uploaders_channel(logs, find_attacks, server_start, is_attack):
    logs.connect(NOON, SERVER, 445, sent=500_000)
    for index in range(5):
        logs.connect(2 * HOUR + 60 * index, "203.0.113.9", 4444)
        logs.connect(server_start + 60 * index, "203.0.113.77", 4444, SERVER)
    assert find_attacks() == [(HOST, "remote_execution", SERVER, "T1021.002")] * is_attack


def test_worm_is_reported_on_attacker_and_victim(logs, find_attacks):
    logs.sweep(NOON, HOST, PEERS)
    logs.sweep(NOON + 90, PEERS[3], PEERS[4:])
    assert find_attacks() == [
        (HOST, "worm", PEERS[3], "T1210", "T1046"),
        (PEERS[3], "worm", PEERS[4], "T1210", "T1046"),
    ]


@pytest.mark.parametrize(
    ("delay", "servers"),
    [(-HOUR, PEERS[4:]), (3 * HOUR, PEERS[4:]), (90, ["10.0.3.1", "10.0.3.2", "10.0.3.3"])],
    ids=["earlier", "much later", "its own servers"],
)
def test_unrelated_sweeps_are_no_worm(logs, find_attacks, delay, servers):
    logs.sweep(NOON, HOST, PEERS)
    logs.sweep(NOON + delay, PEERS[3], servers)
    assert not find_attacks()
