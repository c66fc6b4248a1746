//! Heap that an operator holds during a part of its output, such as that of its largest key.

use super::reader::PipelineReader;
use super::{EstimatedOperator, EstimatedPipeline, GroupRange};
use crate::consumers::{ExecutionResult, HeapBuffer, Task, UntrackedHeapReservation, WindowObjectHeap};
use crate::plan::stage::AggregateCall;
use crate::row::ObjectBufferSize;
use crate::row::window::WindowFrame;

/// What an operator holds.
pub enum HeldHeap {
    Buffer(HeapBuffer),
    /// A window's calls that have an object buffer, and the size of each buffer.
    WindowObjects(Vec<(AggregateCall, WindowFrame)>, Vec<ObjectBufferSize>),
}

impl From<HeapBuffer> for HeldHeap {
    fn from(buffer: HeapBuffer) -> Self {
        Self::Buffer(buffer)
    }
}

/// `heap` is held while the progress of `input` is between the two fractions.
pub struct HeldHeapEstimate {
    pub input: EstimatedPipeline,
    heap: HeldHeap,
    key: Option<String>,
    start_fraction: f64,
    end_fraction: f64,
}

impl EstimatedPipeline {
    /// Holds `heap` while the pipeline processes `groups`, which are among `row_count` input rows. With a
    /// `row_count` of 0 it is held throughout, as for input that is not in key order.
    pub fn hold_heap(self, heap: impl Into<HeldHeap>, groups: &GroupRange, row_count: u64) -> Self {
        let heap = heap.into();
        if matches!(heap, HeldHeap::Buffer(buffer) if !UntrackedHeapReservation::is_significant(buffer.size))
        {
            return self;
        }
        let (start_fraction, end_fraction) = if row_count == 0 {
            (0.0, 1.0)
        } else {
            let fraction = groups.group_count as f64 * groups.group_stats.count as f64 / row_count as f64;
            (groups.start_fraction, (groups.start_fraction + fraction).min(1.0))
        };
        let rows = self.rows.clone();
        let estimate =
            HeldHeapEstimate { input: self, heap, key: groups.key.clone(), start_fraction, end_fraction };
        Self { costs: Vec::new(), ..Self::new(rows, EstimatedOperator::HeldHeap(Box::new(estimate))) }
    }
}

pub(super) struct HeldHeapState<'a> {
    estimate: &'a HeldHeapEstimate,
    input: PipelineReader<'a>,
    /// `None` until the progress reaches `start_fraction`.
    reservation: Option<Reservation>,
}

enum Reservation {
    Buffer(UntrackedHeapReservation),
    WindowObjects(WindowObjectHeap),
}

impl<'a> HeldHeapState<'a> {
    /// Opens the input.
    pub async fn open(estimate: &'a HeldHeapEstimate, task: &mut Task) -> ExecutionResult<Self> {
        Ok(Self { estimate, input: PipelineReader::open(&estimate.input, task).await?, reservation: None })
    }

    /// Starts the input. No heap is reserved until `advance`.
    pub async fn start(&mut self, task: &mut Task) -> ExecutionResult<()> {
        self.input.start(task).await
    }

    /// Advances the input to `progress`, pausing where the heap is reserved.
    pub async fn advance(&mut self, task: &mut Task, progress: f64) -> ExecutionResult<()> {
        let HeldHeapEstimate { heap, key, start_fraction, end_fraction, .. } = self.estimate;
        if self.reservation.is_none() && progress >= *start_fraction {
            self.input.advance(task, *start_fraction).await?;
            self.reservation = Some(match heap {
                HeldHeap::Buffer(buffer) => {
                    let mut reservation = UntrackedHeapReservation::new(task, buffer.consumer);
                    reservation.resize(task, buffer.size, key.clone()).await?;
                    Reservation::Buffer(reservation)
                }
                HeldHeap::WindowObjects(calls, sizes) => {
                    let mut objects = WindowObjectHeap::new(task, calls);
                    objects.reserve_heap(task, sizes, key.clone()).await?;
                    Reservation::WindowObjects(objects)
                }
            });
        }
        match self.reservation.as_mut().filter(|_| progress >= *end_fraction) {
            Some(Reservation::Buffer(reservation)) => reservation.resize(task, 0, None).await?,
            Some(Reservation::WindowObjects(objects)) => objects.reserve_heap(task, &[], None).await?,
            None => {}
        }
        self.input.advance(task, progress).await
    }
}
