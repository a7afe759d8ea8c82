"""The built-in aggregation rules. Each is a file that has the rule's name, and a line in `config.tables.RULES`.

The file has one function, `reducer(cohort, config)`, which is called once a round. The `Reduce` that it returns is then
given the updates a block at a time. The robust rules count every update the same, whatever it claims.
"""

from importlib import import_module

from fedmlx.config import Config
from fedmlx.learning.server.fold import Cohort, Reduce


def reducer(name: str, cohort: Cohort, config: Config) -> Reduce:
    reduce: Reduce = import_module(f"{__name__}.{name}").reducer(cohort, config)
    return reduce
