//! The arguments that select a scenario and override its settings.

use std::fs::File;
use std::io::{self, Cursor, Read};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::file_kind::{self, FileKind};
use super::names::NameArgs;
use super::{import, output, scenarios};
use crate::conf::Properties;
use crate::diagnostic::Source;
use crate::eventlog::{self, Application};
use crate::logstore::{self, LogLocation};
use crate::redact::NamePolicy;
use crate::scenario::{Check, Document, Override, Scenario, library};
use crate::{Error, Result, engine};

/// A scenario source with its overrides.
#[derive(Debug, clap::Args)]
pub struct ScenarioArgs {
    /// A scenario file, a .sql file, a built-in scenario, an event log, an application's History Server URL, or - for standard input
    #[arg(value_name = "SCENARIO", value_hint = clap::ValueHint::FilePath)]
    pub path: PathBuf,
    #[command(flatten)]
    pub names: NameArgs,
    #[command(flatten)]
    pub changes: OverrideArgs,
}

/// Overrides of the scenario file, in ascending order of precedence.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Settings")]
pub struct OverrideArgs {
    /// Select a variant of the scenario
    #[arg(long, value_name = "NAME")]
    pub variant: Option<String>,
    /// Read a table from Parquet or CSV: a file, a directory or a glob
    #[arg(long, value_name = "NAME=PATH")]
    table: Vec<String>,
    /// Read Spark settings from a spark-defaults.conf or a vendor's JSON. A later file takes precedence
    #[arg(long, value_name = "FILE", alias = "extra-properties-file")]
    properties_file: Vec<PathBuf>,
    /// Set a Spark key, as with spark-submit
    #[arg(long, short, value_name = "KEY=VALUE")]
    conf: Vec<String>,
    /// spark.executor.memory
    #[arg(long, value_name = "SIZE", overrides_with = "executor_memory")]
    executor_memory: Option<String>,
    /// spark.executor.cores
    #[arg(long, value_name = "N", overrides_with = "executor_cores")]
    executor_cores: Option<String>,
    /// spark.executor.instances
    #[arg(long, value_name = "N", overrides_with = "num_executors")]
    num_executors: Option<String>,
    /// spark.cores.max
    #[arg(long, value_name = "N", overrides_with = "total_executor_cores")]
    total_executor_cores: Option<String>,
    /// spark.driver.memory
    #[arg(long, value_name = "SIZE", overrides_with = "driver_memory")]
    driver_memory: Option<String>,
    /// spark.driver.cores
    #[arg(long, value_name = "N", overrides_with = "driver_cores")]
    driver_cores: Option<String>,
    /// Set a Spark key, or a scenario path such as tables.events.rows or steps.0.limit
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

/// Overrides for commands that run no engine. In the others, `--master` selects the Spark engine's cluster.
#[derive(Debug, clap::Args)]
pub struct SubmitArgs {
    #[command(flatten)]
    changes: OverrideArgs,
    /// spark.master
    #[arg(long, value_name = "URL", overrides_with = "master")]
    master: Option<String>,
    /// spark.submit.deployMode
    #[arg(long, value_name = "MODE", overrides_with = "deploy_mode")]
    deploy_mode: Option<String>,
}

impl SubmitArgs {
    /// All overrides, from the lowest precedence to the highest.
    pub fn collect_overrides(&self) -> Result<Vec<Override>> {
        let mut overrides = self.changes.collect_overrides()?;
        for (flag, key, value) in [
            ("--master", "spark.master", &self.master),
            ("--deploy-mode", "spark.submit.deployMode", &self.deploy_mode),
        ] {
            overrides.extend(value.as_ref().map(|value| Override::from_flag(flag, key, value)));
        }
        Ok(overrides)
    }
}

impl ScenarioArgs {
    /// Reads the scenario file, event log or built-in scenario, under the `--show-names` policy.
    pub fn load_document(&self) -> Result<Document> {
        self.load_document_from(&self.path)
    }

    /// As [`Self::load_document`], for another `path`.
    pub fn load_document_from(&self, path: &Path) -> Result<Document> {
        let policy = self.names.policy();
        Ok(read_document(path, policy)?.with_name_policy(policy))
    }

    /// Loads the scenario with its overrides, and validates it with `check`.
    pub fn load_scenario(&self, check: Check<'_>) -> Result<Scenario> {
        self.load_document()?.checked_scenario(&self.changes.collect_overrides()?, check)
    }
}

/// Reads `path` with names redacted, for commands that have no `--show-names` flag.
pub fn load_redacted_document(path: &Path) -> Result<Document> {
    read_document(path, NamePolicy::Redact)
}

/// The content of a `SCENARIO` argument.
pub enum ScenarioInput {
    /// A scenario.
    Document(Box<Document>),
    /// An event log, and its import.
    EventLog(Box<Application>, Box<Document>),
    /// The text of a shell script, which only `explain` accepts.
    ShellScript(Arc<Source>),
}

fn read_document(path: &Path, name_policy: NamePolicy) -> Result<Document> {
    Ok(read_document_with_log(path, name_policy)?.0)
}

/// Reads a `SCENARIO` argument, and also returns its application if it is an event log.
pub fn read_document_with_log(
    path: &Path,
    name_policy: NamePolicy,
) -> Result<(Document, Option<Application>)> {
    match read_input(path, name_policy)? {
        ScenarioInput::Document(document) => Ok((*document, None)),
        ScenarioInput::EventLog(application, document) => Ok((*document, Some(*application))),
        ScenarioInput::ShellScript(_) => Err(FileKind::ShellScript.to_error(path)),
    }
}

/// Reads a `SCENARIO` argument. A file takes precedence over a built-in scenario of the same name.
pub fn read_input(path: &Path, name_policy: NamePolicy) -> Result<ScenarioInput> {
    let name = path.to_string_lossy();
    let is_file = path.exists() && !path.is_dir();
    let document = match library::find_text(&name) {
        _ if logstore::is_stdin(path) => return read_stream(path, io::stdin(), name_policy),
        _ if is_file && !path.is_file() => {
            return read_stream(path, File::open(path).map_err(Error::io("read", path))?, name_policy);
        }
        Some(text) if !is_file => Document::parse(text, &name)?,
        // A directory cannot be a scenario, so the event log reader reports its errors.
        _ if logstore::is_url(path) || path.is_dir() || eventlog::is_log(path) => {
            return import_log(read_log(path, name_policy)?, path);
        }
        _ if is_file => match Document::read(path) {
            Ok(document) => document,
            Err(error) => {
                return read_other_text(path, FileKind::from_path(path), error, || Ok(Source::read(path)?));
            }
        },
        _ => {
            return Err(Error::Input(format!(
                "there is no scenario file {name}\n{}",
                scenarios::format_help(&name)
            )));
        }
    };
    Ok(ScenarioInput::Document(Box::new(document)))
}

fn import_log(application: Application, path: &Path) -> Result<ScenarioInput> {
    let document = import::import_document(&application, path)?;
    Ok(ScenarioInput::EventLog(Box::new(application), Box::new(document)))
}

/// Reads standard input or a pipe, which can be read only once.
fn read_stream(
    path: &Path,
    mut stream: impl Read + 'static,
    name_policy: NamePolicy,
) -> Result<ScenarioInput> {
    let label = logstore::format_label(path);
    let mut head = Vec::new();
    stream.by_ref().take(file_kind::HEAD_BYTES).read_to_end(&mut head).map_err(Error::io("read", &label))?;
    let (is_log, kind) = (eventlog::has_log_signature(&head), FileKind::from_content(&head));
    let stream = Cursor::new(head).chain(stream);
    let document = if is_log {
        let source = eventlog::open_stream(&label, stream)?;
        let application =
            eventlog::read_source(&label, source, name_policy, &mut |_, _| ControlFlow::Continue(()))?;
        return import_log(application, path);
    } else {
        let name = label.display().to_string();
        let source = Source::from_reader(name.clone(), stream);
        let source = source.map_err(|error| kind.map_or(error.into(), |kind| kind.to_error(path)))?;
        match Document::parse(&source.text, &name) {
            Ok(document) => document,
            Err(_) if kind != Some(FileKind::StoredResult) && source.text.trim_start().starts_with('{') => {
                Document::parse_json(&source.text, &name)?
            }
            Err(error) => return read_other_text(path, kind, error, || Ok(source)),
        }
    };
    Ok(ScenarioInput::Document(Box::new(document)))
}

/// Handles an input of `kind` that is not TOML. `syntax_error` applies only if it was meant as a scenario.
fn read_other_text(
    path: &Path,
    kind: Option<FileKind>,
    syntax_error: Error,
    read_source: impl FnOnce() -> Result<Arc<Source>>,
) -> Result<ScenarioInput> {
    match kind {
        Some(FileKind::ShellScript) => read_source().map(ScenarioInput::ShellScript),
        Some(FileKind::Sql) => {
            let label = logstore::format_label(path);
            let name = label.file_stem().unwrap_or_default().to_string_lossy();
            Ok(ScenarioInput::Document(Box::new(Document::from_sql_source(read_source()?, &name)?)))
        }
        None | Some(FileKind::Scenario) => Err(syntax_error),
        Some(kind) => Err(kind.to_error(path)),
    }
}

/// Reads the event log that `argument` names: a path, `-` or an application's History Server URL.
pub fn read_log(argument: &Path, name_policy: NamePolicy) -> Result<Application> {
    read_location(argument, &LogLocation::from_argument(argument)?, name_policy)
}

/// Like [`read_log`], for a `location` that was found under `argument`.
pub fn read_location(
    argument: &Path,
    location: &LogLocation,
    name_policy: NamePolicy,
) -> Result<Application> {
    location
        .read(name_policy, &mut |_, _| ControlFlow::Continue(()))
        .map_err(|error| FileKind::from_path(argument).map_or(error, |kind| kind.to_error(argument)))
}

/// Resolves only the settings of `document`. Without it they start from Spark's defaults.
pub fn load_settings(document: Option<&Document>, overrides: &[Override]) -> Result<Scenario> {
    let defaults = Document::parse("", "defaults")?;
    document.unwrap_or(&defaults).checked_scenario(overrides, &engine::validate_settings)
}

/// Reads a properties file, with a note for the keys that have no effect.
pub fn read_properties(path: &Path) -> Result<impl Iterator<Item = Override> + use<>> {
    let Properties { entries, ignored_keys } = Properties::read(path)?;
    if !ignored_keys.is_empty() {
        output::print_note(format_args!(
            "{}: ignored keys that are not Spark keys: {}",
            path.display(),
            ignored_keys.join(", ")
        ));
    }
    if entries.is_empty() {
        output::print_note(format_args!("{} sets no Spark keys", path.display()));
    }
    Ok(entries.into_iter().map(Override::from))
}

impl OverrideArgs {
    /// The overrides from properties files, then those from flags.
    pub fn collect_overrides(&self) -> Result<Vec<Override>> {
        let mut overrides = Vec::new();
        for path in &self.properties_file {
            overrides.extend(read_properties(path)?);
        }
        overrides.extend(self.parse_flag_overrides()?);
        Ok(overrides)
    }

    /// Whether there is any override other than `--variant`.
    pub fn changes_settings(&self) -> Result<bool> {
        let override_count = self.parse_flag_overrides()?.len();
        Ok(!self.properties_file.is_empty() || override_count > usize::from(self.variant.is_some()))
    }

    /// The overrides from flags, excluding properties files.
    pub fn parse_flag_overrides(&self) -> Result<Vec<Override>> {
        let flags = [
            ("--variant", Override::VARIANT, &self.variant),
            ("--executor-memory", "spark.executor.memory", &self.executor_memory),
            ("--executor-cores", "spark.executor.cores", &self.executor_cores),
            ("--num-executors", "spark.executor.instances", &self.num_executors),
            ("--total-executor-cores", "spark.cores.max", &self.total_executor_cores),
            ("--driver-memory", "spark.driver.memory", &self.driver_memory),
            ("--driver-cores", "spark.driver.cores", &self.driver_cores),
        ];
        let flags = flags
            .into_iter()
            .filter_map(|(flag, key, value)| Some(Ok(Override::from_flag(flag, key, value.as_ref()?))));
        let conf = self.conf.iter().map(|assignment| Override::parse("--conf", assignment));
        let set = self.set.iter().map(|assignment| Override::parse("--set", assignment));
        let tables = self.table.iter().map(|assignment| parse_table(assignment));
        tables.chain(conf).chain(flags).chain(set).collect()
    }
}

/// Parses the argument of `--table`. An `=` after a `/` belongs to a partition directory.
fn parse_table(assignment: &str) -> Result<Override> {
    let is_valid =
        |(name, path): &(&str, &str)| !name.trim().is_empty() && !name.contains('/') && !path.is_empty();
    let (name, path) = assignment.split_once('=').filter(is_valid).ok_or_else(|| {
        Error::Input(format!(
            "`--table {assignment}` needs a name and a path\nhelp: write NAME=PATH, as in `--table sales=data/sales`"
        ))
    })?;
    Ok(Override::from_table_path(name.trim(), path))
}
