//! The operations of a compiled expression, each a loop over the vectors of its operands.

use std::cmp::Ordering;
use std::ops::Range;

use super::ArithmeticError;
use super::arithmetic::{compute_decimal, compute_double, compute_integer, wrap_integer};
use super::cast::convert_value;
use super::vector::{Cell, NULL_CELL, State, Storage, Vector, is_true, nest_slot};
use crate::row::expression::{ArithmeticOperator, ComparisonOperator};
use crate::row::hash::{SEED, xxhash64};
use crate::row::unsafe_row::{encode_slot, read_word};
use crate::row::{DataType, FieldValue, UnsafeArray, UnsafeArrayBuilder, UnsafeRow, UnsafeRowWriter};

/// What a node computes from its operands. The variants are those of `Expression`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Operation {
    Column(usize),
    /// The slot, or `None` for a null.
    Literal(Option<u64>),
    Cast,
    Arithmetic(ArithmeticOperator),
    Compare(ComparisonOperator),
    /// `and` if the deciding value is false, and `or` if it is true.
    Connective {
        deciding_value: bool,
    },
    Not,
    IsNull,
    /// The slots are sorted by value.
    In {
        slots: Vec<u64>,
        has_null: bool,
    },
    /// The operands are a condition, the result if it is true, and the result otherwise.
    If,
    /// The first of two operands that is not null.
    Coalesce,
    Struct,
    Field(usize),
    Size,
    HashModulo(i64),
    Slice(u64),
}

/// One step of a program. `operands` are the indexes of earlier nodes.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Node {
    pub operation: Operation,
    pub operands: Vec<usize>,
    pub data_type: DataType,
}

/// The evaluation of one node for one chunk of rows.
pub(super) struct Kernel<'a, 's> {
    pub node: &'a Node,
    pub nodes: &'a [Node],
    /// The results of the earlier nodes.
    pub vectors: &'a [Vector],
    /// The location of each row in the input of `storage`.
    pub rows: &'a [Range<usize>],
    pub storage: &'a mut Storage<'s>,
    pub scratch: &'a mut Vec<u8>,
    pub is_ansi: bool,
}

/// Returns the cell for `result`. An error is a null unless `is_ansi`.
#[inline]
fn to_cell(result: Result<Cell, ArithmeticError>, is_ansi: bool) -> Cell {
    result.unwrap_or_else(|error| (0, if is_ansi { State::Failed(error) } else { State::Null }))
}

/// Sets each cell of `output` to `compute` of the operand's slot, if that is valid.
#[inline]
fn map_valid(operand: &Vector, output: &mut Vector, mut compute: impl FnMut(u64) -> Cell) {
    output
        .assign(operand.iter_cells().map(|cell| if cell.1 == State::Valid { compute(cell.0) } else { cell }));
}

/// The binary form of [`map_valid`]. The state of the first operand takes precedence.
#[inline]
fn map_valid_pairs(
    [first, second]: [&Vector; 2],
    output: &mut Vector,
    mut compute: impl FnMut(u64, u64) -> Cell,
) {
    output.assign(first.iter_cells().zip(second.iter_cells()).map(|(first, second)| {
        match first.1.then(second.1) {
            State::Valid => compute(first.0, second.0),
            state => (0, state),
        }
    }));
}

/// Returns a function that reads field `index` of a row, given the slot that refers to the row and its bytes.
#[inline]
fn create_field_reader(index: usize, data_type: &DataType) -> impl Fn(u64, &[u8]) -> Cell {
    let bit_count = 8 * data_type.slot_bytes() as u32;
    let is_fixed_width = data_type.is_fixed_width();
    move |row_slot, row| {
        let slot = wrap_integer(UnsafeRow(row).get_long(index), bit_count) as u64;
        let state = if UnsafeRow(row).is_null(index) { State::Null } else { State::Valid };
        (if is_fixed_width { slot } else { nest_slot(row_slot, slot) }, state)
    }
}

impl<'a> Kernel<'a, '_> {
    fn get_operand(&self, position: usize) -> &'a Vector {
        &self.vectors[self.node.operands[position]]
    }

    fn get_operand_type(&self, position: usize) -> &'a DataType {
        &self.nodes[self.node.operands[position]].data_type
    }

    /// Overwrites `output`, which has one cell per row.
    pub fn run(mut self, output: &mut Vector) {
        let Node { operation, data_type, .. } = self.node;
        let is_ansi = self.is_ansi;
        match *operation {
            Operation::Column(index) => {
                let (read_field, input) = (create_field_reader(index, data_type), self.storage.input);
                output.assign(
                    self.rows.iter().map(|row| read_field(encode_slot(row.start, 0), &input[row.clone()])),
                );
            }
            Operation::Literal(slot) => {
                output.assign(std::iter::repeat(slot.map_or(NULL_CELL, |slot| (slot, State::Valid))));
            }
            Operation::Cast => {
                let source_type = self.get_operand_type(0);
                map_valid(self.get_operand(0), output, |slot| {
                    let value = self.storage.get_value(slot, source_type);
                    let result = convert_value(value, source_type, data_type, is_ansi, self.scratch);
                    to_cell(result.map(|value| self.storage.store_value(value, data_type)), is_ansi)
                });
            }
            Operation::Arithmetic(operator) => self.compute_arithmetic(operator, output),
            Operation::Compare(operator) => self.compare_operands(operator, output),
            Operation::Connective { deciding_value } => {
                let deciding_cell = (u64::from(deciding_value), State::Valid);
                let cells = self.get_operand(0).iter_cells().zip(self.get_operand(1).iter_cells());
                output.assign(cells.map(|(left, right)| {
                    let is_left_chosen = match left.1 {
                        State::Valid => left == deciding_cell,
                        State::Null => right.1 == State::Valid && right != deciding_cell,
                        State::Failed(_) => true,
                    };
                    std::hint::select_unpredictable(is_left_chosen, left, right)
                }));
            }
            Operation::Not => {
                output.assign(self.get_operand(0).iter_cells().map(|(slot, state)| (slot ^ 1, state)))
            }
            Operation::IsNull => {
                output.assign(self.get_operand(0).iter_cells().map(|(_, state)| match state {
                    State::Failed(_) => (0, state),
                    _ => ((state == State::Null).into(), State::Valid),
                }))
            }
            Operation::In { ref slots, has_null } => self.test_membership(slots, has_null, output),
            Operation::If => {
                let results = self.get_operand(1).iter_cells().zip(self.get_operand(2).iter_cells());
                output.assign(self.get_operand(0).iter_cells().zip(results).map(|(condition, results)| {
                    match condition.1 {
                        State::Failed(_) => condition,
                        _ => std::hint::select_unpredictable(is_true(condition), results.0, results.1),
                    }
                }));
            }
            Operation::Coalesce => {
                let cells = self.get_operand(0).iter_cells().zip(self.get_operand(1).iter_cells());
                output
                    .assign(cells.map(|(first, second)| if first.1 == State::Null { second } else { first }));
            }
            Operation::Struct => {
                output.assign((0..self.rows.len()).map(|row_index| self.build_struct(row_index)))
            }
            Operation::Field(index) => {
                let read_field = create_field_reader(index, data_type);
                map_valid(self.get_operand(0), output, |slot| read_field(slot, self.storage.get_bytes(slot)));
            }
            Operation::Size => {
                let count_index = usize::from(matches!(self.get_operand_type(0), DataType::Map(_)));
                output.assign(self.get_operand(0).iter_cells().map(|(slot, state)| match state {
                    State::Valid => (read_word(self.storage.get_bytes(slot), count_index), state),
                    State::Null if !is_ansi => (u64::MAX, State::Valid),
                    _ => (0, state),
                }));
            }
            Operation::HashModulo(modulus) => self.hash_operands(modulus, output),
            Operation::Slice(length) => self.slice_arrays(length as usize, output),
        }
    }

    fn compute_arithmetic(&mut self, operator: ArithmeticOperator, output: &mut Vector) {
        let (data_type, is_ansi) = (&self.node.data_type, self.is_ansi);
        let (left_type, right_type) = (self.get_operand_type(0), self.get_operand_type(1));
        let operands = [self.get_operand(0), self.get_operand(1)];
        let to_valid_cell = |slot: u64| (slot, State::Valid);
        match left_type {
            DataType::Decimal { .. } => map_valid_pairs(operands, output, |left, right| {
                let [left, right] = [(left, left_type), (right, right_type)].map(|(slot, data_type)| {
                    (self.storage.get_value(slot, data_type).to_unscaled().unwrap_or(0), data_type.scale())
                });
                let result = compute_decimal(operator, left, right, data_type).map(|unscaled| {
                    self.storage.store_value(FieldValue::from_unscaled(unscaled, data_type), data_type)
                });
                to_cell(result, is_ansi)
            }),
            DataType::Double => map_valid_pairs(operands, output, |left, right| {
                let result = compute_double(operator, f64::from_bits(left), f64::from_bits(right));
                to_cell(result.map(f64::to_bits).map(to_valid_cell), is_ansi)
            }),
            DataType::Float => map_valid_pairs(operands, output, |left, right| {
                let [left, right] = [left, right].map(|slot| f64::from(f32::from_bits(slot as u32)));
                let result = compute_double(operator, left, right);
                to_cell(result.map(|number| to_valid_cell((number as f32).to_bits().into())), is_ansi)
            }),
            _ => {
                let bit_count = 8 * data_type.slot_bytes() as u32;
                let checks_overflow = is_ansi && left_type.is_integral() && right_type.is_integral();
                map_valid_pairs(operands, output, |left, right| {
                    let result =
                        compute_integer(operator, left as i64, right as i64, bit_count, checks_overflow);
                    to_cell(result.map(|number| to_valid_cell(number as u64)), is_ansi)
                });
            }
        }
        if is_ansi
            && !matches!(
                operator,
                ArithmeticOperator::Add | ArithmeticOperator::Subtract | ArithmeticOperator::Multiply
            )
        {
            // Spark evaluates a divisor first, and skips the dividend if it is null.
            output
                .states
                .iter_mut()
                .zip(&operands[1].states)
                .for_each(|(state, divisor)| *state = divisor.then(*state));
        }
    }

    fn compare_operands(&self, operator: ComparisonOperator, output: &mut Vector) {
        // The results for `Less`, `Equal` and `Greater`, from the lowest bit.
        let truth_table: u64 = match operator {
            ComparisonOperator::Equal | ComparisonOperator::NullSafeEqual => 0b010,
            ComparisonOperator::Less => 0b001,
            ComparisonOperator::LessOrEqual => 0b011,
            ComparisonOperator::Greater => 0b100,
            ComparisonOperator::GreaterOrEqual => 0b110,
        };
        let to_truth_cell = |ordering: Ordering| (truth_table >> (ordering as i32 + 1) & 1, State::Valid);
        let operands = [self.get_operand(0), self.get_operand(1)];
        let data_type = self.get_operand_type(0);
        if data_type.is_fixed_width() && !data_type.is_floating() {
            map_valid_pairs(operands, output, |left, right| {
                to_truth_cell((left as i64).cmp(&(right as i64)))
            });
        } else {
            map_valid_pairs(operands, output, |left, right| {
                to_truth_cell(self.storage.compare_slots(left, right, data_type))
            });
        }
        if operator == ComparisonOperator::NullSafeEqual {
            for (index, (&left, &right)) in operands[0].states.iter().zip(&operands[1].states).enumerate() {
                if output.states[index] == State::Null {
                    output.slots[index] = (left == right).into();
                    output.states[index] = if right == State::Null { State::Valid } else { right };
                }
            }
        }
    }

    fn test_membership(&self, slots: &[u64], has_null: bool, output: &mut Vector) {
        let data_type = self.get_operand_type(0);
        let to_truth_cell = |is_found: bool| {
            (u64::from(is_found), if has_null && !is_found { State::Null } else { State::Valid })
        };
        if data_type.is_fixed_width() && !data_type.is_floating() {
            map_valid(self.get_operand(0), output, |slot| {
                to_truth_cell(slots.binary_search_by_key(&(slot as i64), |&item| item as i64).is_ok())
            });
        } else {
            map_valid(self.get_operand(0), output, |slot| {
                to_truth_cell(
                    slots.binary_search_by(|&item| self.storage.compare_slots(item, slot, data_type)).is_ok(),
                )
            });
        }
    }

    fn build_struct(&mut self, row_index: usize) -> Cell {
        self.scratch.clear();
        let mut writer = UnsafeRowWriter::new(self.scratch, self.node.operands.len());
        for &operand in &self.node.operands {
            let data_type = &self.nodes[operand].data_type;
            match self.vectors[operand].get_cell(row_index) {
                (slot, State::Valid) => {
                    writer.write_value(self.storage.get_value(slot, data_type), data_type)
                }
                (_, State::Null) => writer.write_value(FieldValue::Null, data_type),
                failed_cell => return failed_cell,
            }
        }
        self.storage.store_value(FieldValue::Bytes(self.scratch), &self.node.data_type)
    }

    fn hash_operands(&self, modulus: i64, output: &mut Vector) {
        output.assign(std::iter::repeat((SEED.into(), State::Valid)));
        for position in 0..self.node.operands.len() {
            let data_type = self.get_operand_type(position);
            for (hash, (slot, state)) in output.slots.iter_mut().zip(self.get_operand(position).iter_cells())
            {
                if state == State::Valid {
                    *hash = xxhash64(self.storage.get_value(slot, data_type), data_type, *hash);
                }
            }
        }
        output.slots.iter_mut().for_each(|hash| *hash = (*hash as i64).rem_euclid(modulus) as u64);
    }

    fn slice_arrays(&mut self, length: usize, output: &mut Vector) {
        let data_type = &self.node.data_type;
        let item_type = data_type.item_type().expect("the operand of a slice is an array");
        let mut builder = UnsafeArrayBuilder::new(item_type.clone(), false);
        map_valid(self.get_operand(0), output, |slot| {
            let array = UnsafeArray::new(self.storage.get_bytes(slot), item_type);
            if array.item_count() <= length {
                return (slot, State::Valid);
            }
            builder.clear();
            array.iter_items().take(length).for_each(|item| builder.push_nullable(item));
            self.scratch.clear();
            builder.write(self.scratch);
            self.storage.store_value(FieldValue::Bytes(self.scratch), data_type)
        });
    }
}
