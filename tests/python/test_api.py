"""The installed module, as a notebook uses it."""

import doctest
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import spillbench

LOG_DIRECTORY = Path(__file__).parent.parent / "fixtures/what-if/tpch"
TIGHT_LOG = LOG_DIRECTORY / "tight.zstd"
SORT = {
    "spark": {"spark.executor.memory": "512m", "spark.sql.shuffle.partitions": 2},
    "tables": {"events": {"rows": 5_000_000, "partitions": 4}},
    "steps": [{"op": "sort", "table": "events"}],
}


def sum_disk_spill(table):
    return sum(row["disk_bytes_spilled"] for row in table)


def test_docstring_example():
    assert doctest.testmod(spillbench) == (0, 3)


def test_run_applies_settings_to_dict():
    tight = spillbench.run(SORT, engine="model")
    roomy = spillbench.run(
        SORT, {"spark.executor.memory": "4g", "spark.sql.adaptive.enabled": False}, engine="model"
    )
    assert sum_disk_spill(tight.tasks) == sum_disk_spill(tight.stages) > 0
    assert sum_disk_spill(roomy.tasks) == 0
    assert roomy.data["settings"]["spark.sql.adaptive.enabled"] == "false"


def test_run_reads_sql_file_with_table_paths(tmp_path):
    (tmp_path / "sales.csv").write_text("store,price\n1,10\n1,20\n2,5\n")
    (tmp_path / "query.sql").write_text("select store, sum(price) from sales group by store")
    result = spillbench.run(tmp_path / "query.sql", tables={"sales": tmp_path / "sales.csv"})
    assert result.data["steps"][0]["answer"]["rows"] == 2


def test_failed_job_is_a_result():
    scenario = SORT | {"steps": [{"op": "collect_list", "table": "events"}]}
    result = spillbench.run(scenario, {"tables.events.hot_share": 0.9}, engine="model")
    assert result.outcome == "oom_heap"


@pytest.mark.parametrize("name", ["tasks", "stages", "operators", "findings"])
def test_tables_convert_to_both_frame_types(name):
    table = getattr(spillbench.inspect(TIGHT_LOG), name)
    assert len(table) > 0
    assert table.to_pandas().shape == table.to_polars().shape == (len(table), len(set().union(*table)))


def test_notebook_display_has_finding_and_plots():
    html = spillbench.inspect(TIGHT_LOG)._repr_html_()
    assert "comments-by-part spilled most" in html
    assert '<img src="data:image/' in html


def test_notebook_display_escapes_names():
    scenario = SORT | {"steps": [{"op": "sort", "table": "events", "name": "<script>alert(1)</script>"}]}
    html = spillbench.run(scenario, engine="model")._repr_html_()
    assert "&lt;script&gt;" in html
    assert "<script>" not in html


def test_inspect_ranks_directory():
    ranking = spillbench.inspect(LOG_DIRECTORY)
    assert len(ranking.applications.to_polars()) == len(list(LOG_DIRECTORY.glob("*.zstd")))


def test_inspect_ranks_list_of_logs():
    assert len(spillbench.inspect([TIGHT_LOG, LOG_DIRECTORY / "roomy.zstd"]).applications) == 2


def test_sweep_has_one_row_per_point_and_keeps_report(tmp_path):
    sweep = spillbench.sweep(SORT, {"spark.executor.memory": ["512m", "4g"]}, engine="model", out=tmp_path)
    assert [(point["spark.executor.memory"], point["disk_bytes_spilled"] > 0) for point in sweep.points] == [
        ("512m", True),
        ("4g", False),
    ]
    del sweep
    assert (tmp_path / "index.html").is_file()


def test_temporary_files_are_removed_with_their_result():
    sweep = spillbench.sweep(SORT, {"spark.memory.fraction": [0.3, 0.6]}, engine="model")
    plot = sweep.plots[0]
    assert plot.is_file()
    del sweep
    assert not plot.exists()


def test_tuned_settings_remove_spill():
    tuning = spillbench.tune(SORT, objective="no-spill")
    advised = spillbench.run(SORT, tuning.settings, engine="model")
    assert sum_disk_spill(advised.stages) == 0
    assert "spark." in str(tuning)
    assert len(tuning.frontier.to_pandas()) > 0


def test_compare_takes_results_and_paths():
    comparison = spillbench.compare(spillbench.inspect(TIGHT_LOG), LOG_DIRECTORY / "roomy.zstd")
    assert "spill" in str(comparison).lower()
    assert len(comparison.data["points"]) == 1


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: spillbench.run(SORT, {"spark.executor.memory": "lots"}), "spark.executor.memory"),
        (lambda: spillbench.run(SORT | {"steps": [{"op": "srot", "table": "events"}]}), "sort"),
        (lambda: spillbench.run(SORT, shedules=3), "--schedules"),
        (lambda: spillbench.inspect("-missing.zstd"), "-missing.zstd"),
    ],
)
def test_invalid_input_raises_input_error_with_command_message(call, expected):
    with pytest.raises(spillbench.InputError, match=expected):
        call()


def test_keyboard_interrupt_stops_run_and_removes_spill_files(tmp_path):
    code = (
        "import spillbench; spillbench.run('sort-shuffle', {'tables.events.rows': 50_000_000}, spill_dir='.')"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code], cwd=tmp_path, stderr=subprocess.PIPE, text=True
    ) as process:
        while process.poll() is None and not any(tmp_path.iterdir()):
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate()[1]
    assert list(tmp_path.iterdir()) == []
