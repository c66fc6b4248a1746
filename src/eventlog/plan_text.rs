//! Parses an operator's one-line description. Columns become Spark's expression ids and keywords become
//! enums, so [`OperatorAttributes`] has no user identifier or literal.

use super::ValueExpression;
use crate::metrics::{FunctionKind, OperatorKind};
use crate::redact::{NamePolicy, redact_identifier};

/// Bounds the memory that the count in `... 3 more fields` can claim.
const MAX_HIDDEN_COUNT: usize = 10_000;

/// The attributes in an operator's description. A list is empty if it does not apply to the operator.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct OperatorAttributes {
    /// The grouping, sort, partitioning or left join keys, or the partition columns of a file write.
    pub keys: Vec<PlanExpression>,
    /// The right side's keys of a join, or the ordering of a window.
    pub other_keys: Vec<PlanExpression>,
    /// The output of a scan, a projection or a generator; the functions of an aggregate or a window.
    pub values: Vec<PlanExpression>,
    /// The types of a file scan's columns, excluding its partition columns, which come last.
    pub types: Vec<ValueExpression>,
    /// The partition count of an exchange.
    pub partitions: Option<u32>,
    /// The recognized keywords.
    pub flags: Vec<PlanFlag>,
    /// The number of an aggregate's `keys` that Spark replaced with `... 3 more fields`.
    pub hidden_key_count: usize,
    /// That number for `values`.
    pub hidden_value_count: usize,
    /// The list of aggregate or window functions is truncated or missing, and may omit one with a heap buffer.
    pub hides_functions: bool,
    /// The `limit` of a limit operator, or the rows of a window's largest sliding frame.
    pub max_buffered_rows: Option<u64>,
}

/// A Catalyst expression, reduced to its outermost function and its column references.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PlanExpression {
    /// The outermost function. `None` for a column.
    pub function: Option<FunctionKind>,
    /// The display name of `function`.
    pub function_name: &'static str,
    /// The aggregate mode, from the prefix of the function name.
    pub phase: Phase,
    /// The referenced columns, in order.
    pub inputs: Vec<ColumnRef>,
    /// The column that it defines with `AS`.
    pub alias: Option<ColumnRef>,
    /// What determines the size of its value.
    pub value: ValueExpression,
}

/// Spark's `AggregateMode`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    /// `partial_`: input rows to buffers.
    Partial,
    /// `merge_`: buffers to buffers.
    Merge,
    /// Produces the result. Also used for non-aggregate expressions.
    #[default]
    Final,
}

/// An attribute reference, such as `a#12L`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ColumnRef {
    /// Spark's expression id.
    pub id: u32,
    /// The `L` suffix, which is the only type information in a description.
    pub is_long: bool,
}

/// A column's type, reduced to what determines its size in an `UnsafeRow`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ColumnType {
    /// A primitive that fits an 8-byte slot.
    Fixed,
    /// A decimal with a precision of `digits`.
    Decimal {
        /// The `p` of `decimal(p,s)`.
        digits: u8,
    },
    /// A string or binary.
    String,
    /// An array, map or struct.
    Nested,
    /// Any other type, or none in the log.
    Unknown,
}

/// A property in the description of an operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PlanFlag {
    /// An inner or a cross join.
    Inner,
    /// The join type `LeftOuter`, which keeps unmatched left rows.
    LeftOuter,
    /// The join type `RightOuter`, which keeps unmatched right rows.
    RightOuter,
    /// A left semi or a left anti join.
    LeftSemiOrAnti,
    /// The join that Spark plans for an `EXISTS` or `IN` subquery, which adds a Boolean column.
    ExistenceJoin,
    /// A hash join builds its relation from the left child.
    BuildLeft,
    /// `rangepartitioning`, as for a global sort.
    RangePartitioning,
    /// The partitioning of a `repartition` without columns.
    RoundRobinPartitioning,
    /// An exchange that sends every row to one task.
    SinglePartition,
    /// The query calls `repartition` with a partition count.
    ExplicitPartitionCount,
    /// `coalesced`: AQE merged small adjacent partitions.
    CoalescedRead,
    /// `skewed`: AQE split skewed partitions.
    SkewedRead,
    /// `local`: AQE reads the shuffle by map task.
    LocalRead,
    /// A sort of all rows, and not of each partition.
    GlobalSort,
    /// A write of files that has no partition columns.
    UnpartitionedWrite,
}

impl PlanFlag {
    fn parse(token: &str) -> Option<Self> {
        Some(match token {
            "Inner" | "Cross" => Self::Inner,
            "LeftOuter" => Self::LeftOuter,
            "RightOuter" => Self::RightOuter,
            "LeftSemi" | "LeftAnti" => Self::LeftSemiOrAnti,
            "ExistenceJoin" => Self::ExistenceJoin,
            "BuildLeft" => Self::BuildLeft,
            "rangepartitioning" => Self::RangePartitioning,
            "RoundRobinPartitioning" => Self::RoundRobinPartitioning,
            "REPARTITION_BY_NUM" | "REPARTITION_WITH_NUM" => Self::ExplicitPartitionCount,
            "SinglePartition" => Self::SinglePartition,
            "coalesced" => Self::CoalescedRead,
            "skewed" => Self::SkewedRead,
            "local" => Self::LocalRead,
            _ => return None,
        })
    }
}

impl OperatorAttributes {
    pub(super) fn parse(kind: OperatorKind, text: &str, schema: &str) -> Self {
        let mut attributes = Self::default();
        let body = text.split_once([' ', '(']).map_or("", |(_, body)| body);
        let mut lists = find_bracketed_lists(body);
        let mut take_list = || lists.next().unwrap_or_default();
        match kind {
            _ if kind.is_aggregate() => {
                let keys = take_list();
                (attributes.keys, attributes.hidden_key_count) =
                    (parse_expressions(keys), count_hidden(keys));
                attributes.set_values(take_list());
            }
            OperatorKind::Sort => {
                attributes.keys = parse_expressions(take_list());
                attributes.flags.extend(body.contains("], true, ").then_some(PlanFlag::GlobalSort));
            }
            OperatorKind::CollectMetrics | OperatorKind::ReusedExchange => attributes.set_values(take_list()),
            OperatorKind::Expand => attributes.parse_expand(take_list(), take_list()),
            OperatorKind::Generate => attributes.parse_generate(body),
            OperatorKind::Command if text.starts_with("Execute InsertIntoHadoopFsRelationCommand ") => {
                attributes.keys = parse_expressions(take_list());
                attributes.keys.retain(|key| matches!(key.value, ValueExpression::Column(_)));
                attributes.flags.extend(attributes.keys.is_empty().then_some(PlanFlag::UnpartitionedWrite));
            }
            OperatorKind::CollectLimit | OperatorKind::CollectTail | OperatorKind::TakeOrderedAndProject => {
                attributes.max_buffered_rows =
                    split_items(body).next().and_then(|limit| limit.trim_prefix("limit=").parse().ok());
            }
            OperatorKind::Window => {
                attributes.max_buffered_rows =
                    body.split("specifiedwindowframe(").skip(1).filter_map(count_frame_rows).max();
                attributes.set_values(take_list());
                // Spark omits empty lists, so the ordering is identified by its sort directions.
                for list in find_bracketed_lists(body).skip(1).take(2) {
                    let expressions = parse_expressions(list);
                    *if list.contains(" NULLS ") {
                        &mut attributes.other_keys
                    } else {
                        &mut attributes.keys
                    } = expressions;
                }
            }
            OperatorKind::Exchange => {
                let partitioning = split_items(body).next().unwrap_or_default();
                let arguments = partitioning.split_once('(').and_then(|(_, rest)| rest.strip_suffix(')'));
                let arguments = arguments.unwrap_or("1");
                let (keys, partition_count) = arguments.rsplit_once(", ").unwrap_or(("", arguments));
                attributes.keys = parse_expressions(keys);
                attributes.partitions = partition_count.parse().ok();
                attributes.flags = parse_flags(body);
            }
            OperatorKind::AQEShuffleRead | OperatorKind::CustomShuffleReader => {
                attributes.flags = body.split(' ').filter_map(PlanFlag::parse).collect();
            }
            _ if kind.lists_output() => {
                attributes.set_values(take_list());
                attributes.types = ValueExpression::parse_fields(
                    schema.strip_circumfix("struct<", '>').unwrap_or_default(),
                    0,
                );
            }
            _ if kind.is_join() || kind == OperatorKind::WindowGroupLimit => {
                attributes.keys = parse_expressions(take_list());
                attributes.other_keys = parse_expressions(take_list());
                attributes.flags = parse_flags(body.trim_prefix("skew=true) "));
            }
            _ => {}
        }
        // Every buffer of a hash aggregate has a fixed size.
        if kind.evaluates_aggregate_functions() && kind != OperatorKind::HashAggregate {
            let functions = find_bracketed_lists(body).nth(usize::from(kind.is_aggregate()));
            attributes.hides_functions = functions.is_none_or(|list| count_hidden(list) > 0);
        }
        attributes
    }

    /// Whether the description has `flag`.
    pub fn has(&self, flag: PlanFlag) -> bool {
        self.flags.contains(&flag)
    }

    /// For a join: whether it is a full outer one, the only type that has no flag.
    pub fn is_full_outer_join(&self) -> bool {
        self.flags.iter().all(|&flag| flag == PlanFlag::BuildLeft)
    }

    fn set_values(&mut self, list: &str) {
        (self.values, self.hidden_value_count) = (parse_expressions(list), count_hidden(list));
    }

    /// Each `output` column takes its value from one of the `projections`.
    fn parse_expand(&mut self, projections: &str, output: &str) {
        self.set_values(output);
        // Older releases print a projection as `List(...)` or `ArrayBuffer(...)`.
        let lists = split_items(projections)
            .filter_map(|list| list.split_once(['[', '('])?.1.strip_suffix([']', ')']));
        let mut projections: Vec<_> = lists.map(split_expressions).collect();
        for output in &mut self.values {
            let values: Vec<_> =
                projections.iter_mut().filter_map(Iterator::next).map(ValueExpression::parse).collect();
            if values.iter().any(|value| *value != output.value) {
                output.define_column(ValueExpression::Choice(values));
            }
        }
    }

    /// Parses `generator(...), [passed columns], outer, [generated columns]`, where an empty list is omitted.
    fn parse_generate(&mut self, body: &str) {
        let mut items = split_items(body);
        let generator = ValueExpression::parse(items.next().unwrap_or_default());
        let mut lists: Vec<_> = items.filter_map(|item| item.strip_circumfix('[', ']')).collect();
        let mut generated_columns = parse_expressions(lists.pop().unwrap_or_default());
        self.set_values(lists.pop().unwrap_or_default());
        // `posexplode` outputs the position before the element.
        if let Some(element) = generated_columns.last_mut() {
            element.define_column(generator);
        }
        self.values.append(&mut generated_columns);
    }
}

/// The distinct columns in the keys of the operator that `text` describes, if `name_policy` shows them.
pub(super) fn list_key_names(kind: OperatorKind, text: &str, name_policy: NamePolicy) -> Vec<String> {
    use OperatorKind::{Command, Exchange, Sort, Window, WindowGroupLimit};
    let mut lists = find_bracketed_lists(text);
    let keys = match kind {
        _ if name_policy == NamePolicy::Redact => None,
        Exchange => split_items(text).next(),
        Window => lists.nth(1),
        Command | Sort | WindowGroupLimit => lists.next(),
        _ if kind.is_aggregate() || kind.is_join() => lists.next(),
        _ => None,
    };
    // A column is its name, `#` and its id.
    let pieces = Vec::from_iter(keys.unwrap_or_default().split('#'));
    let mut names = Vec::new();
    for piece in &pieces[..pieces.len() - 1] {
        let name = piece.rsplit(|letter: char| !letter.is_alphanumeric() && letter != '_').next();
        let name = name.and_then(|name| redact_identifier(name, name_policy));
        if let Some(name) = name.filter(|name| !names.contains(name)) {
            names.push(name);
        }
    }
    names
}

/// The items of `list`, without a truncation marker or the plan id that follows a subquery.
fn split_expressions(list: &str) -> impl Iterator<Item = &str> {
    split_items(list).filter(|item| !item.starts_with("...") && !item.starts_with("[id=#"))
}

fn parse_expressions(list: &str) -> Vec<PlanExpression> {
    split_expressions(list).map(PlanExpression::parse).collect()
}

impl PlanExpression {
    /// Makes a column reference the alias of `value`.
    fn define_column(&mut self, value: ValueExpression) {
        if let ValueExpression::Column(column) = self.value {
            (self.alias, self.value) = (Some(column), value);
        }
    }

    fn parse(text: &str) -> Self {
        let alias_split = text
            .rsplit_once(" AS ")
            .filter(|(_, alias)| parse_columns(alias).count() == 1 && !alias.ends_with(')'));
        let (text, alias) =
            alias_split.map_or((text, None), |(value, alias)| (value, parse_columns(alias).next()));
        let value = ValueExpression::parse(text);
        let mut expression = Self { alias, inputs: parse_columns(text).collect(), value, ..Self::default() };
        // `sum(x)#31` is the column that holds an aggregate's result, not a call.
        let is_column = |rest: &str| rest.rsplit_once(')').is_some_and(|(_, suffix)| suffix.starts_with('#'));
        // Spark rescales a window's `sum` or `avg` of decimals in the same expression.
        let is_window = text.contains(" windowspecdefinition(");
        let call = if is_window { text.trim_prefix("MakeDecimal(").trim_prefix("cast((") } else { text };
        if let Some((name, _)) = call.split_once('(').filter(|(_, rest)| !is_column(rest)) {
            let (phase, name) = match name.split_once('_') {
                Some(("partial", name)) => (Phase::Partial, name),
                Some(("merge", name)) => (Phase::Merge, name),
                Some(("finalmerge", name)) => (Phase::Final, name),
                _ => (Phase::Final, name),
            };
            let (kind, known_name) = FunctionKind::from_name(name);
            expression.function = Some(kind);
            expression.function_name = known_name;
            expression.phase = phase;
        }
        expression
    }
}

/// The count in a final `... 3 more fields`.
fn count_hidden(list: &str) -> usize {
    let marker = list.trim_suffix('s').strip_suffix(" more field").and_then(|list| list.rsplit_once("... "));
    marker.and_then(|(_, count)| count.parse().ok()).unwrap_or(0).min(MAX_HIDDEN_COUNT)
}

/// The maximum row count that a frame buffers, from `arguments` such as `RowFrame, -6, currentrow$())`.
/// `None` for a frame with an unbounded side, which stores only a running result.
fn count_frame_rows(arguments: &str) -> Option<u64> {
    let mut arguments = split_items(arguments);
    let [frame_type, lower, upper] = std::array::from_fn(|_| arguments.next().unwrap_or_default());
    if lower.starts_with("unbounded") || upper.starts_with("unbounded") {
        return None;
    }
    let parse_offset = |bound: &str| match bound.split(')').next()? {
        "currentrow$(" => Some(0),
        offset => offset.parse::<i64>().ok(),
    };
    Some(match (frame_type, parse_offset(lower), parse_offset(upper)) {
        ("RowFrame", Some(lower), Some(upper)) => upper.abs_diff(lower).saturating_add(1),
        _ => u64::MAX,
    })
}

fn parse_flags(body: &str) -> Vec<PlanFlag> {
    split_items(body).filter_map(|item| PlanFlag::parse(item.split('(').next()?)).collect()
}

pub(super) fn parse_columns(text: &str) -> impl Iterator<Item = ColumnRef> {
    text.split('#').skip(1).filter_map(|suffix| {
        let (id, rest) = suffix.split_at(suffix.bytes().take_while(u8::is_ascii_digit).count());
        Some(ColumnRef { id: id.parse().ok()?, is_long: rest.starts_with('L') })
    })
}

/// Splits `text` at the commas that are not nested in brackets.
pub(super) fn split_top_level<'a>(
    text: &'a str,
    open_brackets: &'a [u8],
    close_brackets: &'a [u8],
) -> impl Iterator<Item = &'a str> {
    let mut depth = 0usize;
    let is_separator = move |character: char| {
        let byte = u8::try_from(character).unwrap_or(0);
        depth = (depth + usize::from(open_brackets.contains(&byte)))
            .saturating_sub(close_brackets.contains(&byte).into());
        character == ',' && depth == 0
    };
    text.split(is_separator).map(str::trim).filter(|item| !item.is_empty())
}

pub(super) fn split_items(text: &str) -> impl Iterator<Item = &str> {
    split_top_level(text, b"([", b")]")
}

/// The contents of each outermost `[...]`.
fn find_bracketed_lists(text: &str) -> impl Iterator<Item = &str> {
    let (mut depth, mut start) = (0usize, 0);
    memchr::memchr2_iter(b'[', b']', text.as_bytes()).filter_map(move |offset| {
        if text.as_bytes()[offset] == b'[' {
            start = if depth == 0 { offset + 1 } else { start };
            depth += 1;
            return None;
        }
        depth = depth.checked_sub(1)?;
        (depth == 0).then(|| &text[start..offset])
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_attributes(text: &str) -> OperatorAttributes {
        OperatorAttributes::parse(OperatorKind::from_name(text.split([' ', '(']).next().unwrap()), text, "")
    }

    fn collect_ids(expressions: &[PlanExpression]) -> Vec<u32> {
        expressions.iter().flat_map(|expression| &expression.inputs).map(|column| column.id).collect()
    }

    #[test]
    fn parses_keys_and_flags_of_each_operator_kind() {
        use PlanFlag::*;
        type FlagCase = (&'static str, &'static [u32], &'static [u32], &'static [PlanFlag]);
        let cases: [FlagCase; 7] = [
            ("Sort [a#1 ASC NULLS FIRST, b#2L DESC NULLS LAST], true, 0", &[1, 2], &[], &[GlobalSort]),
            ("SortMergeJoin(skew=true) [a#1L], [b#2L], LeftOuter", &[1], &[2], &[LeftOuter]),
            ("BroadcastHashJoin [a#1], [b#2], Inner, BuildLeft, false", &[1], &[2], &[Inner, BuildLeft]),
            (
                "Exchange hashpartitioning(a#1L, b#2, 9), REPARTITION_BY_NUM",
                &[1, 2],
                &[],
                &[ExplicitPartitionCount],
            ),
            ("AQEShuffleRead coalesced and skewed", &[], &[], &[CoalescedRead, SkewedRead]),
            ("Window [rank(b#2) AS r#3], [a#1], [b#2 ASC NULLS FIRST]", &[1], &[2], &[]),
            ("Window [rank(b#2) AS r#3], [b#2 ASC NULLS FIRST]", &[], &[2], &[]),
        ];
        for (text, keys, other_keys, flags) in cases {
            let attributes = parse_attributes(text);
            assert_eq!(
                (&collect_ids(&attributes.keys)[..], &collect_ids(&attributes.other_keys)[..]),
                (keys, other_keys),
                "{text}"
            );
            assert_eq!(attributes.flags, flags, "{text}");
        }
    }

    #[test]
    fn parses_buffered_row_count_of_limits_and_frames() {
        let format_window =
            |frame| format!("Window [sum(a#1) windowspecdefinition(specifiedwindowframe({frame})) AS s#2]");
        for (text, expected) in [
            ("CollectLimit 21".to_owned(), Some(21)),
            ("CollectLimit -1, 5".to_owned(), None),
            ("TakeOrderedAndProject(limit=100, offset=5, orderBy=[a#1], output=[a#1])".to_owned(), Some(100)),
            (format_window("RowFrame, -6, currentrow$()"), Some(7)),
            (format_window("RowFrame, -1, -1"), Some(1)),
            (format_window("RowFrame, unboundedpreceding$(), 3"), None),
            (format_window("RangeFrame, -6, currentrow$()"), Some(u64::MAX)),
        ] {
            assert_eq!(parse_attributes(&text).max_buffered_rows, expected, "{text}");
        }
    }

    #[test]
    fn parses_exchange_partition_count() {
        for (partitioning, partition_count) in
            [("hashpartitioning(a#1, 200)", 200), ("RoundRobinPartitioning(8)", 8), ("SinglePartition", 1)]
        {
            assert_eq!(
                parse_attributes(&format!("Exchange {partitioning}, true, [id=#9]")).partitions,
                Some(partition_count)
            );
        }
    }

    #[test]
    fn parses_function_kind_and_phase() {
        let attributes = parse_attributes(
            "HashAggregate(keys=[a#1], functions=[partial_sum(b#2), count(distinct c#3), pay(d#4)])",
        );
        let functions: Vec<_> =
            attributes.values.iter().map(|value| (value.function.unwrap(), value.phase)).collect();
        let expected = [
            (FunctionKind::Sum, Phase::Partial),
            (FunctionKind::Numeric { field_count: 1 }, Phase::Final),
            (FunctionKind::Unknown, Phase::Final),
        ];
        assert_eq!(functions, expected);
    }

    #[test]
    fn finds_window_function_inside_decimal_rescaling() {
        let attributes = parse_attributes(
            "Window [MakeDecimal(sum(UnscaledValue(a#1)) windowspecdefinition(b#2),17,2) AS s#3, \
             cast((avg(UnscaledValue(a#1)) windowspecdefinition(b#2) / 100.0) as decimal(11,6)) AS m#4], [b#2]",
        );
        assert_eq!(Vec::from_iter(attributes.values.iter().map(|value| value.function_name)), ["sum", "avg"]);
    }

    #[test]
    fn parses_scan_column_types_and_ids() {
        use ValueExpression::{Struct, Typed};
        let schema = "struct<id:bigint,pay:decimal(15,2),home:struct<city:string,zip:int>>";
        let attributes = OperatorAttributes::parse(
            OperatorKind::FileScan,
            "FileScan parquet db.people[id#0L,pay#1,home#2] Batched: true",
            schema,
        );
        assert_eq!(
            attributes.types,
            [
                Typed(ColumnType::Fixed),
                Typed(ColumnType::Decimal { digits: 15 }),
                Struct(vec![Typed(ColumnType::String), Typed(ColumnType::Fixed)])
            ]
        );
        assert_eq!(collect_ids(&attributes.values), [0, 1, 2]);
    }
}
