//! Parses a pasted `spark-submit` command for its settings. Nothing in it is expanded or executed.
//!
//! Any word can be a secret, so no note or error quotes more than an option's name, a key, or a tuning value.

use std::path::PathBuf;

use crate::conf::{JavaOptions, KeyClass, format_size, is_spark_key};
use crate::redact::{REDACTED, is_secret, is_word};
use crate::scenario::Override;
use crate::{Error, Result, shell};

/// The programs that take the options of `spark-submit`.
const LAUNCHERS: &str = "spark-submit spark2-submit spark3-submit pyspark spark-shell spark-sql";
const GCLOUD: &str = "gcloud";

const KEY_OPTIONS: [(&str, &str); 7] = [
    ("--master", "spark.master"),
    ("--deploy-mode", "spark.submit.deployMode"),
    ("--executor-memory", "spark.executor.memory"),
    ("--executor-cores", "spark.executor.cores"),
    ("--num-executors", "spark.executor.instances"),
    ("--total-executor-cores", "spark.cores.max"),
    ("--driver-memory", "spark.driver.memory"),
];
/// Options with a value that does not affect an executor's memory.
const OTHER_OPTIONS: &str = "--archives --class --driver-class-path --driver-cores --driver-default-class-path \
    --driver-java-options --driver-library-path --exclude-packages --files --jars --keytab --kill --name --packages \
    --principal --proxy-user --py-files --queue --remote --repositories --status -e -f -i --database --hiveconf --hivevar";
const SWITCHES: &str = "--help -h --load-spark-defaults --supervise --verbose -v --version";

/// The settings of a command.
#[derive(Default)]
pub struct SubmitCommand {
    /// In ascending order of precedence.
    pub overrides: Vec<Override>,
    pub properties_files: Vec<PathBuf>,
    /// One for each part of the command that has no effect.
    pub notes: Vec<String>,
}

fn contains_word(list: &str, word: &str) -> bool {
    list.split(' ').any(|item| item == word)
}

fn get_program_name(word: &str) -> &str {
    word.rsplit(['/', '\\']).next().unwrap_or_default().trim_suffix(".cmd")
}

/// Whether `word` is the name or the path of a program whose command can be parsed.
pub fn is_launcher(word: &str) -> bool {
    let name = get_program_name(word);
    (contains_word(LAUNCHERS, name) || name == GCLOUD)
        && !word.contains('=')
        && !word.contains(char::is_whitespace)
}

/// Whether `text` is a whole command in one word.
pub fn is_command(text: &str) -> bool {
    text.contains(char::is_whitespace)
        && text.split_whitespace().any(|word| is_launcher(word.trim_matches(['"', '\''])))
}

fn split_command(text: &str) -> Result<Vec<String>> {
    // A word processor replaces quotes, and two hyphens with a dash.
    let text = text.replace(['“', '”'], "\"").replace(['‘', '’'], "'").replace(['–', '—'], "--");
    shell::split_words(&text).ok_or_else(|| {
        Error::Input(
            "the command has a quote or a bracket that is not closed\nhelp: paste the whole command"
                .to_owned(),
        )
    })
}

impl SubmitCommand {
    /// Parses a command that is one string, such as a script.
    pub fn from_text(text: &str) -> Result<Self> {
        let mut words = split_command(text)?;
        // The command of `ssh HOST "..."` or `bash -c '...'` is quoted again.
        if !words.iter().any(|word| is_launcher(word))
            && let Some(inner_command) = words.iter().find(|word| is_command(word))
        {
            words = split_command(inner_command)?;
        }
        Self::from_words(&words)
    }

    /// Parses a command that a shell has split. The program's name can be omitted before an option.
    pub fn from_words(words: &[String]) -> Result<Self> {
        // Joined continuation lines leave `\ ` before a word. `^` continues a line on Windows.
        let words =
            Vec::from_iter(words.iter().map(|word| word.trim()).filter(|word| !matches!(*word, "\\" | "^")));
        let launcher_index = words.iter().position(|word| is_launcher(word));
        let mut command = Self::default();
        match launcher_index {
            _ if words.first().is_some_and(|word| word.starts_with('-')) => {
                command.add_submit_arguments(&words)?
            }
            Some(index) if get_program_name(words[index]) == GCLOUD => {
                command.add_gcloud_arguments(&words[index..])?
            }
            Some(index) => {
                command.add_submit_arguments(&words[index + 1..])?;
                if get_program_name(words[index]) == "pyspark" {
                    command.add_application("shell.py");
                }
            }
            None => {
                return Err(Error::Input(
                    "no spark-submit command was found\nhelp: paste it from the word `spark-submit` on"
                        .to_owned(),
                ));
            }
        }
        Ok(command)
    }

    fn add_submit_arguments(&mut self, words: &[&str]) -> Result<()> {
        let mut flag_overrides = Vec::new();
        let mut words = words.iter().copied().peekable();
        while let Some(word) = words.next() {
            if word.is_empty() || contains_word(SWITCHES, word) {
                continue;
            }
            if word.starts_with(['$', '`', '{'])
                && words.peek().is_some_and(|next| next.starts_with('-') || is_application(next))
                && !is_application(word)
            {
                self.notes.push(
                    "a shell variable among the options is not expanded, so any settings in it are missing"
                        .to_owned(),
                );
                continue;
            }
            if !word.starts_with('-') {
                self.add_application(word);
                break;
            }
            let (option, attached_value) =
                word.split_once('=').map_or((word, None), |(option, value)| (option, Some(value)));
            let key = KEY_OPTIONS.iter().find(|(name, _)| *name == option).map(|&(_, key)| key);
            let is_conf = matches!(option, "--conf" | "-c");
            let is_file = matches!(option, "--properties-file" | "--extra-properties-file");
            if key.is_none() && !is_conf && !is_file && !contains_word(OTHER_OPTIONS, option) {
                // A short option can have its value attached, as in `-pPASSWORD`.
                let name =
                    if option.starts_with("--") && is_word(option) { option } else { "a short option" };
                self.notes.push(format!("{name} is skipped, since spark-submit does not have it"));
                words.next_if(|next| {
                    attached_value.is_none() && !next.starts_with('-') && !is_application(next)
                });
                continue;
            }
            let value = attached_value.or_else(|| words.next()).ok_or_else(|| {
                Error::Input(format!("{option} has no value\nhelp: paste the whole command"))
            })?;
            flag_overrides
                .extend(key.map(|key| Override::from_flag(option, key, &sanitize_value(key, value))));
            self.properties_files.extend(is_file.then(|| PathBuf::from(value)));
            if is_conf {
                // AWS Glue puts several settings into the value of one `--conf`.
                value.split(" --conf ").try_for_each(|assignment| self.add_assignment(assignment))?;
            }
        }
        self.overrides.extend(flag_overrides);
        let is_setting = |word: &&str| *word == "--conf" || KEY_OPTIONS.iter().any(|(name, _)| name == word);
        if let Some(option) = words.filter_map(|word| word.split('=').next()).find(is_setting) {
            self.notes.push(format!(
                "{option} follows the application's file, so spark-submit passes it to the application and it has no effect"
            ));
        }
        Ok(())
    }

    /// Reads `--properties` of `gcloud dataproc`, whose list can select its delimiter as in `^#^a=1#b=2`.
    fn add_gcloud_arguments(&mut self, words: &[&str]) -> Result<()> {
        let mut words = words.iter().copied().take_while(|&word| word != "--");
        while let Some(word) = words.next() {
            if word == "pyspark" {
                self.add_application("job.py");
            }
            let list = if word == "--properties" { words.next() } else { word.strip_prefix("--properties=") };
            let Some(list) = list else { continue };
            let (delimiter, list) =
                list.strip_prefix('^').and_then(|list| list.split_once('^')).unwrap_or((",", list));
            list.split(delimiter)
                .try_for_each(|assignment| self.add_assignment(assignment.trim_prefix("spark:")))?;
        }
        Ok(())
    }

    fn add_assignment(&mut self, assignment: &str) -> Result<()> {
        let is_key = |key: &str| !key.is_empty() && key.chars().all(|character| character.is_ascii_graphic());
        let Some((key, value)) = assignment.trim().split_once('=').filter(|(key, _)| is_key(key)) else {
            if assignment.starts_with(['$', '`', '{']) {
                self.notes
                    .push("a setting that is a shell variable is not expanded, so it is missing".to_owned());
                return Ok(());
            }
            let position = self.overrides.last().map_or("the first setting".to_owned(), |previous| {
                format!("the setting after {}", previous.path())
            });
            return Err(Error::Input(format!(
                "{position} is not KEY=VALUE\nhelp: write it as in `--conf spark.memory.fraction=0.4`, with no space around `=`"
            )));
        };
        if is_spark_key(key) {
            self.overrides.push(Override::new(key, &sanitize_value(key, value)));
        } else {
            self.notes.push(format!("{key} is not a Spark key, so spark-submit ignores it"));
        }
        Ok(())
    }

    /// Records the language of the application at `path`, which determines the container's overhead.
    fn add_application(&mut self, path: &str) {
        let (key, value) = match path.rsplit_once('.') {
            Some((_, "py")) => ("spark.yarn.isPython", "true"),
            Some((_, "r" | "R")) => ("spark.kubernetes.resource.type", "r"),
            _ => return,
        };
        self.overrides.push(Override::new(key, value));
    }
}

fn is_application(word: &str) -> bool {
    matches!(word.rsplit_once('.'), Some((_, "jar" | "py" | "r" | "R")))
}

/// Keeps the part of `value` that the model reads, since a diagnostic quotes it.
fn sanitize_value(key: &str, value: &str) -> String {
    let value = value.trim();
    match KeyClass::from_name(key) {
        _ if key.ends_with("JavaOptions") => {
            let options = JavaOptions::parse(value);
            let max_heap = options.max_heap_bytes.map(|bytes| format!(" -Xmx{}", format_size(bytes)));
            format!("{options}{}", max_heap.unwrap_or_default())
        }
        _ if key == "spark.master" => value.split("://").next().unwrap_or_default().to_owned(),
        KeyClass::Modelled(_) | KeyClass::Deprecated(_) | KeyClass::Indirect
            if !is_secret(value) && !value.contains(char::is_whitespace) && !value.contains('=') =>
        {
            value.to_owned()
        }
        _ => REDACTED.to_owned(),
    }
}
