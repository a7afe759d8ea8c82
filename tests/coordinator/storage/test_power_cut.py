"""What a loss of power would leave. A SIGKILL cannot show it, since the system still writes out what it was given."""

import fcntl
import os
import resource
import stat

import aiosqlite
import mlx.core as mx
import pytest

from fedmlx import Agent, Coordinator, FedmlxError, Task, files
from fedmlx.coordinator.storage.folder import StateFolder
from fedmlx.coordinator.storage.store import open_store
from tests.support import linear


class Disk:
    """All that POSIX promises: a file's content as of its last fsync, and its name as of its folder's."""

    def __init__(self):
        self._synced = {}

    def fsync(self, descriptor):
        status = os.fstat(descriptor)
        if stat.S_ISDIR(status.st_mode):
            with os.scandir(descriptor) as entries:
                self._synced[status.st_ino] = {entry.name: entry.inode() for entry in entries}
        else:
            self._synced[status.st_ino] = os.pread(descriptor, status.st_size, 0)

    def keeps(self, path):
        inode, names = path.stat().st_ino, self._synced.get(path.parent.stat().st_ino, {})
        return names.get(path.name) == inode and self._synced.get(inode) == path.read_bytes()


@pytest.mark.parametrize("stake", ["state", "noise"])
async def test_a_file_is_on_the_disk_before_any_row_counts_on_it(tmp_path, monkeypatch, stake):
    state, home, disk, kept = tmp_path / "state", tmp_path / "home", Disk(), {}
    commit = aiosqlite.Connection.commit

    async def checked_commit(db):
        paths = [state / "secrets.json"]
        for (number,) in await db.execute_fetchall("SELECT id FROM checkpoints"):
            paths += [state / f"checkpoints/{number:06}-{part}.safetensors" for part in ("weights", "training")]
            paths.append(state / "base.safetensors")
        for (token,) in await db.execute_fetchall("SELECT token FROM updates"):
            own = home / f"outbox/{token}.state" if stake == "state" else home / "released.txt"
            paths += [state / f"spool/{token}.safetensors", home / "client.json", own]
            paths += [home / f"outbox/{token}.{part}" for part in ("update", "note")]
        kept.update({path: disk.keeps(path) for path in paths if path not in kept})
        await commit(db)

    def train(model, data, context):
        if stake == "state":
            context.state["rounds"] = mx.ones(1)

    monkeypatch.delattr(fcntl, "F_FULLFSYNC", raising=False)
    monkeypatch.setattr(os, "fsync", disk.fsync)
    monkeypatch.setattr(aiosqlite.Connection, "commit", checked_commit)
    task, floor = Task(linear.model, train=train), {"noise_multiplier": 1, "clip_norm": 1} if stake == "noise" else {}
    config = linear.config(1, rounds={"min_clients": 1}, broker={"listen": "127.0.0.1:0"})
    async with Coordinator(task, config, state=state) as coordinator:
        async with Agent(task, [0], invite=await coordinator.invite(), name="a", home=home, **floor) as agent:
            await agent.wait()
        settings = [(await coordinator._run.store.run(f"PRAGMA {name}"))[0][0] for name in ("synchronous", "fullfsync")]
    assert len(kept) == 11 and not [path for path in kept if not kept[path]]
    assert settings == [2, 1]  # SQLite's FULL, the least with which a commit in WAL mode survives
    assert stake == "noise" or disk.keeps(home / "state.safetensors")


def test_a_write_that_fails_half_way_leaves_the_old_file_whole(tmp_path):
    files.write(path := tmp_path / "file", b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(FedmlxError, match="cannot write"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
        try:
            files.write(path, bytes(2**21))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


async def test_a_transaction_that_fails_half_way_leaves_nothing(tmp_path):
    async with open_store(StateFolder(tmp_path, durable=False).create()) as store:
        with pytest.raises(ZeroDivisionError):
            async with store.writing() as db:
                await db.put("first", 1)
                await db.put("second", 1 / 0)
        assert not await store.run("SELECT * FROM run")
