"""What a job needs is added up by file system, and a refusal names what is short."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from ckpt_run import resources
from ckpt_run.resources import Needs
from manifest_common import ToolError

MIB = 2**20


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """100 MiB each of disk, temporary space and memory. Returns an output's path."""
    (tmp_path / "spool").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "spool"))
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=100 * MIB))
    monkeypatch.setattr("psutil.disk_partitions", lambda all: [])
    monkeypatch.setattr(resources, "available_memory", lambda: 100 * MIB)
    return tmp_path / "out"


def test_stages_take_the_larger_and_parts_the_sum():
    assert Needs(1, 5, 3).then(Needs(4, 2, 3)) == Needs(4, 5, 3)
    assert Needs(1, 5, 3) + Needs(4, 2, 3) == Needs(5, 7, 6)
    assert Needs(1, 5, 3).beside_output() == Needs(6, 0, 3)


def test_needs_on_one_file_system_add_up(machine, monkeypatch):
    needs = Needs(60 * MIB, 60 * MIB)
    with pytest.raises(ToolError, match=r"out: .* 120\.0 MiB needed, 60\.0 MiB of it in .*spool"):
        needs.require(machine)
    monkeypatch.setattr(resources, "_same_disk", lambda *_: False)
    needs.require(machine)
    with pytest.raises(ToolError, match=r"^the temporary folder .*spool .* TMPDIR"):
        Needs(MIB, 101 * MIB).require(machine)


def test_files_in_a_folder_that_is_memory_count_as_memory(machine, monkeypatch):
    needs = Needs(0, 60 * MIB, 60 * MIB)
    needs.require(machine)
    mounts = [
        SimpleNamespace(mountpoint="/", fstype="ext4"),
        SimpleNamespace(mountpoint=str(machine.with_name("spool").resolve()), fstype="tmpfs"),
    ]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    with pytest.raises(ToolError, match=r"memory.* 120\.0 MiB needed.*spool.*; do less$"):
        needs.require(machine, "do less")


def test_a_containers_limit_bounds_the_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "_CGROUP_LIMIT", limit := Path(tmp_path, "memory.max"))
    limit.write_text("max\n")
    assert resources.available_memory() > 12345
    limit.write_text("12345\n")
    assert resources.available_memory() == 12345
