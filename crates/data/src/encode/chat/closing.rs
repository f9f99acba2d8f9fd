//! How a template ends the assistant's turn, and the token at which a tuned model must stop.

use std::ops::Range;

use super::opening::ReasoningFrame;
use super::probe::{Probe, exchanges, tool_chat};
use crate::encode::tokenizer::Tokenizer;

/// For an answer, and for a turn that ends in calls.
#[derive(Clone, Debug)]
pub(super) struct Closings {
    pub answer: Option<Closing>,
    pub call: Option<Closing>,
    /// From the end of a question to the start of its answer.
    pub opening: Option<String>,
    pub reasoning: ReasoningFrame,
}

#[derive(Clone, Debug)]
pub(super) struct Closing {
    /// The last of a turn's own text, when another turn follows.
    pub text: String,
    /// `None` if no single token ends the turn.
    pub stop: Option<Stop>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Stop {
    pub id: u32,
    pub text: String,
}

/// An added token, or text in angle brackets that a tokenizer made for the template would have as one.
struct Marker {
    at: Range<usize>,
    id: Option<u32>,
}

impl Closings {
    pub fn new(probe: &Probe, tokenizer: &Tokenizer) -> Self {
        let finder = Finder { probe, tokenizer };
        let opening = probe.script(&exchanges(1)).tail(1, true, "").ok();
        let answer = finder.of_answer(opening.as_deref().unwrap_or_default());
        let reasoning = ReasoningFrame::new(probe, opening.as_deref().unwrap_or_default());
        Self { call: finder.of_call(answer.as_ref()), answer, opening, reasoning }
    }

    pub fn stops(&self) -> impl Iterator<Item = &Stop> {
        self.answer.iter().chain(&self.call).filter_map(|closing| closing.stop.as_ref())
    }
}

struct Finder<'a> {
    probe: &'a Probe<'a>,
    tokenizer: &'a Tokenizer,
}

impl Finder<'_> {
    fn of_answer(&self, opening: &str) -> Option<Closing> {
        let last = self.probe.lay_out(&exchanges(1))?.gap_after(1)?.to_owned();
        let layout = self.probe.lay_out(&exchanges(2))?;
        let between = layout.gap_after(1)?;
        let shared = &between[..shared_start(&last, between)];
        let markers = self.markers(shared);
        if markers.is_empty() {
            // The turn runs up to the next role's marker, or has an end of its own that differs in the last turn.
            let next = self.markers(between).into_iter().next();
            let stop = self.markers(&last).first().and_then(|marker| stop_of(marker, &last));
            return Some(match next {
                Some(next) if next.id.is_some() || !self.markers(&last).is_empty() => {
                    Closing { text: between[..next.at.end].into(), stop: stop.or_else(|| stop_of(&next, between)) }
                }
                _ => Closing { text: shared.into(), stop },
            });
        }
        // After the marker that ends the question come those that open a turn, which some templates always add.
        let (eos, openers) = (self.tokenizer.eos_ids(), self.markers(opening));
        let opens = |marker: &Marker| openers.iter().skip(1).any(|opener| opener.id == marker.id);
        let added = || markers.iter().filter(|marker| marker.id.is_some());
        let stop = added().find(|marker| marker.id.is_some_and(|id| eos.contains(&id)));
        let stop = stop.or_else(|| added().rfind(|marker| !opens(marker)));
        // Where the two part, they may share the start of what follows the turn.
        let end = match stop.filter(|_| shared.len() < last.len()) {
            Some(stop) => past_whitespace(shared, stop.at.end),
            None => shared.len(),
        };
        Some(Closing { text: shared[..end].into(), stop: stop.and_then(|stop| stop_of(stop, shared)) })
    }

    fn of_call(&self, answer: Option<&Closing>) -> Option<Closing> {
        let layout = self.probe.lay_out(&tool_chat(1)).filter(|layout| layout.is_complete())?;
        let between = layout.gap_after(1)?;
        let last = self.probe.script(&tool_chat(1)).tail(2, false, "").ok()?;
        if let Some(answer) = answer.filter(|it| !self.markers(&it.text).is_empty() && between.contains(&it.text)) {
            return Some(answer.clone());
        }
        let own = shared_start(&last, between);
        let markers = self.markers(between);
        // A marker that closes each of several calls cannot end the turn; the one that opens the result does.
        let several = self.probe.script(&tool_chat(2)).lay_out(2, false).map(|it| it.text).unwrap_or_default();
        let one = self.probe.script(&tool_chat(1)).lay_out(2, false).ok()?.text;
        let is_final = |marker: &&Marker| {
            let count = |text: &str| text.matches(&between[marker.at.clone()]).count();
            count(&several) <= count(&one)
        };
        let final_own = markers.iter().rfind(|marker| marker.at.end <= own).filter(is_final);
        let marker = final_own.or_else(|| markers.iter().find(|marker| marker.at.end > own))?;
        Some(Closing { text: between[marker.at.start..marker.at.end.max(own)].into(), stop: stop_of(marker, between) })
    }

    fn markers(&self, text: &str) -> Vec<Marker> {
        let added = self.tokenizer.added_tokens_in(text).into_iter();
        let mut markers: Vec<_> = added.map(|(id, at)| Marker { at, id: Some(id) }).collect();
        for (start, _) in text.match_indices('<') {
            let end = text[start + 1..].find(['<', '>', ' ', '\n']).map(|length| start + length + 2);
            let Some(at) = end.filter(|&end| text[..end].ends_with('>')).map(|end| start..end) else { continue };
            if markers.iter().all(|marker| marker.at.end <= at.start || at.end <= marker.at.start) {
                markers.push(Marker { at, id: None });
            }
        }
        markers.sort_by_key(|marker| marker.at.start);
        markers
    }
}

fn stop_of(marker: &Marker, text: &str) -> Option<Stop> {
    Some(Stop { id: marker.id?, text: text[marker.at.clone()].into() })
}

fn past_whitespace(text: &str, at: usize) -> usize {
    text.len() - text[at..].trim_start().len()
}

/// How many bytes both texts start with, short of a marker in which they part, as `<|user|>` and `<|end|>` do.
pub(super) fn shared_start(one: &str, other: &str) -> usize {
    let length = one.floor_char_boundary(one.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count());
    match one[..length].rfind(['<', '>', ' ', '\n']) {
        Some(start) if one[start..].starts_with('<') && length < one.len().min(other.len()) => start,
        _ => length,
    }
}
