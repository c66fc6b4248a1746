//! Parses one log line into an event. The parser is stateless, since lines are parsed in parallel.

use std::collections::BTreeSet;

use serde::de::IgnoredAny;

use super::cache::BlockUpdate;
use super::cache_access::{RddGraph, convert_rdd_graph};
use super::lenient_json::{List, Number, PropertyMap};
use super::privacy::{self, Identities};
use super::*;
use crate::redact::NamePolicy;

/// The relevant fields of a `SparkListenerEvent`, not yet redacted.
pub enum ListenerEvent {
    Version(String),
    ApplicationStart {
        id: String,
        name: String,
        user: String,
        time_ms: u64,
    },
    ApplicationEnd {
        time_ms: u64,
        exit_code: u64,
    },
    Environment {
        settings: LoggedSettings,
        accelerators: BTreeSet<&'static str>,
        identities: Identities,
        java_version: Option<u32>,
    },
    ExecutorAdded {
        id: String,
        host: String,
        time_ms: u64,
        cores: u32,
        profile_id: u32,
    },
    ResourceProfile {
        id: u32,
        settings: LoggedSettings,
    },
    ExecutorRemoved {
        id: String,
        time_ms: u64,
        fault: Option<Fault>,
    },
    BlockManagerAdded {
        executor: String,
        host: String,
        pool_bytes: u64,
        off_heap_bytes: u64,
    },
    Block(BlockUpdate),
    Unpersist {
        rdd_id: u32,
    },
    JobStart {
        id: u64,
        time_ms: u64,
        stages: Vec<u32>,
        properties: JobProperties,
    },
    JobEnd {
        id: u64,
        time_ms: u64,
        fault: Option<Fault>,
    },
    Stage {
        stage: StageAttempt,
        rdd_graph: RddGraph,
        properties: JobProperties,
    },
    StagePeaks {
        stage: StageKey,
        peaks: ExecutorPeaks,
    },
    TaskEnd {
        stage: StageKey,
        executor: String,
        task: LoggedTask,
        /// The task's increments of operators' timing metrics, in microseconds.
        times_us: Vec<MetricUpdate>,
        peaks: ExecutorPeaks,
    },
    SqlStart {
        id: u64,
        description: String,
        time_ms: u64,
        settings: LoggedSettings,
        plan: Plan,
    },
    SqlPlan {
        id: u64,
        plan: Plan,
    },
    SqlDriverMetrics {
        id: u64,
        updates: Vec<MetricUpdate>,
    },
    SqlEnd {
        id: u64,
        time_ms: u64,
        fault: Option<Fault>,
    },
}

/// The local properties of a job or a stage: its SQL execution, job group, description and settings.
#[derive(Default)]
pub struct JobProperties {
    pub sql_execution: Option<u64>,
    pub job_group: Option<String>,
    pub description: Option<String>,
    pub settings: LoggedSettings,
}

/// The line is not a JSON object with an `Event` field.
pub struct MalformedLine;

impl From<serde_json::Error> for MalformedLine {
    fn from(_: serde_json::Error) -> Self {
        Self
    }
}

/// Returns `Ok(None)` for an ignored event type.
pub fn parse_event(line: &str, name_policy: NamePolicy) -> Result<Option<ListenerEvent>, MalformedLine> {
    // Spark writes the type first, so most lines are skipped without being parsed.
    let after_prefix = line.strip_prefix(r#"{"Event":""#).filter(|_| line.ends_with('}'));
    match after_prefix.and_then(|rest| rest.split_once('"')) {
        Some((name, _)) => parse_event_type(name, line, name_policy),
        None => match serde_json::from_str::<wire::Header>(line)?.event {
            name if name.is_empty() => Err(MalformedLine),
            name => parse_event_type(&name, line, name_policy),
        },
    }
}

/// Whether `line`, a final line without a newline, is complete JSON.
pub fn is_complete_json(line: &[u8]) -> bool {
    serde_json::from_slice::<IgnoredAny>(line).is_ok()
}

fn parse_event_type(
    name: &str,
    line: &str,
    name_policy: NamePolicy,
) -> Result<Option<ListenerEvent>, MalformedLine> {
    use serde_json::from_str;
    let name = name.rsplit_once("SparkListener").map_or(name, |(_, short_name)| short_name);
    Ok(Some(match name {
        "TaskEnd" => convert_task_end(accumulables::parse_task_end(line, &mut String::new())?),
        "LogStart" | "DBCEventLoggingListenerMetadata" => {
            ListenerEvent::Version(privacy::sanitize_version(&from_str::<wire::Header>(line)?.spark_version))
        }
        "ApplicationStart" => {
            let wire::Application { id, name, user, time, .. } = from_str(line)?;
            ListenerEvent::ApplicationStart {
                id: id.to_string(),
                name: name.to_string(),
                user: user.to_string(),
                time_ms: time.get(),
            }
        }
        "ApplicationEnd" => {
            let wire::Application { time, exit_code, .. } = from_str(line)?;
            ListenerEvent::ApplicationEnd { time_ms: time.get(), exit_code: exit_code.get() }
        }
        "EnvironmentUpdate" => {
            let wire::Environment { spark, system, hadoop, jvm } = from_str(line)?;
            ListenerEvent::Environment {
                java_version: jvm.get("Java Version").and_then(crate::conf::parse_java_version),
                settings: settings::filter_allowed(&spark),
                accelerators: settings::detect_accelerators(&spark),
                identities: Identities::from_properties(
                    spark.iter().chain(system.iter()).chain(hadoop.iter()),
                ),
            }
        }
        "ExecutorAdded" => {
            let wire::Executor { id, time, info, .. } = from_str(line)?;
            ListenerEvent::ExecutorAdded {
                id: id.to_string(),
                host: info.0.host.to_string(),
                time_ms: time.get(),
                cores: info.0.cores.to_u32(),
                profile_id: info.0.profile_id.to_u32(),
            }
        }
        "ResourceProfileAdded" => convert_profile(from_str(line)?),
        "ExecutorRemoved" => {
            let wire::Executor { id, time, removed_reason, .. } = from_str(line)?;
            ListenerEvent::ExecutorRemoved {
                id: id.to_string(),
                time_ms: time.get(),
                fault: Fault::from_memory_error(&removed_reason),
            }
        }
        "BlockManagerAdded" => {
            let wire::BlockManager { id, memory, on_heap, off_heap } = from_str(line)?;
            ListenerEvent::BlockManagerAdded {
                executor: id.0.executor.to_string(),
                host: id.0.host.to_string(),
                pool_bytes: on_heap.or(memory).get(),
                off_heap_bytes: off_heap.get(),
            }
        }
        "BlockUpdated" => {
            return Ok(
                BlockUpdate::new(&from_str::<wire::BlockUpdated>(line)?.info.0).map(ListenerEvent::Block)
            );
        }
        "UnpersistRDD" => ListenerEvent::Unpersist { rdd_id: from_str::<wire::Rdd>(line)?.id.to_u32() },
        "JobStart" => {
            let wire::JobStart { id, time, stages, properties } = from_str(line)?;
            ListenerEvent::JobStart {
                id: id.get(),
                time_ms: time.get(),
                stages: convert_ids(&stages),
                properties: convert_properties(&properties),
            }
        }
        "JobEnd" => {
            let wire::JobEnd { id, time, result } = from_str(line)?;
            let has_failed = &*result.0.result == "JobFailed";
            let fault = has_failed.then(|| Fault::from_message(&result.0.exception.0.message));
            ListenerEvent::JobEnd { id: id.get(), time_ms: time.get(), fault }
        }
        "StageSubmitted" | "StageCompleted" => {
            let wire::Stage { info, properties } = from_str(line)?;
            ListenerEvent::Stage {
                stage: convert_stage(&info.0, name == "StageCompleted"),
                rdd_graph: convert_rdd_graph(&info.0, name_policy),
                properties: convert_properties(&properties),
            }
        }
        "StageExecutorMetrics" => {
            let wire::StageExecutorMetrics { stage, stage_attempt, metrics } = from_str(line)?;
            ListenerEvent::StagePeaks {
                stage: (stage.to_u32(), stage_attempt.to_u32()),
                peaks: convert_peaks(&metrics.0),
            }
        }
        "SQLExecutionStart" => {
            let sql: wire::Sql = from_str(line)?;
            ListenerEvent::SqlStart {
                id: sql.id.get(),
                description: sql.description.to_string(),
                time_ms: sql.time.get(),
                settings: settings::filter_allowed(&sql.settings),
                plan: Plan::parse(sql.plan, name_policy),
            }
        }
        "SQLAdaptiveExecutionUpdate" => {
            let sql: wire::Sql = from_str(line)?;
            ListenerEvent::SqlPlan { id: sql.id.get(), plan: Plan::parse(sql.plan, name_policy) }
        }
        "DriverAccumUpdates" => {
            let sql: wire::Sql = from_str(line)?;
            let updates =
                sql.updates.0.iter().filter_map(|pair| convert_update(*pair.0.first()?, *pair.0.get(1)?));
            ListenerEvent::SqlDriverMetrics { id: sql.id.get(), updates: updates.collect() }
        }
        "SQLExecutionEnd" => {
            let sql: wire::Sql = from_str(line)?;
            let fault = (!sql.error.is_empty()).then(|| Fault::from_query_error(&sql.error));
            ListenerEvent::SqlEnd { id: sql.id.get(), time_ms: sql.time.get(), fault }
        }
        _ => return Ok(None),
    }))
}

/// Converts each request to the Spark key that it overrides. Memory is in MiB.
fn convert_profile(profile: wire::ResourceProfile) -> ListenerEvent {
    let requests = &profile.executor.0;
    let format_mib = |request: &wire::ExecutorRequest| request.amount.0.map(|mib| format!("{mib}m"));
    let entries = [
        ("spark.executor.cores", requests.cores.0.amount.0.map(|count| count.to_string())),
        ("spark.executor.memory", format_mib(&requests.memory.0)),
        ("spark.executor.memoryOverhead", format_mib(&requests.overhead.0)),
        ("spark.executor.pyspark.memory", format_mib(&requests.python.0)),
        ("spark.memory.offHeap.size", format_mib(&requests.off_heap.0)),
        ("spark.task.cpus", profile.task.0.cpus.0.amount.parse::<f64>().ok().map(|cpus| cpus.to_string())),
    ];
    let settings = entries.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
    ListenerEvent::ResourceProfile { id: profile.id.to_u32(), settings }
}

fn convert_ids(list: &List<Number>) -> Vec<u32> {
    list.0.iter().map(|id| id.to_u32()).collect()
}

fn convert_update(accumulator: Number, value: Number) -> Option<MetricUpdate> {
    Some(MetricUpdate { accumulator: accumulator.0?, value: value.0? })
}

fn convert_time(accumulable: &wire::Accumulable) -> Option<MetricUpdate> {
    let unit_ns = plan::get_time_unit_ns(&accumulable.name)?;
    let update = convert_update(accumulable.id, accumulable.update)?;
    Some(MetricUpdate { value: update.value.saturating_mul(unit_ns) / 1000, ..update })
}

fn convert_properties(properties: &PropertyMap) -> JobProperties {
    JobProperties {
        sql_execution: properties.get("spark.sql.execution.id").and_then(|id| id.parse().ok()),
        job_group: properties.get("spark.jobGroup.id").map(str::to_owned),
        description: properties.get("spark.job.description").map(str::to_owned),
        settings: settings::filter_allowed(properties),
    }
}

fn convert_peaks(metrics: &wire::ExecutorMetrics) -> ExecutorPeaks {
    ExecutorPeaks {
        heap_bytes: metrics.heap.get(),
        pool_bytes: metrics.pool.get(),
        python_bytes: metrics.python.get(),
    }
}

fn convert_stage(info: &wire::StageInfo, is_completed: bool) -> StageAttempt {
    StageAttempt {
        id: info.id.to_u32(),
        attempt: info.attempt.to_u32(),
        name: info.name.to_string(),
        profile_id: info.profile_id.to_u32(),
        rdds: lineage::convert_rdds(&info.rdds.0),
        planned_tasks: info.tasks.to_u32(),
        start_ms: info.start.get(),
        end_ms: is_completed.then(|| info.end.get()),
        fault: (!info.failure.is_empty()).then(|| Fault::from_message(&info.failure)),
        ..StageAttempt::default()
    }
}

fn convert_task_end(event: wire::TaskEnd) -> ListenerEvent {
    let info = &event.info.0;
    let metrics = &event.metrics.0;
    let reason = &event.reason.0;
    let iter_accumulables = || info.accumulables.0.iter().map(|accumulable| &accumulable.0);
    // Before Spark 3 the peak is only among the accumulables.
    let peak_bytes = metrics.peak.0.or_else(|| {
        iter_accumulables().find(|accumulable| accumulable.name.ends_with("peakExecutionMemory"))?.update.0
    });
    let has_succeeded = match &*reason.reason {
        "" => !info.failed.is_set() && !info.killed.is_set(),
        reason => reason == "Success",
    };
    let to_io_metrics =
        |bytes: Number, records: Number| IoMetrics { bytes: bytes.get(), records: records.get() };
    let shuffle_read = &metrics.shuffle_read.0;
    let task = LoggedTask {
        partition: info.partition.or(info.index).to_u32(),
        attempt: info.attempt.to_u32(),
        executor: 0,
        is_estimated: false,
        fault: (!has_succeeded).then(|| Box::new(Fault::from_task_end(reason))),
        start_ms: info.start.get(),
        end_ms: info.end.get().max(info.start.get()),
        run_ms: metrics.run_ms.get(),
        shuffle_write_us: metrics.shuffle_write.0.time_ns.get() / 1000,
        cpu_ms: metrics.cpu_ns.get() / 1_000_000,
        gc_ms: metrics.gc_ms.get(),
        result_bytes: metrics.result_bytes.get(),
        fetch_wait_ms: shuffle_read.wait_ms.get(),
        memory_bytes_spilled: metrics.memory_spilled.get(),
        disk_bytes_spilled: metrics.disk_spilled.get(),
        peak_execution_memory: peak_bytes.unwrap_or(0),
        true_peak_bytes: metrics.peak_on_heap.get().saturating_add(metrics.peak_off_heap.get()),
        lacks_spill_metrics: metrics.memory_spilled.0.is_none() || metrics.disk_spilled.0.is_none(),
        lacks_peak_memory: peak_bytes.is_none(),
        input: to_io_metrics(metrics.input.0.bytes, metrics.input.0.records),
        output: to_io_metrics(metrics.output.0.bytes, metrics.output.0.records),
        shuffle_read: IoMetrics {
            bytes: shuffle_read.local_bytes.get().saturating_add(shuffle_read.remote_bytes.get()),
            records: shuffle_read.records.get(),
        },
        shuffle_write: to_io_metrics(metrics.shuffle_write.0.bytes, metrics.shuffle_write.0.records),
        metrics: iter_accumulables()
            .filter(|accumulable| SqlMetric::from_name(&accumulable.name).is_some())
            .filter_map(|accumulable| convert_update(accumulable.id, accumulable.update))
            .collect(),
    };
    ListenerEvent::TaskEnd {
        stage: (event.stage.to_u32(), event.stage_attempt.to_u32()),
        executor: info.executor.to_string(),
        task,
        times_us: iter_accumulables().filter_map(convert_time).collect(),
        peaks: convert_peaks(&event.executor_metrics.0),
    }
}
