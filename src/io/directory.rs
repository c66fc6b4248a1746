//! The private directory for one run's spill, shuffle and cache files.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::CompressionPool;
use crate::{Error, Result};

const PREFIX: &str = "spillbench-run-";
/// Locked for the duration of the run. The OS releases the lock on any process exit.
const LOCK_FILE: &str = "spillbench.lock";
/// The limit on retries of a creation or removal that races with another thread or process.
const MAX_ATTEMPTS: usize = 100;

/// The spill directories of this process's active runs.
static ACTIVE_DIRECTORIES: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn lock_active_directories() -> MutexGuard<'static, Vec<PathBuf>> {
    ACTIVE_DIRECTORIES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A temporary directory with mode 0700, removed recursively on drop.
#[derive(Debug)]
pub struct SpillDirectory {
    path: PathBuf,
    lock: Option<File>,
    file_count: AtomicU64,
    sync_files: bool,
    /// Compresses blocks for the files in this directory. The default pool has no threads.
    pub compression_pool: Arc<CompressionPool>,
}

impl SpillDirectory {
    /// Creates a directory in `parent`, and removes the stale directories of killed runs there.
    pub fn create(parent: Option<&Path>, sync_files: bool) -> Result<Self> {
        let parent = Self::resolve_parent(parent)?;
        let create_error = || Error::io("create a spill directory in", &parent);
        fs::create_dir_all(&parent).map_err(create_error())?;
        remove_stale_directories(&parent);
        let mut active_directories = lock_active_directories();
        let (directory, lock) = (0..MAX_ATTEMPTS)
            .find_map(|_| try_create_locked(&parent).transpose())
            .unwrap_or_else(|| Err(io::ErrorKind::NotFound.into()))
            .map_err(create_error())?;
        active_directories.push(directory.clone());
        Ok(Self {
            path: directory,
            lock: Some(lock),
            file_count: AtomicU64::new(0),
            sync_files,
            compression_pool: Arc::default(),
        })
    }

    /// Removes all active directories without waiting for their runs to unwind, and calls `end_process`
    /// under the lock, so that no run can create or drop another.
    pub fn remove_all_before_exit(end_process: impl FnOnce()) {
        let active_directories = lock_active_directories();
        for directory in active_directories.iter() {
            // Retry, since a task can create files until the directory itself is removed.
            let _ = (0..MAX_ATTEMPTS).any(|_| remove_directory(directory).is_ok());
        }
        end_process();
    }

    /// Returns `configured_path`, or else a disk-backed temporary directory.
    pub fn resolve_parent(configured_path: Option<&Path>) -> Result<PathBuf> {
        configured_path.map_or_else(find_default_parent, |configured_path| Ok(configured_path.to_owned()))
    }

    /// The directory's path, which is valid until drop.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn new_path(&self, extension: &str) -> PathBuf {
        self.path().join(format!("{}.{extension}", self.file_count.fetch_add(1, Ordering::Relaxed)))
    }

    pub(super) fn syncs_files(&self) -> bool {
        self.sync_files
    }
}

impl Drop for SpillDirectory {
    fn drop(&mut self) {
        let mut active_directories = lock_active_directories();
        // Close the lock file first: removal needs a descriptor, and the run may have exhausted them.
        drop(self.lock.take());
        let _ = remove_directory(&self.path);
        active_directories.retain(|directory| *directory != self.path);
    }
}

/// Creates a directory in `parent` and locks it. `None` if a concurrent run removed it as stale before the lock.
fn try_create_locked(parent: &Path) -> io::Result<Option<(PathBuf, File)>> {
    let directory = tempfile::Builder::new()
        .prefix(PREFIX)
        .permissions(Permissions::from_mode(0o700))
        .tempdir_in(parent)?;
    let lock_path = directory.path().join(LOCK_FILE);
    let lock = match File::create_new(&lock_path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        result => result?,
    };
    lock.lock()?;
    Ok(lock_path.exists().then(|| (directory.keep(), lock)))
}

/// Removes the lock file last, so that a partially removed directory is still recognized as stale.
fn remove_directory(directory: &Path) -> io::Result<()> {
    for entry in fs::read_dir(directory)?.flatten().filter(|entry| entry.file_name() != LOCK_FILE) {
        let _ = fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path()));
    }
    fs::remove_dir_all(directory)
}

/// Skips RAM-backed file systems, as `/tmp` often is: spills there measure no I/O and can exhaust memory.
fn find_default_parent() -> Result<PathBuf> {
    let cache = std::env::home_dir().map(|home| home.join(".cache"));
    let mut candidates = [std::env::temp_dir(), "/var/tmp".into()].into_iter().chain(cache);
    let is_writable = |directory: &Path| rustix::fs::access(directory, rustix::fs::Access::WRITE_OK).is_ok();
    candidates.find(|directory| is_on_disk(directory) && is_writable(directory)).ok_or_else(|| {
        Error::Failed(
            "no writable disk-backed temporary directory was found\nhelp: set one with --spill-dir"
                .to_owned(),
        )
    })
}

#[cfg(target_os = "linux")]
fn is_on_disk(directory: &Path) -> bool {
    const TMPFS: u32 = 0x0102_1994;
    const RAMFS: u32 = 0x8584_58f6;
    rustix::fs::statfs(directory)
        .is_ok_and(|filesystem| ![TMPFS, RAMFS].contains(&(filesystem.f_type as u32)))
}

#[cfg(not(target_os = "linux"))]
fn is_on_disk(directory: &Path) -> bool {
    directory.is_dir()
}

/// Removes this user's directories (not symlinks) that have `PREFIX` and an unlocked `LOCK_FILE`, or are empty
/// because a run was killed before it created that file. Errors are ignored.
fn remove_stale_directories(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let is_run_directory = entry.file_name().to_string_lossy().starts_with(PREFIX)
            && entry.metadata().is_ok_and(|metadata| {
                metadata.is_dir() && metadata.uid() == rustix::process::geteuid().as_raw()
            });
        if !is_run_directory {
            continue;
        }
        // The lock is held during the removal, so that a run that has just created the file notices it.
        let _ = match File::open(entry.path().join(LOCK_FILE)) {
            Ok(lock) if lock.try_lock().is_ok() => remove_directory(&entry.path()),
            Ok(_) => Ok(()),
            Err(_) => fs::remove_dir(entry.path()),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn create_removes_only_stale_run_directories() {
        let parent = tempfile::tempdir().unwrap();
        let active_run = SpillDirectory::create(Some(parent.path()), false).unwrap();
        let [stale_path, unrelated_path] =
            ["stale", "notes"].map(|name| parent.path().join(format!("{PREFIX}{name}")));
        for (directory, file) in [(&stale_path, LOCK_FILE), (&unrelated_path, "mine.txt")] {
            fs::create_dir(directory).unwrap();
            fs::write(directory.join(file), "").unwrap();
        }

        let empty_path = parent.path().join(format!("{PREFIX}empty"));
        fs::create_dir(&empty_path).unwrap();

        let new_run = SpillDirectory::create(Some(parent.path()), false).unwrap();
        assert!(!empty_path.exists());
        assert_eq!([active_run.path(), &stale_path, &unrelated_path].map(Path::exists), [true, false, true]);
        assert_eq!(fs::metadata(new_run.path()).unwrap().mode() & 0o777, 0o700);
    }
}
