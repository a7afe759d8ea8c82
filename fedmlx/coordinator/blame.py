"""Whose fault it is when a round fails or diverges: one client's, or the coordinator's own."""

import asyncio
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

import mlx.core as mx
import numpy as np

from fedmlx.causes import Cause
from fedmlx.coordinator import log
from fedmlx.coordinator.rounds.events import Refused
from fedmlx.coordinator.run import Run
from fedmlx.coordinator.storage import versions
from fedmlx.coordinator.user_code import Failed
from fedmlx.learning import tensor_bytes
from fedmlx.learning.runtime.executor import Hung
from fedmlx.learning.runtime.thread import compute
from fedmlx.learning.server import screening
from fedmlx.learning.server.contribution import Contribution
from fedmlx.learning.server.global_model import Diverged
from fedmlx.learning.server.tensor_file import TensorFile

_OUTLIER = 1000  # times the usual size. Honest sums over sites of unlike sizes can differ a hundredfold.


async def largest_update(run: Run, failure: Failed, contributions: Sequence[Contribution]) -> Refused | None:
    """One member must not be able to halt the run, and none is refused for a fault of the coordinator's."""
    error, clipped = failure.error, run.budget and not run.budget.at_client
    suspects = [contribution for contribution in contributions if contribution.tensors]
    if clipped or not suspects or isinstance(error, Hung) or (run.strict and not isinstance(error, Diverged)):
        return None
    *others, (most, token) = await asyncio.to_thread(
        sorted, ((screening.magnitude(TensorFile(c.tensors)), c.token) for c in suspects)
    )
    outlier = others and 0 < _OUTLIER * statistics.median_low(size for size, _ in others) < most
    if not outlier and not (isinstance(error, Diverged) and error.by_updates):
        return None
    log.warning("%s; trying without the largest update", failure)
    # The words of any other error could hold another client's figures.
    harm = error if isinstance(error, Diverged) else f"{failure.what} failed"
    return Refused(token, Cause("largest_update", f"it is the round's largest update, and with it {harm}"))


class ServerOvershoot:
    """A job's check sees one update, and cannot know whether the server sent its client to where training diverges."""

    def __init__(self, run: Run) -> None:
        self._run, self._version = run, 0
        self._advice: Cause | None = None  # for that version

    async def explain(self, cause: Cause) -> Cause:
        match cause:
            case Cause(code="diverged", values={"tensor": str(tensor), "size": float(size)}):
                if self._version != self._run.head.id:
                    self._version, self._advice = self._run.head.id, await self._measure()
                return screening.out_of_range(tensor, size, self._advice) if self._advice else cause
        return cause

    async def _measure(self) -> Cause | None:
        """Advice, if the server has moved the model far beyond where the clients did."""
        run = self._run
        if run.config.client.seconds:
            return None  # the stored norms are of one step, so they do not tell how far the clients went
        async with run.store.reading() as db:
            if not (earlier := [v for v in (await versions.kept(db)).values() if v.round < run.head.round]):
                return None
            reach = await versions.reach(db, number := earlier[-1].round)
        moved, size = await compute(self._stride, run.store.folder.weights(earlier[-1].checkpoint))
        # An adaptive optimizer often goes further than the clients did, in steps that are small beside the weights.
        if not reach or moved < 1.5 * reach or moved < size / 2:
            return None
        rule = ", or mend the aggregation rule" if callable(run.config.aggregation.rule) else ""
        words = (
            f"the server's step has moved the model {moved / reach:.3g} times as far as any client did, so lower "
            f"server.learning_rate{rule}, and go back with `fedmlx rollback DIR --round {number}`"
        )
        return Cause("server_overshot", words, {"round": number})

    def _stride(self, before: Path) -> tuple[float, float]:
        """How far the trained tensors have moved from those in a file, and the norm of those."""
        old, squares = tensor_bytes.load(before), np.zeros(2)
        for name in self._run.model.layout.named("trained"):
            a, b = (
                np.asarray(side[name].astype(mx.float32), np.float64) for side in (old, self._run.checkpoint.weights)
            )
            squares += np.square(b - a).sum(), np.square(a).sum()
        return math.sqrt(squares[0]), math.sqrt(squares[1])
