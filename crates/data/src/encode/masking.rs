//! Which tokens are targets, told by where they lie in the text.
//!
//! A marker's tokens depend on what surrounds it, so markers are looked for in the text and never among the ids.

use std::ops::Range;

use crate::example::IGNORED;

/// A text's tokens.
pub(crate) struct Encoded {
    pub ids: Vec<u32>,
    /// The bytes of the text that each token stands for, ascending.
    pub spans: Vec<Range<usize>>,
}

/// Tokens and their labels, before they are checked and cut to length.
pub(crate) struct Labelled {
    pub ids: Vec<i64>,
    pub labels: Vec<i64>,
}

impl Encoded {
    /// Makes a target of each token that has a byte in one of `targets`, which ascend.
    pub fn label(&self, targets: &[Range<usize>]) -> Labelled {
        let mut targets = targets.iter().filter(|target| !target.is_empty()).peekable();
        let labels = self.ids.iter().zip(&self.spans).map(|(&id, span)| {
            while targets.next_if(|target| target.end <= span.start).is_some() {}
            if targets.peek().is_some_and(|target| span.end > target.start) { id.into() } else { IGNORED.into() }
        });
        Labelled { labels: labels.collect(), ids: self.ids.iter().map(|&id| id.into()).collect() }
    }

    /// Makes a target of each token that ends after byte `start`.
    pub fn label_from(&self, start: usize) -> Labelled {
        self.label(std::slice::from_ref(&(start..usize::MAX)))
    }

    /// The last end of a token that is not after byte `at`.
    pub fn boundary_before(&self, at: usize) -> usize {
        self.spans[..self.spans.partition_point(|span| span.end <= at)].last().map_or(0, |span| span.end)
    }
}

/// The markers that divide a text into prompts and responses.
pub(crate) struct Markers {
    pub response: String,
    pub instruction: Option<String>,
}

impl Markers {
    /// What follows the last response marker; with an instruction marker, what lies between each response marker and
    /// the next instruction marker. The error is the key and text of a marker that `text` lacks.
    pub fn responses(&self, text: &str) -> Result<Vec<Range<usize>>, (&'static str, &str)> {
        let missing_response = ("response_template", self.response.as_str());
        let response = as_found(&self.response, text).ok_or(missing_response)?;
        let Some(instruction) = &self.instruction else {
            let last = text.rfind(response).ok_or(missing_response)?;
            return Ok(std::iter::once(last + response.len()..text.len()).collect());
        };
        let instruction = as_found(instruction, text).ok_or(("instruction_template", instruction.as_str()))?;
        let mut responses = Vec::new();
        let mut end = 0;
        while let Some(found) = text[end..].find(response) {
            let start = end + found + response.len();
            end = text[start..].find(instruction).map_or(text.len(), |found| start + found);
            responses.push(start..end);
        }
        Ok(responses)
    }
}

/// Jobs written for fms-hf-tuning start a marker with a line break that the data need not have.
fn as_found<'a>(marker: &'a str, text: &str) -> Option<&'a str> {
    [marker, marker.trim_start()].into_iter().find(|form| !form.is_empty() && text.contains(form))
}
