"""`inspect` on a live SparkSession. Needs PySpark and Java."""

import os

import pytest
from pyspark.sql import SparkSession

import spillbench


def create_session(settings):
    os.environ |= {"SPARK_LOCAL_IP": "127.0.0.1", "JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1"}
    loopback = {"spark.master": "local[1]", "spark.driver.host": "127.0.0.1", "spark.ui.enabled": "false"}
    return SparkSession.builder.config(map=loopback | settings).getOrCreate()


@pytest.mark.parametrize("is_rolling", [True, False])
def test_inspect_reads_log_of_running_application(tmp_path, is_rolling):
    settings = {
        "spark.eventLog.enabled": True,
        "spark.eventLog.dir": tmp_path.as_uri(),
        "spark.eventLog.rolling.enabled": is_rolling,
        "spark.shuffle.spill.numElementsForceSpillThreshold": 1000,
    }
    with create_session(settings) as session:
        rows = session.sql("select id from range(0, 5000, 1, 1) sort by id desc")
        rows.write.format("noop").mode("overwrite").save()
        application = spillbench.inspect(session)
        assert application.data["id"] == session.sparkContext.applicationId
        assert sum(task["disk_bytes_spilled"] for task in application.tasks) > 0


def test_session_without_event_log_names_the_setting():
    session = create_session({"spark.eventLog.enabled": False})
    with session, pytest.raises(spillbench.InputError, match=r"spark\.eventLog\.enabled=true"):
        spillbench.inspect(session)
