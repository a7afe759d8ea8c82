"""usage: flower_direct.py CLIENTS MEGABYTES ROUNDS PORT DIALLED

Flower's fastest path: FedAvg over gRPC, with idle clients. They dial a port that is the server's, or a throttle's.
"""

import json
import resource
import subprocess
import sys
import time
from typing import Any

import flwr
import numpy as np
from measures import peak_megabytes, steady


class Idle(flwr.client.NumPyClient):
    def fit(self, parameters: list[np.ndarray], config: Any) -> tuple[list[np.ndarray], int, dict[str, Any]]:
        return [tensor + np.float32(1e-3) for tensor in parameters], 100, {}


def serve(clients: int, megabytes: float, rounds: int, port: str, dialled: str) -> None:
    address = f"127.0.0.1:{port}"
    ends: list[float] = []
    fleet: list[subprocess.Popen[bytes]] = []

    def after(number: int, *_: object) -> None:
        if number:
            ends.append(time.perf_counter())
        else:  # the server is listening now
            fleet.extend(subprocess.Popen([sys.executable, __file__, dialled]) for _ in range(clients))

    weights = flwr.common.ndarrays_to_parameters(list(np.zeros((10, int(megabytes * 25_000)), np.float32)))
    everyone = {"min_fit_clients": clients, "min_available_clients": clients}
    strategy = flwr.server.strategy.FedAvg(
        initial_parameters=weights, fraction_evaluate=0, evaluate_fn=after, **everyone
    )
    try:
        flwr.server.start_server(server_address=address, strategy=strategy, config=flwr.server.ServerConfig(rounds))
    finally:
        for client in fleet:
            client.kill()
    print(json.dumps([steady(ends), peak_megabytes(resource.getrusage(resource.RUSAGE_SELF))]))


if len(sys.argv) == 2:
    flwr.client.start_client(server_address=f"127.0.0.1:{sys.argv[1]}", client=Idle().to_client(), insecure=True)
else:
    serve(int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]), *sys.argv[4:])
