//! Saying once that a slower path is taken.

use std::collections::BTreeSet;
use std::sync::Mutex;

/// Logs `message` as a warning, unless this process already has.
pub fn notice_once(message: impl Into<String>) {
    static SEEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let message = message.into();
    if SEEN.lock().expect("inserting does not panic").insert(message.clone()) {
        tracing::warn!("{message}");
    }
}
