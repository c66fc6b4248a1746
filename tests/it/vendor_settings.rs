//! `explain` on vendors' settings and on pasted `spark-submit` commands.

use std::fs;

use crate::support::{Sandbox, assert_contains};

const SETTINGS_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/cases/settings");
/// Marks each secret of a test's input.
const SECRET: &str = "MADEUP";

const YARN_COMMAND: &str = r#"spark-submit --class com.example.Main --master yarn --deploy-mode cluster \
  --executor-memory 10g --conf spark.executor.memory=2g --executor-cores=4 --driver-memory 20g \
  --conf "spark.executor.extraJavaOptions=-Ddb.password=MADEUP -XX:+UseParallelGC" \
  --conf 'spark.hadoop.fs.s3a.secret.key=MADEUP' --conf spark.memory.fraction="0.5" \
  --name 'nightly --executor-memory 1g' --verbose s3://bucket/job.jar --password MADEUP"#;

/// Runs `explain --settings`, and returns standard error followed by standard output, with single spaces.
#[track_caller]
fn run_explain(sandbox: &Sandbox, exit_code: i32, arguments: &[&str]) -> String {
    let output = sandbox.build_command("explain --settings").args(arguments).output().unwrap();
    let text = String::from_utf8([output.stderr, output.stdout].concat()).unwrap();
    assert_eq!(output.status.code(), Some(exit_code), "{arguments:?}\n{text}");
    assert!(!text.contains(SECRET), "{text}");
    Vec::from_iter(text.split_whitespace()).join(" ")
}

fn format_container(role: &str, size: &str) -> String {
    format!("{role} container the sum of its parts, and the limit of the process {size}")
}

#[test]
fn accepts_settings_of_each_vendor() {
    let sandbox = Sandbox::new();
    for (name, expected) in [
        ("emr", ["under Parallel", &format_container("Executor", "22.0 GiB")]),
        ("kubernetes", ["under G1", &format_container("Executor", "22.4 GiB")]),
        ("databricks", ["auto-optimized shuffle", "spark.sql.shuffle.partitions 200"]),
        ("lzf", ["emulated as snappy", "spark.executor.memory 8g"]),
    ] {
        let path = format!("{SETTINGS_DIRECTORY}/{name}.conf");
        assert_contains(&run_explain(&sandbox, 0, &["--properties-file", &path]), &expected);
    }
    for (arguments, expected) in [
        ("--master yarn --deploy-mode cluster", format_container("Driver", "1.4 GiB")),
        (
            "--master k8s://host --deploy-mode cluster --driver-memory 10Gi",
            format_container("Driver", "11.0 GiB"),
        ),
        ("-c spark.driver.maxResultSize=-1", "spark.driver.maxResultSize 0".to_owned()),
        ("-c spark.sql.shuffle.partitions=AUTO", "spark.sql.shuffle.partitions 200".to_owned()),
        (
            "--master yarn --executor-memory 10g -c spark.emr-serverless.memoryOverheadFactor=0.2",
            format_container("Executor", "12.0 GiB"),
        ),
    ] {
        assert_contains(&run_explain(&sandbox, 0, &Vec::from_iter(arguments.split(' '))), &[&expected]);
    }
}

#[test]
fn reads_settings_from_vendor_json() {
    let sandbox = Sandbox::new();
    for text in [
        r#"[{"Classification": "spark-defaults", "Properties": {"spark.executor.memory": "28g", "spark.executor.cores": "4"}},
            {"Classification": "hive-site", "Properties": {"javax.jdo.option.ConnectionPassword": "MADEUP"}}]"#,
        r#"{"spark_version": "15.4.x-scala2.12", "spark_conf": {"spark.executor.memory": "28g", "spark.executor.cores": 4,
            "spark.master": "local[*, 4]", "spark.password": "MADEUP", "spark.sql.shuffle.partitions": "auto"}}"#,
        r#"{"softwareConfig": {"properties": {"spark:spark.executor.memory": "28672m", "spark:spark.executor.cores": "4"}}}"#,
        "%%configure -f\n{\"executorMemory\": \"28g\", \"executorCores\": 4, \"conf\": {\"spark.executor.memory\": \"1g\"}}",
        "spark.executor.memory\t28672M\r\nspark.executor.cores\t4\r\nspark.master\tjes\r\n",
    ] {
        sandbox.write_file("settings", text);
        let output = run_explain(&sandbox, 0, &["--properties-file", "settings"]);
        assert_contains(&output, &["spark.executor.memory 28g", "spark.executor.cores 4"]);
    }
    for (text, expected) in [
        (r#"{"spark.password": "MADEUP", "spark.executor.memory": "1.5g"}"#, "1536m"),
        (r#"{"spark.password": "MADEUP", "#, "settings is not valid JSON"),
    ] {
        sandbox.write_file("settings", text);
        assert_contains(&run_explain(&sandbox, 2, &["--properties-file", "settings"]), &[expected]);
    }
}

#[test]
fn every_form_of_a_command_gives_the_same_layout() {
    let sandbox = Sandbox::new();
    let expected = run_explain(&sandbox, 0, &[YARN_COMMAND]);
    let containers = [format_container("Executor", "11.0 GiB"), format_container("Driver", "22.0 GiB")];
    assert_contains(
        &expected,
        &["under Parallel", "× 0.5 ", "spark.executor.cores 4", &containers[0], &containers[1]],
    );
    for command in [
        YARN_COMMAND.replace('\n', "\r\n"),
        YARN_COMMAND.replace('\n', "  \n"),
        YARN_COMMAND.replace("\n  ", " "),
        YARN_COMMAND.replace('\\', ""),
        YARN_COMMAND.replace('\\', "^"),
        YARN_COMMAND.replace("--conf", "–conf").replace('"', "”"),
        format!("$ TOKEN=MADEUP sudo -u etl ${{SPARK_HOME}}/bin/{YARN_COMMAND} > out.log 2>&1 &"),
        format!("ssh edge '{}'", YARN_COMMAND.replace('\'', r"'\''")),
    ] {
        assert_eq!(run_explain(&sandbox, 0, &[&command]), expected, "{command}");
    }
    sandbox.write_file(
        "submit.sh",
        format!("#!/bin/sh\n# Don't run spark-submit twice.\nset -e\n{YARN_COMMAND}\necho done\n"),
    );
    assert_eq!(run_explain(&sandbox, 0, &["submit.sh"]), expected);

    let run_in_shell = |script: &str| {
        let output = sandbox.build_wrapped_command(&["sh", "-c", script], "").output().unwrap();
        let text = String::from_utf8([output.stderr, output.stdout].concat()).unwrap();
        Vec::from_iter(text.split_whitespace()).join(" ")
    };
    assert_eq!(run_in_shell(&format!("\"$0\" explain --settings {YARN_COMMAND}")), expected);
    assert_eq!(
        run_in_shell(&format!("\"$0\" explain --settings TOKEN=MADEUP /opt/{YARN_COMMAND}")),
        expected
    );
    assert_eq!(run_in_shell("\"$0\" explain --settings - < submit.sh"), expected);
}

#[test]
fn command_follows_rules_of_spark_submit() {
    let sandbox = Sandbox::new();
    sandbox.write_file(
        "job.conf",
        "spark.executor.memory 6g\nspark.executor.cores 3\nspark.master k8s://host\n",
    );
    let kubernetes = "spark-submit --master k8s://https://user:MADEUP@host --executor-memory 10g";
    for (command, expected) in [
        (&*format!("{kubernetes} --deploy-mode cluster job.py"), &*format_container("Executor", "14.0 GiB")),
        (
            &format!("{kubernetes} --deploy-mode cluster job.jar input.py"),
            &format_container("Executor", "11.0 GiB"),
        ),
        (&format!("{kubernetes} job.py"), &format_container("Executor", "11.0 GiB")),
        ("pyspark -c spark.executor.pyspark.memory=1g", &format_container("Executor", "2.4 GiB")),
        (
            "spark-submit --master yarn-cluster --driver-memory 10g job.jar",
            &format_container("Driver", "11.0 GiB"),
        ),
        ("spark-submit --executor-memory 4g job.jar", "YARN is assumed"),
        (
            "spark-submit --master local[3] --driver-memory 5g --executor-memory 9g job.py",
            "spark.executor.memory 5g",
        ),
        ("spark-submit --master local[3,2] job.py", "spark.executor.cores 3"),
        (
            "spark-submit --conf spark.executor.cores=2 --properties-file job.conf job.jar",
            "spark.executor.cores 2",
        ),
        ("spark-submit --properties-file job.conf job.jar", "spark.master k8s"),
        ("spark-submit --properties-file /MADEUP/job.conf job.jar", "not on this machine"),
        ("spark-submit job.jar --executor-memory 8g", "spark.executor.memory 1g"),
        ("spark-submit job.jar --conf=spark.password=MADEUP", "--conf follows the application's file"),
        (
            "spark-submit --vendor-key MADEUP -pMADEUP --executor-memory 3g job.jar",
            "spark.executor.memory 3g",
        ),
        ("spark-submit --dry-run job.jar --executor-memory 3g", "spark.executor.memory 1g"),
        ("spark-submit --vendor-key=MADEUP job.jar", "--vendor-key is skipped"),
        (
            "spark-submit $OPTIONS --conf $SETTING --name {{ ds }} --executor-memory 3g job.jar",
            "spark.executor.memory 3g",
        ),
        ("spark-submit --conf fs.azure.key=MADEUP job.jar", "fs.azure.key is not a Spark key"),
        (
            "spark-submit --conf 'spark.executor.memory=3g --conf spark.pin=MADEUP' job.py",
            "spark.executor.memory 3g",
        ),
        (
            "gcloud dataproc jobs submit pyspark job.py --properties=spark.pin=MADEUP,spark.executor.memory=3g",
            "spark.executor.memory 3g",
        ),
        (
            "gcloud dataproc clusters create c --properties '^#^spark:spark.jars=a,b#spark:spark.executor.cores=5'",
            "spark.executor.cores 5",
        ),
    ] {
        assert_contains(&run_explain(&sandbox, 0, &[command]), &[expected]);
    }
    let arguments = [
        "--executor-cores",
        "7",
        "--properties-file",
        "job.conf",
        "spark-submit",
        "-c",
        "spark.executor.memory=3g",
        "--executor-cores",
        "2",
    ];
    assert_contains(
        &run_explain(&sandbox, 0, &arguments),
        &["spark.executor.cores 7", "spark.executor.memory 3g", "spark.master k8s"],
    );
}

#[test]
fn command_is_never_executed() {
    let sandbox = Sandbox::new();
    let command = "spark-submit --name $(touch a) --queue `touch b` --executor-memory 3g job.jar; touch c";
    assert_contains(&run_explain(&sandbox, 0, &[command]), &["spark.executor.memory 3g"]);
    assert_eq!(fs::read_dir(sandbox.resolve_path("")).unwrap().count(), 0);
}

#[test]
fn rejects_invalid_command_without_quoting_secrets() {
    for (options, expected) in [
        ("--conf 'spark.executor.extraJavaOptions=-Dpin=MADEUP -Xmx4g'", "must not contain -Xmx"),
        ("--conf spark.executor.extraJavaOption=-Dpin=MADEUP", "did you mean"),
        ("--conf 'spark.executor.memory=4g spark.pin=MADEUP'", "must be a size"),
        ("--conf spark.pin=1 --conf MADEUP", "the setting after spark.pin is not KEY=VALUE"),
        ("--conf 'spark.pin=MADEUP", "not closed"),
        ("--executor-memory 1.5g", "1536m"),
        ("--conf spark.pin=MADEUP --executor-memory", "--executor-memory has no value"),
    ] {
        assert_contains(&run_explain(&Sandbox::new(), 2, &[&format!("spark-submit {options}")]), &[expected]);
    }
}
