//! `experts`: a study, with each of its jobs in a process of its own, so that none can take the others down.

use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::Result;
use flashover_core::LogLevel;
use flashover_distributed::Place;
use flashover_experts::{Ending, Study, Training};
use flashover_files::{is_mistake, refuse};
use flashover_trainer::Signals;

use crate::processes::{supervise, this_program};
use crate::{console, exit};

pub(crate) fn run(plan: &Path) -> Result<ExitCode> {
    console::start_log(LogLevel::Passive);
    if Place::from_env()?.is_some_and(|place| place.ranks > 1) {
        refuse!("a study starts its own ranks; run it without a launcher, and set num_processes in its job");
    }
    let (study, mut signal) = (Study::prepare(plan)?, None);
    study.train(|Training { job, secrets, .. }| {
        let (signals, mut training) = (Signals::listen()?, Command::new(this_program()?));
        training.arg("train").arg(job).env("TERMINATION_LOG_FILE", job.with_file_name("error.log"));
        training.envs(secrets.iter().cloned());
        let status = supervise([training]);
        signal = signals.received();
        Ok(match status {
            _ if signal.is_some() => Ending::Interrupted,
            Ok(status) if status == ExitCode::SUCCESS => Ending::Finished,
            Err(error) if is_mistake(&error) => return Err(error),
            _ => Ending::Failed,
        })
    })?;
    match signal {
        Some(signal) => Ok(exit::status_of_signal(signal)),
        None => study.report(|table| console::print(table)).map(|()| ExitCode::SUCCESS),
    }
}
