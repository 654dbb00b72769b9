"""Atomic writes and path expansion."""

import errno
import stat
from pathlib import Path

import numpy as np
import pytest

from bellmax import file_io
from bellmax.checkpoints import model_file


def get_mode(file):
    return stat.S_IMODE(file.stat().st_mode)


@pytest.mark.parametrize("is_link", [False, True])
@pytest.mark.parametrize("mode", [0o600, 0o400, 0o664])
def test_a_replaced_file_keeps_its_mode_and_the_temporary_file_is_private(tmp_path, mode, is_link):
    file = target = tmp_path / "target"
    target.write_text("old")
    target.chmod(mode)
    if is_link:
        file = tmp_path / "link"
        file.symlink_to(target)
    with file_io.replace_atomically(file) as temporary_file:
        temporary_file.write_text("new")
        assert get_mode(temporary_file) == 0o600
    assert (get_mode(file), file.read_text()) == (mode, "new")
    assert target.read_text() == ("old" if is_link else "new")


def test_a_large_model_gets_the_same_modes(tmp_path, monkeypatch):
    monkeypatch.setattr(model_file, "_MAX_BYTES_TO_COPY", 0)
    file = tmp_path / "model.safetensors"
    (tmp_path / "plain").touch()
    model_file.write_file(file, {}, {"weights": np.ones(2)})
    assert get_mode(file) == get_mode(tmp_path / "plain")
    file.chmod(0o640)
    model_file.write_file(file, {}, {"weights": np.ones(2)})
    assert get_mode(file) == 0o640


def test_a_failed_write_names_the_target(tmp_path):
    file = tmp_path / "model"
    with pytest.raises(OSError, match=r"No space left on device: '.*model'$"), file_io.replace_atomically(file):
        raise OSError(errno.ENOSPC, "No space left on device")
    file.mkdir()
    with pytest.raises(IsADirectoryError, match=r"directory: '[^']*model'$"):
        file_io.write_atomically(file, b"")
    with pytest.raises(TimeoutError, match=r"^from an env$"), file_io.replace_atomically(file):
        raise TimeoutError("from an env")
    assert list(tmp_path.iterdir()) == [file]


def test_only_a_home_directory_is_expanded():
    assert file_io.to_absolute_path("~/run") == Path.home() / "run"
    assert file_io.to_absolute_path("~no-such-user") == Path.cwd() / "~no-such-user"
    assert file_io.to_absolute_path(file_io.expand_path("./~root")) == Path.cwd() / "~root"
