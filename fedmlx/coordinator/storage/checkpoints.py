"""A checkpoint's two files. They count only once a row names them; any others are overwritten or swept."""

import asyncio
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from fedmlx import files
from fedmlx.config import Config
from fedmlx.coordinator.storage import versions
from fedmlx.coordinator.storage.folder import StateFolder
from fedmlx.coordinator.storage.store import Store, Transaction, to_json
from fedmlx.errors import FedmlxError
from fedmlx.layout import Layout
from fedmlx.learning import tensors
from fedmlx.learning.runtime.thread import compute
from fedmlx.learning.server.global_model import Checkpoint, GlobalModel


class Saved(NamedTuple):
    id: int
    weights_digest: str
    training_digest: str

    async def record(self, db: Transaction, metrics: Mapping[str, float | None], evaluated: bool) -> None:
        await db.run(
            "INSERT INTO checkpoints (id, weights_digest, training_digest, metrics) VALUES (?, ?, ?, ?)",
            *(*self, to_json(metrics)),
        )
        if not evaluated:  # so that a restart does not wait for the evaluation to hang again
            await db.put("unevaluated", self.id)


async def set_validation(db: Transaction, checkpoint: int, metrics: Mapping[str, float]) -> None:
    await db.run("UPDATE checkpoints SET validation = ? WHERE id = ?", to_json(metrics), checkpoint)


async def save(store: Store, checkpoint: Checkpoint) -> Saved:
    folder, number = store.folder, (await store.run("SELECT coalesce(max(id), 0) + 1 FROM checkpoints"))[0][0]

    def write(path: Path, content: tensors.Tensors) -> None:
        with files.writing(path), open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.writelines(tensors.pieces(content))

    async def saved(path: Path, content: tensors.Tensors) -> str:
        """One file is hashed while the disk takes it in, and while the other is written."""
        await compute(write, path, content)
        return (await asyncio.gather(asyncio.to_thread(files.digest, path), asyncio.to_thread(folder.sync, path)))[0]

    training, weights = await asyncio.gather(
        saved(folder.training(number), checkpoint.training), saved(folder.weights(number), checkpoint.weights)
    )
    await asyncio.to_thread(folder.sync, folder.checkpoints)
    return Saved(number, weights, training)


async def load(folder: StateFolder, version: versions.Version) -> Checkpoint:
    await asyncio.to_thread(version.check, folder)
    paths = (folder.weights(version.checkpoint), folder.training(version.checkpoint))
    return Checkpoint(*[await compute(tensors.load, path) for path in paths])


async def resume_model(store: Store, model: GlobalModel) -> None:
    """Make `model` the one that the stored run began with."""
    async with store.reading() as db:
        layout, digest = msgspec.convert(await db.get("layout"), Layout), await db.get("base")
    base = store.folder.base
    if not base.is_file() or await asyncio.to_thread(files.digest, base) != digest:
        raise FedmlxError(f"{base} is missing or damaged; restore it from a backup, or from a client's home")
    await compute(model.resume, layout, base)


async def prune(store: Store, config: Config) -> None:
    async with store.writing() as db:
        staying = await versions.prune(db, config)
    paths = {path(number) for number in staying for path in (store.folder.weights, store.folder.training)}
    await asyncio.to_thread(files.sweep, store.folder.checkpoints, paths)
