use super::{RADIX_SORTER, TestApplication, create_512m_settings, expect_oom, fill_sorter};
use crate::conf::Settings;
use crate::conf::SparkVersion::{V3_5, V4_3};
use crate::consumers::spill::SpillFiles;
use crate::consumers::task::spill_nothing;
use crate::consumers::{
    BypassMergeSortShuffleWriter, ExecutionResult, ObjectBufferHeap, ObjectFunction, RowStats,
    SpillFileStats, Task, UntrackedHeapReservation,
};
use crate::metrics::{Consumer, HeapConsumer, HeapVerdict, Outcome, SpillCause};
use crate::plan::stage::AggregateMode;
use crate::row::{DataType, ObjectBufferKind, ObjectBufferSize};
use crate::units::MIB;

const HOT_GROUP: ObjectBufferSize = ObjectBufferSize { item_count: 801_037, variable_bytes: 801_037 * 64 };

fn create_list_heap(task: &mut Task, mode: AggregateMode, item_type: DataType) -> ObjectBufferHeap {
    ObjectBufferHeap::new(task, vec![ObjectFunction::new(ObjectBufferKind::List(item_type), mode)])
}

/// Reproduces the peak heap usage of a recorded reduce task on a 1g heap.
fn emit_hot_group(
    memory_fraction: f64,
    sorter_bytes: u64,
    max_record_sizes: &[u64],
) -> ExecutionResult<HeapVerdict> {
    let mut application = TestApplication::new(Settings { memory_fraction, ..Settings::default() });
    application.try_run(async |task| {
        let consumer_id = task.register_consumer(Consumer::ListSorter);
        task.allocate_page(consumer_id, sorter_bytes, sorter_bytes, &mut spill_nothing).await??;
        let mut files = SpillFiles::new(task, Consumer::ListSorter);
        for &max_record_bytes in max_record_sizes {
            files.record_spill(
                task,
                SpillFileStats::default(),
                max_record_bytes,
                SpillCause::PageRefused,
                0,
                0,
            );
        }
        files.open_readers(task).await?;
        let mut buffer_heap = create_list_heap(task, AggregateMode::Final, DataType::String);
        let bytes = buffer_heap.estimate_output_peak(
            buffer_heap.estimate_retained_bytes(&[HOT_GROUP]),
            &[HOT_GROUP],
            u64::MAX,
        );
        buffer_heap.reserve_heap(task, bytes, Some("0".to_owned())).await
    })?;
    Ok(application.with_executor(|executor| executor.heap.worst_case().clone()))
}

#[test]
fn hot_group_exceeds_heap_limit_only_with_large_pool() {
    assert_eq!(ObjectBufferKind::List(DataType::String).compute_serialized_bytes(HOT_GROUP), 57_774_824);
    let max_record_sizes = [&[7_221_877; 8][..], &[100; 2]].concat();
    // The peak is pages, region-aligned readers, the group, its snapshot, and the old and new row buffers.
    let group_bytes = 103_623_052 + 104_135_296 * 3 / 2;
    let heap = emit_hot_group(0.2, 92_274_544, &max_record_sizes).unwrap();
    assert_eq!((heap.is_past_limit(), heap.peak_bytes), (false, 92_274_544 + 100 * MIB + group_bytes));

    let heap = emit_hot_group(0.95, 671_088_384, &[7_240_368; 2]).unwrap();
    assert_eq!((heap.is_past_limit(), heap.peak_bytes), (true, 671_088_384 + 22 * MIB + group_bytes));
    assert_eq!((heap.heap_consumer(), heap.key.as_deref()), (Some(HeapConsumer::CollectList), Some("0")));
}

#[test]
fn list_string_is_16_bytes_larger_in_spark_4() {
    let list = ObjectBufferSize { item_count: 10_000_000, variable_bytes: 240_000_000 };
    assert_eq!(ObjectBufferKind::List(DataType::String).compute_serialized_bytes(list), 321_250_024);
    for (version, element_bytes) in [(V3_5, 720_000_000), (V4_3, 880_000_000)] {
        TestApplication::new(Settings::new(version)).run(async |task| {
            let buffer_heap = create_list_heap(task, AggregateMode::Partial, DataType::String);
            assert_eq!(buffer_heap.estimate_retained_bytes(&[list]), element_bytes + 64 * MIB);
            // The snapshot, a buffer of four times the slot bytes, and the copy of that buffer.
            let output_peak = buffer_heap.estimate_output_peak(element_bytes, &[list], u64::MAX);
            assert_eq!(output_peak.bytes, element_bytes + 40_000_000 + 4 * 81_250_024 + 321_250_024);
            Ok(())
        });
    }
}

#[test]
fn collect_falls_back_at_128_keys_and_rejects_rows_above_2_gib() {
    TestApplication::new(Settings::default()).run(async |task| {
        let buffer_heap = create_list_heap(task, AggregateMode::Final, DataType::Long);
        assert_eq!([127, 128].map(|group_count| buffer_heap.should_fall_back(group_count)), [false, true]);
        let check_size =
            |item_count| buffer_heap.check_row_size(&[ObjectBufferSize { item_count, variable_bytes: 0 }]);
        assert_eq!(expect_oom(check_size(265_000_000)).outcome, Outcome::RowTooLarge);
        check_size(264_000_000)
    });
}

#[test]
fn bypass_writer_uses_only_untracked_heap() {
    let metrics = TestApplication::new(Settings::default()).run(async |task| {
        BypassMergeSortShuffleWriter::new(task).write(task, RowStats::default(), 200).await
    });
    assert_eq!((metrics.untracked_heap_bytes, metrics.true_peak_bytes), (20_000_000, 0));
}

#[test]
fn partial_grant_for_failed_array_uses_no_heap() {
    let mut application = TestApplication::new(create_512m_settings(V4_3));
    let metrics = application.run(async |task| {
        UntrackedHeapReservation::new(task, HeapConsumer::RowBuffer).resize(task, 250 * MIB, None).await?;
        fill_sorter(task, RADIX_SORTER, 1_048_577).await.map(drop)
    });
    // The sorter's largest allocation is the doubled array, after its spill.
    let peak_bytes = application.with_executor(|executor| executor.heap.worst_case().peak_bytes);
    assert_eq!((metrics.spill_count, peak_bytes), (1, 250 * MIB + 64 * MIB));
}
