"""Predicts whether a Spark job spills, evicts its cache or fails, and which settings make it work.

Each function runs the `spillbench` command of the same name. Other keyword arguments are its options:
`objective="time"` is `--objective time`, `show_names=True` is `--show-names`, and a list repeats the option.

>>> import spillbench
>>> result = spillbench.run("sort-shuffle", {"spark.memory.fraction": 0.2}, engine="model")
>>> result.outcome
'ok'
"""

from importlib.metadata import version

from spillbench._api import compare, inspect, run, sweep, tune
from spillbench._command import InputError, SpillbenchError
from spillbench._results import Comparison, Ranking, Run, Sweep, Tuning
from spillbench._table import Table

__version__ = version("spillbench")
__all__ = [
    "Comparison",
    "InputError",
    "Ranking",
    "Run",
    "SpillbenchError",
    "Sweep",
    "Table",
    "Tuning",
    "compare",
    "inspect",
    "run",
    "sweep",
    "tune",
]
