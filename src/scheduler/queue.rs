//! The pending tasks of a stage, dequeued by locality and then in partition order.

use std::collections::{BTreeMap, VecDeque};

/// The partitions of the tasks that have not started.
pub struct TaskQueue {
    /// By the executor that holds their cached blocks, or `None` for tasks without a preference.
    partitions: BTreeMap<Option<u32>, VecDeque<u32>>,
    pending_count: u32,
}

impl TaskQueue {
    /// Each of `tasks` is a partition and its preferred executor.
    pub fn new(tasks: impl IntoIterator<Item = (u32, Option<u32>)>) -> Self {
        let mut queue = Self { partitions: BTreeMap::new(), pending_count: 0 };
        for (partition, preferred_executor) in tasks {
            queue.partitions.entry(preferred_executor).or_default().push_back(partition);
            queue.pending_count += 1;
        }
        queue
    }

    /// The number of tasks in the queue.
    pub fn pending_count(&self) -> u32 {
        self.pending_count
    }

    /// Lets any executor run the tasks that prefer one that is not `is_available`.
    pub fn drop_preferences(&mut self, is_available: impl Fn(u32) -> bool) {
        let is_stranded = |key: &Option<u32>, _: &mut _| key.is_some_and(|executor| !is_available(executor));
        let partitions =
            Vec::from_iter(self.partitions.extract_if(.., is_stranded).flat_map(|entry| entry.1));
        self.partitions.entry(None).or_default().extend(partitions);
    }

    /// Makes the failed task of `partition` the next one to run on `executor`.
    pub fn requeue(&mut self, partition: u32, executor: u32) {
        self.partitions.entry(Some(executor)).or_default().push_front(partition);
        self.pending_count += 1;
    }

    /// The next partition for `executor`. A task with a cached block runs only on that block's executor:
    /// `spark.locality.wait` is assumed never to expire.
    pub fn dequeue(&mut self, executor: u32) -> Option<u32> {
        let partition =
            [Some(executor), None].iter().find_map(|key| self.partitions.get_mut(key)?.pop_front())?;
        self.pending_count -= 1;
        Some(partition)
    }
}
