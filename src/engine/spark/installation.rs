//! Locates the Spark installation, and compiles the job with the Scala compiler in Spark's jars.

use std::env;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use twox_hash::XxHash64;

use super::options::{EMPTY_CONF_FILE, SparkOptions};
use super::process::LOG_FILE;
use super::{failure, process};
use crate::interrupt::Interrupt;
use crate::io::SpillDirectory;
use crate::{Error, Result};

macro_rules! sources {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../../scripts/spark-job/", $name)))),*] };
}

/// The file name and embedded text of each Scala source of the job.
pub const SOURCES: &[(&str, &str)] = &sources![
    "Actions.scala",
    "Answers.scala",
    "Checksums.scala",
    "Files.scala",
    "Json.scala",
    "Main.scala",
    "OwnCluster.scala",
    "Probe.scala",
    "Queries.scala",
    "Rdds.scala",
    "Sql.scala",
    "Tables.scala"
];

/// The compiler's output file.
pub const JAR_FILE: &str = "job.jar";

const INSTALL_HELP: &str = "help: install Java 17 and run `pip install pyspark`, \
     or point SPARK_HOME or --spark-submit at Spark 3.5 or 4.x";

/// Disables the C2 compiler, for short-lived JVMs that take no measurements.
const FAST_STARTUP_OPTION: &str = "-XX:TieredStopAtLevel=1";

/// A supported Spark installation and the job jar compiled for it.
pub struct Installation {
    spark_submit: PathBuf,
    /// Such as `4.3.0`.
    pub version: String,
    pub jar: PathBuf,
    /// Contains the jar if the user has no writable cache directory.
    _temp_directory: Option<SpillDirectory>,
}

impl Installation {
    /// Locates `spark-submit`, checks its version, and compiles the job unless the jar is cached.
    pub fn find(options: &SparkOptions, interrupt: &Interrupt) -> Result<Self> {
        let spark_submit = find_spark_submit(options.spark_submit.as_deref())?;
        let mut installation =
            Self { spark_submit, version: String::new(), jar: PathBuf::new(), _temp_directory: None };
        let cache_directory = create_cache_directory();
        let temp_directory = process::create_private_directory(cache_directory.as_deref())?;
        let deadline = options.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let jar_directory = cache_directory.as_deref().unwrap_or(temp_directory.path());
        match installation.load_job(temp_directory.path(), jar_directory, interrupt, deadline) {
            Ok(()) => Ok(Self {
                _temp_directory: cache_directory.is_none().then_some(temp_directory),
                ..installation
            }),
            Err(error) => Err(process::preserve_log(error, temp_directory)),
        }
    }

    /// A `spark-submit` command with its environment set and no arguments.
    pub fn build_command(&self) -> Command {
        let mut command = Command::new(&self.spark_submit);
        // pip's script finds its jars through the `python3` on PATH, which must be in the same directory.
        let bin_directory = self.spark_submit.parent().map(Path::to_owned);
        let path = env::var_os("PATH").unwrap_or_default();
        if let Ok(path) = env::join_paths(bin_directory.into_iter().chain(env::split_paths(&path))) {
            command.env("PATH", path);
        }
        // The script would otherwise run the installation at SPARK_HOME.
        if find_in_spark_home().as_ref() != Some(&self.spark_submit) {
            command.env_remove("SPARK_HOME");
        }
        if env::var_os("SPARK_LAUNCHER_OPTS").is_none() {
            command.env("SPARK_LAUNCHER_OPTS", FAST_STARTUP_OPTION);
        }
        command
    }

    fn load_job(
        &mut self,
        temp_directory: &Path,
        jar_directory: &Path,
        interrupt: &Interrupt,
        deadline: Option<Instant>,
    ) -> Result<()> {
        let run_tool = |arguments: &[&str]| {
            let mut command = self.build_command();
            command.args(arguments).env("SPARK_SUBMIT_OPTS", FAST_STARTUP_OPTION).current_dir(temp_directory);
            let status =
                process::run_command(command, &temp_directory.join(LOG_FILE), interrupt, deadline, |_| ())?;
            let output = process::read_log(temp_directory)?;
            if status.success() {
                return Ok(output);
            }
            Err(Error::Failed(format!(
                "{}\n{INSTALL_HELP}",
                failure::create_spark_error(&output, None, status)
            )))
        };

        let banner = run_tool(&["--version"])?;
        let (spark_version, scala_version) = parse_supported_versions(&banner).map_err(|cause| {
            Error::Failed(format!("{} {cause}\n{INSTALL_HELP}", self.spark_submit.display()))
        })?;
        let source_hash = SOURCES.iter().fold(0, |hash, (_, text)| XxHash64::oneshot(hash, text.as_bytes()));
        let jar = jar_directory
            .join(format!("job-spark-{spark_version}-scala-{scala_version}-{source_hash:016x}.jar"));
        if !jar.exists() {
            write_sources(temp_directory)?;
            run_tool(&list_compiler_arguments())?;
            fs::rename(temp_directory.join(JAR_FILE), &jar).map_err(Error::io("write", &jar))?;
        }
        self.version = spark_version;
        self.jar = jar;
        Ok(())
    }
}

/// Writes the Scala sources and an empty properties file to `directory`.
pub fn write_sources(directory: &Path) -> Result<()> {
    SOURCES.iter().chain([&(EMPTY_CONF_FILE, "")]).try_for_each(|(name, text)| {
        let path = directory.join(name);
        fs::write(&path, text).map_err(Error::io("write", &path))
    })
}

/// The `spark-submit` arguments that run scalac in the source directory, with Spark's jars on the class path.
pub fn list_compiler_arguments() -> Vec<&'static str> {
    // The site's `spark-defaults.conf` may set a cluster master.
    let launch_arguments =
        ["--properties-file", EMPTY_CONF_FILE, "--class", "scala.tools.nsc.Main", "spark-internal"];
    let options = ["-usejavacp", "-nowarn", "-d", JAR_FILE];
    launch_arguments.into_iter().chain(options).chain(SOURCES.iter().map(|(name, _)| *name)).collect()
}

fn find_spark_submit(explicit_path: Option<&Path>) -> Result<PathBuf> {
    let create_not_found_error =
        |cause: String| Error::Failed(format!("cannot find Spark: {cause}\n{INSTALL_HELP}"));
    let spark_submit = match (explicit_path, find_in_spark_home()) {
        (Some(path), _) if path.is_file() => path.to_owned(),
        (Some(path), _) => {
            return Err(Error::Input(format!(
                "--spark-submit: {} is not a file\nhelp: pass the path of Spark's bin/spark-submit",
                path.display()
            )));
        }
        (None, Some(path)) if path.is_file() => path,
        (None, Some(path)) => {
            return Err(create_not_found_error(format!(
                "SPARK_HOME is set, but {} is missing",
                path.display()
            )));
        }
        (None, None) => env::split_paths(&env::var_os("PATH").unwrap_or_default())
            .map(|directory| directory.join("spark-submit"))
            .find(|path| path.is_file())
            .ok_or_else(|| {
                create_not_found_error("SPARK_HOME is not set and spark-submit is not on PATH".to_owned())
            })?,
    };
    std::path::absolute(&spark_submit).map_err(Error::io("find", &spark_submit))
}

fn find_in_spark_home() -> Option<PathBuf> {
    Some(std::path::absolute(env::var_os("SPARK_HOME")?).ok()?.join("bin/spark-submit"))
}

/// Uses mode 0700, since the directory contains executable code. `None` if it is not writable.
fn create_cache_directory() -> Option<PathBuf> {
    let xdg_cache_home = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let directory = xdg_cache_home.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("spillbench");
    DirBuilder::new().recursive(true).mode(0o700).create(&directory).ok()?;
    rustix::fs::access(&directory, rustix::fs::Access::WRITE_OK).is_ok().then_some(directory)
}

/// Returns the Spark and Scala versions from `banner`, the output of `spark-submit --version`.
fn parse_supported_versions(banner: &str) -> Result<(String, String), String> {
    let parse_version_after = |label: &str| {
        let is_version_char = |character: char| character.is_ascii_alphanumeric() || ".-".contains(character);
        Some(banner.split_once(label)?.1.split(|character| !is_version_char(character)).next()?.to_owned())
    };
    let (spark_version, scala_version) = parse_version_after("   version ")
        .zip(parse_version_after("Scala version "))
        .ok_or("did not print Spark's version")?;
    let release: Vec<u32> = spark_version.split('.').map_while(|part| part.parse().ok()).collect();
    if release.as_slice() < [3, 5].as_slice() {
        return Err(format!("is Spark {spark_version}, which is too old"));
    }
    Ok((spark_version, scala_version))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rejects_releases_before_3_5() {
        for (version, is_supported) in
            [("3.4.4", false), ("3.5.10", true), ("3.5.1-amzn-0", true), ("4.3.0", true)]
        {
            let banner = format!("/_/\\_\\   version {version}\n\nUsing Scala version 2.12.18, OpenJDK");
            let expected = is_supported.then(|| (version.to_owned(), "2.12.18".to_owned()));
            assert_eq!(parse_supported_versions(&banner).ok(), expected);
        }
    }
}
