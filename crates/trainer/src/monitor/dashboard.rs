//! burn-train's full-screen dashboard.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::sync::Arc;

use burn_train::Interrupter;
use burn_train::metric::{
    MetricDefinition, MetricEntry, MetricId, NumericAttributes, NumericEntry, SerializedEntry, format_float,
};
use burn_train::renderer::tui::TuiMetricsRendererWrapper;
use burn_train::renderer::{MetricState, MetricsRenderer, MetricsRendererTraining, ProgressType, TrainingProgress};
use flashover_core::Metrics;

/// Of the logged metrics, those worth a chart. The training loss arrives with every step.
const CHARTED: [&str; 6] =
    ["grad_norm", "learning_rate", "mean_token_accuracy", "tokens_per_second", "peak_memory_gib", "expert_imbalance"];

pub(super) struct Dashboard {
    renderer: TuiMetricsRendererWrapper,
    interrupter: Interrupter,
    registered: BTreeSet<String>,
    total_steps: usize,
}

impl Dashboard {
    pub(super) fn open(total_steps: usize) -> Self {
        let interrupter = Interrupter::new();
        let renderer = TuiMetricsRendererWrapper::new(interrupter.clone(), None);
        Self { renderer, interrupter, registered: BTreeSet::new(), total_steps }
    }

    pub(super) fn step(&mut self, step: usize, loss: f64) -> ControlFlow<()> {
        // burn counts epochs and the items within one. Here the whole run is one epoch of steps.
        let mut progress = TrainingProgress::none();
        let mut steps = progress.global_progress.clone();
        (steps.items_processed, steps.items_total) = (step, self.total_steps);
        (progress.global_progress.items_processed, progress.global_progress.items_total) = (1, 1);
        progress.progress = Some(steps.clone());
        self.renderer.render_train(progress, vec![ProgressType::Detailed { tag: "Step".to_owned(), progress: steps }]);
        let loss = self.metric("loss", loss);
        self.renderer.update_train(loss);
        if self.interrupter.should_stop() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    pub(super) fn record(&mut self, entry: &Metrics) {
        for (name, value) in super::numbers(entry).1 {
            if name == "eval_loss" {
                let loss = self.metric("loss", value);
                self.renderer.update_valid(loss);
            } else if CHARTED.contains(&name) {
                let metric = self.metric(name, value);
                self.renderer.update_train(metric);
            }
        }
    }

    fn metric(&mut self, name: &str, value: f64) -> MetricState {
        let metric_id = MetricId::new(Arc::new(name.to_owned()));
        if self.registered.insert(name.to_owned()) {
            let attributes = NumericAttributes { unit: None, higher_is_better: false }.into();
            let (metric_id, name) = (metric_id.clone(), name.to_owned());
            self.renderer.register_metric(MetricDefinition { metric_id, name, description: None, attributes });
        }
        let text = SerializedEntry::new(format_float(value, 4), value.to_string());
        MetricState::Numeric(MetricEntry::new(metric_id, text), NumericEntry::Value(value))
    }
}
