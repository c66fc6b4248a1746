//! `inspect` and `report` on a directory of logs.

use std::fs;

use serde_json::{Value, json};

use crate::log_fixtures::{LogSpec, create_zip};
use crate::support::{Sandbox, assert_contains};

const SPILLING_LOG: &str = "what-if/tpch/tight.zstd";
const FAILED_LOG: &str = "cases/logs/nested-loop-join-512m.zstd";
/// An application that broadcasts a relation, and so fails with enough data.
const BROADCAST_LOG: &str = "cases/logs/wide-broadcast.zstd";

fn write_logs(specs: &[LogSpec]) -> Sandbox {
    let sandbox = Sandbox::new();
    specs.iter().for_each(|spec| sandbox.write_file(&format!("logs/{}", spec.id), spec.to_text()));
    sandbox
}

#[track_caller]
fn run_json(sandbox: &Sandbox, arguments: &str) -> Value {
    serde_json::from_str(&sandbox.run_expecting_success(&format!("{arguments} --json"))).unwrap()
}

fn list_field(rows: &Value, field: &str) -> Vec<Value> {
    rows.as_array().unwrap().iter().map(|row| row[field].clone()).collect()
}

fn list_sorted_ids(ranking: &Value) -> String {
    let ids = list_field(&ranking["applications"], "id");
    let mut ids = Vec::from_iter(ids.iter().map(|id| id.as_str().unwrap()));
    ids.sort_unstable();
    ids.join(" ")
}

/// A failed, an oversized, a spilling and a damaged application, and a file that is no log.
fn create_mixed_directory() -> Sandbox {
    let sandbox = write_logs(&[
        LogSpec { fixture: SPILLING_LOG, ..LogSpec::new("app-1", "spilling", 1) },
        LogSpec::new("app-2", "oversized", 2),
        LogSpec { fixture: FAILED_LOG, ..LogSpec::new("app-3", "failing", 3) },
    ]);
    sandbox.write_file("logs/app-0.zstd", b"\x28\xb5\x2f\xfd damaged");
    sandbox.write_file("logs/README.md", "Logs of January");
    sandbox
}

#[test]
fn ranks_failures_then_savings_then_unreadable_logs() {
    let sandbox = create_mixed_directory();
    let ranking = run_json(&sandbox, "inspect logs");
    let rows = &ranking["applications"];
    assert_eq!(list_field(rows, "id"), ["app-3", "app-2", "app-1", "app-0.zstd"]);
    assert_eq!(list_field(rows, "outcome"), ["oom_broadcast", "ok", "ok", "unreadable"]);
    assert_eq!([&rows[1]["name"], &rows[1]["start_time"]], ["oversized", "2027-01-02T03:00:00.000Z"]);
    assert!(rows[1]["saving"].as_f64().unwrap() > rows[2]["saving"].as_f64().unwrap(), "{rows}");
    assert_eq!(rows[3]["note"], "the log contains no Spark events");
    assert_eq!((&ranking["other_file_count"], &ranking["jobs"]), (&json!(1), &json!([])));

    let result = spillbench::eventlog::read(&sandbox.resolve_path("logs/app-1")).unwrap().to_result();
    assert!(result.totals().disk_bytes_spilled > 0);
    assert_eq!(rows[2]["disk_bytes_spilled"], result.totals().disk_bytes_spilled);
    assert_eq!(rows[2]["cost"], result.cost.unwrap().amount);

    let text = sandbox.run_expecting_success("inspect logs");
    assert_contains(
        &text,
        &["4 applications: 1 failed, 1 spilled, 1 unreadable", "broadcast OOM", "not event logs: 1."],
    );
    assert!(text.lines().all(|line| line.chars().count() <= 100), "{text}");
    assert_contains(&sandbox.run_expecting_rejection("inspect logs --stage 1"), &["one application"]);
    assert_contains(
        &sandbox.run_expecting_rejection("run logs"),
        &["contains 3 event logs", "spillbench inspect"],
    );
    assert_contains(&sandbox.run_expecting_rejection("inspect logs absent"), &["absent cannot be read"]);
}

#[test]
fn csv_has_one_row_for_each_application_and_no_formula() {
    let sandbox = write_logs(&[LogSpec::new("app-1", "=1+1, \"daily\"", 1)]);
    sandbox.write_file("logs/@damaged.lz4", "");
    let text =
        sandbox.run_expecting_success("inspect logs --csv --show-names --core-price 0 --memory-price 0");
    let mut reader = csv::Reader::from_reader(text.as_bytes());
    let rows: Vec<std::collections::HashMap<String, String>> =
        reader.deserialize().map(Result::unwrap).collect();
    let list_cells = |column: &str| Vec::from_iter(rows.iter().map(|row| row[column].as_str()));
    assert_eq!(list_cells("id"), ["app-1", "'@damaged.lz4"]);
    assert_eq!(list_cells("name"), ["'=1+1, \"daily\"", ""]);
    assert_eq!(list_cells("outcome"), ["ok", "unreadable"]);
    assert_eq!(list_cells("cost"), ["0.0", ""]);
}

#[test]
fn files_of_one_application_are_one_row() {
    let sandbox = Sandbox::new();
    let create_text = |id| LogSpec::new(id, id, 1).to_text();
    let write_segments = |id, names: [&str; 2]| {
        let text = create_text(id);
        let (prefix, suffix) = text.split_at(text.find("{\"Event\":\"SparkListenerTaskEnd").unwrap());
        sandbox.write_file(&format!("logs/{}", names[0]), prefix);
        sandbox.write_file(&format!("logs/{}", names[1]), suffix);
    };
    write_segments("rolling", ["eventlog_v2_app-1/events_9_app-1", "eventlog_v2_app-1/events_10_app-1"]);
    sandbox.write_file("logs/eventlog_v2_app-1/appstatus_app-1.inprogress", "");
    for directory in ["logs", "logs/eventlog_v2_app-1"] {
        assert_eq!(run_json(&sandbox, &format!("inspect {directory}"))["id"], "rolling");
    }

    write_segments("databricks", ["cluster/eventlog-2027-01-01--03-00", "cluster/eventlog"]);
    let failed_attempt = LogSpec { fixture: FAILED_LOG, ..LogSpec::new("attempts", "attempts", 1) };
    sandbox.write_file(
        "logs/eventlog_v2_application_17_1_9/events_1_application_17_1_9",
        failed_attempt.to_text(),
    );
    sandbox.write_file("logs/application_17_1_10", create_text("attempts"));
    for id in ["first", "second"] {
        sandbox.write_file(&format!("logs/{id}.zip"), create_zip("log", &create_text(id)));
    }
    sandbox.write_file("logs/extracted.zip", create_zip("eventlog-a", &create_text("a")));
    sandbox.write_file("logs/eventlog-a", create_text("a"));
    sandbox.write_file("logs/eventlog-b", create_text("b"));
    sandbox.write_file("logs/job.jar", create_zip("Main.class", "code"));

    let ranking = run_json(&sandbox, "inspect logs");
    assert_eq!(list_sorted_ids(&ranking), "a attempts b databricks first rolling second");
    for row in ranking["applications"].as_array().unwrap() {
        assert_eq!(
            (&row["outcome"], &row["partial"]),
            (&json!("ok"), &json!(row["id"] == "attempts")),
            "{row}"
        );
    }
    assert!(list_field(&ranking["applications"], "log").contains(&json!("eventlog_v2_app-1")));
}

#[test]
fn damaged_logs_do_not_stop_the_ranking() {
    let sandbox = write_logs(&[LogSpec::new("app-1", "whole", 1)]);
    let text = LogSpec::new("app-2", "truncated", 2).to_text();
    sandbox.write_file("logs/app-2.inprogress", &text[..text.len() * 3 / 4]);
    sandbox.write_file("logs/app-3", "");
    sandbox.write_file("logs/app-4.zip", &create_zip("app-4", &text)[..999]);
    sandbox.write_file("logs/app-5", text.repeat(2));
    let rows = &run_json(&sandbox, "inspect logs")["applications"];
    let find_row = |log: &str| rows.as_array().unwrap().iter().find(|row| row["log"] == log).unwrap();
    assert_eq!(
        (&find_row("app-1")["partial"], &find_row("app-2.inprogress")["partial"]),
        (&json!(false), &json!(true))
    );
    for (log, expected) in
        [("app-3", "no Spark events"), ("app-4.zip", "cannot be unzipped"), ("app-5", "2 concatenated")]
    {
        assert_contains(find_row(log)["note"].as_str().unwrap(), &[expected]);
    }
}

#[test]
fn filters_by_unredacted_name_and_start_time() {
    let sandbox = write_logs(&[
        LogSpec::new("app-1", "sales.Orders load", 1),
        LogSpec::new("app-2", "sales.returns load", 2),
        LogSpec::new("app-3", "report", 3),
    ]);
    for (flags, expected) in [
        ("--name orders", "app-1"),
        ("--name SALES*load", "app-1 app-2"),
        ("--name load*sales", ""),
        ("--since 2027-01-02", "app-2 app-3"),
        ("--until 2027-01-02", "app-1 app-2"),
        ("--until 2027-01-02T02:59", "app-1"),
        ("--since 2027-01-02T03:00 --name sales", "app-2"),
        ("--since 2027-01-03T04:00+02:00", "app-3"),
        ("--until 36500d", ""),
    ] {
        let ranking = run_json(&sandbox, &format!("inspect logs {flags}"));
        assert_eq!(list_sorted_ids(&ranking), expected, "{flags}");
        assert_eq!(ranking["excluded_count"], 3 - expected.split_whitespace().count());
        assert!(!ranking.to_string().contains("sales."));
    }
    assert_contains(
        &sandbox.run_expecting_rejection("inspect logs --since 01/02/2027"),
        &["as in 2027-01-02"],
    );
}

#[test]
fn groups_runs_by_name_pattern_and_steps() {
    let sandbox = write_logs(&[
        LogSpec::new("app-1", "etl.daily 2027-01-01T03:00", 1),
        LogSpec::new("app-2", "etl.daily 2027-01-02T03:00", 2),
        // It is redacted to the same name as the first two.
        LogSpec::new("app-3", "etl.hourly 2027-01-02T03:00", 2),
        LogSpec::new("app-4", "pyspark-shell", 1),
        LogSpec { fixture: "cases/logs/nested-loop-join.zstd", ..LogSpec::new("app-5", "pyspark-shell", 2) },
        LogSpec { fixture: FAILED_LOG, ..LogSpec::new("app-6", "pyspark-shell", 3) },
        LogSpec::new("app-7", "q1", 1),
        LogSpec::new("app-8", "q2", 1),
    ]);
    let ranking = run_json(&sandbox, "inspect logs");
    let list_run_ids = |job: &Value| -> Value {
        job["runs"]
            .as_array()
            .unwrap()
            .iter()
            .map(|index| ranking["applications"][index.as_u64().unwrap() as usize]["id"].clone())
            .collect()
    };
    let jobs = ranking["jobs"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(jobs.iter().map(list_run_ids)),
        [json!(["app-5", "app-6"]), json!(["app-1", "app-2"])]
    );
    assert_eq!((&jobs[0]["last_outcome"], &jobs[0]["forecast"]), (&json!("oom_broadcast"), &Value::Null));
    assert_eq!(ranking["applications"][0]["job"], 0);
}

#[test]
fn reports_trend_of_spill() {
    for (factors, expected) in [([1, 3], "rising"), ([3, 1], "falling"), ([2, 2], "steady")] {
        let sandbox = Sandbox::new();
        for (day, factor) in (1..).zip(factors) {
            let spec =
                LogSpec { fixture: "cases/logs/cached-etl-8.zstd", ..LogSpec::new("app", "nightly", day) };
            sandbox
                .write_file(&format!("logs/{day}"), spec.to_scaled_text(&[("Disk Bytes Spilled", factor)]));
        }
        let trend = &run_json(&sandbox, "inspect logs")["jobs"][0]["spill_trend"];
        assert_eq!(trend["direction"], expected);
        let [earlier_bytes, later_bytes] =
            ["earlier_bytes", "later_bytes"].map(|field| trend[field].as_u64().unwrap());
        assert_eq!(earlier_bytes * factors[1], later_bytes * factors[0]);
    }
}

#[test]
fn forecast_is_the_scale_at_which_run_predicts_a_failure() {
    let sandbox = Sandbox::new();
    for day in 1..=3 {
        let (id, name) = (format!("app-{day}"), format!("nightly-2027010{day}"));
        let spec = LogSpec { fixture: BROADCAST_LOG, ..LogSpec::new(&id, &name, day) };
        sandbox.write_file(&format!("logs/{id}"), spec.to_scaled_text(&[("Bytes Read", day)]));
    }
    let job = &run_json(&sandbox, "inspect logs")["jobs"][0];
    assert_eq!(job["name"], "nightly");
    let scale = job["forecast"]["data_scale"].as_f64().unwrap();
    let run_at =
        |scale: f64| run_json(&sandbox, &format!("run logs/app-3 --schedules 1 --set data_scale={scale}"));
    assert!(run_at(scale)["outcome"] != "ok" && run_at(scale / 1.05)["outcome"] == "ok", "{job}");
    let risk_scale = job["forecast"]["risk_data_scale"].as_f64().unwrap();
    let is_safe = |result: Value| result["outcome"] == "ok" && result["heap"]["at_risk"] != true;
    assert!(
        risk_scale <= scale && !is_safe(run_at(risk_scale)) && is_safe(run_at(risk_scale / 1.05)),
        "{job}"
    );
    // The input is proportional to the day of the month.
    let expected_date =
        jiff::civil::date(2027, 1, 3) + jiff::Span::new().days((3.0 * (scale - 1.0) + 0.125) as i64);
    assert_eq!(job["forecast"]["date"], expected_date.to_string());
    assert_contains(
        &sandbox.run_expecting_success("inspect logs"),
        &["nightly (last: app-3): 3 runs.", "predicted to fail"],
    );
}

#[test]
fn page_leads_to_findings_of_each_application() {
    let sandbox = create_mixed_directory();
    sandbox.write_file("logs/app-4", LogSpec::new("app-4", "<script>alert(1)</script>", 4).to_text());
    sandbox.run_expecting_success("report logs --out page --show-names");
    let page = fs::read_to_string(sandbox.resolve_path("page/index.html")).unwrap();
    assert_eq!(page.matches("<script>").count(), 1);
    let details = Vec::from_iter(page.split("<template id=\"detail-").skip(1));
    assert_eq!(details.len(), 5);
    assert_contains(&page, &["href=\"#point-5\""]);
    assert_contains(details[0], &["app-3", "Out of memory"]);
    assert_contains(details[3], &["app-1", "comments-by-part"]);
    assert_contains(details[4], &["app-0.zstd", "no Spark events"]);

    sandbox.run_expecting_success("report logs --out page --name failing");
    sandbox.write_file("page/index.html", "mine");
    sandbox.run_expecting_rejection("report logs --out page");
}
