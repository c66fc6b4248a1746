//! Classifies a Spark key as modelled, deprecated, misspelled or not modelled.

use super::keys::{ConfKey, DEFAULT_JAVA_OPTIONS, KEYS};

/// How the emulation treats a Spark key.
#[derive(Clone, Copy, Debug)]
pub(crate) enum KeyClass {
    Modelled(&'static ConfKey),
    /// A deprecated name, which Spark reads only if the current key is unset.
    Deprecated(&'static ConfKey),
    /// Has no settings field, but determines the default of another key.
    Indirect,
    /// Spark accepts the key and ignores it.
    Obsolete,
    /// Can affect memory use or spills in Spark, but not in the emulation.
    NotModelled,
    Unrelated,
    /// A misspelling of the contained key, which Spark would silently ignore.
    Misspelled(&'static str),
}

const DEPRECATED_KEYS: &[(&str, &str)] = &[
    // These three are Amazon EMR's.
    ("spark.emr-serverless.memoryOverheadFactor", "spark.executor.memoryOverheadFactor"),
    ("spark.yarn.executor.memoryOverheadFactor", "spark.executor.memoryOverheadFactor"),
    ("spark.yarn.driver.memoryOverheadFactor", "spark.driver.memoryOverheadFactor"),
    ("spark.yarn.driver.memoryOverhead", "spark.driver.memoryOverhead"),
    ("spark.reducer.maxMbInFlight", "spark.reducer.maxSizeInFlight"),
    ("spark.yarn.executor.memoryOverhead", "spark.executor.memoryOverhead"),
    ("spark.unsafe.offHeap", "spark.memory.offHeap.enabled"),
    ("spark.io.compression.lz4.block.size", "spark.io.compression.lz4.blockSize"),
    ("spark.io.compression.snappy.block.size", "spark.io.compression.snappy.blockSize"),
    (
        "spark.sql.adaptive.shuffle.targetPostShuffleInputSize",
        "spark.sql.adaptive.advisoryPartitionSizeInBytes",
    ),
];

const INDIRECT_KEYS: [&str; 3] = [DEFAULT_JAVA_OPTIONS, "spark.testing", "spark.cores.max"];

const OBSOLETE_KEYS: [&str; 5] = [
    "spark.shuffle.spill",
    "spark.storage.memoryFraction",
    "spark.shuffle.memoryFraction",
    "spark.storage.unrollFraction",
    "spark.memory.useLegacyMode",
];

/// Keys that match none of [`MEMORY_KEYWORDS`], or that are common enough to be spell-checked.
const UNMODELLED_KEYS: &[&str] = &[
    "spark.driver.extraJavaOptions",
    "spark.driver.defaultJavaOptions",
    "spark.shuffle.file.buffer",
    "spark.shuffle.file.buffer.kb",
    "spark.task.maxDirectResultSize",
    "spark.files.maxPartitionBytes",
    "spark.files.openCostInBytes",
    "spark.sql.files.maxPartitionNum",
];

const MEMORY_KEYWORDS: [&str; 18] = [
    "memory",
    "heap",
    "spill",
    "buffer",
    "broadcast",
    "cache",
    "batchsize",
    "partition",
    "parallelism",
    "join",
    "aggregat",
    "bucketing",
    "kryo",
    "spark.reducer.",
    "spark.sql.adaptive.",
    "spark.sql.codegen.",
    "spark.io.compression.",
    "spark.dynamicallocation.",
];

impl KeyClass {
    /// Classifies the key `name`, which is case-sensitive.
    pub fn from_name(name: &str) -> Self {
        let find_modelled_key = |name| KEYS.iter().find(|key| key.name == name);
        let current_name =
            DEPRECATED_KEYS.iter().find(|(old_name, _)| *old_name == name).map(|&(_, new_name)| new_name);
        if let Some(key) = find_modelled_key(name) {
            Self::Modelled(key)
        } else if let Some(key) = current_name.and_then(find_modelled_key) {
            Self::Deprecated(key)
        } else if INDIRECT_KEYS.contains(&name) {
            Self::Indirect
        } else if OBSOLETE_KEYS.contains(&name) {
            Self::Obsolete
        } else if UNMODELLED_KEYS.contains(&name) {
            Self::NotModelled
        } else if let Some(intended_key) = find_intended_key(name) {
            Self::Misspelled(intended_key)
        } else if MEMORY_KEYWORDS.iter().any(|keyword| name.to_ascii_lowercase().contains(keyword)) {
            Self::NotModelled
        } else {
            Self::Unrelated
        }
    }
}

/// Every key in this module's tables.
pub(crate) fn list_known_keys() -> impl Iterator<Item = &'static str> {
    let modelled_keys =
        KEYS.iter().map(|key| key.name).chain(DEPRECATED_KEYS.iter().map(|&(old_name, _)| old_name));
    modelled_keys.chain(INDIRECT_KEYS).chain(OBSOLETE_KEYS).chain(UNMODELLED_KEYS.iter().copied())
}

/// The known key that differs from `name` only in case, punctuation, up to two edits or one omitted segment.
fn find_intended_key(name: &str) -> Option<&'static str> {
    let normalize_key = |key: &str| key.replace(['.', '_', '-'], "").to_ascii_lowercase();
    let normalized_name = normalize_key(name);
    let candidate_keys = || {
        KEYS.iter().map(|key| key.name).chain([DEFAULT_JAVA_OPTIONS]).chain(UNMODELLED_KEYS.iter().copied())
    };
    let closest_match = candidate_keys()
        .filter(|key| key.len().abs_diff(name.len()) <= 3)
        .map(|key| (strsim::osa_distance(&normalized_name, &normalize_key(key)), key))
        .min()
        // Two edits of a short key often produce another valid key.
        .filter(|&(edit_distance, key)| edit_distance <= if key.len() < 20 { 1 } else { 2 });
    let has_extra_segment = |key: &&str| {
        let dot_offsets = || key.match_indices('.').map(|(offset, _)| offset);
        dot_offsets()
            .zip(dot_offsets().skip(1))
            .any(|(start, end)| name.strip_prefix(&key[..start]) == Some(&key[end..]))
    };
    closest_match.map(|(_, key)| key).or_else(|| candidate_keys().find(has_extra_segment))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn suggests_intended_key_for_misspelling() {
        for (name, intended_key) in [
            ("spark.memory.fracton", "spark.memory.fraction"),
            ("spark.memory.storage.fraction", "spark.memory.storageFraction"),
            ("spark.memory.offheap.size", "spark.memory.offHeap.size"),
            ("spark.shuffle.partitions", "spark.sql.shuffle.partitions"),
            ("spark.executors.memory", "spark.executor.memory"),
            ("spark.executor.memoryOverHead", "spark.executor.memoryOverhead"),
        ] {
            assert!(
                matches!(KeyClass::from_name(name), KeyClass::Misspelled(key) if key == intended_key),
                "{name}"
            );
        }
    }

    #[test]
    fn does_not_flag_valid_keys_as_misspelled() {
        for name in ["spark.driver.cores", "spark.executor.id", "spark.eventLog.compress", "spark.ui.port"] {
            assert!(matches!(KeyClass::from_name(name), KeyClass::Unrelated), "{name}");
        }
        for name in [
            "spark.files.openCostInBytes",
            "spark.yarn.am.memoryOverhead",
            "spark.unsafe.sorter.spill.merge.factor",
        ] {
            assert!(matches!(KeyClass::from_name(name), KeyClass::NotModelled), "{name}");
        }
    }
}
