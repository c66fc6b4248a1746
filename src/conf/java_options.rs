//! The JVM options that affect memory. All others are dropped, since they can contain secrets and commands.

use std::fmt;

use super::{SparkVersion, format_size, parse_size};

/// The `NAME` of each `-XX:+UseNAMEGC`.
const COLLECTORS: [&str; 7] = ["G1", "Serial", "Parallel", "ParallelOld", "Z", "Shenandoah", "ConcMarkSweep"];

/// What the JVM does on an `OutOfMemoryError`, before Spark can report it. Displays as its option.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum OomHandler {
    #[strum(serialize = "-XX:OnOutOfMemoryError='kill -9 %p'")]
    Sigkill,
    #[strum(serialize = "-XX:OnOutOfMemoryError='kill %p'")]
    Sigterm,
    /// Any other command, which may send either signal.
    #[strum(serialize = "-XX:OnOutOfMemoryError=...")]
    OtherCommand,
    #[strum(serialize = "-XX:+ExitOnOutOfMemoryError")]
    Exit,
    #[strum(serialize = "-XX:+CrashOnOutOfMemoryError")]
    Crash,
}

impl OomHandler {
    /// The exit codes that the handler can give the JVM. A signal gives 128 plus its number.
    pub fn exit_codes(self) -> &'static [u8] {
        match self {
            Self::Sigkill => &[137],
            Self::Sigterm => &[143],
            Self::OtherCommand => &[137, 143],
            Self::Exit => &[3],
            Self::Crash => &[134],
        }
    }

    fn parse(options: &str) -> Option<Self> {
        let Some((_, command)) = options.split_once("-XX:OnOutOfMemoryError=") else {
            return [Self::Crash, Self::Exit].into_iter().find(|flag| options.contains(&flag.to_string()));
        };
        let tokens = || command.split([' ', '\t', '\'', '"', '\\', '/', ';']);
        Some(if !tokens().any(|token| token == "kill") {
            Self::OtherCommand
        } else if tokens().any(|token| matches!(token.trim_start_matches('-'), "9" | "KILL" | "SIGKILL")) {
            Self::Sigkill
        } else {
            Self::Sigterm
        })
    }
}

/// The parsed value of `extraJavaOptions` or `defaultJavaOptions`. Displays as JVM options.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct JavaOptions {
    /// `Z` for `-XX:+UseZGC`.
    pub collector: Option<&'static str>,
    /// `-Xms`.
    pub initial_heap_bytes: Option<u64>,
    /// `-Xmx`.
    pub max_heap_bytes: Option<u64>,
    /// `-XX:G1HeapRegionSize`.
    pub region_bytes: Option<u64>,
    /// `-XX:-UseCompressedOops`.
    pub disables_compressed_oops: bool,
    pub oom_handler: Option<OomHandler>,
}

impl JavaOptions {
    /// Parses whitespace-separated options. If two conflict, the later one applies, as in the JVM.
    pub fn parse(text: &str) -> Self {
        let options = || text.split_whitespace().map(|option| option.trim_matches(['"', '\''])).rev();
        let find_size = |prefix| {
            options().find_map(|option| parse_size(option.strip_prefix(prefix)?, 1, SparkVersion::V3_5).ok())
        };
        let mut collector_names = options().filter_map(|option| option.strip_circumfix("-XX:+Use", "GC"));
        Self {
            collector: collector_names
                .find_map(|name| COLLECTORS.into_iter().find(|&collector| collector == name)),
            initial_heap_bytes: find_size("-Xms"),
            max_heap_bytes: find_size("-Xmx"),
            region_bytes: find_size("-XX:G1HeapRegionSize="),
            disables_compressed_oops: options()
                .find_map(|option| option.strip_circumfix("-XX:", "UseCompressedOops"))
                == Some("-"),
            oom_handler: OomHandler::parse(text),
        }
    }

    /// Whether references can take 4 bytes. ZGC never compresses them.
    pub fn allows_compressed_oops(self) -> bool {
        !self.disables_compressed_oops && self.collector != Some("Z")
    }
}

/// Omits `-Xmx`, for which Spark has its own key.
impl fmt::Display for JavaOptions {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let format_option = |prefix, bytes| format!("{prefix}{}", format_size(bytes).trim_end_matches('b'));
        let options = [
            self.collector.map(|name| format!("-XX:+Use{name}GC")),
            self.initial_heap_bytes.map(|bytes| format_option("-Xms", bytes)),
            self.region_bytes.map(|bytes| format_option("-XX:G1HeapRegionSize=", bytes)),
            self.disables_compressed_oops.then(|| "-XX:-UseCompressedOops".to_owned()),
            self.oom_handler.map(|handler| handler.to_string()),
        ];
        formatter.write_str(&Vec::from_iter(options.into_iter().flatten()).join(" "))
    }
}

/// The major version in a `java.version` such as `21.0.2` or `1.8.0_392`.
pub fn parse_java_version(text: &str) -> Option<u32> {
    text.trim_prefix("1.").split(|character: char| !character.is_ascii_digit()).next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_only_memory_options_and_parses_its_own_output() {
        for (text, expected) in [
            ("-Dkey=hunter2 -XX:+UseSerialGC '-XX:+UseZGC' -XX:+UseHunter2GC", "-XX:+UseZGC"),
            ("-XX:G1HeapRegionSize=16M -Xms2048m -Xmx4g", "-Xms2g -XX:G1HeapRegionSize=16m"),
            ("-XX:-UseCompressedOops", "-XX:-UseCompressedOops"),
            ("-XX:-UseCompressedOops -XX:+UseCompressedOops", ""),
            (r#"-XX:OnOutOfMemoryError="/bin/kill -s KILL %p""#, "-XX:OnOutOfMemoryError='kill -9 %p'"),
            (r"-XX:OnOutOfMemoryError=kill\ -9\ %p -verbose:gc", "-XX:OnOutOfMemoryError='kill -9 %p'"),
            ("'-XX:OnOutOfMemoryError=kill -15 %p'", "-XX:OnOutOfMemoryError='kill %p'"),
            ("-XX:OnOutOfMemoryError=/home/alice/dump.sh", "-XX:OnOutOfMemoryError=..."),
            ("-XX:+ExitOnOutOfMemoryError", "-XX:+ExitOnOutOfMemoryError"),
            ("-XX:+HeapDumpOnOutOfMemoryError", ""),
        ] {
            assert_eq!(JavaOptions::parse(text).to_string(), expected);
            assert_eq!(JavaOptions::parse(expected).to_string(), expected);
        }
    }
}
