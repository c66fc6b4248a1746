//! Writes the job's sources and a submit script, for manual submission.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::installation;
use super::options::{EMPTY_CONF_FILE, SparkOptions};
use super::submission::Submission;
use crate::interrupt::Interrupt;
use crate::results::{OutputKind, OutputSet};
use crate::scenario::Scenario;
use crate::shell::quote_word;
use crate::{Error, Result, plan};

const SCRIPT_FILE: &str = "submit.sh";

/// Returns the path of a script that compiles and submits the job, and a note on rejected keys. Needs no Spark.
pub fn write_job(
    scenario: &Scenario,
    options: &SparkOptions,
    directory: &Path,
) -> Result<(PathBuf, Option<String>)> {
    crate::engine::require_unscaled(scenario)?;
    let jobs = plan::build_spark_jobs(scenario)?;
    let directory = &std::path::absolute(directory).map_err(Error::io("find", directory))?;
    let submission = Submission::new(scenario, options, directory);

    let program = match &options.spark_submit {
        Some(path) => {
            quote_word(&std::path::absolute(path).map_err(Error::io("find", path))?.to_string_lossy())
        }
        None => r#""${SPARK_HOME:+$SPARK_HOME/bin/}spark-submit""#.to_owned(),
    };
    let exports: String = submission
        .build_environment()
        .iter()
        .map(|(name, value)| format!("export {name}={value}\n"))
        .collect();
    let compile_arguments = installation::list_compiler_arguments().join(" ");
    let submit_arguments: String = (submission
        .build_arguments(&directory.join(installation::JAR_FILE))
        .iter())
    .map(|argument| {
        format!("{}{}", if argument.starts_with("--") { " \\\n  " } else { " " }, quote_word(argument))
    })
    .collect();
    let script = format!(
        "#!/bin/sh\n\
         # Compiles the job with Spark's own Scala compiler, then submits it.\n\
         # `spillbench inspect` reads the event log that it leaves in spark.eventLog.dir.\n\
         set -e\n{exports}\
         (cd {} && {program} {compile_arguments})\n\
         exec {program}{submit_arguments}\n",
        quote_word(&directory.to_string_lossy())
    );
    let path = directory.join(SCRIPT_FILE);
    // The script, not this function, writes the jar.
    OutputSet::new(directory, installation::JAR_FILE, OutputKind::JobFile("PK")).check()?;
    list_outputs(directory).write(|| {
        submission.write_inputs(&jobs, (0..jobs.len()).collect(), &Interrupt::default())?;
        installation::write_sources(directory)?;
        fs::write(&path, script)
            .and_then(|()| fs::set_permissions(&path, Permissions::from_mode(0o700)))
            .map_err(Error::io("write", &path))
    })?;
    Ok((path, submission.note))
}

fn list_outputs(directory: &Path) -> OutputSet {
    let outputs = OutputSet::new(directory, SCRIPT_FILE, OutputKind::JobScript)
        .with_file("application.json", OutputKind::JobFile("{\n  \"jobs\": ["))
        .with_file(EMPTY_CONF_FILE, OutputKind::Empty);
    let source = OutputKind::JobFile("package org.apache.spark.");
    installation::SOURCES.iter().fold(outputs, |outputs, (name, _)| outputs.with_file(name, source))
}
