//! How an answer follows the prompt that the model is served with, where the template starts a past turn otherwise.

use super::closing::shared_start;
use super::dialect::{END_THINK, THINK};
use super::probe::{Probe, exchanges};

const THOUGHT: &str = "Thought";

/// The template's own text around the assistant's reasoning.
#[derive(Clone, Debug)]
pub(super) struct ReasoningFrame {
    /// From the end of the question.
    before: String,
    /// Up to the answer.
    after: String,
    /// What a prompt has beyond the start of a past answer, such as an empty reasoning.
    prefill: Option<String>,
}

impl ReasoningFrame {
    /// `opening` is what a prompt has after a question.
    pub fn new(probe: &Probe, opening: &str) -> Self {
        let plain = probe.lay_out(&exchanges(1));
        let prefill = plain.and_then(|layout| Some(opening.strip_prefix(layout.gap_after(0)?)?.trim().into()));
        let mut chat = exchanges(1);
        chat.messages[1].reasoning = Some(THOUGHT.into());
        let printed = probe.lay_out(&chat).and_then(|layout| {
            let end = layout.text.rfind(THOUGHT)? + THOUGHT.len();
            let after = &layout.text[end..layout.start_after(end)];
            let before = layout.gap_after(0).filter(|_| !after.trim().is_empty())?;
            Some((before.into(), after.into()))
        });
        let (before, after) = printed.unwrap_or_else(|| (THINK.into(), format!("\n{END_THINK}\n\n")));
        Self { before, after, prefill }
    }

    /// What the model must write between a prompt that ends in `served` and its first text, which the template puts
    /// after `gap`. Both start at the last text before the turn. `None` if `gap` goes on from `served` already, or if
    /// the turn cannot follow it. `reasons` is whether that first text is reasoning.
    pub fn bridge(&self, served: &str, gap: &str, reasons: bool) -> Option<String> {
        let shared = shared_start(served, gap);
        if served[shared..].trim().is_empty() {
            return None;
        }
        // They may part inside a marker, as `[THINK]` and `[TOOL_CALLS]` do.
        let bracket = served[..shared].rfind(['<', '[', '>', ']', ' ', '\n']);
        let shared = bracket.filter(|&at| served[at..].starts_with(['<', '['])).unwrap_or(shared);
        let (added, own, close) = (served[shared..].trim(), &gap[shared..], self.after.trim());
        let opens = added.ends_with(THINK) || self.before.trim_end().ends_with(added);
        let bridge = match own.split_once(close) {
            _ if reasons => (opens && own.trim().is_empty()).then(String::new)?,
            Some((_, rest)) if added.ends_with(close) => rest.trim_start().into(),
            Some((_, rest)) if opens => format!("{close}{rest}"),
            None if added.ends_with(close) => own.trim_start().into(),
            None if opens => format!("{}{}", self.after.trim_start(), own.trim_start()),
            None if self.prefill.as_deref() == Some(added) => own.trim_start().into(),
            _ => own.trim().is_empty().then(String::new)?,
        };
        Some(bridge)
    }
}
