"""usage: crowd.py INVITE COUNT. Many agents in one process, since a thousand interpreters do not fit in memory."""

import asyncio
import resource
import sys

from idle import task

import fedmlx


async def agent(invite: str, name: str) -> None:
    async with fedmlx.Agent(task, ".", invite=invite, name=name, home=name) as running:
        await running.wait()


async def main(invite: str, count: str) -> None:
    await asyncio.gather(*(agent(invite, f"c{n}") for n in range(int(count))))


resource.setrlimit(resource.RLIMIT_NOFILE, (min(16_000, hard := resource.getrlimit(resource.RLIMIT_NOFILE)[1]), hard))
asyncio.run(main(*sys.argv[1:]))
