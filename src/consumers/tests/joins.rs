use super::{PAGE_BYTES, ROW_BYTES, TestApplication, create_512m_settings, expect_oom, get_pool_usage};
use crate::conf::Settings;
use crate::conf::SparkVersion::{V3_5, V4_3};
use crate::consumers::{
    Broadcast, BufferOwner, ExecutionResult, ExternalAppendOnlyUnsafeRowArray, JoinOutputQueue,
    RelationStats, RowStats, ShuffledRelation,
};
use crate::memory::tests::create_pool_settings;
use crate::metrics::{HeapConsumer, Outcome};
use crate::plan::stage::QueuedOutput;
use crate::units::{GIB, MIB};

fn create_rows(row_count: u64) -> RowStats {
    RowStats { count: row_count, bytes: row_count * ROW_BYTES }
}

fn create_unique_key_stats(row_count: u64, key_range: u64) -> RelationStats {
    RelationStats {
        rows: create_rows(row_count),
        distinct_key_count: row_count,
        key_bytes: 16 * row_count,
        key_range,
    }
}

fn build_broadcast(
    application: &mut TestApplication,
    partition_bytes: &[u64],
    row_count: u64,
) -> ExecutionResult<Broadcast> {
    Broadcast::build(
        &application.context,
        &mut application.cluster,
        0,
        partition_bytes,
        true,
        &create_unique_key_stats(row_count, row_count - 1),
    )
}

#[test]
fn shuffled_relation_allocates_index_and_data_without_reported_peak() {
    for case @ (version, has_long_key, stats, bytes) in [
        (V3_5, true, create_unique_key_stats(32, 1_000_000), MIB + 64 * 16),
        (V4_3, true, create_unique_key_stats(32, 1_000_000), PAGE_BYTES + 64 * 16),
        (V4_3, true, create_unique_key_stats(33, 1_000_000), PAGE_BYTES + 128 * 16),
        (V4_3, true, create_unique_key_stats(32, 1023), PAGE_BYTES + 1024 * 8),
        (V4_3, true, create_unique_key_stats(200_000, 199_999), 2 * PAGE_BYTES + 200_000 * 8),
        (V4_3, false, create_unique_key_stats(63, 0), PAGE_BYTES + 128 * 16),
        (V4_3, false, create_unique_key_stats(64, 0), PAGE_BYTES + 256 * 16),
        (V4_3, false, create_unique_key_stats(100_000, 0), 2 * PAGE_BYTES + 262_144 * 16),
    ] {
        let metrics = TestApplication::new(create_512m_settings(version)).run(async |task| {
            ShuffledRelation::new(task, has_long_key).finish(task, &stats).await?;
            assert_eq!(get_pool_usage(task).await.0, bytes, "{case:?}");
            Ok(())
        });
        assert_eq!(metrics.peak_execution_memory, 0);
    }
}

#[test]
fn dense_index_allocation_failure_is_fatal_only_in_spark_4() {
    for (version, outcome) in [(V3_5, None), (V4_3, Some(Outcome::OomExecution))] {
        let result = TestApplication::new(Settings { version, ..create_pool_settings(MIB + 2000) }).try_run(
            async |task| {
                ShuffledRelation::new(task, true).finish(task, &create_unique_key_stats(2, 1000)).await
            },
        );
        assert_eq!(result.is_err().then(|| expect_oom(result).outcome), outcome);
    }
}

#[test]
fn broadcast_is_stored_once_and_counted_in_each_task_peak() {
    for (version, data_bytes) in [(V3_5, MIB), (V4_3, 33_554_416)] {
        let mut application = TestApplication::new(Settings::new(version));
        let table = build_broadcast(&mut application, &[300], 10).unwrap();
        for _task in 0..2 {
            let metrics = application.run(async |task| {
                table.load_in_task(task).await?;
                assert_eq!(get_pool_usage(task).await, (0, data_bytes + 80 + 300 + 10 * 8));
                Ok(())
            });
            assert_eq!(metrics.peak_execution_memory, data_bytes + 80);
        }
    }
}

#[test]
fn broadcast_outcome_depends_on_exceeded_limit() {
    let with_driver_memory =
        |driver_bytes| Settings { driver_memory: Some(driver_bytes), ..Settings::default() };
    for (settings, collected_bytes, row_count, outcome) in [
        (Settings::default(), 400 * MIB, 10, Outcome::OomHeap),
        (with_driver_memory(GIB), 400 * MIB, 10, Outcome::OomDriver),
        (with_driver_memory(64 * GIB), GIB + 1, 10, Outcome::OomDriver),
        (Settings::default(), MIB, 20_000_000, Outcome::OomBroadcast),
        (with_driver_memory(64 * GIB), MIB, 250_000_000, Outcome::OomBroadcast),
        (
            Settings { max_broadcast_table_size: u64::MAX, ..with_driver_memory(512 * GIB) },
            MIB,
            512_000_000,
            Outcome::OomBroadcast,
        ),
    ] {
        assert_eq!(
            expect_oom(build_broadcast(&mut TestApplication::new(settings), &[collected_bytes], row_count))
                .outcome,
            outcome
        );
    }
    assert!(build_broadcast(&mut TestApplication::new(with_driver_memory(64 * GIB)), &[GIB], 10).is_ok());
}

#[test]
fn hot_key_exhausts_heap_in_join_but_uses_sorter_in_window() {
    TestApplication::new(create_512m_settings(V4_3)).run(async |task| {
        let window = ExternalAppendOnlyUnsafeRowArray::new(task, BufferOwner::Window { iterator_count: 2 });
        assert_eq!([4096, 4097].map(|row_count| window.exceeds_heap_threshold(row_count)), [false, true]);
        let mut join = ExternalAppendOnlyUnsafeRowArray::new(task, BufferOwner::Join);
        assert!(!join.exceeds_heap_threshold(5_000_000));
        join.reserve_heap(task, create_rows(3_500_000), None).await?;
        // Each queued output row also has a list node.
        let mut queue = JoinOutputQueue::new(task, HeapConsumer::RowBuffer, QueuedOutput::All);
        let oom = expect_oom(queue.add_batch(task, create_rows(3_500_000), false, || None).await);
        assert_eq!(
            (oom.outcome, oom.failure.needed_bytes),
            (Outcome::OomHeap, 3_500_000 * (2 * ROW_BYTES + 60 + 80))
        );
        Ok(())
    });
}
