"""Where MLX computes, and in how much memory."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx
import psutil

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


@contextmanager
def sparing(cap: int) -> Iterator[None]:
    """Have MLX try to stay under `cap` bytes.

    Its limit refuses no allocation. Past it, MLX waits for queued work before it starts more, and on Metal gives up
    cached buffers. So the limit lies below the cap, and the caller must watch `peak_memory`.
    """
    before = mx.set_memory_limit(min(cap, psutil.virtual_memory().total) * 3 // 4)
    mx.reset_peak_memory()
    try:
        yield
    finally:
        mx.set_memory_limit(before)


def peak_memory() -> int:
    """The resident size need not count a GPU's buffers, and misses what comes and goes between two looks."""
    return max(psutil.Process().memory_info().rss, mx.get_peak_memory())


def idle_memory() -> int:
    """What this process still holds once it has given up all that it can."""
    gc.collect()
    mx.synchronize()
    mx.clear_cache()
    return max(psutil.Process().memory_info().rss, mx.get_active_memory())
