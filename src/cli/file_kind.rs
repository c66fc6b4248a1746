//! Recognizes files that are neither a scenario nor an event log, and says what to do with each.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::{Error, eventlog, logstore};

/// The length of the prefix by which a file is recognized.
pub const HEAD_BYTES: u64 = 4096;

const EXTENSIONS: [(FileKind, &str); 7] = [
    (FileKind::Scenario, "toml"),
    (FileKind::Sql, "sql hql"),
    (FileKind::Program, "py scala java r ipynb jar whl"),
    (FileKind::ShellScript, "sh bash"),
    (FileKind::Table, "parquet csv tsv"),
    (FileKind::OtherData, "orc avro xlsx"),
    (FileKind::Settings, "conf properties"),
];
const SQL_KEYWORDS: &str = "select with insert create merge cache use set drop";

/// The kind of a file that a command cannot read.
#[derive(Clone, Copy, PartialEq)]
pub enum FileKind {
    Scenario,
    Sql,
    Program,
    ShellScript,
    /// Parquet or CSV, which a scenario can read.
    Table,
    OtherData,
    Settings,
    StoredResult,
}

impl FileKind {
    /// Recognizes a file by its extension or else its content, and a directory by its Parquet files.
    /// `None` for an event log.
    pub fn from_path(path: &Path) -> Option<Self> {
        if path.is_dir() {
            let pattern = format!("{}/**/*.parquet", glob::Pattern::escape(path.to_str()?));
            return (!eventlog::is_log(path) && glob::glob(&pattern).ok()?.next().is_some())
                .then_some(Self::Table);
        }
        let mut head = Vec::new();
        File::open(Some(path).filter(|path| path.is_file())?)
            .ok()?
            .take(HEAD_BYTES)
            .read_to_end(&mut head)
            .ok()?;
        let name = path.file_name()?.to_string_lossy().to_ascii_lowercase();
        let extension = name.trim_suffix(".gz").rsplit_once('.').unwrap_or_default().1;
        let entry = EXTENSIONS.iter().find(|(_, names)| names.split(' ').any(|name| name == extension));
        entry.map(|&(kind, _)| kind).or_else(|| Self::from_content(&head))
    }

    /// Recognizes a file by its first bytes. `None` for an event log.
    pub fn from_content(head: &[u8]) -> Option<Self> {
        let text = encoding_rs::UTF_8.decode(head).0.to_ascii_lowercase();
        let mut words = text.split_whitespace();
        Some(match words.next()? {
            _ if eventlog::has_log_signature(head) => return None,
            _ if head.starts_with(b"PAR1") => Self::Table,
            _ if head.starts_with(b"ORC") || head.starts_with(b"Obj\x01") => Self::OtherData,
            _ if text.contains("[[steps]]") => Self::Scenario,
            word if word.starts_with('{') && text.contains("\"format_version\"") => Self::StoredResult,
            word if (SQL_KEYWORDS.split(' ').any(|keyword| keyword == word.trim_start_matches('('))
                || word.starts_with("--")
                || word.starts_with("/*"))
                && !text.contains("spark-submit") =>
            {
                Self::Sql
            }
            "import" | "from" | "package" => Self::Program,
            word if word.starts_with("#!") && text.lines().next()?.contains("python") => Self::Program,
            word if word.starts_with("#!") || text.contains("spark-submit") => Self::ShellScript,
            _ => return None,
        })
    }

    /// The error for the argument `path`, which is of this kind. It does not quote the file.
    pub fn to_error(self, path: &Path) -> Error {
        const LOG_HELP: &str = "run it once in Spark with --conf spark.eventLog.enabled=true, and pass the log from \
            spark.eventLog.dir\nhelp: a run on a sample is enough: `spillbench run LOG --set data_scale=100` predicts the full size";
        let label = logstore::format_label(path);
        let name = label.display();
        let (description, help) = match self {
            Self::Scenario => ("a scenario, not an event log", format!("use `spillbench run {name}`")),
            Self::Sql => ("SQL, not an event log", format!("use `spillbench run {name} --table NAME=PATH`")),
            Self::Program => ("a program, not a scenario or an event log", LOG_HELP.to_owned()),
            Self::ShellScript => (
                "a shell script, not a scenario or an event log",
                format!("`spillbench explain {}` shows the memory of its spark-submit command\nhelp: for a prediction, {LOG_HELP}", path.display()),
            ),
            Self::Table => (
                "data, not a scenario or an event log",
                format!(
                    "write a query on it in a .sql file, and use `spillbench run query.sql --table {}`",
                    crate::shell::quote_word(&format!("data={name}"))
                ),
            ),
            Self::OtherData => (
                "data, not a scenario or an event log",
                "convert it to Parquet or CSV and give it to a query with --table, or pass the event log of a job that reads it".to_owned(),
            ),
            Self::Settings => (
                "a file of settings, not a scenario or an event log",
                format!("pass it with a flag, as in `spillbench explain --properties-file {name}`"),
            ),
            Self::StoredResult => (
                "a stored result, not a scenario or an event log",
                "pass it to `spillbench report` or `spillbench compare`".to_owned(),
            ),
        };
        Error::Input(format!("{name} is {description}\nhelp: {help}"))
    }
}
