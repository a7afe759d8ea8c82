import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("statement", "needless"),
    [
        ("import fedmlx.pytest_plugin", {"numpy", "mlx"}),
        ("from fedmlx.task import Schema; Schema(features=['age'])", {"numpy", "mlx"}),
        ("import fedmlx.data.readers", {"fedmlx.task", "fedmlx.data.schema", "mlx"}),
    ],
)
def test_a_schema_and_the_readers_load_without_each_other(statement, needless):
    command = [sys.executable, "-c", f"{statement}; import sys; print(*sys.modules)"]
    assert not needless & set(subprocess.check_output(command, text=True).split())
