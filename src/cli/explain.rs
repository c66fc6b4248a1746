//! `spillbench explain`.

use std::ffi::OsString;
use std::path::PathBuf;

use super::input::{self, ScenarioInput, SubmitArgs};
use super::output;
use super::submit_command::{self, SubmitCommand};
use crate::redact::NamePolicy;
use crate::scenario::{Document, Override, Scenario};
use crate::{Error, Result, report};

const EXAMPLES: &str = "\
Examples:
  spillbench explain --executor-memory 4g --executor-cores 4
  spillbench explain job.toml --set spark.memory.fraction=0.8
  spillbench explain --properties-file spark-defaults.conf --settings
  spillbench explain spark-submit --master yarn --executor-memory 8g --class Main job.jar";

const MASTER_KEY: &str = "spark.master";
const HEAP_KEY: &str = "spark.executor.memory";
const DRIVER_HEAP_KEY: &str = "spark.driver.memory";
const INSTANCES_KEY: &str = "spark.executor.instances";
/// `SchedulerBackendUtils.DEFAULT_NUMBER_EXECUTORS`, which YARN and Kubernetes use.
const DEFAULT_EXECUTOR_COUNT: &str = "2";

/// Show how Spark divides an executor's memory, and how each size is computed
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct ExplainArgs {
    /// A scenario, an event log, a quoted spark-submit command, a script with one, or - [default: Spark's defaults]
    #[arg(value_name = "SCENARIO")]
    scenario: Option<PathBuf>,
    /// A spark-submit command, which is parsed and never executed. The `--` before `spark-submit` is optional
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<String>,
    /// Also list every modelled key with its resolved value
    #[arg(long)]
    settings: bool,
    #[command(flatten)]
    changes: SubmitArgs,
}

/// Inserts `--` before an unquoted `spark-submit` among the process's `arguments`, so that clap neither
/// parses its options nor quotes them in an error.
pub fn separate_pasted_command(mut arguments: Vec<OsString>) -> Vec<OsString> {
    let words =
        Vec::from_iter(arguments.iter().map(|word| word.to_string_lossy()).take_while(|word| word != "--"));
    if words.get(1).is_none_or(|command| command != "explain") {
        return arguments;
    }
    let is_option_value = |index: usize| {
        let previous_word = &words[index - 1];
        previous_word.starts_with('-') && !previous_word.contains('=') && previous_word != "--settings"
    };
    let is_prefix = |word: &str| {
        let is_variable =
            |name: &str| name.chars().all(|character| matches!(character, 'A'..='Z' | '0'..='9' | '_'));
        matches!(word, "sudo" | "env" | "exec" | "nohup" | "time")
            || word.split_once('=').is_some_and(|(name, _)| is_variable(name))
    };
    let mut indexes = (2..words.len()).filter(|&index| !is_option_value(index));
    let launcher_index = indexes.clone().find(|&index| submit_command::is_launcher(&words[index]));
    let start_index =
        launcher_index.and_then(|end| indexes.find(|&index| index == end || is_prefix(&words[index])));
    if let Some(index) = start_index {
        arguments.insert(index, "--".into());
    }
    arguments
}

/// Prints the memory layout of one executor.
pub fn run_command(args: &ExplainArgs) -> Result<()> {
    let (document, command) = read_inputs(args)?;
    let mut overrides = args.changes.collect_overrides()?;
    if let Some(command) = command {
        overrides = merge_command(command, overrides)?;
    }
    let scenario = resolve_settings(document.as_deref(), overrides)?;
    scenario.notes.iter().for_each(output::print_note);
    output::print_with(|stdout| {
        write!(stdout, "{}", report::format_memory_layout(&scenario))?;
        if args.settings {
            writeln!(stdout)?;
            for (key, value) in scenario.settings.resolved() {
                writeln!(stdout, "{key:<60} {value}")?;
            }
        }
        Ok(())
    })
}

fn read_inputs(args: &ExplainArgs) -> Result<(Option<Box<Document>>, Option<SubmitCommand>)> {
    let command = match &args.command[..] {
        [] => None,
        [text] => Some(SubmitCommand::from_text(text)?),
        words => Some(SubmitCommand::from_words(words)?),
    };
    let Some(path) = &args.scenario else { return Ok((None, command)) };
    let text = path.to_string_lossy();
    let text = if submit_command::is_command(&text) && !path.exists() {
        text.into_owned()
    } else {
        match input::read_input(path, NamePolicy::Redact)? {
            ScenarioInput::Document(document) | ScenarioInput::EventLog(_, document) => {
                return Ok((Some(document), command));
            }
            ScenarioInput::ShellScript(source) => source.text.clone(),
        }
    };
    if command.is_some() {
        return Err(Error::Input("two spark-submit commands are given\nhelp: pass one".to_owned()));
    }
    Ok((None, Some(SubmitCommand::from_text(&text)?)))
}

/// Orders the settings by precedence: the defaults of `spark-submit`, properties files, `command`, and then
/// the flags among `own_overrides`.
fn merge_command(command: SubmitCommand, own_overrides: Vec<Override>) -> Result<Vec<Override>> {
    command.notes.iter().for_each(output::print_note);
    let (mut overrides, flags): (Vec<_>, Vec<_>) =
        own_overrides.into_iter().partition(Override::is_from_file);
    for path in &command.properties_files {
        if path.is_file() {
            overrides.extend(input::read_properties(path)?);
        } else {
            output::print_note(
                "the command's properties file is not on this machine, so its settings are missing",
            );
        }
    }
    overrides.extend(command.overrides);
    let master = find_value(&flags, MASTER_KEY).or_else(|| find_value(&overrides, MASTER_KEY)).unwrap_or_else(|| {
        output::print_note("the command sets no master, so YARN is assumed; --properties-file adds the cluster's defaults");
        "yarn".to_owned()
    });
    if let Some(threads) = master.strip_prefix("local").filter(|suffix| !suffix.starts_with("-cluster")) {
        output::print_note(
            "in local mode the driver is the executor: its heap is spark.driver.memory, and its cores are the N of local[N]",
        );
        let heap = find_value(&flags, DRIVER_HEAP_KEY).or_else(|| find_value(&overrides, DRIVER_HEAP_KEY));
        let core_count = match threads.trim_prefix('[').split([',', ']']).next().unwrap_or_default().trim() {
            "" => "1".to_owned(),
            "*" => rayon::current_num_threads().to_string(),
            count => count.to_owned(),
        };
        overrides.retain(|assignment| {
            ![MASTER_KEY, DRIVER_HEAP_KEY, INSTANCES_KEY].contains(&assignment.path().as_str())
        });
        overrides.push(Override::from_flag("--driver-memory", HEAP_KEY, heap.as_deref().unwrap_or("1g")));
        overrides.push(Override::from_flag("--master local", "spark.executor.cores", &core_count));
        return Ok([overrides, flags].concat());
    }
    let deploy_mode = if master == "yarn-cluster" { "cluster" } else { "client" };
    let defaults =
        vec![Override::new(MASTER_KEY, &master), Override::new("spark.submit.deployMode", deploy_mode)];
    Ok([defaults, overrides, flags].concat())
}

fn find_value(overrides: &[Override], key: &str) -> Option<String> {
    overrides.iter().rfind(|assignment| assignment.path() == key).map(Override::text)
}

/// Without a scenario, whose default is local mode, YARN and Kubernetes get their default executor count.
fn resolve_settings(document: Option<&Document>, mut overrides: Vec<Override>) -> Result<Scenario> {
    let scenario = input::load_settings(document, &overrides)?;
    let settings = &scenario.settings;
    if document.is_some()
        || !settings.container.is_enforced()
        || settings.is_cluster()
        || scenario.conf.contains_key(INSTANCES_KEY)
    {
        return Ok(scenario);
    }
    overrides.push(Override::new(INSTANCES_KEY, DEFAULT_EXECUTOR_COUNT));
    input::load_settings(None, &overrides)
}
