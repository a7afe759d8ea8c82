"""What comes after a version: statistics, another round, the last validation, or the end."""

import logging
from collections.abc import Collection

from fedmlx.config import Config
from fedmlx.coordinator import versions
from fedmlx.coordinator.budget import Budget
from fedmlx.coordinator.control import Control
from fedmlx.coordinator.events import Stage
from fedmlx.coordinator.store import Transaction
from fedmlx.coordinator.versions import Version
from fedmlx.errors import FedmlxError, suggest
from fedmlx.layout import Job

log = logging.getLogger(__name__)

FROM_CLIENTS = ("train_", "val_")


def require_watched_among(names: Collection[str], config: Config) -> None:
    settings, (watched, _) = config.evaluation, config.best
    if (settings.best or settings.patience) and watched not in names:
        raise FedmlxError(f"evaluation.best watches {watched}, which is not measured; {suggest(watched, names)}")


async def after(head: Version, db: Transaction, control: Control, budget: Budget | None, statistics: bool) -> Stage:
    """`statistics` says whether the task has any."""
    config, total = control.config, control.config.rounds.total
    prefix = config.best[0].partition("_")[0] + "_"
    if prefix in FROM_CLIENTS and config.evaluation.best:
        names = {name for version in (await versions.kept(db)).values() for name in version.metrics}
        if reported := {name for name in names if name.startswith(prefix)}:
            require_watched_among(reported, config)
    job: Job | None = "train"
    stopped = control.halt == "stop" or (total is not None and head.round >= total)
    if statistics and head.checkpoint == 1:  # the start, even by way of a rollback
        job = None if stopped else "statistics"
    elif stopped or await _out_of_patience(db, config) or await _out_of_budget(db, config, head, budget):
        job = "evaluate" if config.evaluation.validation and head.kind != "evaluate" else None
    return Stage(head.id, head.round + 1, job)


async def _out_of_budget(db: Transaction, config: Config, head: Version, budget: Budget | None) -> bool:
    if budget is None or not await budget.exhausted(db, head.id, config.rounds.min_clients):
        return False
    log.info("stopping at epsilon %.3g: another round would pass privacy.epsilon", budget.epsilon)
    return True


async def _out_of_patience(db: Transaction, config: Config) -> bool:
    patience, (metric, highest) = config.evaluation.patience, config.best
    if patience is None:
        return False
    measured = [version for version in (await versions.kept(db)).values() if metric in version.metrics]
    best = versions.best(measured, metric, highest)
    if spent := best is not None and measured[-1].round - best.round >= patience:
        log.info("stopping early: %s has not improved for %d rounds", metric, patience)
    return spent
