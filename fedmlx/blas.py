"""The system's OpenBLAS on Linux, where the BLAS inside MLX's wheel is about 14 times slower."""

import ctypes
import sys
from contextlib import suppress

_openblas: ctypes.CDLL | None = None
_too_late = False


def preload() -> None:
    """Make OpenBLAS's symbols win over the bundled ones. MLX binds them as it is imported, so this comes first."""
    global _openblas, _too_late
    _too_late = "mlx.core" in sys.modules
    if sys.platform == "linux" and not _too_late:
        with suppress(OSError):
            _openblas = ctypes.CDLL("libopenblas.so.0", ctypes.RTLD_GLOBAL)


def pin_threads(count: int) -> None:
    """Fix the number of BLAS threads, on which the bits of a result depend."""
    if _openblas is not None:
        _openblas.openblas_set_num_threads(count)


def describe() -> str:
    """Which BLAS the CPU uses, with the way to a faster one if there is one."""
    if sys.platform != "linux":
        return "Accelerate"
    if _openblas is not None:
        return "OpenBLAS"
    remedy = "import fedmlx before mlx" if _too_late else "sudo apt-get install libopenblas0-pthread"
    return f"MLX's bundled BLAS; to train many times faster: {remedy}"
