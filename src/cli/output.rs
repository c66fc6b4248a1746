//! Results go to standard output, and everything else to standard error.

use std::fmt::Display;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use anstyle::{AnsiColor, Style};
use serde::Serialize;

use crate::redact::{ControlFilter, replace_control_characters, write_json};
use crate::{Error, Result};

/// Calls `write` with buffered standard output. A broken pipe, as from `head`, is not an error.
pub fn print_with(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let mut stdout = BufWriter::with_capacity(64 << 10, ControlFilter(io::stdout().lock()));
    match write(&mut stdout).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.map_err(Error::io("write", Path::new("standard output"))),
    }
}

/// Writes `text` to standard output, without appending a newline.
pub fn print_text(text: impl Display) -> Result<()> {
    print_with(|stdout| write!(stdout, "{text}"))
}

/// Writes `value` to standard output as one line of JSON.
pub fn print_json(value: &impl Serialize) -> Result<()> {
    print_with(|stdout| {
        write_json(stdout, value)?;
        writeln!(stdout)
    })
}

/// As [`print_json`], with one more field, `summary`: the text that the command prints without `--json`.
pub fn print_json_with_summary(value: &impl Serialize, summary: String) -> Result<()> {
    #[derive(Serialize)]
    struct Summarized<T> {
        #[serde(flatten)]
        value: T,
        summary: String,
    }
    print_json(&Summarized { value, summary })
}

/// Writes `note: TEXT` to standard error.
pub fn print_note(text: impl Display) {
    print_labelled("note", AnsiColor::Cyan, &text);
}

/// Writes `error: MESSAGE` to standard error.
pub fn print_error(error: &Error) {
    print_labelled("error", AnsiColor::Red, error);
}

fn print_labelled(label: &str, color: AnsiColor, text: &dyn Display) {
    let style = Style::new().bold().fg_color(Some(color.into()));
    // `text` can quote user files, whose control characters a terminal would interpret.
    let text = text.to_string().lines().map(replace_control_characters).collect::<Vec<_>>().join("\n");
    // A failed write to standard error cannot be reported.
    let _ = writeln!(anstream::stderr().lock(), "{style}{label}{style:#}: {text}");
}
