"""The throttle that the slow-line tests and benchmarks rely on."""

import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.processes import eventually
from tests.support.throttle import Throttle


@pytest.mark.parametrize(("flags", "stalls"), [([], 2 + 1), (["--each"], 2 * (1 + 0))], ids=["shared", "each"])
def test_it_delivers_bytes_whole_through_stalls_and_counts_them(processes, flags, stalls):
    rng = random.Random(0)
    questions = [rng.randbytes(1_000_000) for _ in "ab"]

    def ask(question):
        with socket.create_connection(("127.0.0.1", throttle.port), 60) as caller, caller.makefile("rb") as stream:
            caller.sendall(question)
            return stream.read()  # until the far side's closing arrives, behind its bytes

    def answer(listener):
        with listener.accept()[0] as called, called.makefile("rb") as stream:
            called.settimeout(60)
            called.sendall(stream.read(1_000_000)[::4])

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(4) as threads:
        listener.settimeout(60)
        line = ["--mbit", 100, 50, "--ms=20", "--stall=0.05", "--stall-out=600000:900000", "--stall-back=300000"]
        throttle = Throttle(processes, listener.getsockname()[1], *line, *flags)
        for _ in questions:
            threads.submit(answer, listener)
        assert list(threads.map(ask, questions)) == [question[::4] for question in questions]
    eventually(lambda: throttle.counts[1] >= 500_000)
    assert throttle.counts == (2_000_000, 500_000, stalls)
