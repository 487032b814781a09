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
            (Some(Format::Json), _) => {
                print(&Format::Json.render(&json!({"apiVersion": "v1", "kind": "List", "items": objects}))?)
            }
            _ => print(
                &objects.iter().map(|object| Format::Yaml.render(object)).collect::<Result<Vec<_>, _>>()?.join("---\n"),
            ),
        }
    }
}

impl Format {
    pub fn render(self, value: &impl Serialize) -> Result<String, Failure> {
        match self {
            Self::Json => {
                serde_json::to_string_pretty(value).map(|text| text + "\n").map_err(|error| error.to_string())
            }
            Self::Yaml => serde_saphyr::to_string(value).map_err(|error| error.to_string()),
        }
        .map_err(Failure::CouldNotTell)
    }
}

/// A reader that has gone, as `head` does, is no failure.
pub(super) fn print(text: &str) -> Result<(), Failure> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Failure::CouldNotTell(format!("cannot print: {error}")))
        }
        _ => Ok(()),
    }
}

/// `2026-12-25`
pub(super) fn date(second: i64) -> String {
    jiff::Timestamp::from_second(second).unwrap_or(jiff::Timestamp::MAX).strftime("%F").to_string()
}
