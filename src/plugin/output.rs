//! What the commands print.

use std::io::{ErrorKind, Write};

use clap::{Args, ValueEnum};
use serde::Serialize;
use serde_json::{Value, json};

use super::Failure;

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Format {
    Json,
    Yaml,
}

/// The flags of a command that changes something.
#[derive(Args)]
pub(super) struct Change {
    /// Change nothing, and print what would be written
    #[arg(long)]
    pub dry_run: bool,
    /// Print what is written, as manifests for Git [default with --dry-run: yaml]
    #[arg(long, short, value_name = "FORMAT")]
    output: Option<Format>,
}

impl Change {
    /// Whether standard output is for manifests, so that words for people must go elsewhere.
    pub fn prints_manifests(&self) -> bool {
        self.dry_run || self.output.is_some()
    }

    /// Prints the objects if they were asked for, and otherwise the summary.
    pub fn report(&self, objects: &[Value], summary: &str) -> Result<(), Failure> {
        match (self.output, objects) {
            _ if !self.prints_manifests() => print(summary),
            (Some(Format::Json), [object]) => print(&Format::Json.render(object)?),
            (Some(Format::Json), _) => print(
                &Format::Json
                    .render(&json!({"apiVersion": "v1", "kind": "List", "items": objects}))?,
            ),
            _ => print(
                &objects
                    .iter()
                    .map(|object| Format::Yaml.render(object))
                    .collect::<Result<Vec<_>, _>>()?
                    .join("---\n"),
            ),
        }
    }
}

impl Format {
    pub fn render(self, value: &impl Serialize) -> Result<String, Failure> {
        match self {
            Self::Json => serde_json::to_string_pretty(value)
                .map(|text| text + "\n")
                .map_err(|error| error.to_string()),
            Self::Yaml => serde_saphyr::to_string(value).map_err(|error| error.to_string()),
        }
        .map_err(Failure::CouldNotTell)
    }
}

/// A reader that has gone, as `head` does, is no failure.
pub(super) fn print(text: &str) -> Result<(), Failure> {
    print_on(text).map(drop)
}

/// Returns whether anyone still reads.
pub(super) fn print_on(text: &str) -> Result<bool, Failure> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Failure::CouldNotTell(format!("cannot print: {error}")))
        }
        outcome => Ok(outcome.is_ok()),
    }
}

/// The terminal's, or 80 for a pipe.
pub(super) fn width() -> usize {
    let terminal = terminal_size::terminal_size_of(std::io::stdout()).filter(|_| !cfg!(test));
    terminal.map_or(80, |(width, _)| usize::from(width.0).clamp(60, 120))
}

/// Ends with a newline.
pub(super) fn wrap(text: &str, indent: &str, width: usize) -> String {
    textwrap::fill(
        text,
        textwrap::Options::new(width)
            .initial_indent(indent)
            .subsequent_indent(indent)
            .break_words(false)
            .word_splitter(textwrap::WordSplitter::NoHyphenation),
    ) + "\n"
}

/// As kubectl prints one. A heading that begins with `>` has its column set to the right.
pub(super) fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let titles = headings.map(|heading| heading.trim_start_matches('>').to_owned());
    let rows: Vec<[String; N]> = std::iter::once(titles).chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: [String; N] =
            std::array::from_fn(|column| match (&row[column], widths[column]) {
                (cell, width) if headings[column].starts_with('>') => format!("{cell:>width$}"),
                (cell, width) => format!("{cell:width$}"),
            });
        format!("{}\n", cells.join("   ").trim_end())
    };
    rows.iter().map(line).collect()
}

/// `2026-12-25`
pub(super) fn date(second: i64) -> String {
    jiff::Timestamp::from_second(second)
        .unwrap_or(jiff::Timestamp::MAX)
        .strftime("%F")
        .to_string()
}
