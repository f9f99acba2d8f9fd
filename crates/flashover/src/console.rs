//! Results go to standard output, and the log to standard error.

use std::fmt::{Debug, Display};
use std::io::{self, IsTerminal};

use anyhow::Result;
use flashover_core::{EVERY_RANK, LogLevel};
use flashover_files::printable;
pub(crate) use flashover_trainer::print;
use tracing::Level;
use tracing::field::Field;
use tracing_subscriber::field::MakeExt;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::{Writer, debug_fn};
use tracing_subscriber::prelude::*;

const LEVEL_VARIABLE: &str = "LOG_LEVEL";
/// How a message of ours goes on in another line.
const CONTINUATION: &str = "\n  ";

pub(crate) fn start_log(level: LogLevel) {
    start_log_of_rank(level, 0);
}

/// Ranks other than 0 show only errors and the lines for [`EVERY_RANK`], unless the level is `debug`.
pub(crate) fn start_log_of_rank(level: LogLevel, rank: usize) {
    let from_environment = match std::env::var(LEVEL_VARIABLE) {
        Ok(name) if level == LogLevel::Passive && !name.is_empty() => {
            flashover_files::from_value(&name.into(), LEVEL_VARIABLE)
        }
        _ => Ok(level),
    };
    let level = match from_environment {
        Ok(LogLevel::Debug) => Level::DEBUG,
        Ok(LogLevel::Warning) => Level::WARN,
        Ok(LogLevel::Error) => Level::ERROR,
        _ => Level::INFO,
    };
    let coloured = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let log = tracing_subscriber::fmt().with_max_level(level).with_target(false).without_time().with_ansi(coloured);
    let log = log.fmt_fields(debug_fn(write_field).delimited(" "));
    let usual = if rank == 0 || level == Level::DEBUG { level } else { Level::ERROR };
    let filter = Targets::new().with_default(usual).with_target(EVERY_RANK, level);
    // The Hub's client narrates every request.
    let filter = filter.with_targets([("hf_", Level::WARN), ("xet", Level::WARN)]);
    // A program that embeds this one may have installed a subscriber of its own, which then stays.
    let _ = log.with_writer(flashover_trainer::log_writer).log_internal_errors(false).finish().with(filter).try_init();
    if let Err(error) = from_environment {
        tracing::warn!("{error:#}");
    }
}

fn write_field(line: &mut Writer, field: &Field, value: &dyn Debug) -> std::fmt::Result {
    let text = as_text(&format!("{value:?}"));
    if field.name() == "message" { line.write_str(&text) } else { write!(line, "{field}={text}") }
}

/// An error or a log line with its control characters spelled out, since it may quote names and data. Only indented
/// lines keep their breaks, so nothing quoted can pass for a message of its own.
pub(crate) fn as_text(message: &str) -> String {
    message.split(CONTINUATION).map(|line| printable(line).to_string()).collect::<Vec<_>>().join(CONTINUATION)
}

pub(crate) fn print_line(text: impl Display) -> Result<()> {
    print(format_args!("{text}\n"))
}

/// Prints rows under their headings, in aligned columns.
pub(crate) fn print_table<const N: usize>(headings: [&str; N], rows: Vec<[String; N]>) -> Result<()> {
    let rows = [vec![headings.map(str::to_owned)], rows].concat();
    let widths: [usize; N] = std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    rows.iter().try_for_each(|row| {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        print_line(cells.join("  ").trim_end())
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_our_own_line_breaks_stay() {
        let text = super::as_text("a\nerror: b does not fit:\n  \u{1b}[2Jc is missing\n  d is\rmissing");
        let lines: Vec<_> = text.split('\n').collect();
        assert!(lines.len() == 3 && lines[0] == "a\\nerror: b does not fit:", "{text}");
        assert!(!lines.concat().contains(char::is_control) && lines[1].ends_with("[2Jc is missing"), "{text}");
    }
}
