//! Everything that shows a run or keeps its metrics: the terminal, the trackers, and the files left at its end.

mod dashboard;
mod file_logger;
mod mlflow;
mod picture;
mod scanner;
mod tensorboard;

use std::io::IsTerminal;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use anyhow::Result;
use flashover_core::{Job, Metrics, Tracker};
use indicatif::ProgressBar;

use self::dashboard::Dashboard;
use self::file_logger::FileLogger;
use self::mlflow::Mlflow;
use self::tensorboard::TensorBoard;
use crate::state::RunState;
use crate::{Outcome, console};

pub(crate) struct Monitors {
    screen: Screen,
    file_logger: FileLogger,
    tensorboard: Option<TensorBoard>,
    mlflow: Option<Mlflow>,
    scanner_file: Option<PathBuf>,
}

enum Screen {
    Lines(ProgressBar),
    Dashboard(Dashboard),
}

impl Monitors {
    /// Opens the trackers, so that one which cannot work is refused before the slow work.
    pub(crate) fn connect(job: &Job, output: &Path) -> Result<Self> {
        let scanner_file = job.tracks(Tracker::ResourceScanner).then(|| output.join(&job.scanner_output_filename));
        scanner_file.iter().try_for_each(|path| crate::folder::prepare_file("scanner_output_filename", path))?;
        Ok(Self {
            screen: Screen::Lines(ProgressBar::hidden()),
            file_logger: FileLogger::new(&output.join(&job.training_logs_filename))?,
            tensorboard: job.tracks(Tracker::TensorBoard).then(|| TensorBoard::create(job, output)).transpose()?,
            mlflow: job.tracks(Tracker::Mlflow).then(|| Mlflow::start(job, output)).transpose()?,
            scanner_file,
        })
    }

    /// Takes the screen, just before the first step.
    pub(crate) fn begin(&mut self, job: &Job, steps_done: usize, total: usize) {
        let has_terminal = std::io::stdout().is_terminal();
        if job.dashboard && !has_terminal {
            tracing::warn!("the dashboard needs a terminal on standard output, so it stays off");
        }
        self.screen = match job.dashboard && has_terminal {
            true => Screen::Dashboard(Dashboard::open(total)),
            false => Screen::Lines(console::progress_bar(job, "training", steps_done, total)),
        };
    }

    /// Breaks if the user has asked the dashboard to stop the run.
    pub(crate) fn step(&mut self, step: usize, loss: f64) -> ControlFlow<()> {
        match &mut self.screen {
            Screen::Dashboard(dashboard) => dashboard.step(step, loss),
            Screen::Lines(bar) => {
                bar.set_message(format!("loss {loss:.4}"));
                bar.set_position(step as u64);
                ControlFlow::Continue(())
            }
        }
    }

    /// `entry` is one of `log_history`'s.
    pub(crate) fn record(&mut self, entry: &Metrics) -> Result<()> {
        match &mut self.screen {
            Screen::Dashboard(dashboard) => dashboard.record(entry),
            Screen::Lines(_) => console::log_entry(entry),
        }
        self.mlflow.iter().for_each(|mlflow| mlflow.record(entry));
        self.tensorboard.iter_mut().for_each(|tensorboard| tensorboard.record(entry));
        self.file_logger.record(entry)
    }

    /// Leaves `trainer_state.json` and the picture in `output`. A run that never gets here counts as failed.
    pub(crate) fn end(self, state: &RunState, output: &Path, outcome: Outcome) -> Result<()> {
        drop(self.screen);
        state.trainer.write(output)?;
        picture::draw(state, output)?;
        self.scanner_file.iter().for_each(|path| scanner::write(&state.trainer, path));
        self.mlflow.into_iter().for_each(|mlflow| mlflow.end(outcome));
        Ok(())
    }
}

/// An entry's step, and its other numbers by name.
fn numbers(entry: &Metrics) -> (u64, impl Iterator<Item = (&str, f64)>) {
    let named = entry.iter().filter_map(|(name, value)| Some((name.as_str(), value.as_f64()?)));
    (entry.get("step").and_then(|step| step.as_u64()).unwrap_or(0), named.filter(|(name, _)| *name != "step"))
}
