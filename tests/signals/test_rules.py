import pytest

from stoutflow.context.rules import LARGEST_FILE, read_rules
from stoutflow.errors import InputError

FIELDS = {"host": "10.0.0.5", "port": "53,123"}


@pytest.fixture
def read(tmp_path):
    def read_bytes(data):
        (tmp_path / "rules").write_bytes(data)
        return read_rules(tmp_path / "rules", ("host", "port"))

    return read_bytes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_endings(read, encoding, newline):
    text = newline.join(["# title", "", "host=10.0.0.5 port=53,123 # Zoë"])
    [rule] = read(text.encode(encoding))
    assert (rule.fields, rule.reason) == (FIELDS, "Zoë")
    assert rule.where.endswith("rules:3")


@pytest.mark.parametrize(
    "line",
    [
        "host=10.0.0.5 port=53,123#Al's job #4",
        '\tHost = 10.0.0.5\u00a0PORT=53, 123 reason="Al\'s job #4"  # old',
        "host=\u201810.0.0.5\u2019 port='53,123' reason=\u201cAl's job #4\u201d",
    ],
)
def test_syntax_variants(read, line):
    [rule] = read(line.encode())
    assert (rule.values("host", str), rule.values("port", int)) == (("10.0.0.5",), (53, 123))
    assert rule.reason == "Al's job #4"


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        (b"hots=10.0.0.5", "did you mean host"),
        (b"port=1 port=2", "given twice"),
        (b"port=1 reason=two words", "put a reason after a #"),
        (b'port=1 reason="open', "close every quote"),
        (b"reason= host=10.0.0.5 port=1", "write key=value"),
        (b'reason="alone"', "without a rule"),
        (b"port=1 # Zo\xeb", "save the file as UTF-8"),
        (b"\x1b[2J" + b"x" * 100_000, "has no key"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_names_the_line_and_the_fix(read, line, fix):
    with pytest.raises(InputError, match=f"rules:2: .*{fix}") as error:
        read(b"port=53\n" + line)
    assert str(error.value).isprintable()
    assert len(str(error.value)) < 400


def test_missing_and_oversized_files(read, tmp_path):
    with pytest.raises(InputError, match="No such file"):
        read_rules(tmp_path / "absent", ())
    with pytest.raises(InputError, match="too large"):
        read(b"#" * (LARGEST_FILE + 1))
