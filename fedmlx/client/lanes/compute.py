"""From an assignment to its answer, with no more in it than the client may reveal."""

import asyncio
import logging
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from fedmlx.client.outbox import WITHHELD, Reply
from fedmlx.client.training import Training
from fedmlx.errors import FedmlxError
from fedmlx.learning.datasets import Unusable
from fedmlx.privacy import noise
from fedmlx.privacy.local import LocalPrivacy
from fedmlx.protocol.messages import Assignment, Failure, Update
from fedmlx.text import figures, printable

log = logging.getLogger(__name__)


async def answer(
    assignment: Assignment, training: Training, weights: Path, state: bytes | None, privacy: LocalPrivacy, strict: bool
) -> Reply:
    """With `strict`, an error in the task is raised. Otherwise it becomes the answer."""
    clock, secrecy, number = asyncio.get_running_loop().time, privacy.stricter(assignment.secrecy), assignment.round
    multiplier, began = secrecy.noise_multiplier if secrecy else 0.0, clock()

    def failure(reason: str) -> Reply:
        """A client that adds its own noise does not trust the coordinator with an error's text either."""
        if multiplier:
            log.warning("round %d: no update is sent: %s", number, printable(reason))
        return Reply(number, Failure(token=assignment.token, error=WITHHELD if multiplier else printable(reason)))

    if secrecy and assignment.job != "train":
        return failure(f"its privacy rules out the job, which is {assignment.job}")
    alter = (
        partial(noise.privatized, clip_norm=secrecy.clip_norm, multiplier=multiplier)
        if secrecy and multiplier
        else None
    )
    stateless = secrecy is not None and secrecy.stateless
    try:
        product = await training.perform(assignment, weights, None if stateless else state, alter)
    except SystemExit as error:
        if strict:
            raise FedmlxError(f"round {number}: the task called sys.exit({error.code!r})") from error
        log.error("round %d: the task called sys.exit(%r)", number, error.code, exc_info=True)
        return failure(f"its task called sys.exit({error.code!r})")
    except Exception as error:
        if strict and not isinstance(error, Unusable):
            raise
        ours = isinstance(error, FedmlxError)
        log.error("round %d: %s", number, error if ours else "the task raised an error", exc_info=not ours)
        return failure(str(error) if ours else f"its task raised {type(error).__name__}: {error}")
    update = Update(
        token=assignment.token,
        version=assignment.model.version,
        examples=product.examples,
        metrics=product.metrics,
        validation_examples=product.validation_examples,
        validation=product.validation,
        seconds=clock() - began,
    )
    if fault := update.fault():
        return failure(fault.words)
    what = f"round {number}" if assignment.job == "train" else assignment.job
    facts = {"round": number, "total": assignment.total, "examples": update.examples, "metrics": update.metrics}
    extra = {"facts": {"event": "update", **facts, "seconds": update.seconds}}
    log.info(
        "%s: %s examples in %.2f s  %s", what, update.examples, update.seconds, figures(update.metrics), extra=extra
    )
    if secrecy:
        update = replace(update, examples=None, metrics={}, validation_examples=0, validation={})
    return Reply(number, update, product.update, None if stateless else product.state, multiplier)
