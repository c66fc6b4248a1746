//! The `--title` flag of the commands that draw plots.

/// With the font of a plot, this is about three lines.
const MAX_TITLE_CHARS: usize = 200;

/// Overrides the titles that a command derives from its results.
#[derive(Clone, Debug, clap::Args)]
pub struct TitleArgs {
    /// The title of each plot, and of the page if there is one. A plot's finding moves below it
    #[arg(long, value_name = "TEXT", value_parser = parse_title)]
    pub title: Option<String>,
}

fn parse_title(text: &str) -> Result<String, String> {
    match text.trim().chars().count() {
        1..=MAX_TITLE_CHARS => Ok(text.trim().to_owned()),
        count => Err(format!("expected 1 to {MAX_TITLE_CHARS} characters, found {count}")),
    }
}
