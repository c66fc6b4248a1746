//! The input error type: a message, its location in the user's text, and help.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};

use crate::units::{ByteSize, Count, MIB};

/// Diagnostics beyond this count are counted and not shown.
const MAX_DIAGNOSTICS_SHOWN: usize = 30;
/// The size limit of a scenario or a properties file.
const MAX_SOURCE_BYTES: u64 = 16 * MIB;
const HELP_PREFIX: &str = "\nhelp: ";

/// The text of a file, or of one command-line argument.
#[derive(Debug)]
pub struct Source {
    /// The file's name. `None` for an argument.
    pub name: Option<String>,
    pub text: String,
}

impl Source {
    /// Reads the file at `path`, as [`Self::from_reader`] does.
    pub fn read(path: &Path) -> Result<Arc<Self>, Diagnostic> {
        let name = path.display().to_string();
        let file = File::open(path).map_err(|error| format!("cannot read {name}: {error}"))?;
        Self::from_reader(name, file)
    }

    /// Reads UTF-8, or UTF-16 that has a byte order mark. Undecodable bytes become U+FFFD.
    pub fn from_reader(name: String, reader: impl Read) -> Result<Arc<Self>, Diagnostic> {
        let mut bytes = Vec::new();
        reader
            .take(MAX_SOURCE_BYTES + 1)
            .read_to_end(&mut bytes)
            .map_err(|error| format!("cannot read {name}: {error}"))?;
        if bytes.len() as u64 > MAX_SOURCE_BYTES {
            let limit = ByteSize(MAX_SOURCE_BYTES);
            return Err(format!("{name} is over the limit of {limit} for a scenario or settings").into());
        }
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        if text.contains('\0') {
            let message = format!("{name} is not text, or is UTF-16 without a byte order mark");
            return Err(Diagnostic::from(message).with_help(["save it as UTF-8"]));
        }
        Ok(Arc::new(Self { name: Some(name), text: text.into_owned() }))
    }

    /// The span of the bytes in `range`.
    pub fn span(self: &Arc<Self>, range: Range<usize>) -> Span {
        Span { source: Arc::clone(self), range }
    }
}

/// A range of bytes in a [`Source`].
#[derive(Clone, Debug)]
pub struct Span {
    pub source: Arc<Source>,
    pub range: Range<usize>,
}

impl Span {
    /// The text in the range.
    pub fn text(&self) -> &str {
        &self.source.text[self.range.clone()]
    }
}

/// The location of a [`Diagnostic`]. Code without access to the source text names a key or an option, and
/// scenario resolution replaces that with the span where it was set.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the fields are described with their variants")]
pub enum Location {
    /// The entire input.
    Unknown,
    /// A range of a source text.
    Span(Span),
    /// A Spark key, which the message names too.
    SparkKey(&'static str),
    /// An option of the file table that is being opened.
    FileOption(&'static str),
    /// An option of the table named `table`.
    TableOption { table: String, option: &'static str },
    /// `step` is a zero-based index. `option` is `op` if the option is missing.
    StepOption { step: usize, option: String },
    /// A range of bytes in the `query` of the step at index `step`.
    Query { step: usize, span: Range<usize> },
}

/// One error in the user's input. Converts to [`Error::Input`](crate::Error::Input).
#[derive(Clone, Debug)]
pub struct Diagnostic {
    /// The cause.
    pub message: String,
    /// The fixes, each shown on its own line.
    pub help: Vec<String>,
    /// The source span, key or option that the error refers to.
    pub location: Location,
    /// Whether a system failure, such as an I/O error, prevented validation of the input.
    pub is_system_failure: bool,
}

impl Diagnostic {
    /// Sets the location.
    pub fn with_location(self, location: Location) -> Self {
        Self { location, ..self }
    }

    /// Sets the location to `span`.
    pub fn with_span(self, span: &Span) -> Self {
        self.with_location(Location::Span(span.clone()))
    }

    /// Appends lines of help.
    pub fn with_help(mut self, help: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.help.extend(help.into_iter().map(Into::into));
        self
    }

    /// Adds help that suggests the closest of `choices` to `input`, or lists them all if none is close.
    pub fn with_suggestion<'a>(self, input: &str, choices: impl IntoIterator<Item = &'a str>) -> Self {
        let choices = Vec::from_iter(choices);
        let input = input.to_lowercase();
        let closest_match = choices
            .iter()
            .filter(|choice| choice.len().abs_diff(input.len()) <= 2)
            .map(|choice| (strsim::osa_distance(&input, &choice.to_lowercase()), choice))
            .min()
            .filter(|&(distance, choice)| distance <= (choice.len() / 3).clamp(1, 2));
        self.with_help(match closest_match {
            Some((_, choice)) => Some(format!("did you mean `{choice}`?")),
            None => (!choices.is_empty()).then(|| format!("the choices are {}", choices.join(", "))),
        })
    }

    /// The source, the offset and the text: equal for duplicates, and ordered as in the input.
    fn sort_key(&self) -> impl Ord {
        let position = match &self.location {
            Location::Span(span) => Some((&span.source.name, span.range.start)),
            _ => None,
        };
        (position, &self.message, &self.help)
    }
}

/// A diagnostic with no location. Each later line of the text that starts with `help: ` is help.
impl From<&str> for Diagnostic {
    fn from(text: &str) -> Self {
        let mut parts = text.split(HELP_PREFIX).map(str::to_owned);
        let message = parts.next().unwrap_or_default();
        Self { message, help: parts.collect(), location: Location::Unknown, is_system_failure: false }
    }
}

impl From<String> for Diagnostic {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

/// Omits the leading `error: `, which the caller prints.
impl fmt::Display for Diagnostic {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.location {
            Location::Span(Span { source, range }) => {
                let snippet = Snippet::source(&source.text)
                    .path(source.name.as_deref())
                    .line_numbering(source.name.is_some())
                    .annotation(AnnotationKind::Primary.span(range.clone()));
                let group = Group::with_title(Level::ERROR.primary_title(&self.message))
                    .element(snippet)
                    .elements(self.help.iter().map(|help| Level::HELP.message(help)));
                return formatter.write_str(Renderer::plain().render(&[group]).trim_prefix("error: "));
            }
            Location::TableOption { table, option } => write!(formatter, "tables.{table}.{option}: ")?,
            Location::StepOption { step, option } => write!(formatter, "steps.{step}.{option}: ")?,
            Location::Query { step, .. } => write!(formatter, "steps.{step}.query: ")?,
            Location::FileOption(_) | Location::SparkKey(_) | Location::Unknown => {}
        }
        formatter.write_str(&self.message)?;
        self.help.iter().try_for_each(|help| write!(formatter, "{HELP_PREFIX}{help}"))
    }
}

impl std::error::Error for Diagnostic {}

/// Every error in an input, so that the user can fix them in one pass.
#[derive(Clone, Debug, Default)]
pub struct Diagnostics(pub Vec<Diagnostic>);

impl Diagnostics {
    /// Adds `diagnostic`, located at `span`.
    pub fn add(&mut self, span: &Span, diagnostic: impl Into<Diagnostic>) {
        self.0.push(diagnostic.into().with_span(span));
    }

    /// `Ok` if there is no diagnostic. Otherwise the diagnostics, deduplicated and in input order.
    pub fn into_result(mut self) -> Result<(), Self> {
        self.0.sort_by(|left, right| left.sort_key().cmp(&right.sort_key()));
        self.0.dedup_by(|left, right| left.sort_key() == right.sort_key());
        if self.0.is_empty() { Ok(()) } else { Err(self) }
    }
}

impl From<Diagnostic> for Diagnostics {
    fn from(diagnostic: Diagnostic) -> Self {
        Self(vec![diagnostic])
    }
}

impl fmt::Display for Diagnostics {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let messages = Vec::from_iter(self.0.iter().take(MAX_DIAGNOSTICS_SHOWN).map(Diagnostic::to_string));
        formatter.write_str(&messages.join("\n\nerror: "))?;
        match self.0.len() - messages.len() {
            0 => Ok(()),
            hidden_count => write!(formatter, "\n\nand {} more errors", Count(hidden_count as u64)),
        }
    }
}

impl std::error::Error for Diagnostics {}
