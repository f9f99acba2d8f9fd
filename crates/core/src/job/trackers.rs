//! The names in `trackers` and `report_to`.

use flashover_files::{mistake, nearest};

use super::{Faults, Job};
use crate::Registration;

/// `none` is transformers' way to write an empty list.
const BUILT_IN: [&str; 5] = ["file_logger", "tensorboard", "mlflow", "hf_resource_scanner", "none"];

/// Every name that this program knows.
pub(super) fn known() -> impl Iterator<Item = &'static str> {
    BUILT_IN.into_iter().chain(inventory::iter::<Registration>().filter_map(|plugin| plugin.tracker))
}

pub(super) fn is_named(written: &str, tracker: &str) -> bool {
    written.trim().replace('-', "_").eq_ignore_ascii_case(tracker)
}

impl Job {
    /// Whether metrics go to the tracker of this name, by `trackers` or `report_to`.
    pub fn tracks(&self, tracker: &str) -> bool {
        tracker == BUILT_IN[0] || self.trackers.iter().chain(&self.report_to).any(|name| is_named(name, tracker))
    }

    pub(super) fn validate_trackers(&self, faults: &mut Faults) {
        for (key, names) in [("trackers", &self.trackers), ("report_to", &self.report_to)] {
            for name in names.iter().filter(|name| !known().any(|tracker| is_named(name, tracker))) {
                let hint = nearest(name, known()).map(|it| format!("; did you mean `{it}`?")).unwrap_or_default();
                let all = known().collect::<Vec<_>>().join(", ");
                faults.add(mistake!("{key}: `{name}` is none of {all}{hint}"));
            }
        }
    }
}
