//! The axes of a sweep, and the scenario at each point of their cross product.

use std::collections::BTreeSet;
use std::sync::Arc;

use rayon::prelude::*;
use toml::Value;

use super::assignment::split_assignment;
use super::{Check, Document, Override, Scenario, limits};
use crate::diagnostic::{Diagnostic, Diagnostics, Source, Span};
use crate::units::Count;
use crate::{Error, Result};

/// The values of one key in a sweep. Non-empty and without duplicates.
#[derive(Clone, Debug)]
pub struct SweepAxis(Vec<Override>);

impl SweepAxis {
    pub(super) fn new(path: &str, key_span: Span, values: Vec<(Value, Span)>) -> Result<Self, Diagnostic> {
        let Some((value, span)) = values.first().cloned() else {
            return Err(Diagnostic::from(format!("the axis {path} has no values")).with_span(&key_span));
        };
        let first_value = Override::from_spans(path, value, key_span, span);
        let axis: Vec<_> = values
            .into_iter()
            .map(|(value, value_span)| Override { value, value_span, ..first_value.clone() })
            .collect();
        let mut seen_values = BTreeSet::new();
        match axis.iter().find(|value| !seen_values.insert(value.text())) {
            Some(duplicate) => Err(Diagnostic::from(format!(
                "the axis {path} has this value twice\nhelp: to run each point several times, use --repeat"
            ))
            .with_span(&duplicate.value_span)),
            None => Ok(Self(axis)),
        }
    }

    /// Parses the `KEY=VALUE,VALUE,...` argument of the command-line flag `flag`.
    pub fn parse(flag: &str, assignment: &str) -> Result<Self> {
        let (path, list) = split_assignment(flag, assignment)?;
        let source = Arc::new(Source { name: None, text: format!("{flag} {assignment}") });
        let key_range = flag.len() + 1..flag.len() + 1 + path.len();
        let mut start = key_range.end + 1;
        let mut values = Vec::new();
        for item in list.split(',') {
            // A list copied from `[sweep]` includes brackets and quotes.
            let text = item.trim_matches([' ', '[', ']']);
            let unquoted_text = text.trim_matches(['"', '\'']);
            // In a query, an inner quote starts a literal that the last one ends.
            let value = if unquoted_text.contains(['"', '\'']) { text } else { unquoted_text };
            if !value.is_empty() {
                values.push((value.into(), source.span(start..start + item.len())));
            }
            start += item.len() + 1;
        }
        Ok(Self::new(path.trim(), source.span(key_range), values)?)
    }

    /// The Spark key or scenario path that the axis varies.
    pub fn path(&self) -> String {
        self.0[0].path()
    }

    /// The values as unquoted text, in input order.
    pub fn values(&self) -> Vec<String> {
        self.0.iter().map(Override::text).collect()
    }
}

/// The points of a sweep, each validated as a scenario. The last axis varies fastest.
pub struct Grid<'a> {
    document: &'a Document,
    overrides: &'a [Override],
    axes: Vec<SweepAxis>,
    point_count: usize,
}

impl Document {
    /// The axes of `[sweep]`, in file order.
    pub fn axes(&self) -> Result<&[SweepAxis]> {
        self.axis_diagnostics.clone().into_result()?;
        Ok(&self.axes)
    }

    /// Validates each variant as `run` does and each point as `sweep` does, and returns the sweep's grid.
    pub fn check_all<'a>(&'a self, overrides: &'a [Override], check: Check<'_>) -> Result<Grid<'a>> {
        let mut diagnostics = self.diagnostics.clone();
        diagnostics.0.extend_from_slice(&self.axis_diagnostics.0);
        let variants = self.build_unchecked_grid(overrides, Vec::new(), &mut diagnostics)?;
        variants.validate_each_axis(check, &mut diagnostics);
        self.build_unchecked_grid(overrides, self.axes.clone(), &mut diagnostics)?
            .validate(check, diagnostics)
    }

    /// The cross product of `axes`, preceded by an axis of all variants unless an axis or an override selects
    /// a variant. An axis takes precedence over an override of the same key.
    pub fn grid<'a>(
        &'a self,
        overrides: &'a [Override],
        axes: Vec<SweepAxis>,
        check: Check<'_>,
    ) -> Result<Grid<'a>> {
        let mut diagnostics = self.diagnostics.clone();
        self.build_unchecked_grid(overrides, axes, &mut diagnostics)?.validate(check, diagnostics)
    }

    /// The number of points in [`Self::grid`], without validating them.
    pub fn points(&self, overrides: &[Override], axes: Vec<SweepAxis>) -> Result<usize> {
        Ok(self.build_unchecked_grid(overrides, axes, &mut Diagnostics::default())?.point_count)
    }

    fn build_unchecked_grid<'a>(
        &'a self,
        overrides: &'a [Override],
        mut axes: Vec<SweepAxis>,
        diagnostics: &mut Diagnostics,
    ) -> Result<Grid<'a>> {
        let mut paths = BTreeSet::new();
        for axis in axes.iter().filter(|axis| !paths.insert(axis.path())) {
            diagnostics.add(
                &axis.0[0].key_span,
                format!("{} is a duplicate axis\nhelp: list its values once", axis.path()),
            );
        }
        paths.extend(overrides.iter().map(Override::path));
        let variants: Vec<_> =
            self.variants().iter().map(|name| Override::new(Override::VARIANT, name)).collect();
        if !variants.is_empty() && !paths.contains(Override::VARIANT) {
            axes.insert(0, SweepAxis(variants));
        }
        let point_count =
            axes.iter().fold(1usize, |point_count, axis| point_count.saturating_mul(axis.0.len()));
        if point_count > limits::MAX_SWEEP_RUNS {
            let lengths: Vec<_> = axes.iter().map(|axis| axis.0.len().to_string()).collect();
            return Err(Error::Input(format!(
                "the sweep has {} points, over the limit of {}\nhelp: drop an axis or some values",
                lengths.join(" x "),
                Count(limits::MAX_SWEEP_RUNS as u64)
            )));
        }

        Ok(Grid { document: self, overrides, axes, point_count })
    }
}

impl Grid<'_> {
    fn validate(self, check: Check<'_>, mut diagnostics: Diagnostics) -> Result<Self> {
        self.validate_each_axis(check, &mut diagnostics);
        diagnostics.into_result()?;
        if self.axes.len() < 2 {
            return Ok(self);
        }
        let first_error = (0..self.point_count).into_par_iter().find_map_first(|point_index| {
            let mut diagnostics = Diagnostics::default();
            self.resolve_point(point_index, check, &mut diagnostics);
            diagnostics
                .into_result()
                .err()
                .map(|error| format!("{error}\nnote: at the point {}", self.label(point_index)))
        });
        first_error.map_or(Ok(self), |message| Err(Error::Input(message)))
    }

    /// Varies one axis at a time, which finds each invalid value without resolving every point that has it.
    fn validate_each_axis(&self, check: Check<'_>, diagnostics: &mut Diagnostics) {
        self.resolve_point(0, check, diagnostics);
        let mut stride = 1;
        for SweepAxis(values) in self.axes.iter().rev() {
            for value_index in 1..values.len() {
                if diagnostics.0.len() < limits::MAX_FILE_ENTRIES {
                    self.resolve_point(value_index * stride, check, diagnostics);
                }
            }
            stride *= values.len();
        }
    }

    /// The axes, including the implicit variant axis if there is one.
    pub fn axes(&self) -> &[SweepAxis] {
        &self.axes
    }

    /// The number of points, which is the product of the axis lengths.
    pub fn points(&self) -> usize {
        self.point_count
    }

    /// The point's value on each axis.
    pub fn values(&self, point_index: usize) -> Vec<String> {
        self.get_axis_overrides(point_index).into_iter().map(Override::text).collect()
    }

    /// Formats the point as `key=value, key=value`.
    pub fn label(&self, point_index: usize) -> String {
        let axis_overrides = self.get_axis_overrides(point_index).into_iter();
        axis_overrides
            .map(|axis_override| format!("{}={}", axis_override.path(), axis_override.text()))
            .collect::<Vec<_>>()
            .join(", ")
    }

    /// Resolves the scenario at `point_index`, which must be less than [`Self::points`].
    pub fn scenario(&self, point_index: usize) -> Scenario {
        self.resolve_point(point_index, &|_| Vec::new(), &mut Diagnostics::default())
    }

    fn get_axis_overrides(&self, mut point_index: usize) -> Vec<&Override> {
        let mut axis_overrides = Vec::with_capacity(self.axes.len());
        for SweepAxis(values) in self.axes.iter().rev() {
            axis_overrides.push(&values[point_index % values.len()]);
            point_index /= values.len();
        }
        axis_overrides.reverse();
        axis_overrides
    }

    fn resolve_point(&self, point_index: usize, check: Check<'_>, diagnostics: &mut Diagnostics) -> Scenario {
        let overrides: Vec<_> = self.overrides.iter().chain(self.get_axis_overrides(point_index)).collect();
        self.document.resolve(&overrides, check, diagnostics)
    }
}
