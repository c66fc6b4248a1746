//! The Spark engine and `validate`, against a fake `spark-submit` script.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use spillbench::results::{Answer, Outcome, Recording, RunResult};

use crate::support::{SMALL_SORT, Sandbox, assert_contains};

const SPARK_HOME: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/fake-spark");
const RUN_COMMAND: &str = "run job.toml --engine spark --json";

struct FakeSpark(Sandbox);

impl FakeSpark {
    fn new(behaviour: &str) -> Self {
        let sandbox = Sandbox::with_job(SMALL_SORT);
        sandbox.write_file("behaviour", behaviour);
        Self(sandbox)
    }

    fn set_environment(&self, mut command: Command) -> Command {
        command.env("SPARK_HOME", SPARK_HOME).env("FAKE_SPARK", self.0.resolve_path(""));
        command.env("XDG_CACHE_HOME", self.0.resolve_path("cache"));
        command
    }

    fn build_command(&self, arguments: &str) -> Command {
        self.set_environment(self.0.build_command(arguments))
    }

    /// Returns standard output followed by standard error.
    #[track_caller]
    fn run_expecting_exit(&self, exit_code: i32, arguments: &str) -> String {
        let output = self.build_command(arguments).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.status.code(), Some(exit_code), "{text}");
        text
    }

    fn run_job(&self, arguments: &str) -> RunResult {
        serde_json::from_str(self.run_expecting_exit(0, arguments).lines().next().unwrap()).unwrap()
    }

    fn read_file(&self, name: &str) -> String {
        fs::read_to_string(self.0.resolve_path(name)).unwrap()
    }

    fn count_spill_entries(&self) -> usize {
        fs::read_dir(self.0.resolve_path("spill")).unwrap().count()
    }

    fn assert_processes_exited(&self) {
        for pid in self.read_file("pids").split_whitespace() {
            let state = Command::new("ps").args(["-o", "stat=", "-p", pid]).output().unwrap().stdout;
            assert!(matches!(state.trim_ascii().first(), None | Some(b'Z')), "process {pid} still runs");
        }
    }
}

#[test]
fn result_merges_job_report_with_event_log() {
    let spark = FakeSpark::new("ok");
    let result = spark.run_job(RUN_COMMAND);
    assert_eq!(
        (&*result.engine, result.pool_bytes, result.page_bytes),
        ("spark 4.3.0", 455_501_414, 16_777_200)
    );
    let [step] = &result.steps[..] else { panic!("{result:?}") };
    assert_eq!((&*step.op, step.wall_ms, step.storage.cached_blocks), ("sort", 70, 3));
    assert_eq!(step.answer, Some(Answer { rows: 20_000, digest: u64::MAX }));
    let tasks: Vec<_> = step.tasks().map(|task| (task.memory_bytes_spilled, task.spill_count)).collect();
    assert_eq!(tasks, [(4096, 2)], "the stage that saves tables belongs to no step");
    assert_eq!(spark.count_spill_entries(), 0);

    spark.run_job(RUN_COMMAND);
    assert_eq!(spark.read_file("calls"), "compile\nsubmit\nsubmit\n");
}

#[test]
fn event_log_flag_keeps_log_and_preserves_other_files() {
    let spark = FakeSpark::new("ok");
    for _ in 0..2 {
        spark.run_job(&format!("{RUN_COMMAND} --event-log job.log"));
    }
    assert_eq!(spark.read_file("job.log"), fs::read_to_string(format!("{SPARK_HOME}/events.jsonl")).unwrap());

    let output = spark.run_expecting_exit(2, &format!("{RUN_COMMAND} --event-log job.toml"));
    assert_contains(&output, &["job.toml exists"]);
    assert_eq!(spark.read_file("job.toml"), SMALL_SORT);
}

#[test]
fn query_outside_the_supported_subset_reaches_spark_as_text() {
    let spark = FakeSpark::new("ok");
    let query = "select regexp_extract(payload, '(A+)', 1) from events";
    let scenario = format!(
        "tables.events = {{ rows = 10, partitions = 1 }}\n[[steps]]\nop = 'sql'\nquery = \"{query}\""
    );
    spark.0.write_file("job.toml", scenario);
    assert_contains(&spark.run_expecting_exit(2, "run job.toml"), &["regexp_extract", "--engine spark"]);
    assert_eq!(spark.run_job(RUN_COMMAND).steps[0].op, "sql");
    spark.run_expecting_exit(0, "run job.toml --engine spark --dry-run");
    assert_contains(&spark.read_file("spark-job/application.json"), &[query]);
}

#[test]
fn only_master_flag_selects_remote_master() {
    let spark = FakeSpark::new("ok");
    let result = spark.run_job(&format!("{RUN_COMMAND} --conf spark.master=yarn --conf spark.jars=mine.jar"));
    let arguments = spark.read_file("arguments");
    assert_contains(
        &arguments,
        &["master=local[1]\n", "bindAddress=127.0.0.1\n", "spark.ui.enabled=false\n"],
    );
    assert!(!arguments.contains("yarn") && !arguments.contains("mine.jar"), "{arguments}");
    assert_contains(&result.notes.concat(), &["Not given to Spark", "spark.jars"]);

    spark
        .run_job(&format!("{RUN_COMMAND} --master yarn --num-executors 3 --executor-cores 2 -- --queue etl"));
    let arguments = spark.read_file("arguments");
    assert_contains(&arguments, &["master=yarn\n", "instances=3\n", "cores.max=6\n", "--queue\netl\n"]);
    assert!(!arguments.contains("127.0.0.1"), "{arguments}");
}

#[test]
fn rejects_file_table_for_remote_master() {
    let spark = FakeSpark::new("ok");
    spark
        .0
        .write_file("job.toml", "tables.events.path = 'a.csv'\nsteps = [{ op = 'sort', table = 'events' }]");
    spark.0.write_file("a.csv", "key\n1\n");
    for arguments in [
        "--master yarn",
        "--master spark://127.cluster.invalid:7077",
        "--master spark://127.0.0.1:7077,cluster.invalid:7077",
        "--master yarn --dry-run job",
        "-- --master yarn",
        "-- --master=k8s://cluster.invalid",
        "-- --conf spark.master=yarn",
    ] {
        let error = spark.run_expecting_exit(2, &format!("run job.toml --engine spark {arguments}"));
        assert_contains(&error, &["table `events` has a local `path`"]);
    }
    assert_eq!(spark.read_file("calls"), "compile\n");
    for master in ["local[2]", "spark://127.0.0.1:7077", "spark://localhost:7077"] {
        spark.run_job(&format!("{RUN_COMMAND} --master {master}"));
    }
}

#[test]
fn sweep_computes_each_checksum_once() {
    let spark = FakeSpark::new("ok");
    spark.run_expecting_exit(
        0,
        "sweep job.toml --engine spark --out out --axis spark.memory.fraction=0.3,0.4",
    );
    assert_contains(&spark.read_file("arguments"), &["spark.memory.fraction=0.4\n"]);
    assert_contains(&spark.read_file("application.json"), &[r#""answer_steps": []"#]);
    assert_eq!(spark.read_file("out/sweep.json").matches(&u64::MAX.to_string()).count(), 2);
}

#[test]
fn heap_oom_is_reported_unless_in_checksum_phase() {
    let spark = FakeSpark::new("heap");
    let result = spark.run_job(RUN_COMMAND);
    assert_eq!((result.outcome, result.pool_bytes, result.steps.len()), (Outcome::OomHeap, 455_501_414, 1));
    assert_contains(&spark.run_expecting_exit(0, "run job.toml --engine spark"), &["OutOfMemoryError"]);

    let spark = FakeSpark::new("heap-in-answers");
    let result = spark.run_job(RUN_COMMAND);
    assert_eq!((result.outcome, result.steps[0].answer.unwrap().rows), (Outcome::Ok, 20_000));
    assert_contains(&spark.read_file("arguments"), &["spark.driver.memory=5120m\n"]);
}

#[test]
fn terminates_jvm_that_hangs_after_heap_oom() {
    let result = FakeSpark::new("heap-then-thrash").run_job(&format!("{RUN_COMMAND} --timeout 40"));
    assert_eq!(result.outcome, Outcome::OomHeap);
}

#[test]
fn non_oom_failure_reports_spark_error_and_retains_log() {
    let spark = FakeSpark::new("error");
    let error = spark.run_expecting_exit(1, RUN_COMMAND);
    assert_contains(&error, &["java.io.IOException: Too many open files"]);
    let log_path = error.split_once("Spark's log: ").unwrap().1.trim();
    assert_contains(&fs::read_to_string(log_path).unwrap(), &["the whole stack trace", "a wrapper's banner"]);
    assert_eq!(spark.count_spill_entries(), 1);
}

#[test]
fn missing_spark_error_includes_install_command() {
    let sandbox = Sandbox::with_job(SMALL_SORT);
    let output = sandbox
        .build_command(RUN_COMMAND)
        .env_remove("SPARK_HOME")
        .env("PATH", sandbox.resolve_path(""))
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_contains(&String::from_utf8_lossy(&output.stderr), &["pip install pyspark"]);
    assert_contains(&sandbox.run_expecting_rejection("run job.toml --master yarn"), &["--engine spark"]);
}

#[test]
fn timeout_terminates_all_spark_processes() {
    let spark = FakeSpark::new("hang");
    assert_contains(
        &spark.run_expecting_exit(1, &format!("{RUN_COMMAND} --timeout 3")),
        &["--timeout", "Spark's log"],
    );
    spark.assert_processes_exited();
}

#[test]
fn sigint_terminates_all_spark_processes() {
    let spark = FakeSpark::new("hang");
    let mut child = spark.build_command(RUN_COMMAND).stderr(Stdio::null()).spawn().unwrap();
    while !spark.0.resolve_path("pids").exists() {
        assert!(child.try_wait().unwrap().is_none());
        std::thread::sleep(Duration::from_millis(10));
    }
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    assert_eq!(child.wait().unwrap().signal(), Some(Signal::INT.as_raw()));
    spark.assert_processes_exited();
    assert_eq!(spark.count_spill_entries(), 0);
}

#[test]
fn dry_run_script_quotes_arguments() {
    let spark = FakeSpark::new("ok");
    let text = "it's $(touch made) `a`;\"b\"";
    let mut dry_run = spark.0.build_command("run job.toml --engine spark --dry-run job -- --name");
    assert!(dry_run.arg(text).env("SPARK_HOME", "nowhere").output().unwrap().status.success());

    let mut script = spark.set_environment(Command::new(spark.0.resolve_path("job/submit.sh")));
    assert!(script.current_dir(spark.0.resolve_path("")).output().unwrap().status.success());
    assert_eq!(spark.read_file("calls"), "compile\nsubmit\n");
    assert_contains(&spark.read_file("arguments"), &[&format!("--name\n{text}\n")]);
}

#[test]
fn dry_run_overwrites_only_dry_run_output() {
    let spark = FakeSpark::new("ok");
    for _ in 0..2 {
        spark.0.run_expecting_success("run job.toml --engine spark --dry-run job");
    }
    spark.0.write_file("mine/submit.sh", "my script");
    assert_contains(
        &spark.0.run_expecting_rejection("run job.toml --engine spark --dry-run mine"),
        &["submit.sh exists"],
    );
    assert_eq!(spark.read_file("mine/submit.sh"), "my script");
}

#[test]
fn record_names_baseline_by_variant_and_preserves_other_files() {
    let spark = FakeSpark::new("ok");
    spark.0.write_file("job.toml", format!("{SMALL_SORT}[variants.small.tables.events]\nrows = 10\n"));
    spark.run_expecting_exit(0, &format!("{RUN_COMMAND} --record --variant small --repeat 2"));
    assert_eq!(Recording::load(&spark.0.resolve_path("job.small.json")).unwrap().runs().len(), 2);

    spark.0.write_file("job.json", "my notes");
    assert_contains(&spark.run_expecting_exit(2, &format!("{RUN_COMMAND} --record")), &["job.json exists"]);
    assert_contains(
        &spark.run_expecting_exit(2, &format!("{RUN_COMMAND} --record --set tables.events.rows=5")),
        &["--record=FILE"],
    );
    assert_eq!(spark.read_file("job.json"), "my notes");
}

#[test]
fn validate_uses_baseline_only_without_overrides() {
    let spark = FakeSpark::new("heap");
    let fixture_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/golden");
    for extension in ["toml", "json"] {
        spark.0.write_file(
            &format!("case.{extension}"),
            fs::read(fixture_directory.join(format!("sort-forced-spill.{extension}"))).unwrap(),
        );
    }
    let validate_command = "validate case.toml --engine model";
    let text = spark.run_expecting_exit(0, validate_command);
    assert_contains(
        &text,
        &["recorded in case.json", "shuffle records read", "2,000,000", "1 of 1 cases match"],
    );
    assert_contains(
        &spark.read_file("validation/predicted-against-measured.svg"),
        &["peak execution memory"],
    );
    assert!(!spark.0.resolve_path("calls").exists());

    let text = spark.run_expecting_exit(1, &format!("{validate_command} --set spark.memory.fraction=0.5"));
    assert_contains(&text, &["(live)", "MISMATCH: outcome ok, Spark oom_heap", "0 of 1 cases match"]);
}
