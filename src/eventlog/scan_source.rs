//! The properties of a file scan that determine the size of its reader's buffers.

/// The file format of a scan.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ScanFormat {
    /// Parquet, also under Delta Lake.
    Parquet,
    /// Apache ORC.
    Orc,
    /// A row-oriented format such as CSV, or no file scan.
    #[default]
    Other,
}

/// How a scan reads its files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ScanSource {
    /// From the description of a `FileScan`.
    pub format: ScanFormat,
    /// Whether the reader may have skipped row groups or pages.
    pub has_pushed_filters: bool,
}

impl ScanSource {
    pub(super) fn parse(description: &str) -> Self {
        let Some(body) = description.strip_prefix("FileScan ") else {
            return Self { format: ScanFormat::Other, has_pushed_filters: true };
        };
        let format = match body.split(' ').next().unwrap_or_default().to_ascii_lowercase().as_str() {
            "csv" | "json" | "text" | "xml" | "avro" | "binaryfile" => ScanFormat::Other,
            "orc" => ScanFormat::Orc,
            _ => ScanFormat::Parquet,
        };
        Self { format, has_pushed_filters: !body.contains("PushedFilters: []") }
    }
}
