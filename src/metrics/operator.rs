//! Spark's physical operators, each with the memory that it holds.

/// Where an operator or an aggregate function keeps its state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryClass {
    /// A plan node that only wraps another, or changes how its rows are passed on.
    Wrapper,
    /// It holds one row or one batch at a time, or runs no tasks.
    Streaming,
    /// A modelled memory consumer holds its state.
    Modelled,
    /// It holds heap objects that Spark does not track. An event log gives their size, or a bound on it.
    UntrackedHeap,
    /// A Python worker holds one batch of its input.
    PythonBatch,
    /// A Python worker holds one group of its input.
    PythonGroup,
    /// Its memory has no model, and an event log gives no bound.
    Unvalidated,
}

/// Declares [`OperatorKind`] from one table, so that no operator can lack a memory class.
macro_rules! declare_operators {
    ($($class:ident => [$($kind:ident),+ $(,)?])+) => {
        /// A physical operator of Spark 3.5 or 4.3, named as its node is in an event log.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
        pub enum OperatorKind {
            $($($kind,)+)+
            /// Any other vendor operator, or one from another release.
            #[default]
            #[serde(other)]
            Unknown,
        }

        impl OperatorKind {
            /// The operator of the class `name`, which lacks Spark's suffix `Exec`.
            pub fn from_name(name: &str) -> Self {
                match name {
                    $($(stringify!($kind) => Self::$kind,)+)+
                    _ => Self::Unknown,
                }
            }

            /// The class of the operator's own state. Its aggregate functions have classes of their own.
            pub fn memory_class(self) -> MemoryClass {
                match self {
                    $($(Self::$kind)|+ => MemoryClass::$class,)+
                    Self::Unknown => MemoryClass::Unvalidated,
                }
            }
        }
    };
}

declare_operators! {
    Wrapper => [
        AdaptiveSparkPlan, AQEShuffleRead, BroadcastQueryStage, ColumnarToRow, CustomShuffleReader, InputAdapter,
        ResultQueryStage, ReusedExchange, RowToColumnar, ShuffleQueryStage, TableCacheQueryStage,
        WholeStageCodegen,
    ]
    Streaming => [
        // Sources.
        BatchScan, EmptyRelation, FileScan, HiveTableScan, InMemoryTableScan, OneRowRelation, Range,
        // Row-at-a-time operators.
        BinBy, Coalesce, CollectLimit, CollectMetrics, Debug, EventTimeWatermark, Expand, Filter, Generate,
        GlobalLimit, LocalLimit, MergeRows, Project, Sample, SerializeFromObject, StreamingLocalLimit, Union,
        UpdateEventTimeColumn, WindowGroupLimit,
        // User code on JVM objects. The import bounds what it can retain from the stage's input and output.
        AppendColumns, AppendColumnsWithObject, CoGroup, DeserializeToObject, MapElements, MapGroups,
        MapPartitions, RDDScan,
        // Subqueries, whose plans run as stages of their own.
        ReusedSubquery, Subquery, SubqueryAdaptiveBroadcast, SubqueryBroadcast, ProjectedBroadcastValueSubquery,
        // Writers. Their buffers are bounded by the bytes that a stage wrote, whichever of them ran.
        AppendData, AtomicCreateTableAsSelect, AtomicReplaceTableAsSelect, CreateTableAsSelect, InsertOnlyMerge,
        OverwriteByExpression, OverwritePartitionsDynamic, ReplaceData, ReplaceTableAsSelect, WriteDelta,
        WriteFiles, WriteToDataSourceV2,
        // Commands. `Command` is any node named `Execute ...`.
        AddCheckConstraint, AddPartition, AlterNamespaceSetProperties, AlterTable, AlterV2View,
        AlterV2ViewSchemaBinding, AlterV2ViewSetProperties, AlterV2ViewUnsetProperties, AtomicReplaceTable,
        CacheTable, CacheTableAsSelect, CloseCursor, Command, CommandResult, CreateIndex, CreateNamespace,
        CreateTable, CreateTableLike, CreateV2MetricView, CreateV2View, CreateVariable, DeclareCursor,
        DeleteFromTable, DescribeColumn, DescribeNamespace, DescribeTable, DescribeTablePartition, DescribeV2View,
        DescribeV2ViewColumn, DropIndex, DropNamespace, DropPartition, DropTable, DropVariable, DropView,
        FetchCursor, MultiResult, OpenCursor, RefreshTable, RenamePartition, RenameTable, RenameV2View,
        ReplaceTable, SetCatalogAndNamespace, SetVariable, ShowColumns, ShowCreateTable, ShowCreateV2View,
        ShowFunctions, ShowNamespaces, ShowPartitions, ShowTablePartition, ShowTableProperties, ShowTables,
        ShowTablesExtended, ShowV2ViewColumns, ShowV2ViewProperties, ShowViews, TruncatePartition, TruncateTable,
        UncacheTable,
    ]
    Modelled => [
        BroadcastExchange, BroadcastHashJoin, Exchange, HashAggregate, ObjectHashAggregate, ShuffledHashJoin, Sort,
        SortAggregate, SortMergeJoin, Window,
    ]
    UntrackedHeap => [
        BroadcastNestedLoopJoin, CartesianProduct, CollectTail, LocalTableScan, TakeOrderedAndProject,
        // A scan of a V1 relation such as JDBC, which may buffer its whole partition.
        Scan,
    ]
    PythonBatch => [
        ArrowEvalPython, ArrowEvalPythonUDTF, BatchEvalPython, BatchEvalPythonUDTF, MapInArrow, MapInPandas,
        PythonMapInArrow,
    ]
    PythonGroup => [
        AggregateInPandas, ArrowAggregatePython, ArrowWindowPython, FlatMapCoGroupsInArrow,
        FlatMapCoGroupsInPandas, FlatMapGroupsInArrow, FlatMapGroupsInPandas, WindowInPandas,
    ]
    Unvalidated => [
        // Operators that buffer rows, or that change the tasks of a stage.
        AttachDistributedSequence, GroupPartitions, MergingSessions, SortMergeAsOfJoin,
        UnionLoop, UpdatingSessions,
        // User code in another process.
        FlatMapGroupsInR, FlatMapGroupsInRWithArrow, HiveScriptTransformation, MapPartitionsExternalUDF,
        MapPartitionsInRWithArrow, PythonWorkerLogs, SparkScriptTransformation,
        // Structured Streaming, with its state stores and prefetching sources.
        ContinuousScan, FlatMapGroupsInPandasWithState, FlatMapGroupsWithState, MicroBatchScan,
        ProjectAggregationBuffer, RealTimeStreamScan, SessionWindowStateStoreRestore, SessionWindowStateStoreSave,
        StatefulStreamlineAggregate, StateStoreRestore, StateStoreSave, StreamingDeduplicate,
        StreamingDeduplicateWithinWatermark, StreamingGlobalLimit, StreamingRelation, StreamingSymmetricHashJoin,
        TransformWithState, TransformWithStateInPySpark, WriteToContinuousDataSource,
        // Batch conversions of the RAPIDS plugin.
        GpuCoalesceBatches, GpuColumnarToRow,
    ]
}

impl OperatorKind {
    /// Whether it is one of Spark's three implementations of `GROUP BY`.
    pub fn is_aggregate(self) -> bool {
        matches!(self, Self::HashAggregate | Self::ObjectHashAggregate | Self::SortAggregate)
    }

    /// Whether its description lists aggregate or window functions.
    pub fn evaluates_aggregate_functions(self) -> bool {
        self.is_aggregate() || matches!(self, Self::Window | Self::CollectMetrics)
    }

    /// Whether it joins two batch inputs.
    pub fn is_join(self) -> bool {
        matches!(
            self,
            Self::BroadcastHashJoin
                | Self::BroadcastNestedLoopJoin
                | Self::CartesianProduct
                | Self::ShuffledHashJoin
                | Self::SortMergeAsOfJoin
                | Self::SortMergeJoin
        )
    }

    /// Whether it ends a stage, with a shuffle or a broadcast.
    pub fn is_exchange(self) -> bool {
        matches!(self, Self::Exchange | Self::BroadcastExchange)
    }

    /// Whether it is the plan of an expression, which Spark lists among an operator's children.
    pub fn is_subquery(self) -> bool {
        matches!(
            self,
            Self::ProjectedBroadcastValueSubquery
                | Self::ReusedSubquery
                | Self::Subquery
                | Self::SubqueryAdaptiveBroadcast
                | Self::SubqueryBroadcast
        )
    }

    /// Whether its description starts with the list of its output columns.
    pub fn lists_output(self) -> bool {
        matches!(
            self,
            Self::BatchScan
                | Self::FileScan
                | Self::HiveTableScan
                | Self::InMemoryTableScan
                | Self::LocalTableScan
                | Self::OneRowRelation
                | Self::Project
                | Self::RDDScan
                | Self::Scan
        )
    }

    /// Whether its output columns are those of its first input.
    pub fn preserves_columns(self) -> bool {
        self.memory_class() == MemoryClass::Wrapper
            || self.is_exchange()
            || matches!(
                self,
                Self::Coalesce
                    | Self::CollectLimit
                    | Self::CollectMetrics
                    | Self::Filter
                    | Self::GlobalLimit
                    | Self::LocalLimit
                    | Self::Sample
                    | Self::Sort
                    | Self::Union
                    | Self::WindowGroupLimit
            )
    }
}
