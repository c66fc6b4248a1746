use super::{create_block, create_executor, create_pool_settings};
use crate::conf::{Settings, StorageLevel};
use crate::memory::{
    BlockId, Footprint, Grant, HeapOwner, JvmHeap, MemoryLayout, MemoryMode, UntrackedAllocation,
};
use crate::metrics::HeapConsumer;
use crate::units::{GIB, MIB};

fn create_allocation(task_id: u64, bytes: u64) -> UntrackedAllocation {
    UntrackedAllocation {
        owner: HeapOwner::Task(task_id, 0),
        consumer: HeapConsumer::CollectList,
        size: bytes.into(),
        key: Some(format!("key {task_id}")),
    }
}

fn create_heap() -> JvmHeap {
    JvmHeap::new(&MemoryLayout::new(&Settings::default()))
}

#[test]
fn large_array_lowers_heap_limit() {
    for (max_array_bytes, limit_bytes) in [(0, 968 * MIB), (80 * MIB, 916 * MIB)] {
        let is_within_limit = |bytes| {
            let mut heap = create_heap();
            heap.set_allocation(UntrackedAllocation {
                size: Footprint::with_array(bytes, max_array_bytes),
                ..create_allocation(1, 0)
            });
            heap.record_usage(0, 0);
            !heap.worst_case().is_past_limit()
        };
        assert_eq!([limit_bytes, limit_bytes + 1].map(is_within_limit), [true, false]);
    }
}

#[test]
fn uncertainty_margin_spans_both_sides_of_limit() {
    // With this array the limit is 916 MiB.
    for case @ (size_mib, fits_heap, is_at_risk) in
        [(620, true, false), (630, true, true), (1000, true, true), (1030, false, false)]
    {
        let mut heap = create_heap();
        heap.set_allocation(UntrackedAllocation {
            size: Footprint::with_array(size_mib * MIB, 80 * MIB),
            ..create_allocation(1, 0)
        });
        assert_eq!((heap.record_usage(0, 0), heap.worst_case().at_risk), (fits_heap, is_at_risk), "{case:?}");
    }
}

#[test]
fn reports_largest_allocation_at_peak() {
    let mut heap = create_heap();
    for allocation in [create_allocation(1, 900), create_allocation(1, 100), create_allocation(2, 300)] {
        heap.set_allocation(allocation);
    }
    assert!(heap.record_usage(50, 0));
    heap.set_allocation(create_allocation(2, 0));
    assert!(heap.record_usage(300, 0));
    let worst_case = heap.worst_case();
    assert_eq!(
        (worst_case.peak_bytes, worst_case.untracked_bytes, worst_case.consumer_bytes),
        (450, 400, 300)
    );
    assert_eq!(worst_case.key.as_deref(), Some("key 2"));
}

#[test]
fn full_heap_is_at_risk_only_with_untracked_objects() {
    for case @ (tracked_mib, untracked_mib, is_at_risk) in
        [(950, 0, false), (0, 800, false), (760, 200, true)]
    {
        let mut heap = create_heap();
        heap.set_allocation(create_allocation(1, untracked_mib * MIB));
        assert!(heap.record_usage(tracked_mib * MIB, 0));
        assert_eq!(heap.worst_case().at_risk, is_at_risk, "{case:?}");
    }
}

#[test]
fn counts_broadcast_once_before_and_after_eviction() {
    let mut executor = create_executor(&Settings { storage_fraction: 0.0, ..create_pool_settings(100) });
    executor.retain_broadcast(0, HeapConsumer::BroadcastRelation, 80);
    assert_eq!([0, 1].map(|id| executor.get_broadcast_bytes(id)), [Some(80), None]);
    assert!(executor.put_in_memory(BlockId::Broadcast(0), &create_block(StorageLevel::MemoryOnly, 80)));
    assert_eq!((executor.check_heap_limit(), executor.heap.worst_case().peak_bytes), (true, 80));
    assert_eq!(executor.acquire_execution(1, 100, MemoryMode::OnHeap), Grant::Bytes(100));
    assert_eq!((executor.check_heap_limit(), executor.heap.worst_case().peak_bytes), (true, 180));
    executor.drop_broadcasts();
    assert_eq!(executor.heap.untracked_bytes(), 0);
}

#[test]
fn off_heap_pages_and_finished_tasks_use_no_heap() {
    let mut executor = create_executor(&Settings { off_heap_size: GIB, ..create_pool_settings(0) });
    executor.heap.set_allocation(create_allocation(1, GIB));
    executor.end_task(1);
    assert_eq!(executor.acquire_execution(2, GIB, MemoryMode::OffHeap), Grant::Bytes(GIB));
    assert_eq!((executor.check_heap_limit(), executor.heap.worst_case().peak_bytes), (true, 0));
}

#[test]
fn partial_grant_uses_no_heap_until_allocated() {
    let mut executor = create_executor(&create_pool_settings(100));
    assert_eq!(
        [30, 80].map(|requested_bytes| executor.acquire_execution(1, requested_bytes, MemoryMode::OnHeap)),
        [30, 70].map(Grant::Bytes)
    );
    assert_eq!((executor.check_heap_limit(), executor.heap.worst_case().peak_bytes), (true, 30));
    executor.end_request(1);
    assert_eq!((executor.check_heap_limit(), executor.heap.worst_case().peak_bytes), (true, 100));
}
