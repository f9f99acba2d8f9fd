//! The log and the results, which neither tear a progress bar nor end a run whose reader has gone.

mod progress;

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;

use anyhow::{Context, Result};
use flashover_core::Metrics;
use flashover_files::printable;
use serde_json::Value;

use self::progress::between_bars;
pub(crate) use self::progress::progress_bar;

/// Standard error, with the progress bars out of the way of each write.
pub fn log_writer() -> impl Write {
    struct BetweenBars;

    impl Write for BetweenBars {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            between_bars(|| io::stderr().write_all(bytes)).map(|()| bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            io::stderr().flush()
        }
    }

    BetweenBars
}

/// Logs an entry as upstream does, as a Python dictionary on a line of its own.
pub(crate) fn log_entry(entry: &Metrics) {
    if tracing::enabled!(tracing::Level::INFO) {
        // A run outlives the terminal that started it.
        let _ = log_writer().write_all(format!("{}\n", printable(&as_dictionary(entry))).as_bytes());
    }
}

fn as_dictionary(entry: &Metrics) -> String {
    let item = |(key, value): (&String, &Value)| match value.as_f64().filter(|_| value.is_f64()) {
        Some(number) => format!("'{key}': {:?}", format!("{number:.5e}").parse().unwrap_or(number)),
        None => format!("'{key}': {value}"),
    };
    format!("{{{}}}", entry.iter().map(item).collect::<Vec<_>>().join(", "))
}

/// Writes a result to standard output. A reader that has gone, as `head` and a closed terminal have, is no failure.
pub fn print(text: impl Display) -> Result<()> {
    let (text, mut output) = (text.to_string(), io::stdout());
    match between_bars(|| output.write_all(text.as_bytes()).and_then(|()| output.flush())) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe || is_closed_terminal(&error) => Ok(()),
        outcome => outcome.context("cannot write to standard output"),
    }
}

/// A failing disk gives the same error, and that does lose the result.
fn is_closed_terminal(error: &io::Error) -> bool {
    let output = io::stdout().as_fd().try_clone_to_owned().and_then(|output| File::from(output).metadata());
    error.raw_os_error() == Some(libc::EIO) && output.is_ok_and(|output| output.file_type().is_char_device())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn an_entry_reads_as_a_python_dictionary_of_six_digits() {
        let entry = json!({"loss": 1.23456789, "learning_rate": 0.00001, "num_tokens": 1234567, "epoch": 1.0});
        let line = super::as_dictionary(entry.as_object().unwrap());
        assert_eq!(line, "{'loss': 1.23457, 'learning_rate': 1e-5, 'num_tokens': 1234567, 'epoch': 1.0}");
    }
}
