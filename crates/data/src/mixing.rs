//! Several data sets as one: end to end, or interleaved at random by weight.

use std::iter::Peekable;
use std::sync::Arc;

use anyhow::Result;

use crate::config::Stopping;
use crate::dataset::{Examples, Source};
use crate::example::Example;
use crate::random::Generator;

pub(crate) fn concatenated(sources: Vec<Source>) -> Source {
    Arc::new(move || Box::new(sources.clone().into_iter().flat_map(|source| source())))
}

/// Each example comes from a source drawn by weight. The weights are positive and add up to 1.
pub(crate) fn interleaved(sources: Vec<(Source, f64)>, stopping: Stopping, seed: u64) -> Source {
    Arc::new(move || {
        let part = |(source, weight): &(Source, f64)| Part {
            examples: source().peekable(),
            source: source.clone(),
            weight: *weight,
            exhausted: false,
        };
        Box::new(Interleaving {
            parts: sources.iter().map(part).collect(),
            stopping,
            generator: Generator::mixing(seed),
        })
    })
}

struct Part {
    source: Source,
    examples: Peekable<Examples>,
    weight: f64,
    exhausted: bool,
}

struct Interleaving {
    parts: Vec<Part>,
    stopping: Stopping,
    generator: Generator,
}

impl Iterator for Interleaving {
    type Item = Result<Example>;

    fn next(&mut self) -> Option<Self::Item> {
        let exhausted = self.parts.iter().filter(|part| part.exhausted).count();
        if exhausted == self.parts.len() || (exhausted > 0 && self.stopping == Stopping::FirstExhausted) {
            return None;
        }
        let mut draw = self.generator.fraction();
        let drawn = self.parts.iter().position(|part| {
            draw -= part.weight;
            draw < 0.0
        });
        let last = self.parts.len() - 1;
        let part = &mut self.parts[drawn.unwrap_or(last)];
        if part.examples.peek().is_none() {
            part.examples = (part.source)().peekable();
        }
        let example = part.examples.next()?;
        part.exhausted |= example.is_err() || part.examples.peek().is_none();
        Some(example)
    }
}
