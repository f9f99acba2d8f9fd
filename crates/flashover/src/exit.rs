//! Turns a command's outcome into an exit status, and records a failure in the termination log.

use std::fs::{self, File};
use std::io::{self, Write};
use std::panic::{self, AssertUnwindSafe};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use flashover_files::{is_mistake, printable_lines};

use crate::console::as_text;

const USERS_MISTAKE: u8 = 1;
const BAD_SYNTAX: u8 = 2;
const OTHER_FAILURE: u8 = 203;

/// Runs `command`. Only training falls back on `error.log`, so that a typo elsewhere leaves no file behind.
pub(crate) fn status_of(is_training: bool, command: impl FnOnce() -> Result<ExitCode>) -> ExitCode {
    let outcome = panic::catch_unwind(AssertUnwindSafe(command)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(anyhow!("internal fault, which is a bug in Flashover or a plugin: {}", message.unwrap_or("a panic")))
    });
    let error = match outcome {
        Ok(status) => return status,
        Err(error) => error,
    };
    let message = as_text(&format!("{error:#}"));
    report(&format!("error: {message}"));
    record(&message, is_training.then(|| "error.log".into()));
    ExitCode::from(if is_mistake(&error) { USERS_MISTAKE } else { OTHER_FAILURE })
}

/// Reports `error` and ends the process from any thread, without running what could wait for the GPU.
pub(crate) fn at_once(error: anyhow::Error) -> ! {
    status_of(true, || Err(error));
    signal_hook::low_level::exit(OTHER_FAILURE.into())
}

/// The status that a shell reports for a process ended by `signal`.
pub(crate) fn status_of_signal(signal: i32) -> ExitCode {
    ExitCode::from(u8::try_from(128 + signal).unwrap_or(OTHER_FAILURE))
}

/// Prints what the command line's parser has to say, which may be only the help or the version.
pub(crate) fn status_of_usage(usage: &clap::Error) -> ExitCode {
    if !usage.use_stderr() {
        let _ = usage.print();
        return ExitCode::SUCCESS;
    }
    let message = printable_lines(usage.to_string().trim_end()).to_string();
    report(&message);
    record(&message, None);
    ExitCode::from(BAD_SYNTAX)
}

fn record(message: &str, fallback: Option<PathBuf>) {
    let named = std::env::var_os("TERMINATION_LOG_FILE").filter(|path| !path.is_empty());
    let Some(path) = named.map(PathBuf::from).or(fallback) else { return };
    let ends_inside_a_line =
        path.is_file() && fs::read(&path).is_ok_and(|log| log.last().is_some_and(|&last| last != b'\n'));
    // In one write, since several ranks may fail at once.
    let entry = format!("{}{message}\n", if ends_inside_a_line { "\n" } else { "" });
    let log = File::options().create(true).append(true).open(&path);
    if let Err(error) = log.and_then(|mut log| log.write_all(entry.as_bytes())) {
        report(&as_text(&format!("warning: cannot write the termination log {}: {error}", path.display())));
    }
}

/// Unlike `eprintln!`, this survives a closed standard error.
fn report(line: &str) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_is_not_the_users_mistake() {
        assert_eq!(status_of(false, || panic!("a plugin's bug")), ExitCode::from(203));
    }
}
