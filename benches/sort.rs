//! Radix sort and sorted reads of a row buffer, compared with the standard library's sort.

use std::hint::black_box;

use criterion::{BatchSize, Criterion, Throughput, criterion_group, criterion_main};
use spillbench::internals::{
    DataType, KeyField, RecordOrder, RowBatch, RowGenerator, RowKey, RowOrder, SortBuffer,
};
use spillbench::scenario::{KeyType, Table};

#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

const ROW_COUNT: u64 = 1_000_000;

fn bench_sort(criterion: &mut Criterion) {
    for (name, key_type, data_type) in
        [("long", KeyType::Long, DataType::Long), ("string", KeyType::String, DataType::String)]
    {
        let generator = RowGenerator::new(&Table { key_type, ..Table::new(ROW_COUNT, 1) }, &[0, 1, 2]);
        let row = |row_id| {
            let mut row = Vec::new();
            generator.write_row(row_id, &mut row);
            row
        };
        let rows: Vec<_> = (0..ROW_COUNT).map(row).collect();
        let order = RecordOrder {
            order: RowOrder::RowKey(RowKey(vec![KeyField::ascending(0, data_type)])),
            row_start: 0,
        };

        let fill_buffer = || {
            let mut buffer = SortBuffer::default();
            for row in &rows {
                buffer.push(row, order.compute_first_word(row));
            }
            buffer
        };
        let create_sorted_buffer = || {
            let mut buffer = fill_buffer();
            buffer.sort(&order);
            buffer
        };
        let mut sorted_rows: Vec<_> = rows.iter().map(Vec::as_slice).collect();
        sorted_rows.sort_by(|left, right| order.compare(left, right));

        let mut group = criterion.benchmark_group(format!("sort/{name} keys"));
        group.throughput(Throughput::Elements(ROW_COUNT)).sample_size(10);
        group.bench_function("radix on words", |bencher| {
            bencher.iter_batched_ref(fill_buffer, |buffer| buffer.sort(&order), BatchSize::PerIteration);
        });
        group.bench_function("std comparison sort", |bencher| {
            bencher.iter_batched_ref(
                || Vec::from_iter(rows.iter().map(Vec::as_slice)),
                |rows| rows.sort_by(|left, right| order.compare(left, right)),
                BatchSize::PerIteration,
            );
        });
        group.bench_function("read in order, prefetched", |bencher| {
            let read_rows = |buffer: &mut SortBuffer| {
                let mut output = RowBatch::default();
                while let Some(row) = buffer.next_record() {
                    emit_row(row, &mut output);
                }
            };
            bencher.iter_batched_ref(create_sorted_buffer, read_rows, BatchSize::PerIteration);
        });
        group.bench_function("read in order, not prefetched", |bencher| {
            let mut output = RowBatch::default();
            bencher.iter(|| sorted_rows.iter().for_each(|row| emit_row(row, &mut output)));
        });
    }
}

fn emit_row(row: &[u8], output: &mut RowBatch) {
    if output.is_full() {
        black_box(&mut *output).clear();
    }
    output.push(row);
}

criterion_group!(benches, bench_sort);
criterion_main!(benches);
