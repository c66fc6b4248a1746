use proptest::prelude::*;

use super::{
    PAGE_BYTES, POOL_BYTES, RADIX_SORTER, ROW_BYTES, TestApplication, create_512m_settings, expect_oom,
    fill_sorter, get_pool_usage, get_spill_and_peak, list_spills, mock_sorter_writer,
};
use crate::conf::Settings;
use crate::conf::SparkVersion::{V3_5, V4_3};
use crate::consumers::{ShuffleWriterKind, SorterKind, UnsafeExternalSorter};
use crate::memory::tests::{create_pool_settings, create_proptest_config};
use crate::metrics::SpillCause::{ArrayRefused, Evicted, PageRefused, Remainder, Threshold};
use crate::metrics::{Outcome, TaskResult};
use crate::row::DataType;
use crate::units::MIB;

fn run_sort(settings: Settings, kind: SorterKind, row_count: u64) -> TaskResult {
    TestApplication::new(settings).run(async |task| {
        let mut sorter = fill_sorter(task, kind, row_count).await?;
        if kind == SorterKind::Shuffle {
            sorter.finish_shuffle(task, &mut mock_sorter_writer(kind)).await?;
        } else {
            sorter.finish(task).await?;
            sorter.close(task).await?;
        }
        assert_eq!(get_pool_usage(task).await.0, 0);
        Ok(())
    })
}

#[test]
fn radix_sort_spills_when_pointer_array_cannot_grow() {
    for version in [V3_5, V4_3] {
        let metrics = run_sort(create_512m_settings(version), RADIX_SORTER, 5_000_000);
        assert_eq!(list_spills(&metrics), [(ArrayRefused, 1_048_576); 4]);
        assert_eq!(get_spill_and_peak(&metrics), (134_217_216, 67_108_736));
        assert_eq!(metrics.disk_bytes_spilled, 4 * 37_748_740);
    }
}

#[test]
fn comparison_sort_has_one_third_more_array_capacity() {
    let comparison_settings = Settings { sql_radix_sort: false, ..create_512m_settings(V4_3) };
    for (settings, is_radix_sortable) in [(create_512m_settings(V4_3), false), (comparison_settings, true)] {
        let metrics = run_sort(settings, SorterKind::Rows { is_radix_sortable }, 5_000_000);
        assert_eq!(list_spills(&metrics), [(ArrayRefused, 1_398_101); 3]);
        assert_eq!(get_spill_and_peak(&metrics), (125_828_640, 75_497_312));
    }
}

#[test]
fn radix_sort_requires_single_fixed_width_key() {
    let key_types = [&[DataType::Long][..], &[DataType::String], &[DataType::Long, DataType::Long]];
    assert_eq!(key_types.map(|key| SorterKind::is_radix_key(key.iter())), [true, false, false]);
}

#[test]
fn spark_3_shuffle_spill_counts_pages_and_resets_array() {
    let metrics = run_sort(create_512m_settings(V3_5), SorterKind::Shuffle, 5_000_000);
    assert_eq!(
        list_spills(&metrics),
        [(ArrayRefused, 2_097_152), (ArrayRefused, 2_097_152), (Remainder, 805_696)]
    );
    assert_eq!(
        (get_spill_and_peak(&metrics), metrics.disk_bytes_spilled),
        ((142_605_792, 104_857_328), 140_000_000)
    );
}

#[test]
fn spark_4_shuffle_spill_counts_array_and_retains_grown_array() {
    let metrics = run_sort(create_512m_settings(V4_3), SorterKind::Shuffle, 5_000_000);
    assert_eq!(
        list_spills(&metrics),
        [(ArrayRefused, 2_097_152), (PageRefused, 1_966_065), (Remainder, 936_783)]
    );
    assert_eq!(
        (get_spill_and_peak(&metrics), metrics.disk_bytes_spilled),
        ((234_880_512, 130_023_184), 140_000_000)
    );
}

#[test]
fn selects_serialized_writer_above_200_partitions() {
    let writers =
        [200, 201].map(|partition_count| ShuffleWriterKind::select(&Settings::default(), partition_count));
    assert_eq!(writers, [ShuffleWriterKind::Bypass, ShuffleWriterKind::Serialized]);
}

#[test]
fn only_sort_and_shuffle_report_peak_memory() {
    for (kind, row_count, peak_bytes, true_peak_bytes) in [
        (RADIX_SORTER, 0, 65_536, 65_536),
        (RADIX_SORTER, 2048, PAGE_BYTES + 65_536, PAGE_BYTES + 65_536),
        (RADIX_SORTER, 2049, PAGE_BYTES + 131_072, PAGE_BYTES + 131_072 + 65_536),
        (SorterKind::Shuffle, 1, PAGE_BYTES + 32_768, PAGE_BYTES + 32_768),
        (SorterKind::RoundRobin, 2730, 0, PAGE_BYTES + 65_536),
        (SorterKind::KeyValue { is_radix_sortable: true }, 1, 0, PAGE_BYTES + 65_536),
        (
            SorterKind::Unsorted { spill_threshold_records: u64::MAX, iterator_count: 1 },
            1,
            0,
            PAGE_BYTES + 16_384,
        ),
    ] {
        let metrics = run_sort(create_512m_settings(V4_3), kind, row_count);
        assert_eq!(
            (get_spill_and_peak(&metrics), metrics.true_peak_bytes),
            ((0, peak_bytes), true_peak_bytes),
            "{kind:?}"
        );
        assert_eq!(metrics.disk_bytes_spilled, 0);
    }
}

#[test]
fn forced_spill_skips_key_value_sorter_and_size_threshold_requires_spark_4() {
    let with_record_threshold = || Settings { force_spill_records: 1000, ..create_512m_settings(V4_3) };
    let with_size_threshold =
        |version| Settings { force_spill_bytes: 2 * PAGE_BYTES, ..create_512m_settings(version) };
    assert_eq!(list_spills(&run_sort(with_record_threshold(), RADIX_SORTER, 3000)), [(Threshold, 1000); 2]);
    assert_eq!(
        list_spills(&run_sort(
            with_record_threshold(),
            SorterKind::KeyValue { is_radix_sortable: true },
            3000
        )),
        []
    );
    // The record that doubles the array to 4 MiB is the last one of the run.
    assert_eq!(
        list_spills(&run_sort(with_size_threshold(V4_3), RADIX_SORTER, 140_000)),
        [(Threshold, 65_537); 2]
    );
    assert_eq!(list_spills(&run_sort(with_size_threshold(V3_5), RADIX_SORTER, 140_000)), []);
}

#[test]
fn oversized_page_causes_spills_until_readers_exhaust_heap() {
    let settings = Settings { page_size: Some(2 * POOL_BYTES), ..create_512m_settings(V4_3) };
    let metrics = run_sort(settings.clone(), RADIX_SORTER, 10_000);
    assert_eq!(
        (list_spills(&metrics), metrics.untracked_heap_bytes),
        (vec![(ArrayRefused, 2048); 4], 24 * MIB)
    );

    let result = TestApplication::new(settings)
        .try_run(async |task| fill_sorter(task, RADIX_SORTER, 500_000).await?.finish(task).await);
    let oom = expect_oom(result);
    assert_eq!((oom.outcome, oom.failure.consumer.as_str()), (Outcome::OomHeap, "spill file readers"));
    assert_eq!(oom.failure.needed_bytes, POOL_BYTES + 244 * 6 * MIB);
}

#[test]
fn record_larger_than_pool_fails_task() {
    let oom = expect_oom(TestApplication::new(create_512m_settings(V4_3)).try_run(async |task| {
        fill_sorter(task, RADIX_SORTER, 10)
            .await?
            .ensure_capacity(task, POOL_BYTES, &mut mock_sorter_writer(RADIX_SORTER))
            .await
    }));
    assert_eq!((oom.outcome, oom.failure.needed_bytes), (Outcome::OomExecution, POOL_BYTES + 4));
}

#[test]
fn finished_sorter_spills_before_requester() {
    for (has_read_record, retained_bytes) in [(false, 0), (true, PAGE_BYTES)] {
        let metrics = TestApplication::new(create_512m_settings(V4_3)).run(async |task| {
            let mut first_sorter = fill_sorter(task, RADIX_SORTER, 1_048_576).await?;
            first_sorter.finish(task).await?;
            if has_read_record {
                first_sorter.apply_pending_spill(task, &mut mock_sorter_writer(RADIX_SORTER)).await?;
            }
            fill_sorter(task, RADIX_SORTER, 1_048_576).await?.finish(task).await?;
            assert_eq!(get_pool_usage(task).await.0, 67_108_736 + retained_bytes);
            first_sorter.apply_pending_spill(task, &mut mock_sorter_writer(RADIX_SORTER)).await?;
            assert_eq!(get_pool_usage(task).await.0, 67_108_736);
            Ok(())
        });
        assert_eq!(
            (list_spills(&metrics), metrics.disk_bytes_spilled),
            (vec![(Evicted, 1_048_576)], 37_748_740)
        );
        assert_eq!(get_spill_and_peak(&metrics), (67_108_736 - retained_bytes, 2 * 67_108_736));
    }
}

#[test]
fn unfinished_sorter_does_not_spill_for_other_consumers() {
    let metrics = TestApplication::new(create_512m_settings(V4_3)).run(async |task| {
        fill_sorter(task, RADIX_SORTER, 1_048_576).await?;
        fill_sorter(task, RADIX_SORTER, 1_048_576).await.map(drop)
    });
    assert_eq!(list_spills(&metrics), [(ArrayRefused, 524_288)]);
}

proptest! {
    #![proptest_config(create_proptest_config(32))]

    #[test]
    fn per_row_and_bulk_inserts_spill_identically(
        pool_bytes in 300_000..3_000_000u64,
        page_bytes in 10_000..200_000u64,
        row_count in 0..60_000u64,
        kind in prop_oneof![Just(RADIX_SORTER), Just(SorterKind::RoundRobin), Just(SorterKind::Shuffle)],
    ) {
        let settings = Settings { page_size: Some(page_bytes), ..create_pool_settings(pool_bytes) };
        let bulk_metrics = TestApplication::new(settings.clone())
            .run(async |task| fill_sorter(task, kind, row_count).await.map(drop));
        let per_row_metrics = TestApplication::new(settings).run(async |task| {
            let mut sorter = UnsafeExternalSorter::open(task, kind).await?;
            for _ in 0..row_count {
                if !sorter.capacity.try_insert(ROW_BYTES) {
                    sorter.ensure_capacity(task, ROW_BYTES, &mut mock_sorter_writer(kind)).await?;
                    assert!(sorter.capacity.try_insert(ROW_BYTES));
                }
            }
            let spilled_count: u64 = task.metrics.spills.iter().map(|spill| spill.records).sum();
            assert_eq!(spilled_count + sorter.capacity.buffered_rows().count, row_count);
            Ok(())
        });
        prop_assert!(bulk_metrics.true_peak_bytes <= pool_bytes);
        prop_assert_eq!(bulk_metrics, per_row_metrics);
    }
}
