"""FedAvg, which writes when each round ended to the file `report`, provided that every client took part in all."""

import json
import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Context, MetricRecord, RecordDict
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    clients, megabytes, rounds, report = (context.run_config[k] for k in ("clients", "megabytes", "rounds", "report"))
    ends: list[float] = []
    turnout: list[int] = []

    def after(updates: list[RecordDict], _: str) -> MetricRecord:  # FedAvg calls this once it has the new weights
        ends.append(time.perf_counter())
        turnout.append(len(updates))
        return MetricRecord()

    everyone = {"min_train_nodes": clients, "min_available_nodes": clients}
    strategy = FedAvg(fraction_evaluate=0, train_metrics_aggr_fn=after, **everyone)
    result = strategy.start(grid, ArrayRecord(list(np.zeros((10, int(megabytes * 25_000)), np.float32))), rounds)
    if turnout != [clients] * rounds:
        raise RuntimeError(f"expected {clients} updates in each of {rounds} rounds, and got {turnout}")
    np.testing.assert_allclose(result.arrays.to_numpy_ndarrays(), rounds * 1e-3, rtol=1e-3)
    Path(report).write_text(json.dumps(ends))
