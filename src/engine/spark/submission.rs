//! Converts a scenario to `spark-submit` arguments and a JSON file. No scenario text is executed as code.

use std::collections::BTreeMap;
use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use serde::Serialize;

use super::conf_filter::{FilteredConf, JAVA_OPTIONS};
use super::csv_check::{CsvCheck, build_csv_checks};
use super::options::{EMPTY_CONF_FILE, SparkOptions};
use crate::interrupt::Interrupt;
use crate::plan::query::Job;
use crate::scenario::Scenario;
use crate::units::{GIB, MIB};
use crate::{Error, Result};

const MAIN_CLASS: &str = "org.apache.spark.spillbench.Main";
const LOOPBACK: &str = "127.0.0.1";
/// The keys that also apply while checksums are computed: resources, and those that change a query's result.
const CHECKSUM_KEY_PREFIXES: [&str; 8] = [
    "spark.executor.",
    "spark.driver.memory",
    "spark.testing.reservedMemory",
    "spark.sql.ansi.",
    "spark.sql.caseSensitive",
    "spark.sql.decimalOperations.",
    "spark.sql.legacy.",
    "spark.sql.session.",
];

/// The contents of `application.json`, the job's input.
#[derive(Serialize)]
struct JobSpec<'a> {
    jobs: &'a [Job],
    csv_checks: Vec<CsvCheck>,
    /// False for a second JVM that only computes checksums.
    measure: bool,
    /// How many executors to wait for.
    executors: u32,
    /// If set, the job starts a standalone cluster with this working directory.
    own_cluster_directory: Option<PathBuf>,
    copy_event_log_to: Option<PathBuf>,
    answer_steps: Vec<usize>,
    /// The keys that are unset while checksums are computed.
    tuning_keys: &'a [String],
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ClusterMode {
    /// One JVM.
    Local,
    /// Separate executor JVMs on this machine.
    LocalStandalone,
    /// The cluster that `--master` selects.
    Cluster,
}

/// The configuration and input files of one `spark-submit` invocation.
#[derive(Clone)]
pub struct Submission<'a> {
    options: &'a SparkOptions,
    directory: &'a Path,
    cluster_mode: ClusterMode,
    is_on_loopback: bool,
    is_measured: bool,
    executor_count: u32,
    executor_memory: u64,
    conf: BTreeMap<String, String>,
    tuning_keys: Vec<String>,
    pub note: Option<String>,
}

impl<'a> Submission<'a> {
    /// Derives the Spark configuration. `directory` is the location of the job's files; nothing is written yet.
    pub fn new(scenario: &Scenario, options: &'a SparkOptions, directory: &'a Path) -> Self {
        let settings = &scenario.settings;
        let master = options.master.as_deref();
        let cluster_mode = match master {
            Some(master) if master == "local" || master.starts_with("local[") => ClusterMode::Local,
            Some(_) => ClusterMode::Cluster,
            None if settings.driver_memory.is_some() => ClusterMode::LocalStandalone,
            None => ClusterMode::Local,
        };
        let is_local = cluster_mode == ClusterMode::Local;
        let is_on_loopback = master.is_none_or(is_localhost_master);

        let FilteredConf { mut conf, java_options, rejected_keys } = FilteredConf::from_scenario(scenario);
        let is_tuning_key =
            |key: &&String| !CHECKSUM_KEY_PREFIXES.iter().any(|prefix| key.starts_with(prefix));
        let tuning_keys = conf.keys().filter(is_tuning_key).cloned().collect();
        let note = (!rejected_keys.is_empty()).then(|| {
            format!(
                "Not given to Spark, which a scenario may only tune: {}. Pass them after `--`.",
                rejected_keys.join(", ")
            )
        });

        // The native engine converts between dates and timestamps in UTC.
        conf.entry("spark.sql.session.timeZone".to_owned()).or_insert_with(|| "UTC".to_owned());
        let mut set_conf = |key: &str, value: &dyn ToString| conf.insert(key.to_owned(), value.to_string());
        let cores = settings.executor_cores;
        let executor_count = if is_local { 1 } else { settings.executor_instances };
        let driver_memory = settings.driver_memory.filter(|_| !is_local).unwrap_or(settings.executor_memory);
        set_conf("spark.master", &master.map_or(format!("local[{cores}]"), str::to_owned));
        set_conf("spark.submit.deployMode", &"client");
        set_conf("spark.app.name", &"spillbench");
        set_conf("spark.driver.memory", &format_mebibytes(driver_memory));
        set_conf(
            if is_local { "spark.driver.extraJavaOptions" } else { JAVA_OPTIONS },
            &java_options.join(" "),
        );
        if !is_local {
            set_conf("spark.executor.memory", &format_mebibytes(settings.executor_memory));
            set_conf("spark.executor.cores", &cores);
            set_conf("spark.executor.instances", &executor_count);
            set_conf("spark.cores.max", &(u64::from(cores) * u64::from(executor_count)));
            set_conf("spark.dynamicAllocation.enabled", &false);
        }
        if is_on_loopback {
            set_conf("spark.driver.host", &LOOPBACK);
            set_conf("spark.driver.bindAddress", &LOOPBACK);
            set_conf("spark.local.dir", &directory.join("local").display());
        }
        set_conf("spark.ui.enabled", &false);
        set_conf("spark.log.level", &"WARN");
        set_conf("spark.log.structuredLogging.enabled", &false);
        set_conf("spark.sql.catalogImplementation", &"in-memory");
        set_conf("spark.sql.warehouse.dir", &directory.join("warehouse").display());
        // Isolation creates a class loader and a directory per session, which the job does not use.
        set_conf("spark.sql.artifact.isolation.enabled", &false);
        set_conf("spark.sql.sources.bucketing.autoBucketedScan.enabled", &false);
        if scenario.tables.values().any(|table| table.files.is_some()) {
            // The files are already listed, and a parallel listing job would be attributed to the step.
            set_conf("spark.sql.sources.parallelPartitionDiscovery.threshold", &i32::MAX);
            set_conf("spark.sql.legacy.parquet.nanosAsLong", &true);
        }
        set_conf("spark.eventLog.enabled", &true);
        set_conf("spark.eventLog.compress", &false);
        set_conf("spark.eventLog.rolling.enabled", &false);
        let event_log_uri = match &options.event_log_dir {
            Some(uri) if uri.contains(":/") => uri.clone(),
            Some(path) => format_file_uri(Path::new(path)),
            None => format_file_uri(&directory.join("events")),
        };
        set_conf("spark.eventLog.dir", &event_log_uri);
        // A full queue drops events silently, and with them tasks.
        set_conf("spark.scheduler.listenerbus.eventqueue.capacity", &1_000_000);

        let executor_memory = settings.executor_memory;
        Self {
            options,
            directory,
            cluster_mode,
            is_on_loopback,
            is_measured: true,
            executor_count,
            executor_memory,
            conf,
            tuning_keys,
            note,
        }
    }

    /// Returns a checksum-only submission with 4 GiB more heap, for checksums that ran out of memory.
    pub fn with_extra_heap(&self) -> Self {
        let mut submission = Self { is_measured: false, ..self.clone() };
        let key = if self.is_local() { "spark.driver.memory" } else { "spark.executor.memory" };
        submission
            .conf
            .insert(key.to_owned(), format_mebibytes(self.executor_memory.saturating_add(4 * GIB)));
        submission
    }

    /// Whether the driver and the executor are one JVM.
    pub fn is_local(&self) -> bool {
        self.cluster_mode == ClusterMode::Local
    }

    /// The local directory that contains the event log, or a copy of it, after the run.
    pub fn get_event_log_directory(&self) -> PathBuf {
        self.directory.join("events")
    }

    fn get_spec_path(&self) -> PathBuf {
        self.directory.join("application.json")
    }

    /// Writes the job's input files, and creates the event log directories.
    pub fn write_inputs(
        &self,
        jobs: &[Job],
        checksum_steps: Vec<usize>,
        interrupt: &Interrupt,
    ) -> Result<()> {
        reject_remote_file_tables(jobs, self.options)?;
        let spec = JobSpec {
            jobs,
            csv_checks: if self.is_measured { build_csv_checks(jobs, interrupt)? } else { Vec::new() },
            measure: self.is_measured,
            executors: self.executor_count,
            own_cluster_directory: (self.cluster_mode == ClusterMode::LocalStandalone)
                .then(|| self.directory.join("worker")),
            copy_event_log_to: self.options.event_log_dir.as_ref().map(|_| self.get_event_log_directory()),
            answer_steps: checksum_steps,
            tuning_keys: &self.tuning_keys,
        };
        let local_log_directories =
            self.options.event_log_dir.iter().filter(|location| !location.contains(":/"));
        for directory in local_log_directories.map(PathBuf::from).chain([self.get_event_log_directory()]) {
            fs::create_dir_all(&directory).map_err(Error::io("make", &directory))?;
        }
        let json = serde_json::to_string_pretty(&spec).expect("a query has only string keys");
        [(self.get_spec_path(), json.as_str()), (self.directory.join(EMPTY_CONF_FILE), "")]
            .iter()
            .try_for_each(|(path, text)| fs::write(path, text).map_err(Error::io("write", path)))
    }

    /// The `spark-submit` arguments that run `jar`. User arguments follow the generated options.
    pub fn build_arguments(&self, jar: &Path) -> Vec<String> {
        let mut arguments = vec!["--class".to_owned(), MAIN_CLASS.to_owned()];
        if self.cluster_mode != ClusterMode::Cluster {
            // The machine's spark-defaults.conf would change what is measured.
            arguments.extend([
                "--properties-file".to_owned(),
                self.directory.join(EMPTY_CONF_FILE).display().to_string(),
            ]);
        }
        arguments.extend(
            self.conf.iter().flat_map(|(key, value)| ["--conf".to_owned(), format!("{key}={value}")]),
        );
        arguments.extend(self.options.submit_arguments.iter().cloned());
        arguments.extend([jar, &self.get_spec_path()].map(|path| path.display().to_string()));
        arguments
    }

    /// The environment variables that bind Spark to loopback. Empty for a remote master.
    pub fn build_environment(&self) -> Vec<(&'static str, &'static str)> {
        let variables = [("SPARK_LOCAL_IP", LOOPBACK), ("SPARK_LOCAL_HOSTNAME", "localhost")];
        variables.into_iter().filter(|_| self.is_on_loopback).collect()
    }
}

/// Whether the master URL is local mode, or a standalone cluster on the loopback interface.
fn is_localhost_master(master: &str) -> bool {
    let is_loopback = |address: &str| {
        address.starts_with("localhost:")
            || address.parse().is_ok_and(|socket: SocketAddr| socket.ip().is_loopback())
    };
    match master.strip_prefix("spark://") {
        Some(addresses) => addresses.split(',').all(is_loopback),
        None => master == "local" || master.starts_with("local[") || master.starts_with("local-cluster["),
    }
}

/// Executors on other hosts would open a table's local paths in their own file systems.
fn reject_remote_file_tables(jobs: &[Job], options: &SparkOptions) -> Result<()> {
    // `--master URL`, `--master=URL` and `--conf spark.master=URL` all override `options.master`.
    let tokens: Vec<_> = options.submit_arguments.iter().flat_map(|argument| argument.split('=')).collect();
    let overrides = tokens.array_windows().filter(|[name, _]| matches!(*name, "--master" | "spark.master"));
    let mut masters = overrides.map(|[_, url]| *url).chain(options.master.as_deref());
    let file_table =
        jobs.iter().flat_map(|job| job.query.list_tables()).find(|(_, table)| table.files.is_some());
    match (file_table, masters.find(|master| !is_localhost_master(master))) {
        (Some((name, _)), Some(master)) => Err(Error::Input(format!(
            "table `{name}` has a local `path`, which the executors of master {master:?} cannot read\n\
             help: remove --master to run Spark on this machine, or use a generated table"
        ))),
        _ => Ok(()),
    }
}

/// Adds the `file` scheme, without which `path` would resolve on a cluster's default file system.
fn format_file_uri(path: &Path) -> String {
    const ESCAPED_CHARS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    format!("file://{}", percent_encode(path.as_os_str().as_encoded_bytes(), ESCAPED_CHARS))
}

fn format_mebibytes(bytes: u64) -> String {
    format!("{}m", bytes / MIB)
}
