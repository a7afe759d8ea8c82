"""An idle client. It is apart from the server's code because Flower imports it afresh for every message."""

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    weights = ArrayRecord([tensor + np.float32(1e-3) for tensor in message.content["arrays"].to_numpy_ndarrays()])
    return Message(RecordDict({"arrays": weights, "metrics": MetricRecord({"num-examples": 100})}), reply_to=message)
