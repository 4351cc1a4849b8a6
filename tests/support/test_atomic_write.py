"""What `atomic_write` leaves behind."""

import os
import stat

import pytest

from trivet.support.files import atomic_write


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    def write_half():
        with atomic_write(tmp_path / "f") as file:
            file.write(b"new")
            raise KeyboardInterrupt

    (tmp_path / "f").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_write_follows_links_and_has_ordinary_permissions(tmp_path):
    (tmp_path / "ordinary").touch()
    (tmp_path / "link").symlink_to("f")
    with atomic_write(tmp_path / "link") as file:
        file.write(b"new")
    assert (tmp_path / "f").read_bytes() == b"new"
    assert (tmp_path / "f").stat().st_mode == (tmp_path / "ordinary").stat().st_mode


def test_a_write_never_replaces_a_special_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"), atomic_write(tmp_path / "pipe"):
        pass
    assert stat.S_ISFIFO((tmp_path / "pipe").stat().st_mode)
