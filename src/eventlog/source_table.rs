//! Identifies the table that a scan reads, without retaining its name or path.

use twox_hash::XxHash64;

use crate::redact::{NamePolicy, get_table_alias, redact_identifier};

/// The table of a plan's leaf operator.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceTable {
    /// The name for output, which different tables can share.
    pub alias: String,
    /// A hash of the qualified name or the path, which is equal for all scans of one table.
    pub id: u64,
    /// The unqualified name, or the last directory of the path, if the name policy shows it.
    pub name: Option<String>,
}

impl SourceTable {
    /// `location` is the `Location` of the node's metadata, which is not truncated as in `description`.
    pub(super) fn parse(node_name: &str, description: &str, location: &str, name_policy: NamePolicy) -> Self {
        let mut tokens = node_name.split_whitespace();
        let operator_name = tokens.next().unwrap_or_default();
        // A `Scan` has its format before the table.
        let table = tokens.skip(usize::from(operator_name == "Scan")).last();
        let location = description
            .split_once(" Location: ")
            .filter(|_| location.is_empty())
            .map_or(location, |(_, text)| text);
        let path = location.split_once('[').and_then(|(_, paths)| paths.split([',', ']']).next());
        let (identity, name) = match table.or(path) {
            Some(path) if path.contains('/') => {
                let directory = trim_partitions(path);
                (directory, directory.rsplit('/').next().and_then(|name| name.split('.').next()))
            }
            Some(table) => (table, table.rsplit('.').next()),
            None => (description, None),
        };
        let alias = get_table_alias(name.unwrap_or(operator_name).trim_matches('`'));
        let name = name.and_then(|name| redact_identifier(name, name_policy));
        Self { alias, id: XxHash64::oneshot(0, identity.as_bytes()), name }
    }
}

/// Removes the last segments of `path` that select partitions or files of a table.
fn trim_partitions(mut path: &str) -> &str {
    while let Some((parent, segment)) = path.rsplit_once('/')
        && (segment.is_empty() || segment.contains(['=', '*']) || segment.starts_with("part-"))
    {
        path = parent;
    }
    path
}
