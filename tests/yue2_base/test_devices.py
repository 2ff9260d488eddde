import pytest

from yue2_base.devices import room_in_control_groups

SLURM = {
    "proc/self/cgroup": "0::/job/step\n",
    "sys/fs/cgroup/job/memory.max": "8000\n",
    "sys/fs/cgroup/job/memory.stat": "anon 3000\nfile 4000\n",
    "sys/fs/cgroup/job/step/memory.max": "max\n",
    "sys/fs/cgroup/job/step/memory.stat": "anon 1000\nfile 4000\n",
}
OLD_DOCKER = {  # The container sees its own group at the top.
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/1f\n4:memory:/docker/1f\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "8000\n",
    "sys/fs/cgroup/memory/memory.stat": "total_cache 4000\ntotal_rss 3000\n",
}


@pytest.mark.parametrize(("files", "room"), [(SLURM, [5000]), (OLD_DOCKER, [5000]), ({}, [])])
def test_a_cap_on_memory_counts_but_not_the_page_cache_beneath_it(tmp_path, files, room):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(room_in_control_groups(tmp_path)) == room
