//! `inspect`, `run` and `report` open with the same findings, whose recommendations hold on the model.

use std::fs;

use rayon::prelude::*;
use serde_json::Value;
use spillbench::internals::{Inspection, ModelSource, StageSelection};
use spillbench::results::{FindingKind, ModelCheck, RunResult, SortPurpose};
use spillbench::scenario::library;
use spillbench::{NamePolicy, eventlog};

use crate::privacy::get_fixture_path;
use crate::rdd_replay::edit_log;
use crate::support::{Sandbox, assert_contains, list_files};

const CACHED_ETL_LOG: &str = "cases/logs/cached-etl-8.zstd";
const TPCH_LOG: &str = "what-if/tpch/tight.zstd";
/// A larger log takes too long to import in a test, so its opening is checked without predictions.
const MAX_REPLAYED_LOG_BYTES: u64 = 32 << 10;

/// `arguments` has `LOG` in place of the fixture's path.
fn run_on_log(fixture: &str, arguments: &str) -> String {
    Sandbox::new()
        .run_expecting_success(&arguments.replace("LOG", &get_fixture_path(fixture).to_string_lossy()))
}

fn parse_result(json: &str) -> RunResult {
    serde_json::from_str(json).unwrap()
}

fn join_lines(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ")
}

/// The lines of `output` before its first note, table or replay.
fn get_opening(output: &str) -> &str {
    let is_detail = |section: &&str| {
        section.contains('─')
            || ["note: ", "Replayed under", "SQL ", "Job: ", "No stage ran"]
                .iter()
                .any(|start| section.starts_with(start))
    };
    let length: usize =
        output.split_inclusive("\n\n").take_while(|section| !is_detail(section)).map(str::len).sum();
    output[..length].trim_end()
}

#[track_caller]
fn assert_fits_screen(name: &str, output: &str) {
    let opening = get_opening(output);
    assert!((2..=24).contains(&opening.lines().count()), "{name}:\n{output}");
    assert!(opening.lines().all(|line| line.chars().count() <= 100), "{name}:\n{opening}");
}

#[test]
fn opening_of_every_fixture_log_fits_24_lines_and_100_columns() {
    let mut paths = list_files(&get_fixture_path(""));
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "zstd"));
    assert!(paths.len() > 100);
    paths.par_iter().for_each(|path| {
        let application = eventlog::read_with_policy(path, NamePolicy::Show).unwrap();
        let is_small = fs::metadata(path).unwrap().len() <= MAX_REPLAYED_LOG_BYTES;
        let source = if is_small { ModelSource::Log(&application) } else { ModelSource::None };
        let text =
            Inspection::with_model(&application, source).to_text(&StageSelection::HighestCost).unwrap();
        assert_fits_screen(&path.to_string_lossy(), &text);
    });
}

#[test]
fn opening_of_every_built_in_scenario_fits_24_lines_and_100_columns() {
    library::BUILT_IN_SCENARIOS.par_iter().for_each(|scenario| {
        let command = format!("run {} --engine model --schedules 1", scenario.name);
        assert_fits_screen(scenario.name, &Sandbox::new().run_expecting_success(&command));
    });
}

#[test]
fn opening_with_long_names_fits_24_lines_and_100_columns() {
    let name = "n".repeat(300);
    let sandbox = Sandbox::with_job(&format!(
        "name = '{name}'
        spark = {{ 'executor.memory' = '512m', 'sql.shuffle.partitions' = 8, 'sql.adaptive.enabled' = false }}
        tables.{name} = {{ rows = 9_000_000, partitions = 8, hot_share = 0.5 }}
        steps = [{{ op = 'sort', table = '{name}', name = 'a{name}', passes = 5 }}]"
    ));
    let output = sandbox.run_expecting_success("run job.toml --engine model");
    assert_contains(get_opening(&output), &["1. annn", "spilled"]);
    assert_fits_screen("long names", &output);
}

#[test]
fn inspect_run_and_report_open_with_the_same_findings() {
    let inspect_output = run_on_log(TPCH_LOG, "inspect LOG");
    let opening = get_opening(&inspect_output);
    assert_contains(
        opening,
        &["comments-by-part spilled most, 220 MiB in stages 15 and 17", "Predicted: no spill"],
    );
    assert_eq!(get_opening(&run_on_log(TPCH_LOG, "run LOG")), opening);

    let sandbox = Sandbox::new();
    sandbox.write_file("stored.json", run_on_log(TPCH_LOG, "inspect LOG --json"));
    for source in [get_fixture_path(TPCH_LOG), sandbox.resolve_path("stored.json")] {
        sandbox.run_expecting_success(&format!("report {} --out out", source.display()));
        let summary =
            fs::read_to_string(sandbox.resolve_path("out/summary.md")).unwrap().replace(['*', '\\'], "");
        let findings = opening.split("\n\n").filter(|section| section.starts_with(char::is_numeric));
        for finding in findings {
            assert_contains(&join_lines(&summary), &[&join_lines(finding)]);
        }
        let page = fs::read_to_string(sandbox.resolve_path("out/index.html")).unwrap();
        assert_contains(&page, &["comments-by-part spilled most", "query-plan", "Sort for ORDER BY"]);
    }
}

#[test]
fn names_partitioned_write_its_cache_and_missing_description() {
    let output = run_on_log(CACHED_ETL_LOG, "inspect LOG");
    let opening = join_lines(get_opening(&output));
    assert_contains(
        &opening,
        &[
            "1. SQL 1 (parquet), stage 22: Sort for the partitioned write spilled 12 MiB",
            "RDD 25 hold 47.2 MiB, 44% of the pool",
            "Sort for the window",
            "setJobDescription",
        ],
    );
    assert!(!opening.contains("stage 3") && !output.contains("i_category"), "{output}");
    assert_contains(
        &run_on_log(CACHED_ETL_LOG, "inspect LOG --show-names"),
        &["partitioned write [i_category]", "window [ws_item_sk, ws_sold_date_sk, ws_order_number]"],
    );
}

#[test]
fn stored_names_are_removed_when_reported_without_the_flag() {
    let sandbox = Sandbox::new();
    sandbox.write_file("stored.json", run_on_log(CACHED_ETL_LOG, "inspect LOG --json --show-names"));
    for (flags, shows_column) in [("--show-names", true), ("", false)] {
        sandbox.run_expecting_success(&format!("report stored.json --out out {flags}"));
        let page = fs::read_to_string(sandbox.resolve_path("out/index.html")).unwrap();
        assert_eq!(page.contains("i_category"), shows_column, "{flags}");
    }
}

/// Replaces each `WriteFiles` node with the input of the sort under it, as Spark 3.3 plans a write.
fn remove_planned_write(node: &mut Value) {
    if node["nodeName"] == "WriteFiles" {
        let sort = &node["children"][0]["children"][0];
        let input = if sort["nodeName"] == "Sort" { &sort["children"][0] } else { &node["children"][0] };
        *node = input.clone();
    }
    node["children"].as_array_mut().unwrap().iter_mut().for_each(remove_planned_write);
}

#[test]
fn names_partitioned_write_whose_sort_is_not_in_the_plan() {
    let sandbox = edit_log(CACHED_ETL_LOG, |log| {
        let edit_line = |line: &str| {
            let mut event: Value = serde_json::from_str(line).unwrap();
            event.get_mut("sparkPlanInfo").into_iter().for_each(remove_planned_write);
            format!("{event}\n")
        };
        log.lines().map(edit_line).collect()
    });
    let result = parse_result(&sandbox.run_expecting_success("inspect log --json --show-names"));
    let finding = &result.diagnosis.as_ref().unwrap().findings[0];
    assert_eq!(finding.operator.as_deref(), Some("Sort for the partitioned write [i_category]"));
    let sorts =
        result.steps[finding.step.unwrap()].operators.iter().filter(|operator| operator.purpose.is_some());
    assert_eq!(
        Vec::from_iter(sorts.map(|sort| (
            sort.purpose.unwrap(),
            sort.is_implicit,
            sort.memory_bytes_spilled
        ))),
        [(SortPurpose::PartitionedWrite, true, 125_303_936), (SortPurpose::Window, false, 0)]
    );
}

#[test]
fn operators_account_for_all_spill_of_each_query() {
    for fixture in [TPCH_LOG, "applications/etl/small-heap.zstd", "applications/tpcds/small-heap.zstd"] {
        let application = eventlog::read(&get_fixture_path(fixture)).unwrap();
        let inspection = Inspection::new(&application);
        assert!(inspection.get_result().totals().memory_bytes_spilled > 0, "{fixture}");
        for step in inspection.get_result().steps.iter().filter(|step| step.execution_id.is_some()) {
            let operator_bytes: u64 =
                step.operators.iter().map(|operator| operator.memory_bytes_spilled).sum();
            assert_eq!(operator_bytes, step.totals().memory_bytes_spilled, "{fixture}: {}", step.label());
        }
    }
}

#[test]
fn each_prediction_is_what_its_change_gives() {
    let sandbox = Sandbox::new();
    let log = format!("{} --schedules 1", get_fixture_path("advice/etl/2x1-700m-tight.zstd").display());
    for source in ["sort-shuffle --engine model", "skew-join --engine model --schedules 1", &log] {
        let result = parse_result(&sandbox.run_expecting_success(&format!("run {source} --json")));
        let finding = &result.diagnosis.as_ref().unwrap().findings[0];
        assert_eq!(finding.model_check, ModelCheck::Helped, "{source}");
        for recommendation in
            finding.recommendations.iter().filter(|recommendation| !recommendation.conf.is_empty())
        {
            let flags = recommendation.conf.join(" --set ");
            let changed =
                parse_result(&sandbox.run_expecting_success(&format!("run {source} --json --set {flags}")));
            let prediction = recommendation.prediction.unwrap();
            let spill_bytes = changed.steps[finding.step.unwrap()].totals().disk_bytes_spilled;
            assert_eq!(
                (changed.job_ms, spill_bytes),
                (prediction.predicted_job_ms, prediction.predicted),
                "{flags}"
            );
            assert!(prediction.predicted < prediction.baseline, "{flags}");
        }
    }
}

#[test]
fn failed_log_gets_a_heap_under_which_the_replay_succeeds() {
    let result = parse_result(&run_on_log("cases/logs/hot-list-failed.zstd", "inspect LOG --json"));
    let finding = &result.diagnosis.as_ref().unwrap().findings[0];
    assert_eq!((finding.kind, finding.fatal), (FindingKind::OutOfMemory, true));
    let heap = finding.recommendations[0].conf[0].strip_prefix("spark.driver.memory=").unwrap();
    let command = format!("run LOG --json --executor-memory {heap}");
    let changed = parse_result(&run_on_log("cases/logs/hot-list-failed.zstd", &command));
    assert!(changed.failure.is_none() && !changed.is_at_risk(), "{heap}");
}

#[test]
fn gives_no_setting_that_the_model_did_not_run() {
    let sandbox =
        edit_log(TPCH_LOG, |log| log.replace("\"nodeName\":\"Filter\"", "\"nodeName\":\"PhotonFilter\""));
    let output = sandbox.run_expecting_success("inspect log --all");
    assert_contains(&output, &["spilled", "The model cannot run this application"]);
    assert!(!output.contains("Raise `") && !output.contains("Lower `"), "{output}");
}

#[test]
fn window_without_partitions_gets_no_partition_count() {
    let scenario = get_fixture_path("cases/scenarios/global-window.toml");
    let command = format!("run {} --engine model --set tables.items.partitions=160", scenario.display());
    let output = join_lines(&Sandbox::new().run_expecting_success(&command));
    assert_contains(&output, &["Sort for the window", "The window has one partition", "PARTITION BY"]);
    assert!(!output.contains("spark.sql.shuffle.partitions"), "{output}");
}

#[test]
fn report_of_two_logs_lists_the_settings_that_differ() {
    let sandbox = Sandbox::new();
    let [tight, roomy] = [TPCH_LOG, "what-if/tpch/roomy.zstd"].map(get_fixture_path);
    sandbox.run_expecting_success(&format!("report {} {} --out out", tight.display(), roomy.display()));
    let summary = fs::read_to_string(sandbox.resolve_path("out/summary.md")).unwrap();
    assert_contains(&summary, &["| Setting | tight | roomy |", "| spark.memory.fraction | 0.4 | 0.6 |"]);
    assert!(!summary.contains("| spark.executor.cores |"), "{summary}");
}

#[test]
fn compare_counts_overlapping_steps_once() {
    let sandbox = Sandbox::new();
    let mut result = parse_result(&run_on_log(TPCH_LOG, "inspect LOG --json"));
    sandbox.write_file("a.json", serde_json::to_string(&result).unwrap());
    // The same queries, each of which takes the whole job's time because they overlap.
    let job_ms = result.job_ms;
    result.steps.iter_mut().for_each(|step| step.wall_ms = job_ms);
    sandbox.write_file("b.json", serde_json::to_string(&result).unwrap());
    assert_contains(&sandbox.run_expecting_success("compare a.json b.json --limit time=1%"), &["B passes"]);
}

#[test]
fn large_log_is_replayed_in_part_or_not_at_all() {
    // Stage 17 belongs to the query that spills most, and stage 18 to one that does not spill.
    for (stage_id, task_count, expected) in
        [(18, 21_000, (ModelCheck::Helped, true)), (17, 101_000, (ModelCheck::TooLarge, false))]
    {
        let mut application = eventlog::read(&get_fixture_path(TPCH_LOG)).unwrap();
        let mut stages = application.steps.iter_mut().flat_map(|step| &mut step.stages);
        let tasks = &mut stages.find(|stage| stage.id == stage_id).unwrap().tasks;
        let task = eventlog::LoggedTask { metrics: [].into(), ..tasks[0].clone() };
        tasks.resize(task_count, task);
        let inspection = Inspection::with_model(&application, ModelSource::Log(&application));
        let diagnosis = inspection.get_result().diagnosis.as_ref().unwrap();
        let spill = diagnosis.findings.iter().find(|finding| finding.stages.contains(&17)).unwrap();
        assert_eq!((spill.model_check, diagnosis.trials_omit_steps), expected, "stage {stage_id}");
    }
}

#[test]
fn unnamed_steps_are_numbered() {
    let output = Sandbox::new().run_expecting_success("run eviction --engine model --schedules 1");
    assert_contains(get_opening(&output), &["1. sort (step 2), stage 2", "2. scan (step 3), stage 3"]);
}

#[test]
fn low_memory_fraction_is_raised_with_the_heap() {
    let command = "run sort-shuffle --engine model --json -c spark.memory.fraction=0.1";
    let result = parse_result(&Sandbox::new().run_expecting_success(command));
    let recommendations = &result.diagnosis.as_ref().unwrap().findings[0].recommendations;
    let heap_change =
        recommendations.iter().find(|other| other.conf[0].starts_with("spark.executor.memory=")).unwrap();
    assert_eq!(
        (heap_change.conf[1].as_str(), heap_change.prediction.unwrap().predicted),
        ("spark.memory.fraction=0.6", 0)
    );
}
