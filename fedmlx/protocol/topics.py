"""MQTT topics. They are made of ids alone, never of text that someone chose."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Topics:
    federation: bytes

    @property
    def coordinator(self) -> str:
        return f"fedmlx/{self.federation.hex()}/coordinator"

    def client(self, client: bytes) -> str:
        return f"fedmlx/{self.federation.hex()}/client/{client.hex()}"

    def broadcast(self, blob: bytes) -> str:
        return f"fedmlx/{self.federation.hex()}/blob/{blob.hex()}"
