//! Flattens results into rows of equal shape, for data frames.

use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use serde_json::Number;

use super::{Axis, OperatorResult, Outcome, RankedFinding, RunCost, RunResult, StepResult, Sweep, Totals};

/// The columns that identify a run of a sweep, and then those of `row`.
#[derive(Serialize)]
struct RunRow<'a, Row> {
    #[serde(flatten)]
    point: PointColumns<'a>,
    #[serde(flatten)]
    row: Row,
}

/// One column per axis, and `repeat` if any point has several runs.
#[derive(Clone, Copy)]
struct PointColumns<'a> {
    axes: &'a [Axis],
    values: &'a [String],
    repeat: Option<usize>,
}

impl Serialize for PointColumns<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        for (axis, value) in self.axes.iter().zip(self.values) {
            // A column has one type, so it is numeric only if the whole axis is.
            match value.parse::<Number>() {
                Ok(number) if axis.values.iter().all(|text| text.parse::<Number>().is_ok()) => {
                    map.serialize_entry(&axis.key, &number)?;
                }
                _ => map.serialize_entry(&axis.key, value)?,
            }
        }
        self.repeat.iter().try_for_each(|repeat| map.serialize_entry("repeat", repeat))?;
        map.end()
    }
}

#[derive(Serialize)]
struct PointRow {
    outcome: Outcome,
    job_ms: u64,
    application_ms: u64,
    cost: Option<f64>,
    core_hours: Option<f64>,
    memory_gib_hours: Option<f64>,
    #[serde(flatten)]
    totals: Totals,
}

#[derive(Serialize)]
struct StepRow<'a, Row> {
    step: usize,
    step_name: Option<&'a str>,
    #[serde(flatten)]
    row: Row,
}

#[derive(Serialize)]
struct StageRow<'a> {
    stage: u32,
    stage_attempt: u32,
    stage_name: &'a str,
    wall_ms: u64,
    #[serde(flatten)]
    totals: Totals,
}

#[derive(Serialize)]
struct TaskRow {
    stage: u32,
    stage_attempt: u32,
    partition: u32,
    attempt: u32,
    executor: u32,
    failed: bool,
    start_us: u64,
    end_us: u64,
    #[serde(flatten)]
    totals: Totals,
}

impl Sweep {
    /// One row per run.
    pub(crate) fn list_point_rows(&self) -> impl Serialize {
        self.list_rows(|run| {
            let get_cost = |get_field: fn(RunCost) -> f64| run.cost.map(get_field);
            vec![PointRow {
                outcome: run.outcome,
                job_ms: run.job_ms,
                application_ms: run.application_ms,
                cost: get_cost(|cost| cost.amount),
                core_hours: get_cost(|cost| cost.core_hours),
                memory_gib_hours: get_cost(|cost| cost.memory_gib_hours),
                totals: run.totals(),
            }]
        })
    }

    /// One row per stage attempt.
    pub(crate) fn list_stage_rows(&self) -> impl Serialize {
        self.list_step_rows(|step| {
            Vec::from_iter(step.stages.iter().map(|stage| StageRow {
                stage: stage.id,
                stage_attempt: stage.attempt,
                stage_name: &stage.name,
                wall_ms: stage.wall_ms,
                totals: stage.totals(),
            }))
        })
    }

    /// One row per stored task attempt.
    pub(crate) fn list_task_rows(&self) -> impl Serialize {
        self.list_step_rows(|step| {
            let tasks =
                step.stages.iter().flat_map(|stage| stage.tasks.iter().map(move |task| (stage, task)));
            Vec::from_iter(tasks.map(|(stage, task)| TaskRow {
                stage: stage.id,
                stage_attempt: stage.attempt,
                partition: task.partition,
                attempt: task.attempt,
                executor: task.executor,
                failed: task.failed,
                start_us: task.start_us,
                end_us: task.end_us,
                totals: task.into(),
            }))
        })
    }

    /// One row per operator of each step.
    pub(crate) fn list_operator_rows(&self) -> impl Serialize {
        self.list_step_rows::<&OperatorResult>(|step| Vec::from_iter(&step.operators))
    }

    /// One row per finding, in ranked order.
    pub(crate) fn list_finding_rows(&self) -> impl Serialize {
        self.list_rows::<&RankedFinding>(|run| {
            Vec::from_iter(run.diagnosis.iter().flat_map(|diagnosis| &diagnosis.findings))
        })
    }

    fn list_step_rows<'a, Row>(
        &'a self,
        list_rows: impl Fn(&'a StepResult) -> Vec<Row>,
    ) -> Vec<RunRow<'a, StepRow<'a, Row>>> {
        self.list_rows(|run| {
            Vec::from_iter(run.steps.iter().enumerate().flat_map(|(index, step)| {
                list_rows(step).into_iter().map(move |row| StepRow {
                    step: index,
                    step_name: step.name.as_deref(),
                    row,
                })
            }))
        })
    }

    fn list_rows<'a, Row>(&'a self, list_rows: impl Fn(&'a RunResult) -> Vec<Row>) -> Vec<RunRow<'a, Row>> {
        let has_repeats = self.points.iter().any(|point| point.runs.len() > 1);
        let mut rows = Vec::new();
        for point in &self.points {
            for (repeat_index, run) in point.runs.iter().enumerate() {
                let repeat = has_repeats.then_some(repeat_index);
                let point = PointColumns { axes: &self.axes, values: &point.values, repeat };
                rows.extend(list_rows(run).into_iter().map(|row| RunRow { point, row }));
            }
        }
        rows
    }
}
