//! Which tokens are targets, told by where they lie in the text.
//!
//! A marker's tokens depend on what surrounds it, so markers are looked for in the text and never among the ids.

use std::ops::Range;

use anyhow::Result;

use super::tokenizer::Encoded;
use crate::example::IGNORED;
use crate::forms::{Labelled, Markers};
use crate::unusable::Cause;

/// A text, and what of it is learned.
#[derive(Default)]
pub(crate) struct Targets {
    pub text: String,
    /// In bytes, ascending.
    pub ranges: Vec<Range<usize>>,
    /// In place of the token that ends at this byte, the model is to predict this one.
    pub replaced: Vec<(usize, u32)>,
    /// The same for the token that follows this byte, where the text goes on and a served model must stop.
    pub stops: Vec<(usize, u32)>,
}

impl Targets {
    /// All of `text` from byte `start` on.
    pub fn from(start: usize, text: String) -> Self {
        Self { ranges: std::iter::once(start..text.len()).collect(), text, ..Self::default() }
    }

    /// Makes a target of each token of `encoded`, the start of its text, that has a byte in one of the ranges.
    pub fn label(&self, Encoded { ids, spans }: &Encoded) -> Labelled {
        let mut ranges = self.ranges.iter().filter(|range| !range.is_empty()).peekable();
        let labels = ids.iter().zip(spans).map(|(&id, span)| {
            while ranges.next_if(|range| range.end <= span.start).is_some() {}
            if ranges.peek().is_some_and(|range| span.end > range.start) { id.into() } else { IGNORED.into() }
        });
        let mut labels: Vec<i64> = labels.collect();
        for &(end, id) in &self.replaced {
            let at = spans.partition_point(|span| span.end < end);
            let is_whole_marker = |span: &Range<usize>| span.end == end && self.text[span.clone()].contains('<');
            if spans.get(at).is_some_and(is_whole_marker) {
                labels[at] = id.into();
            }
        }
        for &(start, id) in &self.stops {
            if let Some(label) = labels.get_mut(spans.partition_point(|span| span.start < start)) {
                *label = id.into();
            }
        }
        Labelled { labels, ids: ids.iter().map(|&id| id.into()).collect() }
    }
}

/// What follows the last response marker. With an instruction marker, it is what follows each response marker, up to
/// the next instruction marker or through the first of `stops`, after which another speaker such as a tool may follow.
pub(crate) fn responses(markers: &Markers, text: &str, stops: &[&str]) -> Result<Vec<Range<usize>>> {
    let response = as_found("response_template", &markers.response, text)?;
    let Some(instruction) = &markers.instruction else {
        return Ok(text.rfind(response).map(|last| last + response.len()..text.len()).into_iter().collect());
    };
    let instruction = as_found("instruction_template", instruction, text)?;
    let (mut responses, mut end, mut next_instruction) = (Vec::new(), 0, 0);
    while let Some(found) = text[end..].find(response) {
        let start = end + found + response.len();
        if next_instruction < start {
            next_instruction = text[start..].find(instruction).map_or(text.len(), |found| start + found);
        }
        let own = &text[start..next_instruction];
        let stop = stops.iter().filter_map(|stop| Some(own.find(stop)? + stop.len())).min();
        let rest = stop.map(|stop| own[stop..].trim_start()).filter(|rest| !stops.contains(&rest.trim_end()));
        end = next_instruction - rest.map_or(0, str::len);
        responses.push(start..end);
    }
    Ok(responses)
}

/// Jobs written for fms-hf-tuning start a marker with a line break that the data need not have.
fn as_found<'a>(key: &str, marker: &'a str, text: &str) -> Result<&'a str> {
    let found = [marker, marker.trim_start()].into_iter().find(|form| !form.is_empty() && text.contains(form));
    found.ok_or_else(|| Cause::NoMarker.because(format!("the {key} {marker:?} is found nowhere in the row")))
}
