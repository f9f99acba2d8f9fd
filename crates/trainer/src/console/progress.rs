//! How far a long task has come: a bar on a terminal, and elsewhere a line of the log about once a minute.

use std::io::{self, IsTerminal};
use std::sync::{LazyLock, Mutex, MutexGuard, Once};
use std::time::Duration;

use flashover_core::Job;
use indicatif::{
    HumanDuration, MultiProgress, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle, WeakProgressBar,
};

const BETWEEN_LINES: Duration = Duration::from_secs(60);

/// They are drawn only when standard error is a terminal.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);
/// Each bar that may still be alive, drawn or not, and the position at which it started.
static STARTED: Mutex<Vec<(WeakProgressBar, u64)>> = Mutex::new(Vec::new());

/// A bar that stands at `done` of `total`, and goes away when dropped. The `training` bar counts steps.
pub(crate) fn progress_bar(job: &Job, label: &'static str, done: usize, total: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} {wide_bar} {pos}/{len} [{elapsed}<{eta}] {msg}");
    let bar = ProgressBar::with_draw_target(Some(total as u64), ProgressDrawTarget::hidden());
    let bar = bar.with_style(style.expect("the template is valid")).with_prefix(label);
    let bar = bar.with_position(done as u64).with_finish(ProgressFinish::AndClear);
    let bar = if job.disable_tqdm { bar } else { BARS.add(bar) };
    bar.reset_eta();
    bar.tick();
    started().push((bar.downgrade(), done as u64));

    static REPORTER: Once = Once::new();
    REPORTER.call_once(|| _ = std::thread::Builder::new().name("progress".into()).spawn(report_for_ever));
    bar
}

/// Runs `write` with the bars out of its way. indicatif's own `suspend` panics once the terminal has closed.
pub(super) fn between_bars<T>(write: impl FnOnce() -> T) -> T {
    let started = started();
    let _ = BARS.clear();
    let outcome = write();
    started.iter().filter_map(|(bar, _)| bar.upgrade()).for_each(|bar| bar.force_draw());
    outcome
}

fn started() -> MutexGuard<'static, Vec<(WeakProgressBar, u64)>> {
    let mut started = STARTED.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    started.retain(|(bar, _)| bar.upgrade().is_some());
    started
}

fn report_for_ever() {
    loop {
        std::thread::sleep(BETWEEN_LINES);
        if !io::stderr().is_terminal() {
            // What cannot be drawn on a terminal that has closed would pile up in its buffer.
            BARS.set_draw_target(ProgressDrawTarget::hidden());
        }
        lines().iter().for_each(|line| tracing::info!("{line}"));
    }
}

/// One for each bar that nobody sees.
fn lines() -> Vec<String> {
    let bars: Vec<_> = started().iter().filter_map(|(bar, start)| Some((bar.upgrade()?, *start))).collect();
    bars.iter().filter(|(bar, _)| bar.is_hidden()).map(|(bar, start)| describe(bar, *start, bar.elapsed())).collect()
}

/// The time left is at the mean pace since `start`, evaluations and saves included.
fn describe(bar: &ProgressBar, start: u64, elapsed: Duration) -> String {
    let (label, done, total) = (bar.prefix(), bar.position(), bar.length().unwrap_or(0));
    let place = match label.as_str() {
        "training" => format!("step {done} of {total}"),
        _ => format!("{}%", 100 * done / total.max(1)),
    };
    let seconds = elapsed.as_secs_f64() * total.saturating_sub(done) as f64 / done.saturating_sub(start) as f64;
    let left = Duration::try_from_secs_f64(seconds).ok().map(|left| format!("about {} left", HumanDuration(left)));
    let parts = [Some(place), Some(bar.message()).filter(|message| !message.is_empty()), left];
    format!("{label}: {}", parts.into_iter().flatten().collect::<Vec<_>>().join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unseen_bar_gives_a_line_with_the_step_and_the_time_left() {
        let mut job = Job::default();
        job.disable_tqdm = true;
        let (bar, minute) = (progress_bar(&job, "training", 100, 777), Duration::from_secs(60));
        assert_eq!(describe(&bar, 100, minute), "training: step 100 of 777");
        bar.set_position(177);
        bar.set_message("loss 1.2500");
        assert_eq!(describe(&bar, 100, minute), "training: step 177 of 777, loss 1.2500, about 8 minutes left");

        let is_reported = || lines().iter().any(|line| line.starts_with("training: step 177 of 777, loss 1.2500"));
        assert!(is_reported());
        drop(bar);
        assert!(!is_reported());
    }
}
