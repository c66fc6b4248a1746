//! Evaluation of expressions on batches of rows, with no allocation per row.

mod arithmetic;
mod cast;
mod kernel;
mod program;
mod vector;

pub use arithmetic::ArithmeticError;
pub use cast::can_cast;

use super::expression::{Expression, Value};
use super::{DataType, FieldValue, RowBatch, Schema, UnsafeRow, UnsafeRowWriter};
use program::{Program, ProgramBuilder};
use vector::{State, Storage, is_true};

/// Evaluates `expression`, which has a scalar type and no columns.
pub fn fold_constant<Column>(
    expression: &Expression<Column>,
    is_ansi: bool,
) -> Result<Value, ArithmeticError> {
    let mut builder = ProgramBuilder::new(&[]);
    let node =
        builder.add_expression(&expression.map_columns(&mut |_| unreachable!("a constant has no columns")));
    let mut program = builder.finish(is_ansi);
    program.evaluate_row(&[]);
    let storage = Storage { input: &[], arena: &mut program.arena };
    match program.vectors[node].get_cell(0) {
        (slot, State::Valid) => Ok(storage.get_value(slot, &program.nodes[node].data_type).into()),
        (_, State::Null) => Ok(Value::Null),
        (_, State::Failed(error)) => Err(error),
    }
}

/// An output field: its node, and the bits of its slot that the row keeps if it has a fixed width.
#[derive(Clone, Copy)]
struct OutputField {
    node: usize,
    slot_mask: Option<u64>,
}

/// Computes one output row per projection from each input row.
pub struct RowProjector {
    program: Program,
    projections: Vec<Vec<OutputField>>,
    /// The distinct nodes of `projections`.
    output_nodes: Vec<usize>,
    /// The offset in the input batch after the evaluated chunk.
    input_offset: usize,
    /// The number of the chunk's rows that remain to be projected, and the next projection of the first of them.
    pending_row_count: usize,
    projection_index: usize,
}

impl RowProjector {
    /// Creates a projector with one output field per expression, for rows of `schema`.
    pub fn new(expressions: &[Expression<usize>], schema: &Schema, is_ansi: bool) -> Self {
        Self::from_projections(&mut std::iter::once(expressions), schema, is_ansi)
    }

    /// Creates a projector that applies each of one or more `projections` in turn, like Spark's `ExpandExec`.
    pub fn from_projections(
        projections: &mut dyn Iterator<Item = &[Expression<usize>]>,
        schema: &Schema,
        is_ansi: bool,
    ) -> Self {
        let mut builder = ProgramBuilder::new(schema);
        let projections: Vec<Vec<_>> = projections
            .map(|expressions| {
                expressions.iter().map(|expression| builder.add_expression(expression)).collect()
            })
            .collect();
        let program = builder.finish(is_ansi);
        let mut output_nodes = projections.concat();
        output_nodes.sort_unstable();
        output_nodes.dedup();
        let to_output_field = |node: usize| {
            let data_type = &program.nodes[node].data_type;
            OutputField {
                node,
                slot_mask: data_type.is_fixed_width().then(|| FieldValue::Long(-1).to_slot(data_type)),
            }
        };
        let projections =
            projections.into_iter().map(|nodes| nodes.into_iter().map(to_output_field).collect()).collect();
        Self {
            program,
            projections,
            output_nodes,
            input_offset: 0,
            pending_row_count: 0,
            projection_index: 0,
        }
    }

    /// Appends the projections of all rows of `input` to `output`.
    pub fn project_batch(&mut self, input: &RowBatch, output: &mut RowBatch) -> Result<(), ArithmeticError> {
        self.project_until(input, output, usize::MAX).map(|_| ())
    }

    /// Appends the projections of `input` until `output` has `max_output_bytes`. Returns whether `input` is
    /// consumed. If not, the next call must pass the same `input`.
    pub fn project_until(
        &mut self,
        input: &RowBatch,
        output: &mut RowBatch,
        max_output_bytes: usize,
    ) -> Result<bool, ArithmeticError> {
        let frames = input.as_framed_bytes();
        loop {
            while self.pending_row_count > 0 {
                if output.as_framed_bytes().len() >= max_output_bytes {
                    return Ok(false);
                }
                let row_index = self.program.rows.len() - self.pending_row_count;
                let fields = &self.projections[self.projection_index];
                output.push_with(|output| write_fields(&mut self.program, fields, frames, row_index, output));
                self.projection_index += 1;
                if self.projection_index == self.projections.len() {
                    self.projection_index = 0;
                    self.pending_row_count -= 1;
                }
            }
            if self.input_offset == frames.len() {
                self.input_offset = 0;
                return Ok(true);
            }
            self.input_offset = self.program.evaluate_chunk(frames, self.input_offset);
            self.check_outputs()?;
            self.pending_row_count = self.program.rows.len();
        }
    }

    /// Appends the first projection of `row` to `output`. A batch is several times faster per row.
    pub fn project_row(&mut self, row: UnsafeRow<'_>, output: &mut Vec<u8>) -> Result<(), ArithmeticError> {
        self.program.evaluate_row(row.0);
        self.check_outputs()?;
        write_fields(&mut self.program, &self.projections[0], row.0, 0, output);
        Ok(())
    }

    fn check_outputs(&self) -> Result<(), ArithmeticError> {
        self.output_nodes.iter().try_for_each(|&node| self.program.vectors[node].check())
    }
}

/// Appends to `output` the row of `fields` for row `row_index` of the chunk, whose bytes are in `input`.
#[inline]
fn write_fields(
    program: &mut Program,
    fields: &[OutputField],
    input: &[u8],
    row_index: usize,
    output: &mut Vec<u8>,
) {
    let storage = Storage { input, arena: &mut program.arena };
    let mut writer = UnsafeRowWriter::new(output, fields.len());
    for &OutputField { node, slot_mask } in fields {
        match (program.vectors[node].get_cell(row_index), slot_mask) {
            ((slot, State::Valid), Some(slot_mask)) => writer.write_long((slot & slot_mask) as i64),
            (_, Some(_)) => writer.write_null(),
            ((slot, state), None) => {
                let data_type = &program.nodes[node].data_type;
                let value =
                    if state == State::Valid { storage.get_value(slot, data_type) } else { FieldValue::Null };
                writer.write_value(value, data_type);
            }
        }
    }
}

/// Tests rows against a condition. A row for which it is null does not match.
pub struct RowPredicate {
    program: Program,
    /// The nodes of the conjuncts. As in Spark's `FilterExec`, one is evaluated only if the earlier ones are true.
    conjuncts: Vec<usize>,
    /// The result for each row of the chunk.
    flags: Vec<bool>,
}

impl RowPredicate {
    /// Compiles the boolean `condition` for rows of `schema`.
    pub fn new(condition: &Expression<usize>, schema: &Schema, is_ansi: bool) -> Self {
        let mut builder = ProgramBuilder::new(schema);
        let mut conjuncts = Vec::new();
        let mut pending_conditions = vec![condition];
        while let Some(condition) = pending_conditions.pop() {
            match condition {
                Expression::And(left, right) => pending_conditions.extend([&**right, &**left]),
                _ => conjuncts.push(builder.add_expression(condition)),
            }
        }
        Self { program: builder.finish(is_ansi), conjuncts, flags: Vec::new() }
    }

    /// Appends the matching rows of `input` to `output`.
    pub fn filter_batch(&mut self, input: &RowBatch, output: &mut RowBatch) -> Result<(), ArithmeticError> {
        let frames = input.as_framed_bytes();
        let mut offset = 0;
        while offset < frames.len() {
            offset = self.program.evaluate_chunk(frames, offset);
            self.combine_conjuncts()?;
            // Compacting without a branch avoids a misprediction per row.
            let rows = &mut self.program.rows;
            let mut match_count = 0;
            for (row_index, &is_match) in self.flags.iter().enumerate() {
                rows[match_count] = rows[row_index].clone();
                match_count += usize::from(is_match);
            }
            rows[..match_count].iter().for_each(|row| output.push(&frames[row.clone()]));
        }
        Ok(())
    }

    /// Replaces the contents of `flags` with whether each row of `input` matches.
    pub fn evaluate_batch(&mut self, input: &RowBatch, flags: &mut Vec<bool>) -> Result<(), ArithmeticError> {
        let frames = input.as_framed_bytes();
        let mut offset = 0;
        flags.clear();
        while offset < frames.len() {
            offset = self.program.evaluate_chunk(frames, offset);
            self.combine_conjuncts()?;
            flags.extend_from_slice(&self.flags);
        }
        Ok(())
    }

    /// Returns whether `row` matches. A batch is several times faster per row.
    pub fn matches(&mut self, row: UnsafeRow<'_>) -> Result<bool, ArithmeticError> {
        self.program.evaluate_row(row.0);
        self.combine_conjuncts().map(|()| self.flags[0])
    }

    fn combine_conjuncts(&mut self) -> Result<(), ArithmeticError> {
        self.flags.clear();
        self.flags.resize(self.program.rows.len(), true);
        for &node in &self.conjuncts {
            for (flag, cell) in self.flags.iter_mut().zip(self.program.vectors[node].iter_cells()) {
                if let State::Failed(error) = cell.1
                    && *flag
                {
                    return Err(error);
                }
                *flag &= is_true(cell);
            }
        }
        Ok(())
    }
}

/// Casts the scalar `value` from `source_type` to `target_type`, for which `can_cast` must hold.
pub fn cast_value(
    value: FieldValue<'_>,
    source_type: &DataType,
    target_type: &DataType,
    is_ansi: bool,
) -> Result<Value, ArithmeticError> {
    let literal = Expression::<usize>::Literal { value: value.into(), data_type: source_type.clone() };
    fold_constant(&literal.cast(target_type.clone()), is_ansi)
}
