//! The deserialized fields of Spark's events, with their JSON keys. All other fields are skipped.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::lenient_json::{List, Number, Object, PropertyMap, Text};

/// Declares structs whose fields are all optional, each with its name in the log.
macro_rules! wire {
    ($($name:ident $(<$life:lifetime>)? { $($field:ident: $type:ty = $key:literal,)* })*) => {$(
        wire!(@one $name [$($life)?] $($field: $type = $key,)*);
    )*};
    (@one $name:ident [] $($field:ident: $type:ty = $key:literal,)*) => {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        pub struct $name { $(#[serde(rename = $key)] pub $field: $type,)* }
    };
    (@one $name:ident [$life:lifetime] $($field:ident: $type:ty = $key:literal,)*) => {
        #[derive(Default, Deserialize)]
        #[serde(default, bound(deserialize = "'de: 'a"))]
        pub struct $name<$life> { $(#[serde(rename = $key)] pub $field: $type,)* }
    };
}

wire! {
    Header<'a> {
        event: Text<'a> = "Event",
        spark_version: Text<'a> = "Spark Version",
        rollover: Number = "Rollover Number",
        context: Text<'a> = "SparkContext Id",
    }
    Application<'a> {
        name: Text<'a> = "App Name",
        id: Text<'a> = "App ID",
        user: Text<'a> = "User",
        time: Number = "Timestamp",
        exit_code: Number = "ExitCode",
    }
    Environment<'a> {
        spark: PropertyMap<'a> = "Spark Properties",
        system: PropertyMap<'a> = "System Properties",
        hadoop: PropertyMap<'a> = "Hadoop Properties",
        jvm: PropertyMap<'a> = "JVM Information",
    }
    Executor<'a> {
        id: Text<'a> = "Executor ID",
        time: Number = "Timestamp",
        info: Object<ExecutorInfo<'a>> = "Executor Info",
        removed_reason: Text<'a> = "Removed Reason",
    }
    ExecutorInfo<'a> {
        host: Text<'a> = "Host",
        cores: Number = "Total Cores",
        profile_id: Number = "Resource Profile Id",
    }
    ResourceProfile<'a> {
        id: Number = "Resource Profile Id",
        executor: Object<ResourceRequests<'a>> = "Executor Resource Requests",
        task: Object<ResourceRequests<'a>> = "Task Resource Requests",
    }
    ResourceRequests<'a> {
        cores: Object<ExecutorRequest> = "cores",
        memory: Object<ExecutorRequest> = "memory",
        overhead: Object<ExecutorRequest> = "memoryOverhead",
        off_heap: Object<ExecutorRequest> = "offHeap",
        python: Object<ExecutorRequest> = "pyspark.memory",
        cpus: Object<TaskRequest<'a>> = "cpus",
    }
    ExecutorRequest {
        amount: Number = "Amount",
    }
    TaskRequest<'a> {
        amount: Text<'a> = "Amount",
    }
    BlockManager<'a> {
        id: Object<BlockManagerId<'a>> = "Block Manager ID",
        memory: Number = "Maximum Memory",
        on_heap: Number = "Maximum Onheap Memory",
        off_heap: Number = "Maximum Offheap Memory",
    }
    BlockManagerId<'a> {
        executor: Text<'a> = "Executor ID",
        host: Text<'a> = "Host",
    }
    BlockUpdated<'a> {
        info: Object<Block<'a>> = "Block Updated Info",
    }
    Block<'a> {
        manager: Object<BlockManagerId<'a>> = "Block Manager ID",
        id: Text<'a> = "Block ID",
        level: Object<StorageLevel> = "Storage Level",
        memory_bytes: Number = "Memory Size",
        disk_bytes: Number = "Disk Size",
    }
    StorageLevel {
        memory: Number = "Use Memory",
        disk: Number = "Use Disk",
        off_heap: Number = "Use Off Heap",
        deserialized: Number = "Deserialized",
    }
    JobStart<'a> {
        id: Number = "Job ID",
        time: Number = "Submission Time",
        stages: List<Number> = "Stage IDs",
        properties: PropertyMap<'a> = "Properties",
    }
    JobEnd<'a> {
        id: Number = "Job ID",
        time: Number = "Completion Time",
        result: Object<JobResult<'a>> = "Job Result",
    }
    JobResult<'a> {
        result: Text<'a> = "Result",
        exception: Object<Exception<'a>> = "Exception",
    }
    Exception<'a> {
        message: Text<'a> = "Message",
    }
    Stage<'a> {
        info: Object<StageInfo<'a>> = "Stage Info",
        properties: PropertyMap<'a> = "Properties",
    }
    StageInfo<'a> {
        id: Number = "Stage ID",
        attempt: Number = "Stage Attempt ID",
        name: Text<'a> = "Stage Name",
        tasks: Number = "Number of Tasks",
        rdds: List<Object<Rdd<'a>>> = "RDD Info",
        start: Number = "Submission Time",
        end: Number = "Completion Time",
        failure: Text<'a> = "Failure Reason",
        profile_id: Number = "Resource Profile Id",
    }
    RddScope<'a> {
        name: Text<'a> = "name",
    }
    Rdd<'a> {
        id: Number = "RDD ID",
        parents: List<Number> = "Parent IDs",
        partitions: Number = "Number of Partitions",
        level: Object<StorageLevel> = "Storage Level",
        cached_partitions: Number = "Number of Cached Partitions",
        memory_bytes: Number = "Memory Size",
        disk_bytes: Number = "Disk Size",
        name: Text<'a> = "Name",
        scope: Text<'a> = "Scope",
    }
    StageExecutorMetrics {
        stage: Number = "Stage ID",
        stage_attempt: Number = "Stage Attempt ID",
        metrics: Object<ExecutorMetrics> = "Executor Metrics",
    }
    ExecutorMetrics {
        heap: Number = "JVMHeapMemory",
        pool: Number = "OnHeapUnifiedMemory",
        python: Number = "ProcessTreePythonRSSMemory",
    }
    TaskEnd<'a> {
        stage: Number = "Stage ID",
        stage_attempt: Number = "Stage Attempt ID",
        reason: Object<TaskEndReason<'a>> = "Task End Reason",
        info: Object<TaskInfo<'a>> = "Task Info",
        metrics: Object<TaskMetrics> = "Task Metrics",
        executor_metrics: Object<ExecutorMetrics> = "Task Executor Metrics",
    }
    TaskEndReason<'a> {
        reason: Text<'a> = "Reason",
        class: Text<'a> = "Class Name",
        description: Text<'a> = "Description",
        trace: Text<'a> = "Full Stack Trace",
        loss: Text<'a> = "Loss Reason",
    }
    TaskInfo<'a> {
        index: Number = "Index",
        partition: Number = "Partition ID",
        attempt: Number = "Attempt",
        start: Number = "Launch Time",
        end: Number = "Finish Time",
        executor: Text<'a> = "Executor ID",
        failed: Number = "Failed",
        killed: Number = "Killed",
        accumulables: List<Object<Accumulable<'a>>> = "Accumulables",
    }
    Accumulable<'a> {
        id: Number = "ID",
        name: Text<'a> = "Name",
        update: Number = "Update",
    }
    TaskMetrics {
        run_ms: Number = "Executor Run Time",
        cpu_ns: Number = "Executor CPU Time",
        gc_ms: Number = "JVM GC Time",
        result_bytes: Number = "Result Size",
        memory_spilled: Number = "Memory Bytes Spilled",
        disk_spilled: Number = "Disk Bytes Spilled",
        peak: Number = "Peak Execution Memory",
        peak_on_heap: Number = "Peak On Heap Execution Memory",
        peak_off_heap: Number = "Peak Off Heap Execution Memory",
        input: Object<Input> = "Input Metrics",
        output: Object<Output> = "Output Metrics",
        shuffle_read: Object<ShuffleRead> = "Shuffle Read Metrics",
        shuffle_write: Object<ShuffleWrite> = "Shuffle Write Metrics",
    }
    Input {
        bytes: Number = "Bytes Read",
        records: Number = "Records Read",
    }
    Output {
        bytes: Number = "Bytes Written",
        records: Number = "Records Written",
    }
    ShuffleRead {
        local_bytes: Number = "Local Bytes Read",
        remote_bytes: Number = "Remote Bytes Read",
        records: Number = "Total Records Read",
        wait_ms: Number = "Fetch Wait Time",
    }
    ShuffleWrite {
        bytes: Number = "Shuffle Bytes Written",
        records: Number = "Shuffle Records Written",
        time_ns: Number = "Shuffle Write Time",
    }
    Sql<'a> {
        id: Number = "executionId",
        description: Text<'a> = "description",
        plan: Option<&'a RawValue> = "sparkPlanInfo",
        time: Number = "time",
        settings: PropertyMap<'a> = "modifiedConfigs",
        updates: List<List<Number>> = "accumUpdates",
        error: Text<'a> = "errorMessage",
    }
    PlanMetric<'a> {
        name: Text<'a> = "name",
        accumulator: Number = "accumulatorId",
    }
    ScanMetadata<'a> {
        schema: Text<'a> = "ReadSchema",
        location: Text<'a> = "Location",
    }
}
