//! Expressions compiled to a list of nodes, which is evaluated node by node for a chunk of rows.

use std::ops::Range;

use hashbrown::HashMap;

use super::cast::has_same_layout;
use super::kernel::{Kernel, Node, Operation};
use super::vector::{State, Storage, Vector};
use crate::row::expression::{Expression, Value};
use crate::row::{DataType, FRAME_HEADER_BYTES, SchemaField, read_frame};

/// A chunk's vectors should fit in the CPU cache: it has at most this many rows, and this many cells in all.
const MAX_CHUNK_ROWS: usize = 1024;
const MAX_CHUNK_CELLS: usize = 1 << 16;

/// Compiles expressions. Equal subexpressions share one node.
pub(super) struct ProgramBuilder<'a> {
    schema: &'a [SchemaField],
    nodes: Vec<Node>,
    node_indexes: HashMap<Node, usize>,
    arena: Vec<u8>,
}

impl<'a> ProgramBuilder<'a> {
    pub fn new(schema: &'a [SchemaField]) -> Self {
        Self { schema, nodes: Vec::new(), node_indexes: HashMap::new(), arena: Vec::new() }
    }

    /// Returns the index of the node that computes `expression`.
    pub fn add_expression(&mut self, expression: &Expression<usize>) -> usize {
        let mut operands = Vec::from_iter(
            expression.list_operands().into_iter().map(|operand| self.add_expression(operand)),
        );
        let get_type = |position: usize| &self.nodes[operands[position]].data_type;
        let (operation, data_type) = match expression {
            Expression::Column(column) => return self.add_column(*column),
            Expression::Literal { value, data_type } => {
                (Operation::Literal(self.store_literal(value, data_type)), data_type.clone())
            }
            Expression::Cast { data_type, .. } if has_same_layout(get_type(0), data_type) => {
                return operands[0];
            }
            Expression::Cast { data_type, .. } => (Operation::Cast, data_type.clone()),
            Expression::Arithmetic { operator, data_type, .. } => {
                (Operation::Arithmetic(*operator), data_type.clone())
            }
            Expression::Compare { operator, .. } => (Operation::Compare(*operator), DataType::Boolean),
            Expression::And(..) => (Operation::Connective { deciding_value: false }, DataType::Boolean),
            Expression::Or(..) => (Operation::Connective { deciding_value: true }, DataType::Boolean),
            Expression::Not(_) => (Operation::Not, DataType::Boolean),
            Expression::IsNull(_) => (Operation::IsNull, DataType::Boolean),
            Expression::In { values, .. } => {
                let data_type = get_type(0).clone();
                let mut slots =
                    Vec::from_iter(values.iter().filter_map(|value| self.store_literal(value, &data_type)));
                let storage = Storage { input: &[], arena: &mut self.arena };
                slots.sort_by(|&left, &right| storage.compare_slots(left, right, &data_type));
                (Operation::In { has_null: slots.len() < values.len(), slots }, DataType::Boolean)
            }
            Expression::Case { .. } => return self.add_chain(Operation::If, &operands, 2),
            Expression::Coalesce(_) => return self.add_chain(Operation::Coalesce, &operands, 1),
            Expression::Struct(fields) => {
                let fields = fields.iter().enumerate().map(|(position, (name, _))| SchemaField {
                    name: name.clone(),
                    data_type: get_type(position).clone(),
                });
                (Operation::Struct, DataType::Struct(fields.collect()))
            }
            Expression::Field { index, .. } => match get_type(0) {
                DataType::Struct(fields) => (Operation::Field(*index), fields[*index].data_type.clone()),
                data_type => unreachable!("{data_type} has no fields"),
            },
            Expression::Size(_) => (Operation::Size, DataType::Int),
            Expression::HashModulo { columns, modulus } => {
                operands.extend(columns.iter().map(|&column| self.add_column(column)));
                (Operation::HashModulo(*modulus), DataType::Long)
            }
            Expression::Slice { list, length } => {
                operands.push(self.add_column(*list));
                (Operation::Slice(*length), self.schema[*list].data_type.clone())
            }
        };
        self.add_node(Node { operation, operands, data_type })
    }

    pub fn finish(self, is_ansi: bool) -> Program {
        Program {
            vectors: vec![Vector::default(); self.nodes.len()],
            nodes: self.nodes,
            literal_bytes: self.arena.len(),
            arena: self.arena,
            rows: Vec::new(),
            scratch: Vec::new(),
            is_ansi,
        }
    }

    fn add_column(&mut self, column: usize) -> usize {
        let data_type = self.schema[column].data_type.clone();
        self.add_node(Node { operation: Operation::Column(column), operands: Vec::new(), data_type })
    }

    /// Folds `operands` from the last one, which is the default. Each node takes `step` more of them.
    fn add_chain(&mut self, operation: Operation, operands: &[usize], step: usize) -> usize {
        let (&default_node, alternatives) = operands.split_last().expect("a conditional has a default");
        let data_type = self.nodes[default_node].data_type.clone();
        alternatives.rchunks(step).fold(default_node, |fallback_node, alternative| {
            let operands = [alternative, &[fallback_node]].concat();
            self.add_node(Node { operation: operation.clone(), operands, data_type: data_type.clone() })
        })
    }

    fn add_node(&mut self, node: Node) -> usize {
        *self.node_indexes.entry(node).or_insert_with_key(|node| {
            self.nodes.push(node.clone());
            self.nodes.len() - 1
        })
    }

    fn store_literal(&mut self, value: &Value, data_type: &DataType) -> Option<u64> {
        let (slot, state) =
            Storage { input: &[], arena: &mut self.arena }.store_value(value.as_field_value(), data_type);
        (state == State::Valid).then_some(slot)
    }
}

/// Compiled expressions, and their values for the chunk of rows that was evaluated last.
pub(super) struct Program {
    pub nodes: Vec<Node>,
    /// The values of each node.
    pub vectors: Vec<Vector>,
    /// The location of each row of the chunk in the input.
    pub rows: Vec<Range<usize>>,
    /// The literals, in the first `literal_bytes`, then the values computed for the chunk.
    pub arena: Vec<u8>,
    literal_bytes: usize,
    scratch: Vec<u8>,
    is_ansi: bool,
}

impl Program {
    /// Evaluates the next chunk of `frames`, which starts at `offset`. Returns the offset after the chunk.
    pub fn evaluate_chunk(&mut self, frames: &[u8], mut offset: usize) -> usize {
        let max_row_count = (MAX_CHUNK_CELLS / self.nodes.len().max(1)).clamp(1, MAX_CHUNK_ROWS);
        self.rows.clear();
        while offset < frames.len() && self.rows.len() < max_row_count {
            let start = offset + FRAME_HEADER_BYTES;
            offset = start + read_frame(frames, offset).len();
            self.rows.push(start..offset);
        }
        self.run_kernels(frames);
        offset
    }

    /// Evaluates a chunk that consists of `row`.
    pub fn evaluate_row(&mut self, row: &[u8]) {
        self.rows.clear();
        self.rows.push(0..row.len());
        self.run_kernels(row);
    }

    fn run_kernels(&mut self, input: &[u8]) {
        self.arena.truncate(self.literal_bytes);
        let mut storage = Storage { input, arena: &mut self.arena };
        for (index, node) in self.nodes.iter().enumerate() {
            let (vectors, later_vectors) = self.vectors.split_at_mut(index);
            let output = &mut later_vectors[0];
            if matches!(node.operation, Operation::Literal(_)) && output.slots.len() == self.rows.len() {
                continue;
            }
            output.slots.resize(self.rows.len(), 0);
            output.states.resize(self.rows.len(), State::Null);
            let kernel = Kernel {
                node,
                nodes: &self.nodes,
                vectors,
                rows: &self.rows,
                storage: &mut storage,
                scratch: &mut self.scratch,
                is_ansi: self.is_ansi,
            };
            kernel.run(output);
        }
    }
}
