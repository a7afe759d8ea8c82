"""What a release has stored opens in every later one."""

import zipfile
from pathlib import Path

import numpy as np

from fedmlx.coordinator.reports import audit
from tests.support import linear
from tests.support.rig import rig, virtual


@virtual
async def test_a_run_of_format_1_resumes_in_mid_round(tmp_path):
    """Two rounds of Adam are done. In the third, a's update is held, b's is in its outbox, and c is training."""
    with zipfile.ZipFile(Path(linear.__file__).with_name("format-1.zip")) as stored:
        stored.extractall(tmp_path)
    async with rig(tmp_path, linear.config(5, linear.ADAM["server"], rounds={"start_with": 3})) as fleet:
        agents = [await fleet.agent(name) for name in "abc"]
        np.testing.assert_allclose(await fleet.weights(), linear.ADAM["after_each_round"][4], atol=1e-6)
        assert [agent.training.performed for agent in agents] == [2, 2, 3]
        report = await audit.examine(fleet.run.store)
        assert (report.updates, report.problems) == (15, [])
