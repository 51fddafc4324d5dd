//! Writing to the terminal without panicking, and without passing control characters on.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// `text` with its control characters spelled out, so that it cannot drive a terminal.
pub(crate) fn printable(text: impl Display) -> String {
    let mut safe = String::new();
    for character in text.to_string().chars() {
        if character.is_control() && character != '\n' {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

pub(crate) fn frames(count: u64) -> String {
    format!("{count} frame{}", if count == 1 { "" } else { "s" })
}

/// What takes the notes of a command that must not wait for standard error.
type Diversion = Option<Arc<dyn Fn(String) + Send + Sync>>;

static DIVERSION: Mutex<Diversion> = Mutex::new(None);

pub(crate) fn divert_notes(to: Diversion) {
    *DIVERSION.lock().unwrap_or_else(PoisonError::into_inner) = to;
}

/// Writes a line to standard error.
pub(crate) fn note(text: impl Display) {
    let diversion = DIVERSION.lock().unwrap_or_else(PoisonError::into_inner).clone();
    match diversion {
        Some(divert) => divert(text.to_string()),
        None => note_at_once(text),
    }
}

/// The same, although notes are diverted.
pub(crate) fn note_at_once(text: impl Display) {
    // With standard error gone there is nobody left to tell.
    let _ = writeln!(io::stderr(), "mlx: {}", printable(text));
}

/// Writes a line to standard output. A reader that has left, as `head` does, is no failure.
pub(crate) fn result(text: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{}", printable(text)) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        other => other.context("cannot write to standard output"),
    }
}

/// Writes `value` to standard output, as JSON on one line.
pub(crate) fn json(value: &impl serde::Serialize) -> Result<()> {
    // JSON lets some control characters stand as they are, and `printable` would spell them Rust's way.
    let escape = |character: char| match character.is_control() {
        true => format!("\\u{:04x}", u32::from(character)),
        false => character.to_string(),
    };
    result(serde_json::to_string(value)?.chars().map(escape).collect::<String>())
}

/// Says what a command did: on standard output, unless a file is being written there.
pub(crate) fn summary(text: impl Display, standard_output_is_taken: bool) -> Result<()> {
    if standard_output_is_taken {
        note(text);
        return Ok(());
    }
    result(text)
}

/// A bar if `total` is known, and a spinner if not, followed by the indicatif template `figures`.
/// It shows only on a terminal, and is erased when dropped.
pub(crate) fn progress(total: Option<u64>, figures: &str) -> Result<ProgressBar> {
    let (bar, shape) = match total {
        Some(total) => (ProgressBar::new(total), "[{bar:30}]"),
        None => (ProgressBar::no_length(), "{spinner}"),
    };
    let style = ProgressStyle::with_template(&format!("{shape} {figures}"))?.progress_chars("=> ");
    Ok(bar.with_style(style).with_finish(ProgressFinish::AndClear))
}
