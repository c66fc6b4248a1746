#!/usr/bin/env python3
"""Runs scenarios near the heap limit on real Spark, and prints whether each ran out of memory.

Usage: record_heap_runs.py SPILLBENCH JOB_JAR RUNS_FILE JVM...

RUNS_FILE is tests/fixtures/heap-runs.toml, or a file in its format. JOB_JAR is the jar that
`run --engine spark` compiles. Each JVM is a value of `jvm`: those runs share one JVM, in order.
JAVA_HOME selects the Java version. Requires pyspark.
"""

import json
import shlex
import subprocess
import sys
import tempfile
import time
import tomllib
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from py4j.protocol import Py4JJavaError
from pyspark.sql import SparkSession

EXTRA_CONF = {
    "spark.eventLog.enabled": "false",
    "spark.log.level": "OFF",
    "spark.ui.showConsoleProgress": "false",
    # Otherwise an OutOfMemoryError in a task ends the JVM.
    "spark.executor.killOnFatalError.depth": "0",
}
# The keys that apply to a session, or that differ between the job directories.
SESSION_PREFIXES = ("spark.sql.", "spark.eventLog.", "spark.local.dir")
STATIC_SQL_KEYS = ("spark.sql.catalogImplementation", "spark.sql.warehouse.dir")
OOM_MESSAGES = ("OutOfMemoryError", "Not enough memory to build", "Cannot reserve additional")


def write_job(shape: str, overrides: list[str], directory: Path) -> dict[str, str]:
    """Writes the application of `shape` to `directory`, and returns its Spark configuration."""
    scenario = directory.with_suffix(".toml")
    scenario.write_text(shape)
    options = ["--engine=spark", f"--dry-run={directory}", *(f"--set={item}" for item in overrides)]
    subprocess.run([sys.argv[1], "run", scenario, *options], check=True, capture_output=True)
    words = shlex.split((directory / "submit.sh").read_text(), comments=True)
    pairs = (words[index + 1].split("=", 1) for index, word in enumerate(words) if word == "--conf")
    return {key: value for key, value in pairs} | EXTRA_CONF


def run_job(spark: Any, directory: Path) -> str | None:
    """Returns the OutOfMemoryError and the frames that raised it, or None if the steps succeed."""
    jvm, session = spark._jvm, spark._jsparkSession
    job_package = jvm.org.apache.spark.spillbench
    queries = job_package.Queries(session, jvm.PythonUtils.toScalaMap({}))
    try:
        for job in job_package.Json.readJson(str(directory / "application.json")).get("jobs").elements():
            job_package.Actions.runAction(session, queries, job)
    except Py4JJavaError as error:
        lines = str(error).splitlines()
        for index, line in enumerate(lines):
            if any(message in line for message in OOM_MESSAGES):
                return " ".join(line.strip()[-90:] for line in lines[index : index + 5])
        raise
    return None


def record_jvm(shapes: dict[str, str], runs: list[dict[str, Any]], root: Path) -> None:
    spark, context_conf = None, None
    for index, run in enumerate(runs):
        directory = root / f"job-{index}"
        conf = write_job(shapes[run["shape"]], run["set"].split(), directory)
        start_time = time.monotonic()
        run_context_conf = {key: value for key, value in conf.items() if not key.startswith(SESSION_PREFIXES)}
        if spark is None or run_context_conf != context_conf:
            if spark is not None:
                spark.stop()
            spark = SparkSession.builder.config(map=conf | {"spark.jars": sys.argv[2]}).getOrCreate()
            context_conf = run_context_conf
        else:
            for key, value in conf.items():
                if key.startswith("spark.sql.") and key not in STATIC_SQL_KEYS:
                    spark.conf.set(key, value)
            spark.catalog.clearCache()
        java_version = spark._jvm.Runtime.version().feature()
        if java_version != run["java"]:
            sys.exit(f"{run['jvm']} needs Java {run['java']}, but JAVA_HOME has {java_version}")
        if index > 0:
            # The first collection lets ContextCleaner drop the previous run's blocks.
            spark._jvm.System.gc()
            time.sleep(0.2)
            spark._jvm.System.gc()
        error = run_job(spark, directory)
        seconds = round(time.monotonic() - start_time, 1)
        print(json.dumps(run | {"failed": error is not None, "seconds": seconds, "error": error}), flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 5:
        sys.exit(__doc__)
    document = tomllib.loads(Path(sys.argv[3]).read_text())
    for jvm_name in sys.argv[4:]:
        jvm_runs = [run for run in document["runs"] if run["jvm"] == jvm_name]
        with tempfile.TemporaryDirectory() as temporary_directory:
            # pyspark starts one JVM per process.
            arguments = (document["shapes"], jvm_runs, Path(temporary_directory))
            process = get_context("fork").Process(target=record_jvm, args=arguments)
            process.start()
            process.join()
