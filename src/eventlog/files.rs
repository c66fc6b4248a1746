//! Lists the files under an input path: a directory, a zip archive, or an archive nested in either.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek};
use std::path::{Path, PathBuf};

use zip::ZipArchive;
use zip::result::ZipError;

use super::codec::{self, ByteStream, ZIP_MAGIC};
use super::create_input_error;
use crate::units::{ByteSize, GIB};
use crate::{Error, Result};

/// Covers Databricks' `cluster/eventlog/driver/context/` below the input directory.
const MAX_DIRECTORY_DEPTH: usize = 5;
const MAX_FILE_COUNT: usize = 100_000;
const HEAD_BYTES: u64 = 4096;
/// A nested archive is copied to an anonymous temporary file, since reading a zip requires seeking.
const MAX_INNER_ARCHIVE_BYTES: u64 = 2 * GIB;

/// One opened file of a log, not yet decompressed.
pub struct LogSegment<'a> {
    pub stream: ByteStream<'a>,
    /// `u64::MAX` for a pipe.
    pub stored_bytes: u64,
}

/// The contents of an input path.
pub enum LogSource<'a> {
    SingleFile(LogSegment<'static>),
    MultipleFiles(LogFileListing<'a>),
}

/// The files of a directory or a zip archive, addressed by index.
pub struct LogFileListing<'a> {
    root: &'a Path,
    archives: Vec<ZipArchive<BufReader<File>>>,
    /// Each file's path relative to `root`, and its location.
    entries: Vec<(PathBuf, FileLocation)>,
    inner_archive_bytes: u64,
}

enum FileLocation {
    Disk,
    Zip { archive_index: usize, entry_index: usize, is_inner: bool },
}

/// Opens `root` if it is a plain file or a pipe, and lists it if it is a directory or a zip archive.
pub fn open_source(root: &Path) -> Result<LogSource<'_>> {
    if root.is_dir() {
        return list_directory(root).map(LogSource::MultipleFiles);
    }
    open_file(root, File::open(root).map_err(|error| create_read_error(root, &error))?)
}

/// Like [`open_source`], for an open file or pipe. `label` names it in error messages.
pub fn open_file(label: &Path, file: File) -> Result<LogSource<'_>> {
    let to_read_error = |error| create_read_error(label, &error);
    let metadata = file.metadata().map_err(to_read_error)?;
    if !metadata.is_file() {
        return open_stream(label, file);
    }
    let mut file = BufReader::new(file);
    if !file.fill_buf().map_err(to_read_error)?.starts_with(ZIP_MAGIC) {
        return Ok(LogSource::SingleFile(LogSegment {
            stream: Box::new(file),
            stored_bytes: metadata.len(),
        }));
    }
    let mut files = LogFileListing::new(label, &[]);
    files.add_archive(file, None).map_err(|error| create_unzip_error(label, &error))?;
    files.check_file_count().map(LogSource::MultipleFiles)
}

/// Like [`open_file`], for a stream that cannot seek. A zip archive is first copied to an anonymous file.
pub fn open_stream(label: &Path, mut stream: impl Read + 'static) -> Result<LogSource<'_>> {
    let to_read_error = |error| create_read_error(label, &error);
    let mut head = Vec::new();
    stream.by_ref().take(ZIP_MAGIC.len() as u64).read_to_end(&mut head).map_err(to_read_error)?;
    let is_archive = head == ZIP_MAGIC;
    let mut stream = Cursor::new(head).chain(stream);
    if !is_archive {
        return Ok(LogSource::SingleFile(LogSegment { stream: Box::new(stream), stored_bytes: u64::MAX }));
    }
    let mut file = create_temp_file()?;
    io::copy(&mut stream, &mut file).and_then(|_| file.rewind()).map_err(Error::io("buffer", label))?;
    open_file(label, file)
}

/// Lists the files in `root` and in its subdirectories.
pub fn list_directory(root: &Path) -> Result<LogFileListing<'_>> {
    let mut files = LogFileListing::new(root, &[]);
    files
        .add_directory(Path::new(""), MAX_DIRECTORY_DEPTH)
        .map_err(|error| create_read_error(root, &error))?;
    files.check_file_count()
}

/// Creates a file without a name, which no other process can open and which is removed when it is closed.
pub fn create_temp_file() -> Result<File> {
    tempfile::tempfile().map_err(Error::io("create a file in", &std::env::temp_dir()))
}

impl<'a> LogFileListing<'a> {
    /// A listing of only the files `names`, which are relative to the directory `root`.
    pub fn new(root: &'a Path, names: &[PathBuf]) -> Self {
        let entries = names.iter().map(|name| (name.clone(), FileLocation::Disk)).collect();
        Self { root, archives: Vec::new(), entries, inner_archive_bytes: 0 }
    }

    fn check_file_count(self) -> Result<Self> {
        if self.entries.len() > MAX_FILE_COUNT {
            let message = format!("contains more than {MAX_FILE_COUNT} files\nhelp: pass a part of it");
            return Err(create_input_error(self.root, &message));
        }
        Ok(self)
    }

    /// The path relative to the root, or `None` if `file_index` is out of range.
    pub fn get_name(&self, file_index: usize) -> Option<&Path> {
        self.entries.get(file_index).map(|(name, _)| name.as_path())
    }

    /// Opens the file at index `file`. Panics if the index is out of range.
    pub fn open(&mut self, file: usize) -> Result<LogSegment<'_>> {
        match self.entries[file] {
            (ref name, FileLocation::Disk) => {
                let path = self.root.join(name);
                let to_segment = |file: File| {
                    Ok(LogSegment { stored_bytes: file.metadata()?.len(), stream: Box::new(file) })
                };
                File::open(&path).and_then(to_segment).map_err(|error| create_read_error(&path, &error))
            }
            (_, FileLocation::Zip { archive_index, entry_index: index, .. }) => {
                let entry = self.archives[archive_index]
                    .by_index(index)
                    .map_err(|error| create_unzip_error(self.root, &error))?;
                Ok(LogSegment { stored_bytes: entry.compressed_size(), stream: Box::new(entry) })
            }
        }
    }

    /// Returns up to `HEAD_BYTES` decompressed bytes of a file; fewer if it is corrupt. If the file is a zip
    /// archive, appends its entries to the listing as if extracted into the same directory.
    pub fn read_head(&mut self, file_index: usize) -> Result<Vec<u8>> {
        let root = self.root;
        let remaining_bytes = MAX_INNER_ARCHIVE_BYTES - self.inner_archive_bytes;
        let can_unzip = self.entries.len() <= MAX_FILE_COUNT
            && !matches!(self.entries[file_index].1, FileLocation::Zip { is_inner: true, .. });
        let Ok(mut stream) = codec::decode(self.open(file_index)?.stream) else { return Ok(Vec::new()) };
        let mut head = Vec::new();
        let is_readable = stream.by_ref().take(HEAD_BYTES).read_to_end(&mut head).is_ok();
        if is_readable && can_unzip && head.starts_with(ZIP_MAGIC) {
            let mut temp_file = create_temp_file()?;
            let copied_bytes = io::copy(&mut head.chain(stream).take(remaining_bytes + 1), &mut temp_file);
            let copied_bytes = copied_bytes.map_err(|error| create_unzip_error(root, &error.into()))?;
            if copied_bytes > remaining_bytes {
                let max_size = ByteSize(MAX_INNER_ARCHIVE_BYTES);
                return Err(create_input_error(
                    root,
                    &format!("contains more than {max_size} of zip archives\nhelp: pass one of them"),
                ));
            }
            self.inner_archive_bytes += copied_bytes;
            let directory = self.entries[file_index].0.with_file_name("");
            self.add_archive(BufReader::new(temp_file), Some(&directory))
                .map_err(|error| create_unzip_error(root, &error))?;
        }
        Ok(head)
    }

    fn add_directory(&mut self, directory: &Path, depth: usize) -> io::Result<()> {
        for entry in fs::read_dir(self.root.join(directory))?.take(MAX_FILE_COUNT + 1) {
            let entry = entry?;
            if self.entries.len() > MAX_FILE_COUNT || is_hidden(&entry.file_name()) {
                continue;
            }
            // Symlinks to files are followed. Symlinks to directories are not, since they can form a cycle.
            let name = directory.join(entry.file_name());
            if entry.file_type()?.is_dir() && depth > 0 {
                // An unreadable directory is listed as a file, so that only its own log gets the error.
                if self.add_directory(&name, depth - 1).is_err() {
                    self.entries.push((name, FileLocation::Disk));
                }
            } else if entry.path().is_file() {
                self.entries.push((name, FileLocation::Disk));
            }
        }
        Ok(())
    }

    fn add_archive(&mut self, file: BufReader<File>, inner_directory: Option<&Path>) -> Result<(), ZipError> {
        let zip = ZipArchive::new(file)?;
        for (index, name) in zip.file_names().enumerate() {
            let name = inner_directory.unwrap_or(Path::new("")).join(name?.replace('\\', "/"));
            let location = FileLocation::Zip {
                archive_index: self.archives.len(),
                entry_index: index,
                is_inner: inner_directory.is_some(),
            };
            self.entries.extend((!name.iter().any(is_hidden)).then_some((name, location)));
        }
        self.archives.push(zip);
        Ok(())
    }
}

fn create_read_error(path: &Path, error: &io::Error) -> Error {
    create_input_error(
        path,
        &format!("cannot be read: {error}\nhelp: pass a local event log with read permission"),
    )
}

fn create_unzip_error(path: &Path, error: &ZipError) -> Error {
    create_input_error(
        path,
        &format!("cannot be unzipped: {error}\nhelp: download it again, or unzip it and pass the directory"),
    )
}

/// Matches Hadoop's checksum files and macOS metadata.
fn is_hidden(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    (name.starts_with('.') && name != ".") || name == "__MACOSX"
}
