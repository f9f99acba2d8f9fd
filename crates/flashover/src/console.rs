//! Results go to standard output, and the log to standard error.

use std::fmt::Display;
use std::io::{self, IsTerminal};

use anyhow::Result;
use flashover_core::LogLevel;
pub(crate) use flashover_trainer::print;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

const LEVEL_VARIABLE: &str = "LOG_LEVEL";

pub(crate) fn start_log(level: LogLevel) {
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
    // The Hub's client narrates every request.
    let filter = Targets::new().with_default(level).with_targets([("hf_", Level::WARN), ("xet", Level::WARN)]);
    // A program that embeds this one may have installed a subscriber of its own, which then stays.
    let _ = log.with_writer(flashover_trainer::log_writer).log_internal_errors(false).finish().with(filter).try_init();
    if let Err(error) = from_environment {
        tracing::warn!("{error:#}");
    }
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
