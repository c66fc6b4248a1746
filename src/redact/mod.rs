//! The allow-list for text that reaches an output: descriptions, setting values and characters.

mod control;
mod description;

pub use control::{ControlFilter, replace_control_characters, write_json};
pub use description::{
    ExecutionCounter, ExecutionId, redact_application_name, redact_description, redact_name,
    redact_stage_name,
};

/// The replacement for a value that is not stored, as Spark's UI writes it.
pub const REDACTED: &str = "*********(redacted)";

/// Whether output may contain descriptions, with the tables and columns in them, and key values from files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum NamePolicy {
    /// Only plain labels and call sites are kept. Key values become ranks.
    #[default]
    Redact,
    /// Descriptions and key values are kept. Secrets, users and hosts are still redacted.
    Show,
}

/// Whether `text` names a secret, as `fs.s3a.secret.key` does, or has a URL with a login.
/// This includes what Spark's default `spark.redaction.regex` matches.
pub fn is_secret(text: &str) -> bool {
    const SECRET_KEYWORDS: &str = "secret passw passphrase pwd token credential accesskey accountkey apikey privatekey \
        encryptionkey azuresas authorization bearer";
    let has_login = |url: &str| url.split('/').next().is_some_and(|authority| authority.contains('@'));
    let normalized_text = text.to_ascii_lowercase().replace("tokeniz", " ").replace(['.', '_', '-'], "");
    SECRET_KEYWORDS.split(' ').any(|word| normalized_text.contains(word))
        || text.split("://").skip(1).any(has_login)
}

/// The name of the table `name` in output. Its 16 bits let a user select a table by its own name.
pub fn get_table_alias(name: &str) -> String {
    format!("table_{:04x}", twox_hash::XxHash32::oneshot(0, name.to_lowercase().as_bytes()) as u16)
}

/// Returns the `name` of a table or a column if `policy` shows it, and it is an identifier that names no secret.
pub fn redact_identifier(name: &str, policy: NamePolicy) -> Option<String> {
    const MAX_IDENTIFIER_BYTES: usize = 128;
    let is_shown = policy == NamePolicy::Show
        && (1..=MAX_IDENTIFIER_BYTES).contains(&name.len())
        && name.chars().all(|letter| letter.is_alphanumeric() || "_-.`".contains(letter))
        && !is_secret(name);
    is_shown.then(|| name.replace('`', ""))
}

/// Whether `text` consists of ASCII letters, digits, `_` and `-`.
pub fn is_word(text: &str) -> bool {
    text.chars().all(|letter| letter.is_ascii_alphanumeric() || "_-".contains(letter))
}

/// Returns an id such as `application_1713000000000_0001` unchanged, and `None` for any other text.
pub fn redact_application_id(id: &str) -> Option<String> {
    const MAX_ID_BYTES: usize = 80;
    ((1..=MAX_ID_BYTES).contains(&id.len()) && is_word(id) && !is_secret(id)).then(|| id.to_owned())
}

/// Whether a JVM option sets a size, a ratio or a collector. Others can hold secrets, run commands or write files.
pub fn is_jvm_tuning_option(option: &str) -> bool {
    let is_size = |text: &str| text.trim_end_matches(['k', 'm', 'g', 'K', 'M', 'G']).parse::<u64>().is_ok();
    let Some(flag) = option.strip_prefix("-XX:") else {
        return ["-Xms", "-Xmn", "-Xss"].iter().any(|name| option.strip_prefix(name).is_some_and(is_size));
    };
    match flag.split_once('=') {
        Some((name, value)) => {
            let suffixes = ["Size", "Ratio", "Percent", "Threads", "Millis"];
            is_word(name) && suffixes.iter().any(|suffix| name.ends_with(suffix)) && is_size(value)
        }
        None => flag.strip_prefix("+Use").or(flag.strip_prefix("-Use")).is_some_and(is_word),
    }
}

/// Keeps only the scheme of a URL. Text that is not a URL is returned unchanged.
pub fn redact_url(text: &str) -> String {
    text.split_once("://").map_or(text.to_owned(), |(scheme, _)| format!("{scheme}://{REDACTED}"))
}
