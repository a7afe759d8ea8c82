"""Where MLX computes."""

from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

from fedmlx import blas
from fedmlx.errors import FedmlxError

_METAL_CACHE = 2**30  # MLX would otherwise keep freed buffers up to most of a laptop's memory


def device(choice: str = "auto") -> mx.Device:
    has_gpu = mx.is_available(mx.Device(mx.gpu))
    if choice == "gpu" and not has_gpu:
        raise FedmlxError('client.device is "gpu", but MLX finds no GPU here; "auto" lets each client use what it has')
    return mx.Device(mx.gpu if has_gpu and choice != "cpu" else mx.cpu)


def describe(choice: str = "auto") -> str:
    if (chosen := device(choice)).type == mx.cpu:
        return f"the CPU, with {blas.describe()}"
    return f"{mx.device_info(chosen)['device_name']}, with {'Metal' if mx.metal.is_available() else 'CUDA'}"


@contextmanager
def using(choice: str, threads: int) -> Iterator[None]:
    blas.pin_threads(threads)
    if mx.metal.is_available():
        mx.set_cache_limit(_METAL_CACHE)
    with mx.stream(device(choice)):
        yield
