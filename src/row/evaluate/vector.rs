//! The values of one expression for a chunk of rows.

use std::cmp::Ordering;

use super::ArithmeticError;
use crate::row::unsafe_row::{append_padded, encode_big_integer, encode_slot, read_slot_bytes};
use crate::row::{DataType, FieldValue, compare_values};

/// Set in the slot of a variable-width value that is in the arena. A value has less than 2 GiB.
const ARENA_FLAG: u64 = 1 << 31;

/// Whether a row has a value. An error propagates like a null, so it fails the task only if it reaches the root:
/// every operand can be evaluated for every row, including those that Spark's conditionals skip.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Valid,
    Null,
    Failed(ArithmeticError),
}

impl State {
    /// Returns this state unless it is valid, and otherwise `next_state`.
    #[inline]
    pub fn then(self, next_state: Self) -> Self {
        if self == Self::Valid { next_state } else { self }
    }
}

/// A slot and its state. An integer is sign-extended, and a variable-width value is a reference into [`Storage`].
/// Unless the state is valid, the slot is arbitrary.
pub(super) type Cell = (u64, State);

pub(super) const NULL_CELL: Cell = (0, State::Null);

#[inline]
pub(super) fn is_true((slot, state): Cell) -> bool {
    (state == State::Valid) & (slot != 0)
}

/// One cell per row of a chunk.
#[derive(Clone, Default)]
pub(super) struct Vector {
    pub slots: Vec<u64>,
    pub states: Vec<State>,
}

impl Vector {
    #[inline]
    pub fn get_cell(&self, row_index: usize) -> Cell {
        (self.slots[row_index], self.states[row_index])
    }

    #[inline]
    pub fn iter_cells(&self) -> impl Iterator<Item = Cell> {
        self.slots.iter().copied().zip(self.states.iter().copied())
    }

    /// Overwrites the cells with `cells`.
    #[inline]
    pub fn assign(&mut self, cells: impl Iterator<Item = Cell>) {
        for ((slot, state), cell) in self.slots.iter_mut().zip(&mut self.states).zip(cells) {
            (*slot, *state) = cell;
        }
    }

    /// Returns the error of the first row that failed.
    pub fn check(&self) -> Result<(), ArithmeticError> {
        self.states
            .iter()
            .try_for_each(|state| if let State::Failed(error) = state { Err(*error) } else { Ok(()) })
    }
}

/// The bytes that variable-width cells refer to: the input rows, and an arena of literals and computed values.
pub(super) struct Storage<'a> {
    pub input: &'a [u8],
    pub arena: &'a mut Vec<u8>,
}

impl Storage<'_> {
    #[inline]
    pub fn get_bytes(&self, slot: u64) -> &[u8] {
        read_slot_bytes(self.get_container(slot), slot & !ARENA_FLAG)
    }

    /// Decodes the `slot` of a valid cell.
    #[inline]
    pub fn get_value(&self, slot: u64, data_type: &DataType) -> FieldValue<'_> {
        let unflagged_slot = if data_type.is_fixed_width() { slot } else { slot & !ARENA_FLAG };
        FieldValue::from_slot(unflagged_slot, self.get_container(slot), data_type)
    }

    /// Compares the values of two valid cells of `data_type`.
    #[inline]
    pub fn compare_slots(&self, left: u64, right: u64, data_type: &DataType) -> Ordering {
        compare_values(self.get_value(left, data_type), self.get_value(right, data_type), data_type)
    }

    /// Returns the cell of `value`, which is copied to the arena if it has a variable width.
    #[inline]
    pub fn store_value(&mut self, value: FieldValue<'_>, data_type: &DataType) -> Cell {
        let slot = match value {
            FieldValue::Null => return NULL_CELL,
            FieldValue::Long(long_value) => long_value as u64,
            FieldValue::Double(_) => value.to_slot(data_type),
            FieldValue::Decimal(unscaled) => {
                let (bytes, length) = encode_big_integer(unscaled);
                let slot = encode_slot(self.arena.len(), length) | ARENA_FLAG;
                self.arena.extend_from_slice(&bytes);
                slot
            }
            FieldValue::Bytes(bytes) => {
                let offset = self.arena.len();
                encode_slot(offset, append_padded(self.arena, |arena| arena.extend_from_slice(bytes)))
                    | ARENA_FLAG
            }
        };
        (slot, State::Valid)
    }

    #[inline]
    fn get_container(&self, slot: u64) -> &[u8] {
        if slot & ARENA_FLAG == 0 { self.input } else { self.arena }
    }
}

/// Returns the slot of the part of the value at `parent_slot` that `child_slot` locates within that value.
#[inline]
pub(super) fn nest_slot(parent_slot: u64, child_slot: u64) -> u64 {
    (parent_slot & !(ARENA_FLAG - 1)) + child_slot
}
