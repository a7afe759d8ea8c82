"""A kept round's model, out of a state folder."""

import asyncio
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import replace

from fedmlx.config import Config
from fedmlx.coordinator import ledger, versions
from fedmlx.coordinator.store import Store, to_json
from fedmlx.errors import FedmlxError
from fedmlx.learning import data, export, tensors
from fedmlx.learning.server import GlobalModel
from fedmlx.learning.thread import compute
from fedmlx.task import configured, lookup


async def write(
    store: Store, config: Config, code: Path, out: Path, number: int | Literal["best"] | None, example: Path | None
) -> int:
    """Export with the task and options that the run had, looked up in `code`. Returns the round."""
    async with store.reading() as db:
        version, run = await versions.choose(db, number), await db.get("model")
        personal = [
            name for name, tensor in (await db.get("layout"))["tensors"].items() if tensor["role"] == "personal"
        ]
    await asyncio.to_thread(version.check, store.folder)
    config = replace(config, seed=run["seed"], model=replace(config.model, personal=personal))
    task = await compute(lambda: configured(lookup(run["task"] or str(config.task), code), run["options"]))
    export.check(out, task)
    model = await compute(GlobalModel, task, config)
    await ledger.resume(store, model)

    def sample() -> Any:
        if (source := example or config.evaluation.data) is None:
            raise FedmlxError("ONNX needs an example of the model's input; give --data, or set evaluation.data")
        return data.load(task, source)

    def save() -> None:
        whole = model.holding(tensors.load(store.folder.weights(version.checkpoint)))
        export.write(task, whole, out, {"round": str(version.round), "metrics": to_json(version.metrics)}, sample)

    await compute(save)
    return version.round
