"""MLX's process-wide switch for `mx.compile`."""

from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx


def is_compiling() -> bool:
    """MLX has no getter, but only a compiled function skips its body on a second call. No kernel is built."""
    calls: list[mx.array] = []

    def probe(x: mx.array) -> mx.array:
        calls.append(x)
        return -x

    compiled = mx.compile(probe)
    compiled(mx.array(0))
    compiled(mx.array(0))
    return len(calls) == 1


@contextmanager
def disabled() -> Iterator[None]:
    before = is_compiling()
    mx.disable_compile()
    try:
        yield
    finally:
        if before:
            mx.enable_compile()
