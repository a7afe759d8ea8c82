"""The agent as Python programs use it."""

import logging
import os
from collections.abc import Coroutine
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from fedmlx.client.home import Home
from fedmlx.client.training import Training
from fedmlx.client.worker import Worker
from fedmlx.concurrency import Service
from fedmlx.learning import hardware
from fedmlx.learning.thread import compute, settle
from fedmlx.protocol.invites import Invite
from fedmlx.task import TaskSource
from fedmlx.transport.mqtt import MqttLink

log = logging.getLogger(__name__)


class Agent(Service):
    """A client of a federation, for a program with an event loop of its own.

    Args:
        task: A `Task`, or a function from the coordinator's `[options]` table to one.
        data: A path for the task to load, or loaded data.
        invite: From `fedmlx invite` or `Coordinator.invite`. It may be left out once this client has joined.
        name: By default the host's.
        home: Where its keys and state are kept. By default in the user's data folder, by federation and name.
        output: Where to keep the newest model, in a format of `fedmlx export`.
        stay: When the run is over, wait for more rounds until the block is left.

    Example:
        >>> async with Agent(task, "data.npz", invite=code) as agent:
        ...     await agent.wait()
    """

    def __init__(
        self,
        task: TaskSource,
        data: Any,
        *,
        invite: str | None = None,
        name: str | None = None,
        home: str | os.PathLike[str] | None = None,
        output: str | os.PathLike[str] | None = None,
        stay: bool = False,
    ) -> None:
        self._task, self._data, self._name, self._stay = task, data, name, stay
        self._invite = None if invite is None else Invite.decode(invite)
        self._home = Home.default(self._invite, name) if home is None else Home(Path(home))
        self._output = None if output is None else Path(output)

    async def _open(self, stack: AsyncExitStack) -> Coroutine[Any, Any, None]:
        settle(self._task, self._data)
        stack.enter_context(self._home.held())
        card = self._home.card(self._invite, self._name)
        training = Training(self._task, self._data, card.name)
        await training.check(self._output)
        machine = await compute(hardware.describe)
        log.info("%s trains on %s", card.name, machine)
        link = MqttLink(Invite.decode(card.invite).broker)
        self._worker = Worker(self._home, card, link, training, hardware=machine.partition(";")[0], output=self._output)
        return self._worker.run(self._stay)

    async def wait(self) -> None:
        """Wait until the run is over and `output` holds the final model. Raises what stopped the agent."""
        await self._until(self._worker.finished if self._stay else None)
