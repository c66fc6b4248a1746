//! Container sizes and exit codes of real applications, from their event logs.

use std::fs;

use serde_json::{Value, json};
use spillbench::Scenario;
use spillbench::eventlog::{self, Application};
use spillbench::internals::{Container, MIB};
use spillbench::results::FailureCause::{
    ExecutorLost, HeapExhausted, OverheadExhausted, PossibleHeapExhaustion,
};
use spillbench::scenario::{Settings, json_schema};

use crate::support::{Sandbox, assert_contains};

fn get_log_path(name: &str) -> String {
    format!("{}/tests/fixtures/cases/logs/{name}.zstd", env!("CARGO_MANIFEST_DIR"))
}

/// Reads a fixture log after `edit` has changed each of its events.
fn read_edited_log(name: &str, edit: impl Fn(&mut Value)) -> Application {
    let bytes = zstd::decode_all(&fs::read(get_log_path(name)).unwrap()[..]).unwrap();
    let lines = String::from_utf8(bytes).unwrap().lines().fold(String::new(), |lines, line| {
        let mut event = serde_json::from_str(line).unwrap();
        edit(&mut event);
        lines + &event.to_string() + "\n"
    });
    let sandbox = Sandbox::new();
    sandbox.write_file("log", lines);
    eventlog::read(&sandbox.resolve_path("log")).unwrap()
}

/// Sets `keys` in the event's `field`, if it has one. A null value removes its key.
fn set_keys(event: &mut Value, field: &str, keys: &Value) {
    if let Some(properties) = event.get_mut(field).and_then(Value::as_object_mut) {
        properties.extend(keys.as_object().unwrap().clone());
        properties.retain(|_, value| !value.is_null());
    }
}

fn import_scenario(application: &Application) -> Scenario {
    Scenario::parse(&eventlog::scenario_text(application).unwrap()).unwrap()
}

fn import_with_keys(name: &str, keys: &Value) -> Scenario {
    import_scenario(&read_edited_log(name, |event| set_keys(event, "Spark Properties", keys)))
}

#[test]
fn imported_container_size_matches_spark() {
    let create_keys_without_factor = |deploy_mode| json!({"spark.kubernetes.memoryOverheadFactor": null, "spark.submit.deployMode": deploy_mode});
    for (log, keys, expected_mib) in [
        ("yarn", json!({}), 3072 + 4096),
        ("yarn-deprecated-keys", json!({}), 3072 + 4096),
        ("yarn-deprecated-keys", json!({"spark.executor.memoryOverhead": "1GiB"}), 3072 + 1024),
        ("kubernetes-python", json!({}), 3072 + 1228 + 4096),
        ("kubernetes-python", json!({"spark.kubernetes.resource.type": "r"}), 3072 + 1228),
        ("kubernetes-python", create_keys_without_factor("cluster"), 3072 + 1228 + 4096),
        ("kubernetes-python", create_keys_without_factor("client"), 3072 + 384 + 4096),
        ("yarn", json!({"spark.executor.pyspark.memory": "1g"}), 3072 + 4096),
        ("yarn", json!({"spark.executor.pyspark.memory": "1g", "spark.yarn.isPython": "true"}), 8192),
        ("yarn", json!({"spark.memory.offHeap.enabled": "true", "spark.memory.offHeap.size": "1Gi"}), 8192),
        (
            "yarn",
            json!({"spark.executor.memoryOverhead": null, "spark.yarn.executor.memoryOverheadFactor": "0.1875"}),
            3072 + 576,
        ),
    ] {
        let settings = import_with_keys(log, &keys).settings;
        assert_eq!(Container::new(&settings, false).bytes() / MIB, expected_mib, "{log} {keys}");
    }
}

#[test]
fn import_keeps_cluster_manager_without_its_address() {
    for (master, expected) in [
        ("k8s://https://db7.corp:6443", Some("k8s")),
        ("spark://db7.corp:7077", Some("spark")),
        ("yarn-client", Some("yarn")),
        ("local-cluster[2,1,3072]", Some("spark")),
    ] {
        let scenario = import_with_keys("yarn", &json!({"spark.master": master}));
        assert_eq!(scenario.conf.get("spark.master").map(String::as_str), expected);
    }
}

#[test]
fn import_applies_deprecated_keys_and_reports_unmodelled_keys() {
    let scenario = import_with_keys("yarn-deprecated-keys", &json!({}));
    assert_eq!(scenario.settings.adaptive.advisory_partition_size, 256 * MIB);
    assert_eq!(scenario.settings.files.max_partition_bytes, 1024 * MIB);
    let notes = scenario.imported.unwrap().notes.concat();
    assert_contains(&notes, &["spark.sql.files.maxPartitionNum", "spark.sql.codegen.wholeStage"]);
}

#[test]
fn import_keeps_every_modelled_key() {
    // The import derives these keys from the log's executor events.
    let observed_keys = ["spark.executor.instances", "spark.dynamicAllocation.enabled"];
    let mut keys = json!(Settings::default().resolved());
    let schema = json_schema().to_value();
    let modelled_keys = schema["properties"]["spark"]["properties"].as_object().unwrap();
    for key in modelled_keys.keys().filter(|key| !Settings::default().resolved().contains_key(*key)) {
        keys[key] = json!(match key.rsplit('.').next().unwrap() {
            "master" => "yarn",
            "deployMode" => "cluster",
            "isPython" => "true",
            "type" => "python",
            _ if key.starts_with("spark.testing") => "1073741824",
            "memory" | "pageSize" => "1GiB",
            _ => "8",
        });
    }
    let conf = import_with_keys("yarn", &keys).conf;
    let missing_keys =
        modelled_keys.keys().filter(|key| !conf.contains_key(*key) && !observed_keys.contains(&key.as_str()));
    assert_eq!(Vec::from_iter(missing_keys), [""; 0]);
}

#[test]
fn import_ignores_static_keys_in_job_properties() {
    let keys = json!({"spark.executor.memoryOverhead": "1g", "spark.master": "local[1]"});
    let scenario = import_scenario(&read_edited_log("yarn", |event| set_keys(event, "Properties", &keys)));
    assert_eq!(scenario.settings.container, import_with_keys("yarn", &json!({})).settings.container);
}

#[test]
fn import_keeps_options_that_disable_compressed_oops() {
    for (options, expected) in
        [("-XX:+UseG1GC", true), ("-XX:+UseZGC", false), ("-XX:-UseCompressedOops", false)]
    {
        let scenario = import_with_keys("yarn", &json!({"spark.executor.defaultJavaOptions": options}));
        assert_eq!(scenario.settings.allows_compressed_oops, expected, "{options}");
    }
}

#[test]
fn imported_application_fails_with_overhead_below_jvm_footprint() {
    let sandbox = Sandbox::new();
    sandbox.write_file("log.zstd", fs::read(get_log_path("yarn")).unwrap());
    for (arguments, expected) in [
        ("-c spark.master=yarn -c spark.executor.memoryOverhead=200m", "oom_overhead"),
        ("-c spark.executor.memoryOverhead=200m", "oom_overhead"),
        ("-c spark.master=spark://host:7077 -c spark.executor.memoryOverhead=200m", "ok"),
    ] {
        let result: Value =
            serde_json::from_str(&sandbox.run_expecting_success(&format!("run log.zstd --json {arguments}")))
                .unwrap();
        assert_eq!(result["outcome"], expected, "{arguments}");
        sandbox.run_expecting_success(&format!("run log.zstd {arguments}"));
    }
}

#[test]
fn exit_code_is_classified_by_oom_handler() {
    const SIGKILL: &str = "-XX:OnOutOfMemoryError='kill -9 %p'";
    for (master, options, reason, expected) in [
        ("yarn", SIGKILL, "Exit status: 137", PossibleHeapExhaustion),
        ("yarn", SIGKILL, "Exit status: 143", ExecutorLost),
        ("yarn", SIGKILL, "Exit status: 52", HeapExhausted),
        (
            "yarn",
            SIGKILL,
            "Container killed by YARN for exceeding limits. Exit code is 137",
            OverheadExhausted,
        ),
        ("yarn", "", "Exit status: 137", OverheadExhausted),
        ("yarn", "", "Exit status: 143", PossibleHeapExhaustion),
        ("yarn", "", "Exit status: -105. Container exited with a non-zero exit code 143", ExecutorLost),
        ("k8s://host", "", "exited with exit code 143(unexpected)", ExecutorLost),
        ("k8s://host", SIGKILL, "exit code 137(SIGKILL). termination reason: OOMKilled", OverheadExhausted),
        ("spark://host", "-XX:+ExitOnOutOfMemoryError", "Command exited with code 3", PossibleHeapExhaustion),
    ] {
        for key in ["spark.executor.defaultJavaOptions", "spark.executor.extraJavaOptions"] {
            let mut keys = json!({
                "spark.master": master,
                "spark.executor.defaultJavaOptions": null,
                "spark.executor.extraJavaOptions": null,
            });
            keys[key] = json!(options);
            let application = read_edited_log("emr-exit-137", |event| {
                set_keys(event, "Spark Properties", &keys);
                set_keys(event, "Task End Reason", &json!({"Loss Reason": reason}));
            });
            let mut failures =
                application.stages().flat_map(|stage| &stage.tasks).flat_map(|task| &task.fault);
            assert_eq!(failures.next().unwrap().cause, expected, "{master} {key}={options}: {reason}");
        }
    }
}

#[test]
fn inspect_reports_possible_heap_exhaustion_under_sigkill_handler() {
    let sandbox = Sandbox::new();
    sandbox.write_file("log.zstd", fs::read(get_log_path("emr-exit-137")).unwrap());
    let text = sandbox.run_expecting_success("inspect log.zstd");
    assert_contains(&text, &["OnOutOfMemoryError", "spark.executor.memory`"]);
    assert!(!text.contains("does not help"), "{text}");
}

#[test]
fn explain_shows_containers_and_vendor_settings() {
    let sandbox = Sandbox::new();
    sandbox.write_file(
        "emr.conf",
        "spark.master yarn\nspark.executor.memory 18971M\nspark.yarn.executor.memoryOverheadFactor 0.1875\n\
         spark.executor.defaultJavaOptions -XX:OnOutOfMemoryError='kill -9 %p' -XX:+UseParallelGC\n",
    );
    for (arguments, expected) in [
        ("--properties-file emr.conf", ["under Parallel", "23,622,320,128"]),
        (
            "--properties-file emr.conf -c spark.executor.extraJavaOptions=-Xms1g",
            ["under Parallel", "22.0 GiB"],
        ),
        (
            "--master k8s://host --executor-memory 16g -c spark.kubernetes.memoryOverheadFactor=0.4",
            ["22.4 GiB", "6.4 GiB"],
        ),
        (
            "--master yarn --deploy-mode cluster --num-executors 2 --driver-memory 10g",
            ["Driver container", "11.0 GiB"],
        ),
        ("-c spark.driver.maxResultSize=-1 --settings", ["spark.driver.maxResultSize", " 0\n"]),
        ("-c spark.sql.shuffle.partitions=auto --settings", ["spark.sql.shuffle.partitions", " 200\n"]),
    ] {
        assert_contains(&sandbox.run_expecting_success(&format!("explain {arguments}")), &expected);
    }
    assert_contains(
        &sandbox.run_expecting_exit(0, "check -c spark.io.compression.codec=lzf").1,
        &["emulated as snappy"],
    );
    assert_contains(
        &sandbox.run_expecting_rejection("explain --deploy-mode remote"),
        &["must be client or cluster"],
    );
    assert_contains(
        &sandbox.run_expecting_rejection("explain -c spark.executor.extraJavaOptions=-Xms2g"),
        &["would not start"],
    );
}
