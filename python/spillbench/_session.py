"""Finds the event log of a running Spark application."""

from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from spillbench._command import InputError


@runtime_checkable
class SparkSession(Protocol):
    """Matches `pyspark.sql.SparkSession`, so that PySpark is not a dependency."""

    def createDataFrame(self, *arguments: Any, **options: Any) -> Any: ...


def copy_event_log(session: Any, directory: Path) -> Path:
    """Copies the log as it is now into `directory`, through Spark's own file system client."""
    if not hasattr(session, "_jsc"):
        raise InputError(
            "a Spark Connect session has no access to its event log\n"
            "help: pass the log's path, or the application's History Server URL"
        )
    context = session._jsc.sc()
    if context.eventLogDir().isEmpty():
        raise InputError(
            "this SparkSession writes no event log\n"
            "help: create it with spark.eventLog.enabled=true and spark.eventLog.dir=DIRECTORY"
        )
    context.listenerBus().waitUntilEmpty()
    hadoop_path = session._jvm.org.apache.hadoop.fs.Path
    # The pattern matches a single file, and the directory of a rolling log.
    application_id = context.applicationId()
    pattern = hadoop_path(
        hadoop_path(context.eventLogDir().get()), f"{{,eventlog_v2_}}{application_id}{{,[._]*}}"
    )
    file_system = pattern.getFileSystem(context.hadoopConfiguration())
    statuses = file_system.globStatus(pattern)
    if not statuses:
        raise InputError(
            f"{context.eventLogDir().get()} has no log of {application_id}\nhelp: pass the log's path"
        )
    source = max(statuses, key=lambda status: status.getModificationTime()).getPath()
    destination: Path = directory / source.getName()
    file_system.copyToLocalFile(False, source, hadoop_path(f"file:{destination}"), True)
    return destination
