//! Progress bars, and text that must not tear them.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::LazyLock;

use anyhow::{Context, Result};
use flashover_core::{Job, Metrics};
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::Value;

/// They are drawn only when standard error is a terminal.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Standard error, with the progress bars out of the way of each write.
pub fn log_writer() -> impl Write {
    struct BetweenBars;

    impl Write for BetweenBars {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            BARS.suspend(|| io::stderr().write_all(bytes)).map(|()| bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            io::stderr().flush()
        }
    }

    BetweenBars
}

/// A bar that stands at `done` of `total`, and goes away when dropped.
pub(crate) fn progress_bar(job: &Job, label: &'static str, done: usize, total: usize) -> ProgressBar {
    if job.disable_tqdm {
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template("{prefix} {wide_bar} {pos}/{len} [{elapsed}<{eta}] {msg}");
    let bar = ProgressBar::new(total as u64).with_style(style.expect("the template is valid")).with_prefix(label);
    let bar = BARS.add(bar.with_position(done as u64).with_finish(ProgressFinish::AndClear));
    bar.reset_eta();
    bar.tick();
    bar
}

/// Logs an entry as upstream does, as a Python dictionary on a line of its own.
pub(crate) fn log_entry(entry: &Metrics) {
    if tracing::enabled!(tracing::Level::INFO) {
        // A run outlives the terminal that started it.
        let _ = log_writer().write_all(format!("{}\n", as_dictionary(entry)).as_bytes());
    }
}

fn as_dictionary(entry: &Metrics) -> String {
    let item = |(key, value): (&String, &Value)| match value.as_f64().filter(|_| value.is_f64()) {
        Some(number) => format!("'{key}': {:?}", format!("{number:.5e}").parse().unwrap_or(number)),
        None => format!("'{key}': {value}"),
    };
    format!("{{{}}}", entry.iter().map(item).collect::<Vec<_>>().join(", "))
}

/// Writes a result to standard output. A reader that has gone, as `head` does, is no failure.
pub fn print(text: impl Display) -> Result<()> {
    let mut output = io::stdout();
    match BARS.suspend(|| write!(output, "{text}").and_then(|()| output.flush())) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("cannot write to standard output"),
    }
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
