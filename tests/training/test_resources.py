"""Memory limits."""

import pytest
from probes import CounterEnv

from bellmax import DQN
from bellmax.errors import SettingError
from bellmax.training import resources


@pytest.mark.parametrize(
    ("membership", "directory", "files"),
    [
        ("0::/pod/job", "pod", ("memory.max", "memory.current", "inactive_file")),
        ("4:memory:/docker/1", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
)
def test_free_memory_is_the_cgroup_limit_minus_its_usage(membership, directory, files, tmp_path, monkeypatch):
    (tmp_path / "membership").write_text(f"1:cpu,cpuacct:/\n{membership}\n")
    (cgroup := tmp_path / directory).mkdir()
    for name, text in {files[0]: "9000\n", files[1]: "7000\n", "memory.stat": f"anon 1\n{files[2]} 500\n"}.items():
        (cgroup / name).write_text(text)
    monkeypatch.setattr(resources, "_CGROUP", tmp_path)
    monkeypatch.setattr(resources, "_PROCESS_CGROUPS", tmp_path / "membership")
    assert resources.get_free_bytes() == 2500


@pytest.mark.parametrize("settings", [{"net_arch": [65536] * 4}, {"net_arch": [65536, 8], "batch_size": 2**20}])
def test_oversized_network_is_rejected_before_allocation(settings, monkeypatch):
    monkeypatch.setattr(resources, "get_free_bytes", lambda: 2**34)
    with pytest.raises(SettingError, match=r"net_arch=\[65536, .* GB"):
        DQN("MlpPolicy", CounterEnv, **settings)
