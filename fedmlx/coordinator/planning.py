"""What comes after a version: statistics, another round, the last validation, or the end."""

import logging
from collections.abc import Collection

from fedmlx.config import Config
from fedmlx.coordinator.budget import Budget
from fedmlx.coordinator.control import Control
from fedmlx.coordinator.rounds.events import Stage
from fedmlx.coordinator.storage import versions
from fedmlx.coordinator.storage.store import Transaction
from fedmlx.coordinator.storage.versions import Version
from fedmlx.errors import suggest
from fedmlx.layout import Job

log = logging.getLogger(__name__)

FROM_CLIENTS = ("train_", "val_")
_UNMEASURED = 10  # times the patience, for which a run with no total waits for the watched metric's first number


async def unmeasured(db: Transaction, config: Config, names: Collection[str]) -> str | None:
    """The complaint, if the watched metric is neither among these `names` nor one that the run has had."""
    settings, (watched, _) = config.evaluation, config.best
    if not (settings.best or settings.patience) or watched in names:
        return None
    if any(watched in version.metrics for version in (await versions.kept(db)).values()):
        return None
    return (
        f"evaluation.best watches {watched}, which is not measured; {suggest(watched, names)}. "
        "For a round in which a metric has no value, give NaN"
    )


async def after(head: Version, db: Transaction, control: Control, budget: Budget | None, statistics: bool) -> Stage:
    """`statistics` says whether the task has any."""
    config, total = control.config, control.config.rounds.total
    job: Job | None = "train"
    stopped = control.halt == "stop" or (total is not None and head.round >= total)
    if statistics and head.checkpoint == 1:  # the start, even by way of a rollback
        job = None if stopped else "statistics"
    elif stopped or await _out_of_patience(db, config, head) or await _out_of_budget(db, config, head, budget):
        job = "evaluate" if config.evaluation.validation and head.kind != "evaluate" else None
    return Stage(head.id, head.round + 1, job)


async def _out_of_budget(db: Transaction, config: Config, head: Version, budget: Budget | None) -> bool:
    if budget is None or not await budget.exhausted(db, head.id, config.rounds.min_clients):
        return False
    log.info("stopping at epsilon %.3g: another round would pass privacy.epsilon", budget.epsilon)
    return True


async def _out_of_patience(db: Transaction, config: Config, head: Version) -> bool:
    """A round in which the metric is NaN or missing is one in which it did not improve."""
    patience, (metric, highest) = config.evaluation.patience, config.best
    if patience is None:
        return False
    last = await versions.settled(db, config, head) if metric.startswith("val_") else head.round
    if (best := versions.best((await versions.kept(db)).values(), metric, highest)) is None:
        if spent := config.rounds.total is None and head.round >= _UNMEASURED * patience:
            log.warning("stopping: %s has not been a number in any of %d rounds", metric, head.round)
    elif spent := last - best.round >= patience:
        log.info("stopping early: %s has not improved for %d rounds", metric, patience)
    return spent
