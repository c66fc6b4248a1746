"""Runs the `spillbench` executable that the wheel installs."""

import functools
import os
import signal
import subprocess
from collections.abc import Iterable, Mapping
from importlib.metadata import files
from pathlib import Path

PathLike = str | os.PathLike[str]

INVALID_INPUT_STATUS = 2
ERROR_LABEL = "error: "


class SpillbenchError(Exception):
    """The command failed. The message is the command's own."""


class InputError(SpillbenchError, ValueError):
    """An argument, setting or file is invalid. The message names the location, the cause and the fix."""


@functools.cache
def find_executable() -> Path:
    # `pip install --target` moves scripts beside the package without updating the list of installed files.
    paths = [Path(__file__).parent.with_name("bin") / "spillbench"]
    paths += [Path(file.locate()) for file in files("spillbench") or [] if file.name == "spillbench"]
    for path in paths:
        if path.is_file():
            return path
    raise SpillbenchError(
        "the spillbench executable is missing\nhelp: pip install --force-reinstall spillbench"
    )


def format_value(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return str(os.fspath(value) if isinstance(value, os.PathLike) else value)


def format_pairs(flag: str, pairs: Mapping[str, object] | None) -> list[str]:
    return [
        f"{flag}={key}={format_value(value)}" for key, value in (pairs or {}).items() if value is not None
    ]


def format_options(options: Mapping[str, object]) -> list[str]:
    arguments = []
    for name, values in options.items():
        flag = "--" + name.replace("_", "-")
        for value in values if isinstance(values, list | tuple) else [values]:
            if value is not None and value is not False:
                arguments.append(flag if value is True else f"{flag}={format_value(value)}")
    return arguments


def run_command(arguments: Iterable[str], standard_input: str = "") -> str:
    """Returns the command's standard output."""
    with subprocess.Popen(
        [find_executable(), *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        env=os.environ | {"NO_COLOR": "1"},
        # Ctrl-C must reach the command exactly once: a second signal ends it without removing its spill files.
        start_new_session=True,
    ) as process:
        try:
            output, diagnostics = process.communicate(standard_input)
        except BaseException:
            process.send_signal(signal.SIGINT)
            process.communicate()
            raise
    if process.returncode == 0:
        return output
    # Notes can precede the error.
    message = diagnostics.partition(ERROR_LABEL)[2].strip()
    error_type = InputError if process.returncode == INVALID_INPUT_STATUS else SpillbenchError
    raise error_type(message or f"spillbench exited with status {process.returncode}\n{diagnostics}".strip())
