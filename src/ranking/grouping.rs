//! Recognizes the runs of one job. Its name varies by a date or a run id, and unrelated jobs share default
//! names such as `pyspark-shell`, so runs must also have most of their steps in common.

use std::collections::{BTreeMap, BTreeSet};

use twox_hash::XxHash64;

use super::ApplicationSummary;
use crate::eventlog::{Application, LoggedStep};

/// A word with this many digits, such as `load20270102`, contains a date or an id.
const MIN_VARIABLE_DIGIT_COUNT: usize = 4;

/// Hashes of the parts of an application that are the same in each run.
#[derive(Default)]
pub struct JobSignature {
    name_hash: u64,
    step_hashes: BTreeSet<u64>,
}

impl JobSignature {
    /// `name` is unredacted, since all names that are not plain labels are redacted to the same text.
    pub fn new(name: &str, application: &Application) -> Self {
        Self {
            name_hash: hash_text(&normalize_name(name)),
            step_hashes: application.steps.iter().map(hash_step).collect(),
        }
    }
}

fn hash_text(text: &str) -> u64 {
    XxHash64::oneshot(0, text.as_bytes())
}

/// Hashes the description and the column types of each scan, which other settings do not change.
fn hash_step(step: &LoggedStep) -> u64 {
    let schemas =
        step.operators().iter().map(|operator| &operator.attributes.types).filter(|types| !types.is_empty());
    let schemas = BTreeSet::from_iter(schemas.map(|types| format!("{types:?}")));
    hash_text(&format!("{} {schemas:?}", normalize_name(&step.name)))
}

/// Returns the words of `name` without numbers, dates and hexadecimal ids. `q14a` is kept.
pub fn normalize_name(name: &str) -> String {
    let mut follows_id = false;
    let words = name.split(|character: char| !character.is_alphanumeric()).filter_map(|word| {
        let digit_count = word.matches(|character: char| character.is_ascii_digit()).count();
        let is_hexadecimal =
            word.chars().all(|character| character.is_ascii_hexdigit() || "TZ".contains(character));
        follows_id = is_hexadecimal && (digit_count > 0 || follows_id);
        let word = if digit_count < MIN_VARIABLE_DIGIT_COUNT {
            word.to_owned()
        } else {
            word.replace(|character: char| character.is_ascii_digit(), "")
        };
        (!follows_id && !word.is_empty()).then_some(word)
    });
    Vec::from_iter(words).join("-")
}

/// The step hashes of a job, and the indexes of its runs.
type RunGroup = (BTreeSet<u64>, Vec<usize>);

/// Returns the indexes of the runs of each job that has several, oldest first.
pub fn group_runs(applications: &[ApplicationSummary]) -> Vec<Vec<usize>> {
    let mut indexes =
        Vec::from_iter((0..applications.len()).filter(|&index| applications[index].is_readable()));
    // A run that failed early has few steps, so the complete runs define the jobs.
    indexes.sort_by_key(|&index| (applications[index].has_failed(), applications[index].start_ms));
    let mut groups_by_name: BTreeMap<u64, Vec<RunGroup>> = BTreeMap::new();
    for index in indexes {
        let JobSignature { name_hash, step_hashes } = &applications[index].signature;
        let groups = groups_by_name.entry(*name_hash).or_default();
        // The steps of a failed or running application can be a prefix of the job's.
        let is_complete = applications[index].is_ok() && !applications[index].partial;
        let shares_most_steps = |(job_hashes, _): &&mut (BTreeSet<u64>, Vec<usize>)| {
            let step_count =
                if is_complete { step_hashes.len().max(job_hashes.len()) } else { step_hashes.len() };
            let has_no_steps =
                step_hashes.is_empty() && (job_hashes.is_empty() || applications[index].has_failed());
            has_no_steps || 2 * step_hashes.intersection(job_hashes).count() > step_count
        };
        match groups.iter_mut().rfind(shares_most_steps) {
            Some((job_hashes, run_indexes)) => {
                if is_complete {
                    job_hashes.clone_from(step_hashes);
                }
                run_indexes.push(index);
            }
            None => groups.push((step_hashes.clone(), vec![index])),
        }
    }
    let groups = groups_by_name.into_values().flatten().map(|(_, run_indexes)| run_indexes);
    let mut groups = Vec::from_iter(groups.filter(|run_indexes| run_indexes.len() > 1));
    groups.iter_mut().for_each(|run_indexes| run_indexes.sort_by_key(|&index| applications[index].start_ms));
    groups
}
