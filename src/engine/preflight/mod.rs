//! Keeps a native run within the host's memory and disk: an estimate before it, and a watchdog during it.

mod estimate;
mod host;

use std::path::Path;

use super::{RunOptions, native};
use crate::datasource::ProfileMode;
use crate::io::SpillDirectory;
use crate::results::RunResult;
use crate::scenario::Scenario;
use crate::scenario::limits::MAX_NATIVE_TASK_HOURS;
use crate::units::{ByteSize, Count};
use crate::{Error, Result};
use estimate::HostResources;
use host::{HostMemory, MEMORY_HELP};

const HOUR_MS: u64 = 3_600_000;

/// Runs `scenario` on the native engine, unless it needs more memory or disk than the host has.
pub fn run_checked(scenario: &Scenario, options: &RunOptions) -> Result<RunResult> {
    let directory = SpillDirectory::resolve_parent(options.spill_dir.as_deref())?;
    let memory = HostMemory::read();
    let disk_bytes = directory.ancestors().find_map(|directory| fs4::available_space(directory).ok());
    let capacity = HostResources {
        memory_bytes: memory.capacity_bytes(),
        disk_bytes: disk_bytes.unwrap_or(u64::MAX),
        task_ms: MAX_NATIVE_TASK_HOURS * HOUR_MS,
    };

    let check_estimate = |profile_mode| {
        check_capacity(
            estimate::estimate_host_resources(scenario, profile_mode, options)?,
            capacity,
            &directory,
        )
    };
    // Each check is slower and more exact than the one before, so only the last can reject the run.
    check_capacity(estimate::compute_upper_bound(scenario)?, capacity, &directory)
        .or_else(|_| check_estimate(ProfileMode::Sample))
        .or_else(|_| check_estimate(ProfileMode::Full))?;
    host::run_with_watchdog(memory, HostMemory::read, &options.interrupt, |interrupt| {
        native::run(scenario, &RunOptions { interrupt, ..options.clone() })
    })
}

fn check_capacity(required: HostResources, capacity: HostResources, directory: &Path) -> Result<()> {
    if required.disk_bytes > capacity.disk_bytes {
        return Err(Error::Input(format!(
            "this run would need about {} of disk, but {} has {} free\n\
             help: set --spill-dir to a larger disk, lower `rows`, or use --engine model, which needs no rows",
            ByteSize(required.disk_bytes),
            directory.display(),
            ByteSize(capacity.disk_bytes)
        )));
    }
    if required.memory_bytes > capacity.memory_bytes {
        return Err(Error::Input(format!(
            "this run would need about {} of memory, but {} is available to this process{MEMORY_HELP}",
            ByteSize(required.memory_bytes),
            ByteSize(capacity.memory_bytes)
        )));
    }
    if required.task_ms > capacity.task_ms {
        return Err(Error::Input(format!(
            "this run's tasks would take about {} hours, over the native engine's limit of {MAX_NATIVE_TASK_HOURS}\n\
             help: lower `rows`, or use --engine model, which needs no rows",
            Count(required.task_ms.div_ceil(HOUR_MS))
        )));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::MIB;

    #[test]
    fn rejects_run_only_above_disk_or_memory_capacity() {
        // About 175 MiB of shuffle files and one task's 85 MiB of spills, from a pool of 127 MiB.
        let scenario = Scenario::parse(
            "steps = [{ op = 'sort', table = 'events' }]
            tables.events = { rows = 4_000_000, partitions = 2 }
            spark = { 'spark.executor.memory' = '512m', 'spark.sql.shuffle.partitions' = 2 }",
        )
        .unwrap();
        let required =
            estimate::estimate_host_resources(&scenario, ProfileMode::Full, &RunOptions::default()).unwrap();
        for (disk_mib, memory_mib, expected) in
            [(400, 200, None), (200, 200, Some("of disk")), (400, 100, Some("of memory"))]
        {
            let capacity = HostResources {
                disk_bytes: disk_mib * MIB,
                memory_bytes: memory_mib * MIB,
                task_ms: HOUR_MS,
            };
            let message =
                check_capacity(required, capacity, Path::new("spill")).err().map(|error| error.to_string());
            assert_eq!(message.is_some(), expected.is_some(), "{capacity:?}: {message:?}");
            assert!(message.unwrap_or_default().contains(expected.unwrap_or_default()), "{capacity:?}");
        }
    }
}
