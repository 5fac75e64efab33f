"""Test atomic writes with concurrent writers, killed writers, symlinks and permissions."""

import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from support import REPO

from reid_dist import UserError
from reid_dist.storage.files import write_atomically, write_many_atomically, write_text


@contextmanager
def write_with_staging_directory(path):
    with write_many_atomically(path.parent) as get_temporary_path:
        yield get_temporary_path(path)


parametrize_writers = pytest.mark.parametrize("start_write", [write_atomically, write_with_staging_directory])


@parametrize_writers
def test_overlapping_writers_use_separate_temporary_files(start_write, tmp_path):
    path = tmp_path / ("é" * 127)  # 254 bytes, near the limit of a file name
    with start_write(path) as outer_path:
        outer_path.write_text("outer")
        with start_write(path) as inner_path:
            inner_path.write_text("inner")
        assert path.read_text() == "inner"
    assert path.read_text() == "outer"
    assert list(tmp_path.iterdir()) == [path]


def test_concurrent_writes_leave_one_complete_file(tmp_path):
    path = tmp_path / "table.tex"
    contents = [f"% Written by reid-dist{'x' * 3000 * index}" for index in range(60)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda content: write_text(path, content), contents))
    assert path.read_text() in contents
    assert list(tmp_path.iterdir()) == [path]


@parametrize_writers
def test_failed_write_keeps_the_file_and_leaves_no_temporary_file(start_write, tmp_path):
    (path := tmp_path / "output").write_text("old")
    with pytest.raises(ZeroDivisionError), start_write(path) as temporary_path:
        temporary_path.write_text("new")
        raise ZeroDivisionError
    assert [(entry, entry.read_text()) for entry in tmp_path.iterdir()] == [(path, "old")]


def test_next_write_deletes_the_temporary_files_of_a_killed_writer(tmp_path):
    code = """if True:
        import pathlib, signal, sys
        from reid_dist.storage.files import write_atomically, write_many_atomically
        path = pathlib.Path(sys.argv[1])
        with write_atomically(path) as temporary_path, write_many_atomically(path.parent) as get_temporary_path:
            temporary_path.touch()
            get_temporary_path(path).touch()
            signal.raise_signal(signal.SIGKILL)
    """
    path = tmp_path / "output"
    assert subprocess.run([sys.executable, "-c", code, path], cwd=REPO).returncode == -signal.SIGKILL
    assert len(list(tmp_path.iterdir())) == 2
    for start_write in write_atomically, write_with_staging_directory:
        with start_write(path) as temporary_path:
            temporary_path.touch()
    assert list(tmp_path.iterdir()) == [path]


@parametrize_writers
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400])
def test_symlink_target_is_replaced_and_keeps_its_permissions(start_write, mode, tmp_path):
    (tmp_path / "storage").mkdir()
    (target := tmp_path / "storage/target").touch()
    (symlink := tmp_path / "symlink").symlink_to("storage/target")
    os.chown(target, *(owner := (os.getuid() or 1234, os.getgid() or 5678)))
    os.utime(target, (0, 0))
    target.chmod(mode)
    with start_write(symlink) as temporary_path:
        temporary_path.write_text("new")
    file_stat = target.stat()
    assert (symlink.is_symlink(), target.read_text()) == (True, "new")
    assert (stat.S_IMODE(file_stat.st_mode), file_stat.st_uid, file_stat.st_gid) == (mode, *owner)
    assert file_stat.st_mtime > 0


def test_new_file_follows_the_umask(tmp_path):
    write_text(tmp_path / "output", "")
    (tmp_path / "reference").touch()
    assert (tmp_path / "output").stat().st_mode == (tmp_path / "reference").stat().st_mode


def test_symlink_to_a_special_file_is_rejected(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "output.csv").symlink_to("pipe")
    with pytest.raises(UserError, match="was not written by reid-dist"):
        write_text(tmp_path / "output.csv", "")
    assert (tmp_path / "pipe").is_fifo()
