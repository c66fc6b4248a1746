//! Tests the planner with mock shuffle sizes. Integration tests compare it with recordings of Spark.

use std::sync::Arc;

use super::stage::{
    PhysicalOperator, PhysicalStage, PlanNode, ShuffleSlice, ShuffleStatistics, StageOutput, StageSink,
};
use super::{Planner, build_jobs};
use crate::scenario::Scenario;
use crate::units::MIB;

/// Every map task writes the same blocks.
struct MockShuffle {
    map_count: u32,
    sizes: Vec<u64>,
}

impl ShuffleStatistics for MockShuffle {
    fn get_data_size(&self) -> u64 {
        self.get_partition_sizes().iter().sum()
    }

    fn get_partition_sizes(&self) -> Vec<u64> {
        self.sizes.iter().map(|size| size * u64::from(self.map_count)).collect()
    }

    fn get_map_sizes(&self, partition: u32) -> Vec<u64> {
        vec![self.sizes[partition as usize]; self.map_count as usize]
    }
}

const TABLES: &str = "
    [tables]
    orders = { rows = 100_000_000, partitions = 8 }
    users = { rows = 10_000_000, partitions = 2, seed = 1 }
    huge = { rows = 1_000_000_000_000, partitions = 100_000 }
    edge = { rows = 476_625, partitions = 2 }
    over = { rows = 476_626, partitions = 2 }
";

/// `get_block_size` takes the shuffle id and the reduce partition.
fn plan_stages(
    steps: &str,
    spark_conf: &str,
    get_block_size: impl Fn(u32, u32) -> u64,
) -> Vec<PhysicalStage> {
    let scenario = Scenario::parse(&format!("steps = [{steps}]\n[spark]\n{spark_conf}\n{TABLES}")).unwrap();
    let jobs = build_jobs(&scenario).unwrap();
    let mut planner = Planner::new(&scenario.settings, &jobs);
    let mut stages = Vec::new();
    for job in jobs {
        planner.begin_job(&job);
        while let Some(batch) = planner.next_stages() {
            for stage in batch {
                planner.complete_stage(match &stage.sink {
                    StageSink::Shuffle { id, partitioning } => {
                        let sizes = (0..partitioning.partition_count())
                            .map(|partition| get_block_size(*id, partition))
                            .collect();
                        StageOutput::Shuffle(Arc::new(MockShuffle {
                            map_count: stage.root.partition_count(),
                            sizes,
                        }))
                    }
                    StageSink::RangeSample { partition_count, .. } => StageOutput::RangePartitions {
                        partition_count: *partition_count,
                        is_resampled: false,
                    },
                    _ => StageOutput::Empty,
                });
                stages.push(stage);
            }
        }
    }
    stages
}

fn count_tasks(stages: &[PhysicalStage]) -> Vec<u32> {
    stages.iter().map(|stage| stage.root.partition_count()).collect()
}

fn collect_slices(node: &PlanNode) -> Vec<&[ShuffleSlice]> {
    match &node.operator {
        PhysicalOperator::ShuffleRead { slices, .. } => vec![slices],
        _ => node.inputs().into_iter().flat_map(collect_slices).collect(),
    }
}

const JOIN: &str = r#"{ name = "joined", op = "join", table = "orders", with = "users" }"#;
const TEN_PARTITIONS: &str = "spark.sql.shuffle.partitions = 10";

/// Blocks are 64 MiB in partition 3 of shuffle 0, and 8 MiB elsewhere.
fn get_skewed_block_size(shuffle_id: u32, partition: u32) -> u64 {
    if (shuffle_id, partition) == (0, 3) { 64 * MIB } else { 8 * MIB }
}

#[test]
fn coalesces_to_advisory_size_or_parallelism() {
    let sort = r#"{ op = "sort", table = "orders" }"#;
    // 200 partitions of 1 MiB.
    for (spark_conf, expected) in [
        ("", 4),
        ("spark.executor.cores = 10", 10),
        ("spark.executor.cores = 10\nspark.sql.adaptive.coalescePartitions.parallelismFirst = false", 4),
        ("spark.sql.adaptive.coalescePartitions.enabled = false", 200),
        ("spark.sql.adaptive.enabled = false", 200),
    ] {
        assert_eq!(
            count_tasks(&plan_stages(sort, spark_conf, |_, _| MIB / 8)),
            [8, expected],
            "{spark_conf}"
        );
    }
    let repartition = r#"{ op = "repartition", table = "orders", partitions = 50 }"#;
    assert_eq!(count_tasks(&plan_stages(repartition, "", |_, _| 1)), [8, 50]);
    assert_eq!(count_tasks(&plan_stages(sort, "", |_, _| 0)), [8, 1]);
}

#[test]
fn splits_skewed_partition_and_replicates_other_side() {
    let stages = plan_stages(JOIN, TEN_PARTITIONS, get_skewed_block_size);
    assert_eq!(count_tasks(&stages), [8, 2, 9 + 8]);
    let [left, right] = collect_slices(&stages[2].root)[..] else { panic!("a join reads two shuffles") };
    assert_eq!(left[4], ShuffleSlice { map_range: 1..2, partition_range: 3..4 });
    assert_eq!(right[4], ShuffleSlice { map_range: 0..2, partition_range: 3..4 });
}

#[test]
fn skips_skew_join_that_adds_shuffle_unless_forced() {
    let steps = format!(r#"{JOIN}, {{ op = "count", table = "joined" }}"#);
    assert_eq!(count_tasks(&plan_stages(&steps, TEN_PARTITIONS, get_skewed_block_size)), [8, 2, 10]);
    let forced_conf = format!("{TEN_PARTITIONS}\nspark.sql.adaptive.forceOptimizeSkewedJoin = true");
    assert_eq!(count_tasks(&plan_stages(&steps, &forced_conf, get_skewed_block_size)), [8, 2, 17, 10]);
}

#[test]
fn broadcasts_up_to_10_mib_at_22_bytes_per_row() {
    for (right_table, expected_name) in
        [("edge", "Scan orders > BroadcastHashJoin"), ("over", "ShuffleRead > Sort > SortMergeJoin")]
    {
        let join = format!(r#"{{ op = "join", table = "orders", with = "{right_table}" }}"#);
        assert_eq!(
            plan_stages(&join, TEN_PARTITIONS, |_, _| 8 * MIB).pop().unwrap().format_name(),
            expected_name
        );
    }
}

#[test]
fn converts_to_broadcast_join_with_local_shuffle_read() {
    let stages =
        plan_stages(JOIN, TEN_PARTITIONS, |shuffle_id, _| if shuffle_id == 0 { 8 * MIB } else { 1000 });
    let names: Vec<_> = stages[2..].iter().map(PhysicalStage::format_name).collect();
    assert_eq!(names, ["ShuffleRead > Broadcast", "ShuffleRead > BroadcastHashJoin"]);
    assert_eq!(
        collect_slices(&stages[3].root)[0][5],
        ShuffleSlice { map_range: 5..6, partition_range: 0..10 }
    );
}

#[test]
fn does_not_broadcast_mostly_empty_shuffle() {
    let stages =
        plan_stages(
            JOIN,
            TEN_PARTITIONS,
            |shuffle_id, partition| if shuffle_id == 0 { 8 * MIB } else { u64::from(partition == 0) },
        );
    assert_eq!(stages[2].format_name(), "ShuffleRead > Sort > SortMergeJoin");
}

/// The shuffle has ten billion blocks, so any per-block work would time out.
#[test]
fn does_not_iterate_over_shuffle_blocks() {
    let steps = r#"{ op = "join", table = "huge", with = "orders" }"#;
    let stages = plan_stages(steps, "spark.sql.shuffle.partitions = 100_000", |_, _| 1000);
    assert_eq!(count_tasks(&stages), [100_000, 8, 100_000]);
}
