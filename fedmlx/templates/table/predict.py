"""Print the probability of the second class for each row of a table, which needs no label column.

python predict.py model.safetensors data/new.csv
"""

import argparse
import dataclasses
import sys

import mlx.core as mx
from task import Model, schema

from fedmlx import FedmlxError

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a .safetensors or .npz file from `fedmlx export`")
parser.add_argument("table", help="a CSV file with the schema's features")
arguments = parser.parse_args()

try:
    (x,) = dataclasses.replace(schema, label=None).read(arguments.table)
except FedmlxError as error:
    sys.exit(str(error))

model = Model().load_weights(arguments.model).eval()
for probability in mx.sigmoid(model(mx.array(x))).tolist():
    print(f"{probability:.4f}")
