//! A lookup table that the driver sends to every task, as a broadcast variable or in a closure.

use super::driver::DriverMemory;
use super::{Broadcast, CostKind, ExecutionResult, RowStats, RunContext, Task, UntrackedHeapReservation};
use crate::memory::Footprint;
use crate::metrics::HeapConsumer;
use crate::scenario::DistributionMode;
use crate::scheduler::Cluster;

const ENTRY_BYTES: u64 = 8;
/// Distinct from the ids of broadcast exchanges and of the task binary.
const BROADCAST_ID: u32 = u32::MAX - 1;
/// Java serialization writes 1 KiB at a time, into a buffer that doubles.
const INITIAL_BUFFER_BYTES: u64 = 1024;

/// An array of longs that has been distributed to the executors.
#[derive(Clone, Copy, Debug)]
pub struct LookupTable {
    bytes: u64,
    distribution: DistributionMode,
}

impl LookupTable {
    /// Builds and serializes a table of `entry_count` random longs, which do not compress.
    pub fn distribute(
        context: &RunContext,
        cluster: &mut Cluster,
        entry_count: u32,
        distribution: DistributionMode,
    ) -> ExecutionResult<Self> {
        let bytes = u64::from(entry_count) * ENTRY_BYTES;
        DriverMemory::with_heap(context, cluster, |driver| match distribution {
            DistributionMode::Broadcast => {
                driver.reserve_heap(HeapConsumer::LookupTable, Footprint::with_array(2 * bytes, bytes))?;
                // In local mode the driver's copy is the one that the tasks read.
                driver.reserve_heap(HeapConsumer::LookupTable, 0)
            }
            DistributionMode::Closure => {
                let buffer_bytes = bytes.max(INITIAL_BUFFER_BYTES).next_power_of_two();
                let consumer = HeapConsumer::SerializingClosure;
                driver
                    .reserve_heap(consumer, Footprint::with_array(2 * bytes + buffer_bytes, buffer_bytes))?;
                driver.reserve_heap(HeapConsumer::LookupTable, bytes)
            }
        })?;
        Ok(Self { bytes, distribution })
    }

    /// Loads the table for `task`. A closure is part of the broadcast task binary, which holds serialized
    /// bytes, so each task deserializes a private copy.
    pub async fn load_in_task(&self, task: &mut Task) -> ExecutionResult<()> {
        let consumer = if self.distribution == DistributionMode::Closure {
            HeapConsumer::SerializedClosure
        } else {
            HeapConsumer::LookupTable
        };
        Broadcast::from_value(BROADCAST_ID, consumer, self.bytes).store(task).await?;
        if self.distribution == DistributionMode::Closure {
            let copy_size = Footprint::with_array(self.bytes, self.bytes);
            UntrackedHeapReservation::new(task, HeapConsumer::DeserializedClosure)
                .resize(task, copy_size, None)
                .await?;
            task.advance_clock(CostKind::ShuffleRead, RowStats { count: 0, bytes: self.bytes })?;
        }
        Ok(())
    }
}
