"""fedmlx's own writing and reading of safetensors, against MLX's and the format's own library."""

import mlx.core as mx
import numpy as np
import pytest
import safetensors

from fedmlx import FedmlxError
from fedmlx.layout import Layout, Tensor
from fedmlx.learning import tensor_bytes
from fedmlx.learning.local import changes
from fedmlx.learning.local.learner import kept_tensors

DTYPES = "bool_ int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 complex64"


def assorted(large):
    """Of every dtype, in an order that aligns nothing, and with every kind of stride."""
    numbers = mx.array(np.random.default_rng(0).uniform(0, 100, (large, 3)), mx.float32)
    made = {name: numbers[:3].astype(getattr(mx, name)) for name in DTYPES.split()}
    odd = {"scalar": mx.array(2.5), "empty": mx.zeros((0, 4)), 'a "name", é': mx.broadcast_to(numbers[0], (5, 3))}
    return made | odd | {"large": numbers, "turned": numbers.T, "skipping": numbers.astype(mx.bfloat16)[::2, 1:]}


def same(found, expected):
    return found.keys() == expected.keys() and all(
        found[name].dtype == value.dtype and mx.array_equal(found[name], value) for name, value in expected.items()
    )


@pytest.mark.parametrize("large", [4, 30_000, 200_000])
def test_what_is_written_mlx_reads_and_the_other_way_round(tmp_path, large):
    given, ours, theirs = assorted(large), tmp_path / "ours.safetensors", tmp_path / "theirs.safetensors"
    ours.write_bytes(tensor_bytes.to_bytes(given))
    mx.save_safetensors(theirs, given)
    assert same(mx.load(str(ours)), given)
    assert dict(safetensors.deserialize(ours.read_bytes())) == dict(safetensors.deserialize(theirs.read_bytes()))
    for path in (ours, theirs):
        assert all(
            same(tensor_bytes.load(each), given) for each in (path, path.read_bytes(), memoryview(path.read_bytes()))
        )


@pytest.mark.parametrize("divisor", [1, 7])
def test_an_update_is_each_trained_tensors_change_whatever_the_sizes_and_dtypes(divisor):
    rng, shapes = np.random.default_rng(1), [(3,), (), (0, 2), (300, 400), (20_000,), *[(9_000,)] * 9, (70_000,), (1,)]
    dtypes = [mx.float32, mx.bfloat16, mx.float16] * 6
    before, after = (
        {f"t{n}": mx.array(rng.normal(size=shape)).astype(dtypes[n]) for n, shape in enumerate(shapes)} for _ in "ab"
    )
    after["t3"] = mx.contiguous(after["t3"].T).T
    layout = Layout({name: Tensor(v.shape, "", "averaged" if name == "t4" else "trained") for name, v in after.items()})
    old, new = ({name: np.array(v.astype(mx.float32)) for name, v in side.items()} for side in (before, after))
    expected = {name: (new[name] - old[name]) / np.float32(divisor) for name in new}
    expected |= {"t4": new["t4"], "extras/seen": np.float32([1, 2])}
    sent, lost = changes.outgoing(
        layout, before, after, {"seen": [1, 2]}, divisor=divisor, alter=None, compression="none", owed={}
    )
    found = {name: (each["shape"], bytes(each["data"])) for name, each in safetensors.deserialize(bytes(sent))}
    assert not lost and found == {name: (list(value.shape), value.tobytes()) for name, value in expected.items()}


@pytest.mark.parametrize("keep", [3, 20, -1])
def test_a_clients_state_that_is_cut_short_is_named(keep):
    with pytest.raises(FedmlxError, match=r"state\.safetensors in this client's home is damaged"):
        kept_tensors(tensor_bytes.to_bytes(assorted(4))[:keep])
