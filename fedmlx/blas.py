"""The system's OpenBLAS on Linux, where the BLAS inside MLX's wheel is about 14 times slower."""

import sys
from contextlib import suppress
from functools import cache
from typing import Any

_too_late = "mlx.core" in sys.modules


@cache
def _openblas() -> Any:
    import ctypes

    if sys.platform == "linux" and not _too_late:
        with suppress(OSError):
            return ctypes.CDLL("libopenblas.so.0", ctypes.RTLD_GLOBAL)
    return None


class _BeforeMlx:
    """A finder that finds nothing, and only sees the import coming."""

    def find_spec(self, name: str, path: object, target: object = None, /) -> None:
        if name == "mlx.core":
            _openblas()


def preload() -> None:
    """Make OpenBLAS's symbols win over the bundled ones, which MLX binds as it is imported.

    It is loaded only then, since it starts a thread for each core that spins for a tenth of a second.
    """
    sys.meta_path.insert(0, _BeforeMlx())


def pin_threads(count: int) -> None:
    """Fix the number of BLAS threads, on which the bits of a result depend."""
    if _openblas() is not None:
        _openblas().openblas_set_num_threads(count)


def describe() -> str:
    """Which BLAS the CPU uses, with the way to a faster one if there is one."""
    if sys.platform != "linux":
        return "Accelerate"
    if _openblas() is not None:
        return "OpenBLAS"
    remedy = "import fedmlx before mlx" if _too_late else "sudo apt-get install libopenblas0-pthread"
    return f"MLX's bundled BLAS; to train many times faster: {remedy}"
