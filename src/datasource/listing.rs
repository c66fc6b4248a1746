//! Resolves a path or a glob to the files that Spark would read for it.

use std::collections::HashSet;
use std::fs;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use super::column::is_similar_name;
use super::file::{FileListing, map_io_error};
use super::glob::{Glob, METACHARACTERS};
use super::partitioning::{PartitionPath, parse_partitions};
use super::table_log::{SINK_LOG_DIRECTORY, read_sink_log, reject_table_formats};
use super::{DataFile, FileFormat, FileRequest, reject_path};
use crate::diagnostic::Diagnostic;
use crate::units::Count;

const MAX_FILES: usize = 1_000_000;

/// Lists the files of `request.path`, as Spark's `InMemoryFileIndex` and `MetadataLogFileIndex` do.
pub fn list_files(request: &FileRequest) -> Result<FileListing, Diagnostic> {
    let path = strip_file_scheme(&request.path)?;
    let (base, path) = match (path.strip_prefix("~/"), std::env::home_dir()) {
        (Some(relative_path), Some(home)) => (home, relative_path),
        _ => (Path::new(".").join(&request.base_directory), path),
    };
    let base = std::path::absolute(&base).map_err(map_io_error(&base))?;
    let (prefix, roots) = expand_path(&base, path)?;
    reject_table_formats(roots.iter())?;

    let mut files = Vec::new();
    let is_sink = roots == [prefix.as_path()] && prefix.join(SINK_LOG_DIRECTORY).exists();
    let roots = if is_sink { read_sink_log(&prefix)? } else { roots };
    // The indices in `files` of those that are a root, or directly in one.
    let mut top_level_indices = HashSet::new();
    for root in roots.iter().filter(|root| !root.iter().any(|name| name == SINK_LOG_DIRECTORY)) {
        let start_index = files.len();
        collect_files(root, &mut files)?;
        let is_top_level = |&index: &usize| files[index].path.ancestors().take(2).any(|path| path == root);
        top_level_indices.extend((start_index..files.len()).filter(is_top_level));
    }

    let partitions = if is_sink {
        parse_partitions(&files, &HashSet::from([prefix.as_path()]))?
    } else {
        infer_partitions(request, &files, &prefix, &roots)?
    };
    let first_partition = partitions.iter().find(|partition| !partition.names.is_empty());
    let names = first_partition.map(|partition| partition.names.clone()).unwrap_or_default();
    let root = first_partition.map_or(prefix, |partition| partition.base_path.clone());
    // Spark reads only the partition directories of a partitioned table, and only the top level of any other.
    let select = |(index, (mut file, partition)): (usize, (DataFile, PartitionPath))| {
        file.partition_values = partition.values;
        let is_read =
            if names.is_empty() { top_level_indices.contains(&index) } else { !partition.names.is_empty() };
        is_read.then_some(file)
    };
    let mut files: Vec<_> = files.into_iter().zip(partitions).enumerate().filter_map(select).collect();
    files.sort_by(|left, right| left.path.cmp(&right.path));
    files.dedup_by(|left, right| !names.is_empty() && left.path == right.path);
    reject_table_formats(files.iter().map(|file| &file.path))?;
    if files.is_empty() {
        return Err(reject_path(format!(
            "there is no data in {}\n\
             help: as in Spark, empty files and names that start with _ or . are skipped, \
             and so are subdirectories unless they are named like day=1 or a glob such as */* matches them",
            base.join(path).display()
        )));
    }
    Ok(FileListing { files, root, partition_names: names })
}

/// Removes a `file:` scheme and rejects any other. As in Hadoop, the rest is not percent-decoded.
fn strip_file_scheme(path: &str) -> Result<&str, Diagnostic> {
    let is_scheme = |text: &str| {
        text.chars().all(|character| character.is_ascii_alphanumeric() || "+-".contains(character))
    };
    let url = path
        .split_once(':')
        .filter(|(scheme, after_scheme)| is_scheme(scheme) && after_scheme.starts_with('/'));
    let Some((scheme, after_scheme)) = url else { return Ok(path) };
    let local_path =
        after_scheme.strip_prefix("//").map_or(after_scheme, |authority| authority.trim_prefix("localhost"));
    if scheme.eq_ignore_ascii_case("file") && local_path.starts_with('/') {
        return Ok(local_path);
    }
    let help = "copy some of the files here and set `scale`; a local URL starts with file:///";
    Err(reject_path(format!("only files on this machine can be read\nhelp: {help}")))
}

/// Returns the directory before the first glob character, and the paths that `path` matches.
/// If `path` is not a glob, or exists literally and has no matches, it is returned as both.
fn expand_path(base: &Path, path: &str) -> Result<(PathBuf, Vec<PathBuf>), Diagnostic> {
    let literal_path = base.join(path);
    let mut error = reject_missing_path(&literal_path);
    if let Some(glob_index) = path.find(METACHARACTERS) {
        let (prefix, pattern) =
            path.split_at(path[..glob_index].rfind('/').map_or(0, |slash_index| slash_index + 1));
        let prefix = base.join(prefix);
        error = match Glob::parse(&prefix, pattern) {
            Ok(glob) => match find_matches(glob)? {
                matches if matches.is_empty() => {
                    reject_path(format!("no file matches {}", literal_path.display()))
                }
                matches => return Ok((normalize_path(&prefix)?, matches)),
            },
            Err(cause) => reject_path(format!(
                "`path` is not a valid glob: {cause}\nhelp: a `\\` before a character makes it literal"
            )),
        };
    }
    if !literal_path.exists() {
        return Err(error);
    }
    let path = normalize_path(&literal_path)?;
    Ok((path.clone(), vec![path]))
}

fn find_matches(glob: Glob) -> Result<Vec<PathBuf>, Diagnostic> {
    let mut matches = Vec::new();
    for entry in glob.alternatives.into_iter().flatten() {
        let path = entry.map_err(|error| {
            let unreadable_path = error.path().to_owned();
            map_io_error(&unreadable_path)(error.into())
        })?;
        matches.push(normalize_path(&path)?);
    }
    matches.sort();
    matches.dedup_by(|left, right| !glob.keeps_duplicates && left == right);
    Ok(matches)
}

/// Resolves each `..` as the operating system does, so that the ancestors of the result contain it.
fn normalize_path(path: &Path) -> Result<PathBuf, Diagnostic> {
    let mut normalized_path = PathBuf::new();
    for component in path.components() {
        normalized_path.push(component);
        if component == Component::ParentDir {
            normalized_path = normalized_path.canonicalize().map_err(map_io_error(path))?;
        }
    }
    Ok(normalized_path)
}

/// Spark infers partition columns only below the `roots` that a glob matches. If `request` names a column above
/// them, or if Spark would require its `basePath` option, the glob's `prefix` is used as the base path.
fn infer_partitions(
    request: &FileRequest,
    files: &[DataFile],
    prefix: &Path,
    roots: &[PathBuf],
) -> Result<Vec<PartitionPath>, Diagnostic> {
    let base_paths = roots.iter().filter_map(|root| root.ancestors().find(|path| path.is_dir()));
    let below_roots = parse_partitions(files, &base_paths.collect());
    if roots == [prefix] {
        return below_roots;
    }
    let count_requested = |partitions: &[PartitionPath]| {
        let names = partitions.iter().map(|partition| &partition.names).find(|names| !names.is_empty());
        let is_requested = |name: &&String| {
            request.column_names().any(|requested_name| is_similar_name(name, requested_name))
        };
        names.into_iter().flatten().filter(is_requested).count()
    };
    match (below_roots, parse_partitions(files, &HashSet::from([prefix]))) {
        (Ok(below_roots), Ok(below_prefix))
            if count_requested(&below_prefix) > count_requested(&below_roots) =>
        {
            Ok(below_prefix)
        }
        (below_roots, below_prefix) => below_roots.or(below_prefix),
    }
}

fn reject_missing_path(path: &Path) -> Diagnostic {
    const MAX_SUGGESTIONS: usize = 30;
    let missing_path = path.ancestors().take_while(|path| !path.exists()).last().unwrap_or(path);
    let siblings = missing_path
        .parent()
        .and_then(|directory| fs::read_dir(directory).ok())
        .into_iter()
        .flatten()
        .flatten();
    let siblings = siblings.map(|entry| entry.path()).filter(|path| !is_hidden(path));
    let mut names: Vec<_> = siblings.map(|path| get_file_name(&path)).take(MAX_SUGGESTIONS).collect();
    names.sort();
    let message = format!(
        "there is no {}\nhelp: a relative path is resolved against the scenario's directory, or the working directory if a flag gives it",
        missing_path.display()
    );
    reject_path(message).with_suggestion(&get_file_name(missing_path), names.iter().map(String::as_str))
}

fn get_file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn is_hidden(path: &Path) -> bool {
    let name = get_file_name(path);
    name.starts_with('.') || name.starts_with('_') && !name.contains('=') || name.ends_with("._COPYING_")
}

/// Appends the visible, non-empty files at or below `path`.
fn collect_files(path: &Path, files: &mut Vec<DataFile>) -> Result<(), Diagnostic> {
    let metadata = fs::metadata(path).map_err(map_io_error(path))?;
    if metadata.is_dir() {
        for entry in fs::read_dir(path).map_err(map_io_error(path))? {
            let child = entry.map_err(map_io_error(path))?.path();
            if !is_hidden(&child) {
                collect_files(&child, files)?;
            }
        }
    } else if path.to_str().is_none() {
        return Err(reject_path(format!("the name of {} is not UTF-8\nhelp: rename it", path.display())));
    } else if metadata.len() > 0 && !is_hidden(path) {
        files.push(DataFile::new(path.to_owned(), &metadata));
    }
    if files.len() > MAX_FILES {
        let help = "select some with a glob, and set `scale` for the rest";
        return Err(reject_path(format!("there are over {} files\nhelp: {help}", Count(MAX_FILES as u64))));
    }
    Ok(())
}

impl FileListing {
    /// Detects the format from the first file's magic bytes, or else from its extension.
    pub fn detect_format(&self) -> Result<FileFormat, Diagnostic> {
        let file = &self.files[0];
        let mut magic_bytes = Vec::new();
        file.open_reader(0).take(4).read_to_end(&mut magic_bytes).map_err(map_io_error(&file.path))?;
        let name = get_file_name(&file.path).to_lowercase();
        match name.trim_end_matches(".gz").rsplit('.').next() {
            _ if magic_bytes == b"PAR1" => Ok(FileFormat::Parquet),
            Some("parquet") => Ok(FileFormat::Parquet),
            Some("csv" | "tsv" | "tbl" | "txt") => Ok(FileFormat::Csv),
            _ => Err(reject_path(format!(
                "{} is neither Parquet nor named like a CSV file\n\
                 help: if it is CSV, plain or .gz, add `format = \"csv\"`; \
                 otherwise convert it, or exclude it with a glob",
                file.path.display()
            ))),
        }
    }
}
