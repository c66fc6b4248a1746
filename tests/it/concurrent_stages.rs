//! Stages that run at once share slots and the pool, and a stage runs on the executors of its resource profile.

use std::fs;

use serde_json::{Value, json};
use spillbench::RunOptions;
use spillbench::internals::{MIB, native, run_model};
use spillbench::results::{Outcome, RunResult, StageResult};
use spillbench::scenario::Scenario;

use crate::support::{Sandbox, assert_contains};

/// The one-task map stages of the log, which ran in the two slots of `local[2]` and spilled 48 MiB each.
const MAP_STAGE_IDS: [u32; 2] = [5, 6];

/// A sandbox whose `log` is `concurrent-stages`, after `edit` has changed its events.
fn create_sandbox(edit: impl FnOnce(&mut Vec<Value>)) -> Sandbox {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/cases/logs/concurrent-stages.zstd");
    let text = String::from_utf8(zstd::decode_all(&fs::read(path).unwrap()[..]).unwrap()).unwrap();
    let mut events = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    edit(&mut events);
    let sandbox = Sandbox::new();
    sandbox.write_file("log", String::from_iter(events.iter().map(|event| format!("{event}\n"))));
    sandbox
}

fn run_log(sandbox: &Sandbox, arguments: &str) -> RunResult {
    serde_json::from_str(&sandbox.run_expecting_success(&format!("run log --json --schedules 1 {arguments}")))
        .unwrap()
}

fn find_stage(result: &RunResult, id: u32) -> &StageResult {
    result.steps.iter().flat_map(|step| &step.stages).find(|stage| stage.id == id).unwrap()
}

fn is_overlapping(result: &RunResult, ids: [u32; 2]) -> bool {
    let [first, second] = ids.map(|id| &find_stage(result, id).tasks);
    first
        .iter()
        .any(|left| second.iter().any(|right| left.start_us < right.end_us && right.start_us < left.end_us))
}

/// Gives the map stages resource profile 1, which has the `executor` and `task` requests.
fn add_profile(events: &mut Vec<Value>, executor: Value, task: Value) {
    for info in events.iter_mut().filter_map(|event| event.get_mut("Stage Info")) {
        if MAP_STAGE_IDS.iter().any(|&id| info["Stage ID"] == id) {
            info["Resource Profile Id"] = 1.into();
        }
    }
    events.push(json!({
        "Event": "SparkListenerResourceProfileAdded", "Resource Profile Id": 1,
        "Executor Resource Requests": executor, "Task Resource Requests": task,
    }));
}

#[test]
fn concurrent_stages_share_pool() {
    let sandbox = create_sandbox(|_| {});
    let replay = run_log(&sandbox, "");
    assert!(is_overlapping(&replay, MAP_STAGE_IDS));
    assert!(replay.totals().memory_bytes_spilled.abs_diff(96 * MIB) < 10 * MIB, "{:?}", replay.totals());

    let one_slot_result = run_log(&sandbox, "--executor-cores 1");
    assert!(!is_overlapping(&one_slot_result, MAP_STAGE_IDS));
    assert!(one_slot_result.totals().memory_bytes_spilled < replay.totals().memory_bytes_spilled);
}

#[test]
fn concurrent_queries_share_pool_and_count_once_in_job_time() {
    let sandbox = create_sandbox(|_| {});
    sandbox.run_expecting_success("import log --out job.toml");
    let text = fs::read_to_string(sandbox.resolve_path("job.toml")).unwrap();
    let second_stage = "[[imported.steps.stages]]\nid = 6\n";
    let second_step =
        format!("[[imported.steps]]\nname = \"other\"\nop = \"sql\"\njob_span = 9\n{second_stage}");
    let [one_step, two_steps] = [text.clone(), text.replace(second_stage, &second_step)]
        .map(|text| run_model(&Scenario::parse(&text).unwrap(), &RunOptions::default()).unwrap());
    assert_eq!(two_steps.steps.len(), one_step.steps.len() + 1);
    assert_eq!((two_steps.totals(), two_steps.job_ms), (one_step.totals(), one_step.job_ms));
    assert!(two_steps.steps.iter().map(|step| step.wall_ms).sum::<u64>() > two_steps.job_ms * 5 / 4);
}

#[test]
fn task_profile_limits_slots() {
    let sandbox = create_sandbox(|events| add_profile(events, json!({}), json!({"cpus": {"Amount": 2.0}})));
    let result = run_log(&sandbox, "");
    assert!(!is_overlapping(&result, MAP_STAGE_IDS));
    assert_eq!((result.totals().memory_bytes_spilled, result.cluster.unwrap().executors), (0, 1));
    assert!(is_overlapping(&run_log(&sandbox, "--executor-cores 4"), MAP_STAGE_IDS));
}

#[test]
fn executor_profile_has_own_heap() {
    for (heap_mib, arguments, expected_spill) in [(4096, "", false), (480, "--executor-memory 8g", true)] {
        let sandbox = create_sandbox(|events| {
            add_profile(events, json!({"memory": {"Amount": heap_mib}, "cores": {"Amount": 2}}), json!({}));
            let info = json!({"Total Cores": 2, "Resource Profile Id": 1});
            events.push(
                json!({"Event": "SparkListenerExecutorAdded", "Executor ID": "1", "Executor Info": info}),
            );
        });
        let result = run_log(&sandbox, arguments);
        assert_eq!((result.outcome, result.totals().memory_bytes_spilled > 0), (Outcome::Ok, expected_spill));
        assert_eq!([5, 6, 9].map(|id| find_stage(&result, id).tasks[0].executor), [1, 1, 0]);
        assert_contains(&result.notes.join("\n"), &["Resource profile 1", "spark.executor.memory"]);
    }
}

#[test]
fn map_stages_of_join_fill_free_slots_in_fifo_order() {
    for (op, core_count, expected_overlap) in [("join", 2, true), ("join", 1, false), ("rdd_join", 2, true)] {
        let scenario = Scenario::parse(&format!(
            "tables.left = {{ rows = 6000, partitions = 3 }}
            tables.right = {{ rows = 5000, partitions = 3 }}
            [spark]
            'spark.executor.cores' = {core_count}
            'spark.sql.shuffle.partitions' = 2
            'spark.sql.autoBroadcastJoinThreshold' = -1
            [[steps]]
            op = '{op}'
            table = 'left'
            with = 'right'"
        ));
        for run_engine in [run_model, native::run] {
            let result = run_engine(scenario.as_ref().unwrap(), &RunOptions::default()).unwrap();
            assert_eq!(is_overlapping(&result, [0, 1]), expected_overlap, "{op} {}", result.engine);
            assert!(!is_overlapping(&result, [1, 2]));
            assert!(find_stage(&result, 0).tasks[2].start_us <= find_stage(&result, 1).tasks[0].start_us);
        }
    }
}
