"""The commands, as functions."""

import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from spillbench._command import PathLike, format_options, format_pairs, format_value, run_command
from spillbench._results import Comparison, OutputDirectory, Ranking, Run, Sweep, Tuning
from spillbench._session import SparkSession, copy_event_log

Source = PathLike | Mapping[str, Any] | SparkSession
"""A scenario or `.sql` file, a built-in name, a scenario as a dict, an event log, a URL or a live session."""
Settings = Mapping[str, object]
"""Spark keys, or scenario paths such as `tables.events.rows`, and their values."""
Engine = Literal["native", "model", "spark"]


def run_on_sources(command: str, sources: Source | list[Any], arguments: list[str]) -> str:
    """Runs `command` with each source as a positional argument, and returns its standard output."""
    paths, standard_input = [], ""
    with tempfile.TemporaryDirectory(prefix="spillbench-") as directory:
        for source in sources if isinstance(sources, list) else [sources]:
            if isinstance(source, Mapping):
                standard_input = json.dumps(source, default=format_value)
                paths.append("-")
            elif isinstance(source, SparkSession):
                paths.append(str(copy_event_log(source, Path(directory))))
            else:
                path = os.path.expanduser(source)
                paths.append(f"./{path}" if path.startswith("-") else path)
        return run_command([command, *paths, *arguments], standard_input)


def to_list(values: object) -> list[object]:
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def format_scenario_arguments(
    settings: Settings | None, tables: Mapping[str, PathLike] | None, options: Mapping[str, object]
) -> list[str]:
    return [*format_pairs("--set", settings), *format_pairs("--table", tables), *format_options(options)]


def run(
    source: Source,
    settings: Settings | None = None,
    *,
    engine: Engine | None = None,
    tables: Mapping[str, PathLike] | None = None,
    **options: object,
) -> Run:
    """Runs a scenario, or predicts a logged application under `settings`. A job that fails is a result."""
    arguments = format_scenario_arguments(settings, tables, {**options, "engine": engine, "json": True})
    output = run_on_sources("run", source, arguments)
    return Run(output, json.loads(output))


def sweep(
    source: Source,
    axes: Mapping[str, Iterable[object]] | None = None,
    settings: Settings | None = None,
    *,
    out: PathLike | None = None,
    engine: Engine | None = None,
    tables: Mapping[str, PathLike] | None = None,
    **options: object,
) -> Sweep:
    """Runs every combination of `axes`, by default the scenario's own. `out` keeps the report."""
    directory = OutputDirectory(out)
    value_lists = {key: ",".join(map(format_value, to_list(values))) for key, values in (axes or {}).items()}
    arguments = format_scenario_arguments(
        settings, tables, {**options, "engine": engine, "out": directory.path}
    )
    run_on_sources("sweep", source, arguments + format_pairs("--axis", value_lists))
    return Sweep(directory)


def inspect(source: PathLike | SparkSession | list[PathLike], **options: object) -> Run | Ranking:
    """Diagnoses one application. A list of logs, a directory or a History Server give a `Ranking`."""
    output = run_on_sources("inspect", source, format_options({**options, "json": True}))
    data = json.loads(output)
    return Ranking(data) if "applications" in data else Run(output, data)


def tune(
    source: Source | list[PathLike],
    settings: Settings | None = None,
    *,
    objective: Literal["cost", "time", "no-spill"] = "cost",
    out: PathLike | None = None,
    tables: Mapping[str, PathLike] | None = None,
    **options: object,
) -> Tuning:
    """Finds the best settings that are not at risk of failure, for one job or a list of its logs.

    The keys of `settings` stay fixed. `out` keeps the properties file and the plots.
    """
    directory = OutputDirectory(out)
    options = {**options, "objective": objective, "out": directory.path, "json": True}
    output = run_on_sources("tune", source, format_scenario_arguments(settings, tables, options))
    return Tuning(json.loads(output), directory)


def compare(before: Source | Run | Sweep, after: Source | Run | Sweep, **options: object) -> Comparison:
    """Compares two results, sweeps or event logs. A dict is a scenario, which is run first."""
    results = [run(source) if isinstance(source, Mapping) else source for source in (before, after)]
    paths = [result.path if isinstance(result, Run | Sweep) else result for result in results]
    return Comparison(json.loads(run_on_sources("compare", paths, format_options({**options, "json": True}))))
