//! burn-train's full-screen dashboard.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::ops::ControlFlow;
use std::os::fd::AsRawFd;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Once};

use burn_train::Interrupter;
use burn_train::metric::{
    MetricDefinition, MetricEntry, MetricId, NumericAttributes, NumericEntry, SerializedEntry, format_float,
};
use burn_train::renderer::tui::TuiMetricsRendererWrapper;
use burn_train::renderer::{MetricState, MetricsRenderer, MetricsRendererTraining, ProgressType, TrainingProgress};
use flashover_core::Metrics;
use signal_hook::consts::SIGINT;

/// Of the logged metrics, those worth a chart. The training loss arrives with every step.
const CHARTED: [&str; 6] =
    ["grad_norm", "learning_rate", "mean_token_accuracy", "tokens_per_second", "peak_memory_gib", "expert_imbalance"];
/// burn's name for the thread that draws, which panics when the terminal closes.
const DRAWING_THREAD: &str = "train-renderer";
/// burn's `k` key panics with this on that thread, and then in our next call to the renderer.
const KILLED: &str = "Killing training from user input.";

pub(super) struct Dashboard {
    /// It is there until the dashboard is dropped.
    renderer: Option<TuiMetricsRendererWrapper>,
    interrupter: Interrupter,
    registered: BTreeSet<String>,
    total_steps: usize,
}

impl Dashboard {
    pub(super) fn open(total_steps: usize) -> Self {
        contain_panics();
        let interrupter = Interrupter::new();
        let renderer = Some(TuiMetricsRendererWrapper::new(interrupter.clone(), None));
        Self { renderer, interrupter, registered: BTreeSet::new(), total_steps }
    }

    pub(super) fn step(&mut self, step: usize, loss: f64) -> ControlFlow<()> {
        // burn counts epochs and the items within one. Here the whole run is one epoch of steps.
        let mut progress = TrainingProgress::none();
        let mut steps = progress.global_progress.clone();
        (steps.items_processed, steps.items_total) = (step, self.total_steps);
        (progress.global_progress.items_processed, progress.global_progress.items_total) = (1, 1);
        progress.progress = Some(steps.clone());
        let indicators = vec![ProgressType::Detailed { tag: "Step".to_owned(), progress: steps }];
        self.draw(|renderer| renderer.render_train(progress, indicators));
        let loss = self.metric("loss", loss);
        self.draw(|renderer| renderer.update_train(loss));
        if self.interrupter.should_stop() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    pub(super) fn record(&mut self, entry: &Metrics) {
        for (name, value) in super::numbers(entry).1 {
            if name == "eval_loss" {
                let loss = self.metric("loss", value);
                self.draw(|renderer| renderer.update_valid(loss));
            } else if CHARTED.contains(&name) {
                let metric = self.metric(name, value);
                self.draw(|renderer| renderer.update_train(metric));
            }
        }
    }

    fn metric(&mut self, name: &str, value: f64) -> MetricState {
        let metric_id = MetricId::new(Arc::new(name.to_owned()));
        if self.registered.insert(name.to_owned()) {
            let attributes = NumericAttributes { unit: None, higher_is_better: false }.into();
            let (metric_id, name) = (metric_id.clone(), name.to_owned());
            self.draw(|renderer| {
                renderer.register_metric(MetricDefinition { metric_id, name, description: None, attributes })
            });
        }
        let text = SerializedEntry::new(format_float(value, 4), value.to_string());
        MetricState::Numeric(MetricEntry::new(metric_id, text), NumericEntry::Value(value))
    }

    fn draw(&mut self, call: impl FnOnce(&mut TuiMetricsRendererWrapper)) {
        if panic::catch_unwind(AssertUnwindSafe(|| self.renderer.as_mut().map(call))).is_err() {
            // The `k` key then does what Ctrl-C does elsewhere.
            let _ = signal_hook::low_level::raise(SIGINT);
        }
    }
}

impl Drop for Dashboard {
    fn drop(&mut self) {
        let renderer = self.renderer.take();
        match io::stdout().is_terminal() {
            true => _ = panic::catch_unwind(AssertUnwindSafe(|| drop(renderer))),
            // Dropping it waits for its thread, which may be reading a closed terminal for ever.
            false => std::mem::forget(renderer),
        }
    }
}

/// Keeps the renderer's two panics, which are no faults, from showing as such and from aborting the process.
fn contain_panics() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if std::thread::current().name() == Some(DRAWING_THREAD) {
                // As it unwinds it calls `eprintln!`, whose failure would be a panic within a panic.
                if writeln!(io::stderr(), "the dashboard has closed").is_err() {
                    discard_standard_error();
                }
            } else if panic.payload_as_str() != Some(KILLED) {
                report(panic);
            }
        }));
    });
}

fn discard_standard_error() {
    if let Ok(nowhere) = File::options().write(true).open("/dev/null") {
        // SAFETY: both descriptors are open, and the second stays so.
        unsafe { libc::dup2(nowhere.as_raw_fd(), libc::STDERR_FILENO) };
    }
}
