"""What an agent fetches from the coordinator, and above all its copy of the model."""

import logging
from pathlib import Path

from fedmlx import files
from fedmlx.client.home import Home
from fedmlx.client.training import Training
from fedmlx.protocol.blobs import Manifest
from fedmlx.protocol.messages import Release
from fedmlx.protocol.topics import Topics
from fedmlx.transport.link import Link
from fedmlx.transport.transfer import Receiver

log = logging.getLogger(__name__)

COORDINATOR = "coordinator"  # an agent's only peer


class Downloads:
    def __init__(self, home: Home, link: Link, topics: Topics, training: Training, receiver: Receiver) -> None:
        self._home, self._link, self._topics, self._training = home, link, topics, training
        self._receiver = receiver
        self.model: str | None = None  # the content of `home.model`

    async def fetch(self, manifest: Manifest | None, path: Path, broadcast: bool = False) -> Path:
        assert manifest is not None
        topic = self._topics.broadcast(manifest.id)
        if broadcast:
            self._link.subscribe(topic)
        try:
            await self._receiver.fetch(COORDINATOR, manifest, path)
        finally:
            if broadcast:
                self._link.unsubscribe(topic)
        return path

    async def fetch_model(self, release: Release, broadcast: bool) -> None:
        home, difference = self._home, release.difference
        if difference and difference.start == self.model:
            await self.fetch(difference.blob, home.difference, broadcast)
            if content := await self._training.advanced(home.model, home.difference, difference):
                self.drop_model()
                files.write(home.model, content, durable=False)  # at once, so that no other step sees it half done
                self.model = release.blob.content
                return
            log.warning("the difference did not give the coordinator's weights; fetching the whole model")
        if self.model is not None:  # any other file is a transfer to resume
            self.drop_model()
        await self.fetch(release.blob, home.model, broadcast)
        self.model = release.blob.content

    def drop_model(self) -> None:
        self.model = None
        self._home.model.unlink(missing_ok=True)
