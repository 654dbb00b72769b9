import os
import subprocess
import sys

import pytest
from numpy.testing import assert_array_equal
from probes import get_weights

from bellmax import load


@pytest.mark.slow
def test_a_second_run_reuses_the_programs_and_ignores_a_damaged_one(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    environment["XDG_CACHE_HOME"] = str(tmp_path)

    def train_and_list_programs(name):
        arguments = ["train", "CartPole-v1", "--steps=200", "--seed=0", "--set=net_arch=[]", f"--out={tmp_path / name}"]
        result = subprocess.run([sys.executable, "-m", "bellmax", *arguments], env=environment, capture_output=True)
        assert (result.returncode, result.stderr) == (0, b"")
        return sorted(tmp_path.glob("bellmax/*/*-cache"), key=lambda file: file.stat().st_size)

    programs = train_and_list_programs("first")
    programs[0].write_bytes(b"")
    assert set(train_and_list_programs("second")) == set(programs)
    assert_array_equal(get_weights(load(tmp_path / "second")), get_weights(load(tmp_path / "first")))
