import mlx.core as mx
import numpy as np
import pytest
from safetensors.numpy import save_file

from fedmlx import FedmlxError, Schema
from fedmlx.data.readers import column, read


@pytest.fixture
def npz(tmp_path):
    def save(**arrays):
        np.savez(tmp_path / "a.npz", **arrays)
        return tmp_path / "a.npz"

    return save


def test_wide_types_are_narrowed_in_both_formats(npz, tmp_path):
    arrays = {"X": np.array([[0.5], [2]]), "Y": np.array([1, 0]), "site": np.array([7, 9])}
    save_file(arrays, tmp_path / "a.SafeTensors")
    for path in npz(**arrays), tmp_path / "a.SafeTensors":
        x, y = read(path, Schema())
        assert (x.tolist(), x.dtype, y.tolist(), y.dtype) == ([[0.5], [2]], np.float32, [1, 0], np.int32)
        assert column(path, Schema(), "site") == ["7", "9"]


def test_integers_beyond_int32_keep_their_value(npz):
    (x,) = read(npz(x=[2**31]), Schema())
    assert x.tolist() == [2147483648]


def test_bfloat16_loads_as_float32(tmp_path):
    mx.save_safetensors(str(tmp_path / "a.safetensors"), {"x": mx.array([[1.5, -256]], mx.bfloat16)})
    (x,) = read(tmp_path / "a.safetensors", Schema())
    assert (x.tolist(), x.dtype) == ([[1.5, -256]], np.float32)


@pytest.mark.parametrize("labels", [["dog", "Cat"], [b"dog", b"cat"]])
def test_text_labels_go_through_the_classes(npz, labels):
    assert read(npz(x=[1, 2], y=labels), Schema(classes=["ant", "cat", "dog"]))[1].tolist() == [2, 1]


def test_zero_rows_give_empty_arrays(npz):
    assert [array.shape for array in read(npz(x=np.zeros((0, 3)), y=np.zeros(0, int)), Schema())] == [(0, 3), (0,)]


def test_an_index_beyond_the_classes_is_refused(npz):
    with pytest.raises(FedmlxError, match=r"y\[1\] is 2; .* 0 to 1"):
        read(npz(x=[1, 2], y=[1, 2]), Schema(classes=["cat", "dog"]))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": [1, 2], "y": [1]}, "x has 2 rows and y has 1"),
        ({"x": [[1, 2], [3, np.nan]]}, r"x\[1\] holds nan"),
        ({"x": [1], "y": [1e39]}, r"y\[0\] holds 1e\+39"),
        ({"x": ["a"]}, "not real numbers"),
        ({"x": [1j]}, "not real numbers"),
        ({"x": 1}, "single value"),
        ({"x": [{}]}, "never unpickles"),
        ({"x": [1], "y": ["cat"]}, r"Schema\(classes=.*'cat'"),
        ({"images": [1]}, "no array is named 'x'.*'images'"),
    ],
)
def test_unusable_arrays_are_refused(npz, arrays, message):
    with pytest.raises(FedmlxError, match=message):
        read(npz(**arrays), Schema())


@pytest.mark.parametrize("name", ["a.npz", "a.safetensors"])
@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 cut short"])
def test_a_corrupt_archive_is_refused(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(FedmlxError, match="cannot be read as"):
        read(tmp_path / name, Schema())
