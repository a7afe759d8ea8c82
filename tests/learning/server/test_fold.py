"""The fold reads an update from a file or from memory."""

import numpy as np
import pytest
import safetensors.numpy

from fedmlx import Update
from fedmlx.learning.compression import EXACT
from fedmlx.learning.server.fold import Cohort
from fedmlx.learning.server.tensor_file import TensorFile, Unreadable

SHAPES = {"large": (700, 1001), "scalar": ()}  # the first is several blocks long


@pytest.fixture(params=["file", "bytes", "array"])
def source(request, tmp_path):
    def made(content, name="update"):
        (path := tmp_path / name).write_bytes(content)
        return {"file": path, "bytes": content, "array": np.frombuffer(content, np.uint8)}[request.param]

    return made


def test_the_mean_of_values_is_their_change_from_the_origin_and_reading_alters_nothing(source):
    rng = np.random.default_rng(0)
    origins, *values = ({n: np.asarray(rng.integers(-9, 9, s), np.float32) for n, s in SHAPES.items()} for _ in "oab")
    codecs = {name: (EXACT, shape) for name, shape in SHAPES.items()}
    updates = [
        Update(name, 1, 0, source(safetensors.numpy.save(own), name), codecs)
        for name, own in zip("ab", values, strict=True)
    ]
    cohort = Cohort(updates, SHAPES, origins)
    for _ in range(2):
        mean, _ = cohort.fold(cohort.mean([1, 3], 4))
        mean = {name: part for bundle, flat in mean.items() for name, part in bundle.split(flat).items()}
        for name, origin in origins.items():
            np.testing.assert_array_equal(mean[name], (values[0][name] + 3 * values[1][name]) / 4 - origin)


@pytest.mark.parametrize("kept", [0, 7, 20, -1])
def test_content_that_is_cut_short_is_unreadable(source, kept):
    content = safetensors.numpy.save({"a": np.zeros(4, np.float32)})
    assert TensorFile.checked(source(content)).shapes == {"a": (4,)}
    with pytest.raises(Unreadable):
        TensorFile.checked(source(content[:kept]))
