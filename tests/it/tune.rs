//! `tune`, mostly for the objective `no-spill`, with its advice verified by `run`.

use rayon::prelude::*;
use serde_json::{Value, json};
use spillbench::internals::MIB;
use spillbench::results::{Outcome, RunResult};
use spillbench::scenario::library;
use twox_hash::XxHash64;

use crate::support::{Sandbox, assert_contains};

const SORT: &str = r#"
spark = { "executor.memory" = "512m", "sql.shuffle.partitions" = 1, "memory.fraction" = 0.2 }
tables.events = { rows = 2_000_000, partitions = 2 }
steps = [{ op = "sort", table = "events" }]
"#;

const HOT_KEY_COLLECT_LIST: &str = r#"
spark = { "executor.memory" = "512m", "sql.shuffle.partitions" = 8 }
tables.events = { rows = 4_000_000, partitions = 2, keys = 100, hot_share = 0.8 }
steps = [{ op = "collect_list", table = "events" }]
"#;

const CASES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/cases");
const WHAT_IF_LOGS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/what-if");
const HEAP: &str = "spark.executor.memory";
const OFF_HEAP: &str = "spark.memory.offHeap.size";
const FRACTION: &str = "spark.memory.fraction";
const PARTITIONS: &str = "spark.sql.shuffle.partitions";

/// The value of `key` in `advice.conf`.
fn get_advised_value<'a>(tune_result: &'a Value, key: &str) -> Option<&'a str> {
    let mut assignments = tune_result["advice"]["conf"].as_array().expect("there is advice").iter();
    assignments.find_map(|assignment| assignment.as_str()?.strip_prefix(key)?.strip_prefix('='))
}

fn list_mitigation_kinds(tune_result: &Value) -> Vec<&str> {
    tune_result["remedies"]
        .as_array()
        .unwrap()
        .iter()
        .map(|mitigation| mitigation["kind"].as_str().unwrap())
        .collect()
}

fn run_model(sandbox: &Sandbox, arguments: &str) -> RunResult {
    serde_json::from_str(&sandbox.run_expecting_success(&format!("run --engine model --json {arguments}")))
        .unwrap()
}

fn run_tune(sandbox: &Sandbox, arguments: &str) -> Value {
    tune_for_objective(sandbox, "no-spill", arguments)
}

fn tune_for_objective(sandbox: &Sandbox, objective: &str, arguments: &str) -> Value {
    let command = format!("tune --json --objective {objective} {arguments}");
    serde_json::from_str(&sandbox.run_expecting_success(&command)).unwrap()
}

fn format_set_flags(assignments: &Value) -> String {
    let assignments = assignments.as_array().unwrap().iter();
    assignments.map(|assignment| format!("--set {} ", assignment.as_str().unwrap())).collect()
}

fn is_spill_free(sandbox: &Sandbox, arguments: &str) -> bool {
    let run = run_model(sandbox, arguments);
    run.outcome == Outcome::Ok && run.totals().spill_count == 0
}

#[test]
fn advice_fits_with_default_headroom_and_pool_margin() {
    let sandbox = Sandbox::with_job(SORT);
    let tune_result = run_tune(&sandbox, "job.toml");
    assert_eq!(tune_result["headroom"], 0.2);
    let conf = format_set_flags(&tune_result["advice"]["conf"]);
    let fraction = get_advised_value(&tune_result, FRACTION).unwrap().parse::<f64>().unwrap() * 0.9;
    assert!(!is_spill_free(&sandbox, "job.toml"));
    assert!(is_spill_free(&sandbox, &format!("job.toml {conf}")));
    assert!(is_spill_free(
        &sandbox,
        &format!("job.toml {conf} --set {FRACTION}={fraction} --set tables.events.rows=2400000")
    ));
}

#[test]
fn reported_spill_threshold_is_accurate_and_above_headroom() {
    let sandbox = Sandbox::with_job(SORT);
    let advice = &run_tune(&sandbox, "job.toml --headroom 50% -c spark.sql.shuffle.partitions=4")["advice"];
    let (conf, threshold_scale) =
        (format_set_flags(&advice["conf"]), advice["onset"]["at"].as_f64().unwrap());
    assert!(threshold_scale > 1.5, "{threshold_scale}");
    let is_spill_free_at = |scale: f64| {
        is_spill_free(&sandbox, &format!("job.toml {conf} --set tables.events.rows={}", (2e6 * scale).ceil()))
    };
    assert!(is_spill_free_at(threshold_scale * 0.97) && !is_spill_free_at(threshold_scale * 1.02));
}

#[test]
fn executors_fit_their_nodes() {
    let sandbox = Sandbox::with_job(SORT);
    let arguments = "job.toml --nodes 2 --node-cores 2 --node-memory 2g --set tables.events.partitions=8";
    let score = &tune_for_objective(&sandbox, "time", arguments)["advice"]["score"];
    let get_metric = |name: &str| score[name].as_u64().unwrap();
    assert_eq!((get_metric("executors") * get_metric("cores"), get_metric("nodes")), (4, 2));
    assert!(get_metric("memory_bytes") <= 4 << 30);
}

#[test]
fn group_above_memory_budget_gets_effective_mitigation() {
    let sandbox = Sandbox::with_job(HOT_KEY_COLLECT_LIST);
    let tune_result = run_tune(&sandbox, "job.toml --memory-budget 1g");
    assert!(tune_result["advice"].is_null());
    let mitigation = &tune_result["remedies"][0];
    let arguments =
        format_set_flags(&mitigation["changes"]) + &format_set_flags(&mitigation["advice"]["conf"]);
    assert!(is_spill_free(&sandbox, &format!("job.toml {arguments}")));
}

#[test]
fn output_includes_settings_heuristics_and_plot() {
    let sandbox = Sandbox::with_job(SORT);
    let text = sandbox.run_expecting_success("tune job.toml --objective no-spill --out plots");
    assert_contains(&text, &["--conf spark.", "128 MB per partition", "add 20% memory"]);
    assert!(sandbox.resolve_path("plots/memory-against-spill.svg").exists());
}

#[test]
fn rejects_ambiguous_or_infeasible_limits() {
    let sandbox = Sandbox::with_job(SORT);
    for (limits, expected_message) in [
        ("--headroom 0.2", "as in 20%"),
        ("--memory-budget 64", "needs a unit"),
        ("--memory-budget 100m", "896.0 MiB"),
        ("--nodes 5", "--node-cores"),
    ] {
        assert_contains(
            &sandbox.run_expecting_rejection(&format!("tune job.toml {limits}")),
            &[expected_message],
        );
    }
}

#[test]
fn log_advice_lists_assumptions() {
    let sandbox = Sandbox::new();
    let log = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/what-if/tpch/tight.zstd");
    sandbox.write_file("log.zstd", std::fs::read(log).unwrap());
    assert_contains(
        &sandbox.run_expecting_exit(0, "tune log.zstd -c spark.sql.shuffle.partitions=7").1,
        &["no key frequencies"],
    );
}

#[test]
fn advice_does_not_reduce_memory_that_log_does_not_bound() {
    let sandbox = Sandbox::new();
    let log = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/what-if/tpch/roomy.zstd");
    sandbox.write_file("log.zstd", std::fs::read(log).unwrap());
    sandbox.run_expecting_success("import log.zstd --out job.toml");
    let get_heap_bytes = |tune_result: &Value, pointer: &str| {
        tune_result.pointer(&format!("{pointer}/heap_bytes")).unwrap().as_u64().unwrap()
    };
    let validated_result = run_tune(&sandbox, "job.toml");
    assert!(
        validated_result["blind_spots"].is_null()
            && get_heap_bytes(&validated_result, "/advice/score")
                < get_heap_bytes(&validated_result, "/current")
    );

    let text = std::fs::read_to_string(sandbox.resolve_path("job.toml")).unwrap();
    for (pattern, replacement, expected_message) in [
        ("logged_spill = 0", "unmodelled = ['Novel']", "no memory model for Novel"),
        ("\n[imported]", "\n[imported]\nis_incomplete = true", "may lack stages"),
    ] {
        sandbox.write_file("job.toml", text.replacen(pattern, replacement, 1));
        let advice =
            sandbox.run_expecting_success("tune job.toml").split_whitespace().collect::<Vec<_>>().join(" ");
        assert_eq!(
            get_heap_bytes(&run_tune(&sandbox, "job.toml"), "/advice/score"),
            get_heap_bytes(&validated_result, "/current")
        );
        assert_contains(&advice, &["failure in the modelled stages", expected_message]);
    }
}

#[test]
fn healthy_job_gets_real_saving_and_then_no_change() {
    let sandbox = Sandbox::new();
    let job = format!("{CASES}/scenarios/healthy-job.toml");
    sandbox.run_expecting_success(&format!("tune {job} --out out"));
    let arguments = format!("{job} --properties-file out/advice.properties");
    let [before, after] = [&job, &arguments].map(|arguments| run_model(&sandbox, arguments));
    assert!(after.cost.unwrap().amount < 0.95 * before.cost.unwrap().amount);
    assert_eq!(after.settings[FRACTION], "0.6");

    let tune_result = tune_for_objective(&sandbox, "cost", &arguments);
    assert_eq!(tune_result["advice"]["score"], tune_result["current"]);
    assert_eq!(get_advised_value(&tune_result, HEAP), Some(after.settings[HEAP].as_str()));
    let text = sandbox.run_expecting_success(&format!("tune {arguments}"));
    assert!(text.contains("change nothing") && !text.contains("--conf"), "{text}");
}

#[test]
fn unchanged_advice_does_not_limit_dynamic_allocation() {
    let job = SORT.replace("\"sql.shuffle.partitions\" = 1", "\"dynamicAllocation.enabled\" = true");
    let tune_result = run_tune(&Sandbox::with_job(&job), "job.toml --set tables.events.rows=20000");
    assert_eq!(tune_result["advice"]["changed_keys"], json!([]));
    assert_eq!(get_advised_value(&tune_result, "spark.dynamicAllocation.maxExecutors"), None);
}

#[test]
fn arguments_stay_fixed_and_properties_files_do_not() {
    let sandbox = Sandbox::with_job(SORT);
    for (arguments, key, expected) in [
        ("--set spark.executor.memory=4g", HEAP, "4g"),
        ("--executor-memory 4g", HEAP, "4g"),
        ("--conf spark.memory.fraction=0.05", FRACTION, "0.05"),
        ("--conf spark.sql.shuffle.partitions=1", PARTITIONS, "1"),
        ("--executor-cores 3 --nodes 2 --node-cores 8 --node-memory 8g", "spark.executor.cores", "3"),
        ("--num-executors 3 --nodes 2 --node-cores 8 --node-memory 8g", "spark.executor.instances", "3"),
        (
            "--conf spark.sql.adaptive.shuffle.targetPostShuffleInputSize=1g",
            "spark.sql.adaptive.advisoryPartitionSizeInBytes",
            "1g",
        ),
    ] {
        let tune_result = run_tune(&sandbox, &format!("job.toml {arguments}"));
        assert_eq!(get_advised_value(&tune_result, key), Some(expected), "{arguments}");
        assert_eq!(tune_result["fixed"]["by_argument"], json!([key]));
        assert!(
            is_spill_free(
                &sandbox,
                &format!("job.toml {}", format_set_flags(&tune_result["advice"]["conf"]))
            ),
            "{arguments}"
        );
    }
    sandbox.write_file("defaults.conf", "spark.executor.memory 4g");
    assert_eq!(
        get_advised_value(&run_tune(&sandbox, "job.toml --properties-file defaults.conf"), HEAP),
        Some("512m")
    );
}

#[test]
fn mitigations_skip_fixed_keys_and_applied_changes() {
    let sandbox = Sandbox::with_job(
        "tables.events = { rows = 2_000_000, partitions = 2, hot_share = 0.8 }
        tables.users = { rows = 2_000_000, partitions = 2, unique_keys = true }
        steps = [{ op = 'join', table = 'events', with = 'users', strategy = 'sort_merge' }]",
    );
    let list_kinds = |arguments: &str| {
        let tune_result = run_tune(&sandbox, &format!("job.toml --memory-budget 600m {arguments}"));
        list_mitigation_kinds(&tune_result).join(" ")
    };
    let kinds = list_kinds("");
    assert!(kinds.contains("salt_keys") && !kinds.contains("use_sort_merge_join"), "{kinds}");
    assert!(!list_kinds("--set steps.0.salts=1").contains("salt_keys"));
    let salted_scenario =
        std::fs::read_to_string(sandbox.resolve_path("job.toml")).unwrap().replace("op =", "salts = 4, op =");
    sandbox.write_file("job.toml", salted_scenario);
    assert!(!list_kinds("").contains("salt_keys"));
}

#[test]
fn text_key_named_null_is_a_hot_key_and_is_redacted() {
    let sandbox = Sandbox::with_job(
        "tables.t = { path = 't.csv', key_type = 'string' }\nsteps = [{ op = 'sort', table = 't' }]",
    );
    sandbox.write_file("t.csv", format!("key,value\nother,1\n{}", "null,1\n".repeat(100)));
    let tune_result = run_tune(&sandbox, "job.toml --memory-budget 600m");
    assert!(!list_mitigation_kinds(&tune_result).contains(&"filter_null_keys"));
    let mut mitigations = tune_result["remedies"].as_array().unwrap().iter();
    let filter_mitigation = mitigations.find(|mitigation| mitigation["kind"] == "filter_hot_key").unwrap();
    assert_eq!(filter_mitigation["changes"], json!(["steps.0.drop_keys=[KEY]"]));
}

#[test]
fn reports_session_override_without_conf_flag() {
    let sandbox = Sandbox::new();
    sandbox.run_expecting_success(&format!("import {CASES}/logs/session-override.zstd --out job.toml"));
    for input in [&format!("{CASES}/logs/session-override.zstd"), "job.toml"] {
        let text = sandbox.run_expecting_success(&format!("tune {input} --headroom 1000%"));
        assert_contains(&text, &["sets spark.sql.shuffle.partitions in code"]);
        assert!(!text.contains("--conf spark.sql."), "{text}");
    }
    let tune_result = run_tune(&sandbox, "job.toml --headroom 1000% --conf spark.memory.fraction=0.05");
    let mitigation = &tune_result["remedies"][0];
    assert_eq!(mitigation["kind"], "change_session_settings");
    assert_eq!([&tune_result, mitigation].map(|result| get_advised_value(result, PARTITIONS)), [None, None]);
    let arguments =
        format_set_flags(&mitigation["changes"]) + &format_set_flags(&mitigation["advice"]["conf"]);
    assert!(is_spill_free(&sandbox, &format!("job.toml --set data_scale=11 {arguments}")));
}

#[test]
fn reports_explicit_partition_count_without_conf_flag() {
    for op in ["repartition", "group_by_key"] {
        let sandbox = Sandbox::with_job(&SORT.replace("\"sort\"", &format!("'{op}', partitions = 2")));
        let text = sandbox.run_expecting_success("tune job.toml");
        assert_contains(&text, &["steps.0.partitions is set in code"]);
        let tune_result = run_tune(&sandbox, "job.toml");
        assert_eq!(
            [PARTITIONS, "spark.default.parallelism"].map(|key| get_advised_value(&tune_result, key)),
            [None, None]
        );
    }

    assert_contains(
        &Sandbox::new().run_expecting_success(&format!("tune {CASES}/logs/yarn.zstd")),
        &["The shuffle partition count of stage"],
    );
}

#[test]
fn sizes_off_heap_pool_independently_of_heap() {
    let off_heap_settings = "\"memory.offHeap.enabled\" = true, \"memory.offHeap.size\" = \"16m\"";
    let job = SORT.replace("512m", "8g").replace("\"memory.fraction\" = 0.2", off_heap_settings);
    let sandbox = Sandbox::with_job(&job);
    let tune_result = run_tune(&sandbox, "job.toml --conf spark.sql.shuffle.partitions=1");
    assert_eq!(get_advised_value(&tune_result, HEAP), Some("512m"));
    let off_heap_mib: u64 =
        get_advised_value(&tune_result, OFF_HEAP).unwrap().trim_end_matches('m').parse().unwrap();
    assert_eq!(tune_result["advice"]["score"]["memory_bytes"], (512 + 384 + off_heap_mib) * MIB);
    assert!(is_spill_free(
        &sandbox,
        &format!("job.toml {}", format_set_flags(&tune_result["advice"]["conf"]))
    ));
}

#[test]
fn advice_leaves_no_container_at_risk() {
    let sandbox = Sandbox::with_job(
        "spark = { master = 'yarn', 'executor.instances' = 2, 'executor.cores' = 4, 'executor.memory' = '4g', \
            'sql.shuffle.partitions' = 8 }
        tables.events = { rows = 20_000_000, partitions = 8 }
        steps = [{ op = 'repartition', table = 'events' }]",
    );
    assert!(run_model(&sandbox, "job.toml").container_at_risk);
    let tune_result = run_tune(&sandbox, "job.toml");
    assert_eq!(tune_result["current"]["verdict"], "at_risk");
    let conf = format_set_flags(&tune_result["advice"]["conf"]);
    assert!(!run_model(&sandbox, &format!("job.toml {conf}")).container_at_risk);
}

#[test]
fn unvalidated_application_loses_no_memory_in_any_dimension() {
    let sandbox = Sandbox::new();
    sandbox.run_expecting_success(&format!("import {WHAT_IF_LOGS}/tpch/roomy.zstd --out job.toml"));
    let text = std::fs::read_to_string(sandbox.resolve_path("job.toml")).unwrap();
    let off_heap_settings =
        "spark]\n'spark.memory.offHeap.enabled' = 'true'\n'spark.memory.offHeap.size' = '6g'\n";
    let text = text.replacen("\n[imported]", "\n[imported]\nis_incomplete = true", 1);
    sandbox.write_file("job.toml", text.replace("spark]\n", off_heap_settings));

    for limits in ["", "--nodes 2 --node-cores 16 --node-memory 400g"] {
        let tune_result = run_tune(&sandbox, &format!("job.toml {limits}"));
        let (current_score, advised_score) = (&tune_result["current"], &tune_result["advice"]["score"]);
        assert_eq!(advised_score["heap_bytes"], current_score["heap_bytes"]);
        assert!(advised_score["cores"].as_u64() <= current_score["cores"].as_u64());
        assert_eq!(
            [OFF_HEAP, FRACTION].map(|key| get_advised_value(&tune_result, key)),
            [Some("6g"), Some("0.6")]
        );
        let driver_heap = get_advised_value(&tune_result, "spark.driver.memory");
        let is_cluster = advised_score["executors"] != 1;
        assert_eq!(driver_heap, get_advised_value(&tune_result, HEAP).filter(|_| is_cluster));
        assert_eq!([&tune_result["current_onset"], &tune_result["advice"]["onset"]], ["unknown", "unknown"]);
        assert_eq!(tune_result["trade_off"][0]["current"]["verdict"], "at_risk");
    }
    assert!(!sandbox.run_expecting_success("tune job.toml").contains("× the current data"));
    assert!(run_tune(&sandbox, "job.toml --memory-budget 4g")["advice"].is_null());
}

#[test]
fn advice_for_random_settings_causes_no_regression() {
    // These scenarios have too many tasks or cached blocks for a fast test.
    let is_slow = |name: &str| name.starts_with("cluster-") || ["passes", "storage-levels"].contains(&name);
    let mut inputs: Vec<_> = library::BUILT_IN_SCENARIOS
        .iter()
        .map(|scenario| scenario.name.to_owned())
        .filter(|name| !is_slow(name))
        .collect();
    inputs.extend(
        ["tpch/tight", "tpch/roomy", "market/one-core"].map(|log| format!("{WHAT_IF_LOGS}/{log}.zstd")),
    );
    inputs.extend(
        ["session-override", "yarn", "kubernetes-python"].map(|log| format!("{CASES}/logs/{log}.zstd")),
    );

    let check_advice = |input: &&String| {
        let name = input.rsplit('/').next().unwrap();
        let choose_option = |seed: u64, options: &[&'static str]| {
            options[XxHash64::oneshot(seed, name.as_bytes()) as usize % options.len()]
        };
        let sandbox = Sandbox::new();
        let properties = [
            choose_option(0, &["", "spark.executor.memory 600m", "spark.executor.memory 6g"]),
            choose_option(1, &["", "", "spark.memory.fraction 0.2", "spark.memory.fraction 0.9"]),
            choose_option(2, &["", "spark.master yarn\nspark.executor.instances 2"]),
        ];
        sandbox.write_file("defaults.conf", properties.join("\n"));
        let fixed_flags =
            choose_option(3, &["", "", "--executor-cores 2", "--conf spark.sql.shuffle.partitions=6"]);
        let arguments = format!("{input} --properties-file defaults.conf {fixed_flags}");
        let objective = choose_option(5, &["cost", "no-spill"]);
        let tune_result = tune_for_objective(
            &sandbox,
            objective,
            &format!("{arguments} {}", choose_option(4, &["", "--headroom 0%", "--headroom 70%"])),
        );
        let (current_score, advice) = (&tune_result["current"], &tune_result["advice"]);
        let context = format!("{arguments} {properties:?}: {current_score} {advice}");
        if advice.is_null() {
            assert_ne!(tune_result["current_verdict_with_headroom"], "fits", "{context}");
            return false;
        }

        let before = run_model(&sandbox, &arguments);
        let after = run_model(&sandbox, &format!("{arguments} {}", format_set_flags(&advice["conf"])));
        assert!(after.outcome == Outcome::Ok && !after.is_at_risk(), "{context}");
        assert!(objective == "cost" || after.totals().spill_count == 0, "{context}");
        if advice["changed_keys"] == json!([]) {
            assert_eq!(after.settings, before.settings, "{context}");
        } else if tune_result["current_verdict_with_headroom"] == "fits" {
            let is_cheaper = after.cost.unwrap().amount < before.cost.unwrap().amount;
            assert!(is_cheaper || after.application_ms < before.application_ms, "{context}");
        }
        true
    };
    let advised_count = inputs.par_iter().filter(check_advice).count();
    assert!(advised_count * 4 > inputs.len() * 3, "{advised_count} of {} inputs got advice", inputs.len());
}

#[test]
fn container_sizes_match_spark_formula() {
    let sandbox = Sandbox::new();
    // Per executor, in MiB: the current container, and the smallest one, which has a heap of 768m.
    for (log, current_mib, min_mib) in
        [("kubernetes-python", 8396, 6092), ("yarn-deprecated-keys", 7168, 4864), ("yarn", 7168, 4864)]
    {
        let path = format!("{CASES}/logs/{log}.zstd");
        let tune_result = run_tune(&sandbox, &path);
        assert_eq!(tune_result["current"]["memory_bytes"], 2 * current_mib * MIB, "{log}");
        assert!(
            is_spill_free(&sandbox, &format!("{path} {}", format_set_flags(&tune_result["advice"]["conf"]))),
            "{log}"
        );

        let tune_result = run_tune(&sandbox, &format!("{path} --memory-budget 4g"));
        assert!(tune_result["advice"].is_null(), "{log}");
        assert_eq!(tune_result["min_memory_bytes"], min_mib * MIB, "{log}");
    }
}
