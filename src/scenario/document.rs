//! Parses a scenario file into assignments with source spans.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;
use serde::de::IntoDeserializer;
use toml::de::{DeTable, DeValue};
use toml::{Spanned, Value};

use super::assignment::OverrideTarget;
use super::file_table::FileDatasetCache;
use super::imported::Imported;
use super::sql_script::SqlScript;
use super::{Override, SweepAxis, limits};
use crate::diagnostic::{Diagnostics, Source, Span};
use crate::redact::NamePolicy;
use crate::units::Count;
use crate::{Error, Result};

/// A parsed scenario file or SQL file. Resolves to one [`Scenario`](super::Scenario) for each set of overrides.
#[derive(Clone, Debug)]
pub struct Document {
    pub(super) source: Arc<Source>,
    pub(super) default_name: String,
    pub(super) base: DocumentLayer,
    pub(super) variants: Vec<(String, DocumentLayer)>,
    pub(super) axes: Vec<SweepAxis>,
    unredacted_imported: Option<Arc<Imported>>,
    /// With the names that `name_policy` allows.
    pub(super) imported: Option<Arc<Imported>>,
    /// Structural errors, deferred so that they are reported together with invalid values.
    pub(super) diagnostics: Diagnostics,
    /// Errors in `[sweep]`, which do not prevent a single run.
    pub(super) axis_diagnostics: Diagnostics,
    pub(super) files: FileDatasetCache,
    pub(super) name_policy: NamePolicy,
    /// For a SQL file: the text of the equivalent scenario file.
    equivalent_toml: Option<String>,
    /// Caveats on each scenario, such as a skipped statement.
    pub(super) notes: Vec<String>,
}

/// The top level of a file, or one variant.
#[derive(Clone, Debug, Default)]
pub(super) struct DocumentLayer {
    pub assignments: Vec<Override>,
    pub tables: Vec<(String, Span)>,
    pub steps: Vec<Span>,
}

impl Document {
    /// Parses the file at `path`: as SQL if its extension is `.sql`, and otherwise as TOML. The scenario's name
    /// defaults to the file stem.
    pub fn read(path: &Path) -> Result<Self> {
        let is_sql = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("sql"));
        let parse = if is_sql { Self::from_sql_source } else { Self::from_source };
        parse(Source::read(path)?, &path.file_stem().unwrap_or_default().to_string_lossy())
    }

    /// Parses the SQL statements in `text`, as [`Self::parse`] does TOML. [`Override::from_table_path`] adds
    /// the tables.
    ///
    /// ```
    /// use spillbench::scenario::{Document, Override};
    ///
    /// let document = Document::parse_sql("select k, count(*) from t group by k", "counts")?;
    /// let table = [("rows", "1000"), ("partitions", "2"), ("columns.k.type", "long")];
    /// let scenario = document.scenario(&table.map(|(key, value)| Override::new(&format!("tables.t.{key}"), value)))?;
    /// assert_eq!(scenario.tables["t"].schema()[0].name, "k");
    /// # Ok::<(), spillbench::Error>(())
    /// ```
    pub fn parse_sql(text: &str, name: &str) -> Result<Self> {
        Self::from_sql_source(Arc::new(Source { name: Some(name.to_owned()), text: text.to_owned() }), name)
    }

    pub(crate) fn from_sql_source(source: Arc<Source>, default_name: &str) -> Result<Self> {
        let script = SqlScript::parse(&source)?;
        let (base, equivalent_toml) = (script.to_layer(), Some(script.to_toml()));
        let notes = Vec::from_iter(BTreeSet::from_iter(script.notes));
        Ok(Self { source, base, equivalent_toml, notes, ..Self::parse("", default_name)? })
    }

    /// Parses a JSON object that has the structure of a scenario file. Errors quote the equivalent TOML.
    pub fn parse_json(text: &str, name: &str) -> Result<Self> {
        let root: toml::Table = serde_json::from_str(text)
            .map_err(|error| Error::Input(format!("{name} is not a scenario in JSON: {error}")))?;
        Self::parse(&root.to_string(), name)
    }

    /// Parses TOML `text`. `name` is the file name in error messages, and the scenario's default name.
    pub fn parse(text: &str, name: &str) -> Result<Self> {
        Self::from_source(Arc::new(Source { name: Some(name.to_owned()), text: text.to_owned() }), name)
    }

    fn from_source(source: Arc<Source>, default_name: &str) -> Result<Self> {
        // Counted on the raw text, so that an oversized file is rejected before it is parsed.
        for (separator, item_name) in [(b'=', "keys"), (b',', "list items"), (b'\n', "lines")] {
            if memchr::memchr_iter(separator, source.text.as_bytes()).count() > limits::MAX_FILE_ENTRIES {
                let name = source.name.as_deref().unwrap_or_default();
                let limit = Count(limits::MAX_FILE_ENTRIES as u64);
                return Err(Error::Input(format!("{name} is over the limit of {limit} {item_name}")));
            }
        }
        let (root, errors) = DeTable::parse_recoverable(&source.text);
        collect_syntax_errors(&source, &errors).into_result()?;

        let mut reader = DocumentReader { source: &source, diagnostics: Diagnostics::default() };
        let mut axis_reader = DocumentReader { source: &source, diagnostics: Diagnostics::default() };
        let mut base = DocumentLayer::default();
        let mut variants = Vec::new();
        let mut axes = Vec::new();
        let mut imported = None;
        for (key, value) in root.get_ref() {
            match key.get_ref().as_ref() {
                "sweep" => axes = axis_reader.read_axes(value),
                "imported" => imported = Some(Arc::new(reader.read_imported(value))),
                "variants" => variants = reader.read_variants(value),
                _ => reader.read_section(&mut base, key, value),
            }
        }
        let (diagnostics, axis_diagnostics) = (reader.diagnostics, axis_reader.diagnostics);
        drop(root);
        let document = Self {
            source,
            default_name: default_name.to_owned(),
            base,
            variants,
            axes,
            unredacted_imported: imported,
            imported: None,
            diagnostics,
            axis_diagnostics,
            files: FileDatasetCache::default(),
            name_policy: NamePolicy::default(),
            equivalent_toml: None,
            notes: Vec::new(),
        };
        Ok(document.with_name_policy(NamePolicy::default()))
    }

    /// Whether the document is an imported application, which has no row data and requires the model engine.
    pub fn is_imported(&self) -> bool {
        self.imported.is_some()
    }

    /// Sets [`Scenario::name_policy`](super::Scenario::name_policy) for each scenario of this document.
    #[must_use]
    pub fn with_name_policy(self, name_policy: NamePolicy) -> Self {
        let imported =
            self.unredacted_imported.as_ref().map(|imported| Arc::new(imported.to_redacted(name_policy)));
        Self { imported, name_policy, ..self }
    }

    /// Whether the document is a SQL file, whose tables come from overrides.
    pub(super) fn is_sql(&self) -> bool {
        self.equivalent_toml.is_some()
    }

    /// The source text, or the TOML equivalent of a SQL file. It can contain secrets.
    pub fn text(&self) -> &str {
        self.equivalent_toml.as_ref().unwrap_or(&self.source.text)
    }
}

/// Reports only the first error of each line, since the parser's later errors cascade from it.
fn collect_syntax_errors(source: &Arc<Source>, errors: &[toml::de::Error]) -> Diagnostics {
    let text = &source.text;
    let mut errors: Vec<_> =
        errors.iter().map(|error| (error.span().unwrap_or(0..0), error.message())).collect();
    errors.sort_by_key(|(span, _)| span.start);
    let mut diagnostics = Diagnostics::default();
    let mut next_line_offset = 0;
    for (span, message) in errors {
        if span.start < next_line_offset {
            continue;
        }
        let line_start = text[..span.start].rfind('\n').map_or(0, |offset| offset + 1);
        let line = text[line_start..].split('\n').next().unwrap_or_default();
        next_line_offset = line_start + line.len() + 1;
        let help = if line.contains(['“', '”', '‘', '’']) {
            "\nhelp: replace the curly quotes with straight ones"
        } else if line.contains('\u{a0}') {
            "\nhelp: replace the no-break space with a plain one"
        } else if line.starts_with("```") {
            "\nhelp: remove the Markdown fence around the scenario"
        } else if line.trim_end().contains('\r') {
            "\nhelp: save the file with Unix or Windows line endings"
        } else if line.starts_with("spark.") && !line.contains('=') {
            "\nhelp: write `key = \"value\"`, or give a spark-defaults.conf with --properties-file"
        } else {
            ""
        };
        diagnostics.add(&source.span(span), format!("{message}{help}"));
    }
    diagnostics
}

type TomlKey<'a> = Spanned<toml::de::DeString<'a>>;
type TomlNode<'a> = Spanned<DeValue<'a>>;

struct DocumentReader<'a> {
    source: &'a Arc<Source>,
    diagnostics: Diagnostics,
}

impl DocumentReader<'_> {
    fn get_span<T>(&self, node: &Spanned<T>) -> Span {
        self.source.span(node.span())
    }

    /// The entries of the table `node`. For any other type, adds an error with `expected_syntax` as help.
    fn read_entries<'n, 'i>(
        &mut self,
        node: &'n TomlNode<'i>,
        expected_syntax: &str,
    ) -> Vec<(&'n TomlKey<'i>, &'n TomlNode<'i>)> {
        let table = node.get_ref().as_table();
        if table.is_none() {
            self.diagnostics
                .add(&self.get_span(node), format!("expected a table\nhelp: write it as {expected_syntax}"));
        }
        table.into_iter().flatten().collect()
    }

    fn read_value(&mut self, node: &TomlNode<'_>) -> Option<Value> {
        let span = self.get_span(node);
        if node.get_ref().as_str().is_some_and(|text| text.contains(char::REPLACEMENT_CHARACTER)) {
            self.diagnostics.add(&span, "this text is not UTF-8\nhelp: save the file as UTF-8");
        }
        let value = Value::deserialize(node.clone().into_deserializer());
        value.map_err(|_| self.diagnostics.add(&span, "this number does not fit in 64 bits")).ok()
    }

    fn read_option(
        &mut self,
        target: OverrideTarget,
        key: &TomlKey<'_>,
        node: &TomlNode<'_>,
    ) -> Option<Override> {
        let (key_span, value_span) = (self.get_span(key), self.get_span(node));
        Some(Override {
            target,
            key: key.get_ref().to_string(),
            value: self.read_value(node)?,
            key_span,
            value_span,
        })
    }

    fn read_section(&mut self, layer: &mut DocumentLayer, key: &TomlKey<'_>, node: &TomlNode<'_>) {
        match key.get_ref().as_ref() {
            "spark" => {
                let leaves = self.read_leaves(node, "[spark]");
                self.read_settings(layer, leaves);
            }
            name if name.starts_with("spark.") => {
                self.read_settings(layer, vec![(name.to_owned(), self.get_span(key), node)])
            }
            "table_scale" => {
                for (name, key_span, node) in self.read_leaves(node, "table_scale.NAME = FACTOR") {
                    let (path, value) = (format!("table_scale.{name}"), self.read_value(node));
                    layer.assignments.extend(
                        value.map(|value| Override::from_spans(&path, value, key_span, self.get_span(node))),
                    );
                }
            }
            "tables" => {
                for (name, table) in self.read_entries(node, "[tables.NAME]") {
                    layer.tables.push((name.get_ref().to_string(), self.get_span(name)));
                    self.read_table(layer, name.get_ref(), table);
                }
            }
            "steps" => {
                // Accept `[steps]` in place of `[[steps]]`, as a single step.
                for step in node.get_ref().as_array().map_or(std::slice::from_ref(node), |steps| steps) {
                    for (key, node) in self.read_entries(step, "[[steps]]") {
                        layer.assignments.extend(self.read_option(
                            OverrideTarget::Step(layer.steps.len()),
                            key,
                            node,
                        ));
                    }
                    layer.steps.push(self.get_span(step));
                }
            }
            _ => layer.assignments.extend(self.read_option(OverrideTarget::Header, key, node)),
        }
    }

    fn read_table(&mut self, layer: &mut DocumentLayer, name: &str, table: &TomlNode<'_>) {
        const COLUMN_SYNTAX: &str = "columns.NAME = { type = \"long\" }";
        for (key, node) in self.read_entries(table, "[tables.NAME]") {
            if key.get_ref() != "columns" {
                layer.assignments.extend(self.read_option(OverrideTarget::Table(name.to_owned()), key, node));
                continue;
            }
            for (column_name, column) in self.read_entries(node, COLUMN_SYNTAX) {
                if column_name.get_ref().is_empty()
                    || column.get_ref().as_table().is_some_and(DeTable::is_empty)
                {
                    let message =
                        format!("a column needs a name and a type\nhelp: write it as {COLUMN_SYNTAX}");
                    self.diagnostics.add(&self.get_span(column_name), message);
                }
                let target = OverrideTarget::Column {
                    table: name.to_owned(),
                    column: column_name.get_ref().to_string(),
                };
                for (key, node) in self.read_entries(column, COLUMN_SYNTAX) {
                    layer.assignments.extend(self.read_option(target.clone(), key, node));
                }
            }
        }
    }

    /// Flattens the table `node` to dotted paths in file order, so that quoted and dotted keys are equivalent.
    fn read_leaves<'n, 'i>(
        &mut self,
        node: &'n TomlNode<'i>,
        expected_syntax: &str,
    ) -> Vec<(String, Span, &'n TomlNode<'i>)> {
        let mut leaves = Vec::new();
        for (key, node) in self.read_entries(node, expected_syntax) {
            let name = key.get_ref().trim();
            if node.get_ref().is_table() {
                let nested_leaves = self.read_leaves(node, expected_syntax).into_iter();
                leaves.extend(nested_leaves.map(|(path, span, node)| (format!("{name}.{path}"), span, node)));
            } else {
                leaves.push((name.to_owned(), self.get_span(key), node));
            }
        }
        leaves.sort_by_key(|(_, span, _)| span.range.start);
        leaves
    }

    fn read_settings(&mut self, layer: &mut DocumentLayer, leaves: Vec<(String, Span, &TomlNode<'_>)>) {
        for (path, key_span, node) in leaves {
            let Some(value) = self.read_value(node) else { continue };
            let has_prefix = path.to_ascii_lowercase().starts_with("spark.");
            let path = if has_prefix { path } else { format!("spark.{path}") };
            layer.assignments.push(Override::from_spans(&path, value, key_span, self.get_span(node)));
        }
    }

    fn read_imported(&mut self, node: &TomlNode<'_>) -> Imported {
        Imported::deserialize(node.clone().into_deserializer()).unwrap_or_else(|error| {
            let message = format!("{}\nhelp: undo the change, or import the log again", error.message());
            self.diagnostics.add(&self.source.span(error.span().unwrap_or(node.span())), message);
            Imported::default()
        })
    }

    fn read_variants(&mut self, node: &TomlNode<'_>) -> Vec<(String, DocumentLayer)> {
        let mut variants = Vec::new();
        for (name, variant) in self.read_entries(node, "[variants.NAME]") {
            let mut layer = DocumentLayer::default();
            for (key, node) in self.read_entries(variant, "[variants.NAME]") {
                self.read_section(&mut layer, key, node);
            }
            variants.push((name.get_ref().to_string(), layer));
        }
        variants
    }

    fn read_axes(&mut self, node: &TomlNode<'_>) -> Vec<SweepAxis> {
        let mut axes = Vec::new();
        for (path, key_span, node) in self.read_leaves(node, "[sweep]") {
            let nodes = node.get_ref().as_array().map_or(std::slice::from_ref(node), |values| values);
            let values =
                nodes.iter().filter_map(|node| Some((self.read_value(node)?, self.get_span(node)))).collect();
            axes.extend(
                SweepAxis::new(&path, key_span, values)
                    .map_err(|diagnostic| self.diagnostics.0.push(diagnostic)),
            );
        }
        axes
    }
}

impl DocumentLayer {
    /// Reports a Spark key that is set both quoted and dotted. The TOML parser rejects other duplicates.
    pub fn check_duplicate_keys(&self, diagnostics: &mut Diagnostics) {
        let mut seen_keys = BTreeSet::new();
        for setting in
            self.assignments.iter().filter(|setting| matches!(setting.target, OverrideTarget::Spark(_)))
        {
            if !seen_keys.insert(&setting.key) {
                diagnostics.add(&setting.key_span, format!("{} is set twice\nhelp: remove one", setting.key));
            }
        }
    }
}
