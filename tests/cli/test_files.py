import errno
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from stoutflow.errors import InputError
from stoutflow.files.kinds import OutputKind
from stoutflow.files.outputs import check_outputs, write_atomically


@pytest.fixture
def old(tmp_path):
    (tmp_path / "old").write_text("old")
    return tmp_path / "old"


def check(paths, inputs):
    check_outputs([(path, OutputKind("anything", lambda _: True)) for path in paths], inputs)


def write(path):
    with write_atomically(path) as draft:
        draft.write_text("new")


@pytest.mark.parametrize(
    ("failure", "seen"),
    [(OSError(errno.ENOSPC, "No space"), InputError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_failure_leaves_the_old_file_and_no_draft(old, failure, seen):
    with pytest.raises(seen), write_atomically(old) as draft:
        draft.write_text("half")
        raise failure
    assert old.read_text() == "old"
    assert list(old.parent.iterdir()) == [old]


def test_permissions_are_kept_or_follow_the_umask(old):
    new = old.with_name("n" * 250)
    write(new)
    assert new.stat().st_mode == old.stat().st_mode
    old.chmod(0o640)
    write(old)
    assert (old.read_text(), stat.S_IMODE(old.stat().st_mode)) == ("new", 0o640)


def test_link_stays_a_link(old):
    link = old.with_name("link")
    link.symlink_to(old.name)
    write(link)
    assert link.is_symlink()
    assert old.read_text() == "new"


def test_fifo_is_written_to(tmp_path):
    fifo = tmp_path / "fifo"
    os.mkfifo(fifo)
    with os.fdopen(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        check([fifo], [])
        write(fifo)
        assert reader.read() == "new"
    assert fifo.is_fifo()


def test_redirected_stdout_is_appended_to(old):
    code = (
        "from pathlib import Path; from stoutflow.files.outputs import write_atomically\n"
        "print(' first')\n"
        "with write_atomically(Path('/dev/stdout')) as draft: draft.write_text('new')"
    )
    with old.open("a") as log:
        subprocess.run([sys.executable, "-c", code], stdout=log, check=True)
    assert old.read_text() == "old first\nnew"


def test_an_input_is_refused_under_any_name(old):
    old.with_name("soft").symlink_to(old)
    old.with_name("hard").hardlink_to(old)
    for name in ("old", "soft", "hard"):
        for source in (old, old.parent):
            with pytest.raises(InputError, match="one of the inputs"):
                check([old.with_name(name)], [source])


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["a.json", "./a.json"], "two outputs"),
        (["."], "is a folder"),
        (["missing/a.json"], "no folder"),
        (["old/a.json"], "no folder"),
        (["n" * 300], "too long"),
    ],
)
def test_unusable_outputs(old, monkeypatch, names, cause):
    monkeypatch.chdir(old.parent)
    with pytest.raises(InputError, match=cause):
        check(map(Path, names), [])


def test_unwritable_outputs(old, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    with pytest.raises(InputError, match="read-only"):
        check([old], [])
    with pytest.raises(InputError, match="no permission"):
        check([old.with_name("new")], [])


def test_checking_good_outputs_touches_nothing(old):
    check([None, old, old.with_name("new")], [Path("-"), old.with_name("absent")])
    assert list(old.parent.iterdir()) == [old]
