//! Crash-safe storage of results: a killed process loses only its unfinished runs.
//!
//! A sweep's directory contains `sweep.json`, which is only replaced atomically. Each finished run is
//! appended to `sweep.journal` as one line. Loading replays the complete journal lines over `sweep.json`.
//! Replay is idempotent, so merging the journal and removing it need not be atomic.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use atomic_write_file::AtomicWriteFile;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::{FORMAT_VERSION, Machine, OutputKind, OutputSet, Recording, RunResult, Sweep};
use crate::redact::{ControlFilter, NamePolicy, write_json};
use crate::{Error, Result};

/// The name of the result file in a sweep's directory.
pub const SWEEP_FILE: &str = "sweep.json";
const JOURNAL_FILE: &str = "sweep.journal";
const CSV_FILE: &str = "results.csv";

/// A written line is safe from a process kill immediately, and from power loss after a sync. A sync per
/// line would take longer than a model run.
const SYNC_INTERVAL: Duration = Duration::from_secs(1);

/// Atomically replaces `path` with the output of `write`, with control characters filtered.
/// A symlink is followed, and a pipe or a device is written directly.
pub fn write_atomically(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let try_write = || {
        if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
            let mut stream = BufWriter::new(ControlFilter(File::options().write(true).open(path)?));
            return write(&mut stream).and_then(|()| stream.flush());
        }
        // `canonicalize` resolves a link only if its target exists.
        if path.is_symlink() && !path.exists() {
            File::create(path)?;
        }
        let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let mut file = BufWriter::new(ControlFilter(AtomicWriteFile::open(target)?));
        write(&mut file)?;
        file.into_inner()?.0.commit()
    };
    try_write().map_err(Error::io("write", path))
}

#[derive(Serialize, Deserialize)]
struct JournalLine {
    fingerprint: String,
    point: usize,
    repeat: usize,
    run: RunResult,
}

impl Sweep {
    /// Reads a sweep's directory, its `sweep.json`, the JSON of a single run, or a recording of Spark.
    pub fn load(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct FormatProbe {
            format_version: Option<u32>,
            points: Option<IgnoredAny>,
            steps: Option<IgnoredAny>,
        }

        let file = if path.is_dir() { path.join(SWEEP_FILE) } else { path.to_owned() };
        let create_error = |cause: &dyn std::fmt::Display| {
            Error::Input(format!(
                "cannot read results from {}: {cause}\n\
                  help: pass a directory that `sweep --out` wrote, or the output of `run --json`",
                file.display()
            ))
        };
        let bytes = fs::read(&file).map_err(|error| create_error(&error))?;
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        if text.trim_start().strip_prefix('[').is_some_and(|list| list.trim_start().starts_with('{')) {
            return Ok(Self::from_repeats(Recording::load(&file)?.runs().to_vec()));
        }
        let probe: FormatProbe = serde_json::from_str(&text).map_err(|error| create_error(&error))?;
        if let Some(version) = probe.format_version.filter(|&version| version > FORMAT_VERSION) {
            return Err(Error::Input(format!(
                "{} is in result format {version}, and this release reads formats up to {FORMAT_VERSION}\n\
                 help: upgrade spillbench",
                file.display()
            )));
        }
        let mut sweep: Self = match (probe.points, probe.steps) {
            (Some(_), _) => serde_json::from_str(&text),
            (None, Some(_)) => serde_json::from_str::<RunResult>(&text).map(Self::from),
            (None, None) => return Err(create_error(&"it has neither `points` nor `steps`")),
        }
        .map_err(|error| create_error(&error))?;
        let matches_axes = |values: &[String]| {
            values.len() == sweep.axes.len()
                && values.iter().zip(&sweep.axes).all(|(value, axis)| axis.values.contains(value))
        };
        if let Some(point) = sweep.points.iter().position(|point| !matches_axes(&point.values)) {
            return Err(create_error(&format_args!("`values` of point {point} does not match `axes`")));
        }
        sweep.replay_journal(&file.with_file_name(JOURNAL_FILE))?;
        Ok(sweep)
    }

    fn replay_journal(&mut self, journal: &Path) -> Result<()> {
        let bytes = match fs::read(journal) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            result => result.map_err(Error::io("read", journal))?,
        };
        // A truncated line fails to parse, and its run is executed again.
        let lines = bytes.split(|&byte| byte == b'\n').flat_map(serde_json::from_slice::<JournalLine>);
        lines.for_each(|line| self.apply_journal_line(line));
        Ok(())
    }

    fn apply_journal_line(&mut self, line: JournalLine) {
        if let Some(point) = self.points.get_mut(line.point)
            && line.fingerprint == self.fingerprint
            && line.repeat == point.runs.len()
        {
            point.runs.push(line.run);
        }
    }
}

/// The exclusive writer of a sweep's directory.
pub struct SweepStore {
    directory: PathBuf,
    sweep: Sweep,
    journal: File,
    last_sync: Instant,
    /// A lock on the directory, which the operating system releases when the process exits.
    _lock: File,
}

impl SweepStore {
    /// Starts `new_sweep` in `directory`, or resumes from the runs that the same sweep stored there.
    pub fn open(directory: &Path, mut new_sweep: Sweep) -> Result<Self> {
        // These two change with each run, so no checksums are recorded for them.
        OutputSet::new(directory, SWEEP_FILE, OutputKind::Sweep)
            .with_file(JOURNAL_FILE, OutputKind::SweepJournal)
            .check()?;
        get_csv_output(directory).check()?;
        fs::create_dir_all(directory).map_err(Error::io("create", directory))?;
        let lock = File::open(directory).map_err(Error::io("open", directory))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => Error::Failed(format!(
                "another sweep is writing to {}\nhelp: wait for it to end, or choose another --out",
                directory.display()
            )),
            TryLockError::Error(error) => Error::io("lock", directory)(error),
        })?;
        if directory.join(SWEEP_FILE).exists() {
            new_sweep.resume_from(Sweep::load(directory)?, directory)?;
        }
        for name in [SWEEP_FILE, CSV_FILE] {
            remove_unfinished_writes(directory, name).map_err(Error::io("clean", directory))?;
        }
        save_sweep(&new_sweep, directory)?;
        let path = directory.join(JOURNAL_FILE);
        let journal = File::create(&path).map_err(Error::io("create", &path))?;
        Ok(Self {
            directory: directory.to_owned(),
            sweep: new_sweep,
            journal,
            last_sync: Instant::now(),
            _lock: lock,
        })
    }

    /// The sweep with all runs stored so far.
    pub fn sweep(&self) -> &Sweep {
        &self.sweep
    }

    /// Appends `run` to the journal as the next repeat of `point_index`.
    pub fn record_run(&mut self, point_index: usize, run: RunResult) -> Result<()> {
        let repeat_index = self.sweep.points[point_index].runs.len();
        let line = JournalLine {
            fingerprint: self.sweep.fingerprint.clone(),
            point: point_index,
            repeat: repeat_index,
            run,
        };
        self.append_line(&line).map_err(Error::io("write", &self.directory.join(JOURNAL_FILE)))?;
        self.sweep.apply_journal_line(line);
        Ok(())
    }

    fn append_line(&mut self, line: &JournalLine) -> io::Result<()> {
        let mut bytes = serde_json::to_vec(line)?;
        bytes.push(b'\n');
        self.journal.write_all(&bytes)?;
        if self.last_sync.elapsed() >= SYNC_INTERVAL {
            self.journal.sync_data()?;
            self.last_sync = Instant::now();
        }
        Ok(())
    }

    /// Merges the journal into `sweep.json`, writes `results.csv`, then calls `publish` while the
    /// directory is still locked.
    pub fn finish(self, publish: impl FnOnce(&Sweep) -> Result<()>) -> Result<Sweep> {
        save_sweep(&self.sweep, &self.directory)?;
        let journal = self.directory.join(JOURNAL_FILE);
        fs::remove_file(&journal).map_err(Error::io("remove", &journal))?;
        let write_csv =
            || write_atomically(&self.directory.join(CSV_FILE), |file| self.sweep.write_csv(file));
        get_csv_output(&self.directory).write(write_csv)?;
        publish(&self.sweep)?;
        Ok(self.sweep)
    }
}

fn get_csv_output(directory: &Path) -> OutputSet {
    OutputSet::new(directory, CSV_FILE, OutputKind::SweepCsv)
}

impl Sweep {
    /// Whether an earlier release wrote `stored_sweep` for the same command, scenario and machine.
    /// Its runs used another model, so they are executed again.
    fn supersedes(&self, stored_sweep: &Self, directory: &Path) -> bool {
        let mut stored_sweep = Self { points: Vec::new(), ..stored_sweep.clone() };
        stored_sweep.redact(NamePolicy::Redact);
        let spillbench_version = self.machine.spillbench_version.clone();
        let predates_checksums =
            directory.join(CSV_FILE).exists() && !get_csv_output(directory).has_checksums();
        (stored_sweep.machine.spillbench_version != spillbench_version || predates_checksums)
            && Machine { spillbench_version, ..stored_sweep.machine } == self.machine
            && stored_sweep.command == self.command
            && stored_sweep.scenario == self.scenario
    }

    fn resume_from(&mut self, stored_sweep: Self, directory: &Path) -> Result<()> {
        if stored_sweep.fingerprint == self.fingerprint {
            self.points = stored_sweep.points;
            self.set_prices(self.goal.prices);
        } else if stored_sweep.points.iter().any(|point| !point.runs.is_empty())
            && !self.supersedes(&stored_sweep, directory)
        {
            let difference = if stored_sweep.name != self.name {
                format!("of the scenario `{}`", stored_sweep.name)
            } else if stored_sweep.engine != self.engine {
                format!("on the {} engine", stored_sweep.engine)
            } else if stored_sweep.axes != self.axes {
                "over other axes".to_owned()
            } else if stored_sweep.machine != self.machine {
                "from another machine or release".to_owned()
            } else {
                "with other settings, tables, steps or options".to_owned()
            };
            return Err(Error::Input(format!(
                "{} contains a sweep {difference}, so nothing was written\n\
                 help: choose another --out, or remove that directory",
                directory.display()
            )));
        }
        Ok(())
    }
}

/// Removes the temporary files of interrupted atomic writes: `.NAME.` and six random letters or digits.
pub(crate) fn remove_unfinished_writes(directory: &Path, name: &str) -> io::Result<()> {
    // A suffix with no uppercase letter after the first could be a user's, as in `.results.csv.backup`.
    let is_random = |suffix: &[u8]| {
        suffix.len() == 6
            && suffix.iter().all(u8::is_ascii_alphanumeric)
            && suffix[1..].iter().any(u8::is_ascii_uppercase)
    };
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        if let Some(hidden_name) =
            entry.file_name().to_str().and_then(|file_name| file_name.strip_prefix('.'))
            && let Some((stem, suffix)) = hidden_name.rsplit_once('.')
            && stem == name
            && is_random(suffix.as_bytes())
        {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

fn save_sweep(sweep: &Sweep, directory: &Path) -> Result<()> {
    write_atomically(&directory.join(SWEEP_FILE), |file| {
        write_json(file, sweep)?;
        writeln!(file)
    })
}
