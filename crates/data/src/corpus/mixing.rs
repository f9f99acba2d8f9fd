//! Several data sets as one: end to end, or interleaved by their shares.

use std::iter::Peekable;
use std::sync::Arc;

use anyhow::Result;
use serde::Deserialize;

use crate::example::{Example, Examples, Source};
use crate::random::Generator;

/// A stored mixture is written out in full, and a tiny share would make it fill the disk.
pub(crate) const MAX_MIXED_EXAMPLES: f64 = 1e9;
/// 2 / 0.2 and 8 / 0.8 need not be one number in floating point.
const ROUNDING: f64 = 1e-12;

/// What a mixture's shares and size count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Unit {
    Examples,
    Tokens,
}

/// When an epoch of interleaved data sets ends. One that is used up before then starts again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum End {
    #[default]
    AllUsed,
    OneUsed,
    /// When the data set of this number is.
    Used(usize),
    Size(usize),
}

impl End {
    /// Whether the length of this data set can decide the mixture's.
    pub fn waits_for(self, number: usize) -> bool {
        matches!(self, Self::AllUsed | Self::OneUsed) || self == Self::Used(number)
    }
}

pub(crate) fn concatenated(sources: Vec<Source>) -> Source {
    Arc::new(move || Box::new(sources.clone().into_iter().flat_map(|source| source())))
}

pub(crate) fn repeated(source: Source, passes: usize) -> Source {
    Arc::new(move || Box::new(std::iter::repeat_n(source.clone(), passes).flat_map(|source| source())))
}

/// The shares are positive and add up to 1. With a `unit`, each example comes from the source that is furthest behind
/// its share, so that every stretch of the mixture keeps to them. Without one, the source is drawn at random.
pub(crate) fn interleaved(sources: Vec<(Source, f64)>, unit: Option<Unit>, end: End, seed: u64) -> Source {
    Arc::new(move || {
        let part = |(source, share): &(Source, f64)| Part {
            examples: source().peekable(),
            source: source.clone(),
            share: *share,
            given: 0,
            used_up_at: None,
        };
        let parts = sources.iter().map(part).collect();
        Box::new(Interleaving { parts, unit, end, generator: Generator::mixing(seed) })
    })
}

struct Part {
    source: Source,
    examples: Peekable<Examples>,
    share: f64,
    /// In the mixture's unit.
    given: usize,
    /// Its level when it first ran out.
    used_up_at: Option<f64>,
}

impl Part {
    /// The size of the mixture of which it has given its share.
    fn level(&self) -> f64 {
        self.given as f64 / self.share
    }
}

struct Interleaving {
    parts: Vec<Part>,
    unit: Option<Unit>,
    end: End,
    generator: Generator,
}

impl Interleaving {
    /// The number of the part that gives the next example, unless the epoch is over.
    fn choose(&mut self) -> Option<usize> {
        let mut used_up = self.parts.iter().map(|part| part.used_up_at);
        let last_level = match self.end {
            End::AllUsed => used_up.try_fold(0.0, |highest, level| Some(level?.max(highest))),
            End::OneUsed => used_up.flatten().reduce(f64::min),
            End::Used(number) => self.parts[number].used_up_at,
            End::Size(size) if self.parts.iter().map(|part| part.given).sum::<usize>() >= size => return None,
            End::Size(_) => None,
        };
        if self.unit.is_some() {
            let (number, level) = self.parts.iter().map(Part::level).enumerate().min_by(|a, b| a.1.total_cmp(&b.1))?;
            return last_level.is_none_or(|last| level < last * (1.0 - ROUNDING)).then_some(number);
        }
        let mut draw = self.generator.fraction();
        let drawn = self.parts.iter().position(|part| {
            draw -= part.share;
            draw < 0.0
        });
        last_level.is_none().then_some(drawn.unwrap_or(self.parts.len() - 1))
    }
}

impl Iterator for Interleaving {
    type Item = Result<Example>;

    fn next(&mut self) -> Option<Self::Item> {
        let number = self.choose()?;
        let part = &mut self.parts[number];
        if part.examples.peek().is_none() {
            part.examples = (part.source)().peekable();
        }
        let example = match part.examples.next()? {
            Ok(example) => example,
            failure => return Some(failure),
        };
        part.given += if self.unit == Some(Unit::Tokens) { example.token_count() } else { 1 };
        if part.used_up_at.is_none() && part.examples.peek().is_none() {
            part.used_up_at = Some(part.level());
        }
        Some(Ok(example))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const LONGEST: usize = 9;

    /// A source for each list of lengths, whose ids are its number.
    fn mixture(sets: &[(Vec<usize>, u32)], unit: Unit, end: End) -> (Vec<Example>, Vec<f64>) {
        let total: u32 = sets.iter().map(|(_, weight)| weight).sum();
        let shares: Vec<_> = sets.iter().map(|(_, weight)| f64::from(*weight) / f64::from(total)).collect();
        let sources = (0..).zip(sets).map(|(id, (lengths, _))| -> Source {
            let examples: Vec<_> = lengths.iter().map(|&length| Example::learned_whole(vec![id; length])).collect();
            Arc::new(move || Box::new(examples.clone().into_iter().map(Ok)))
        });
        let mixed = interleaved(sources.zip(shares.clone()).collect(), Some(unit), end, 0);
        (mixed().map(Result::unwrap).collect(), shares)
    }

    fn sets() -> impl Strategy<Value = Vec<(Vec<usize>, u32)>> {
        prop::collection::vec((prop::collection::vec(2..=LONGEST, 1..12), 1u32..8), 1..5)
    }

    proptest! {
        #![proptest_config(crate::tests::seeded())]

        #[test]
        fn shares_that_divide_the_size_are_met_to_the_example(sets in sets(), rounds in 1usize..6) {
            let size = rounds * sets.iter().map(|(_, weight)| *weight as usize).sum::<usize>();
            let (examples, _) = mixture(&sets, Unit::Examples, End::Size(size));
            for (id, (_, weight)) in (0..).zip(&sets) {
                prop_assert_eq!(examples.iter().filter(|it| it.ids()[0] == id).count(), rounds * *weight as usize);
            }
        }

        #[test]
        fn one_set_is_used_once_and_the_others_keep_to_their_tokens(sets in sets()) {
            let (examples, shares) = mixture(&sets, Unit::Tokens, End::Used(0));
            let lengths = |id| examples.iter().filter(move |it| it.ids()[0] == id).map(Example::token_count);
            prop_assert!(lengths(0).eq(sets[0].0.iter().copied()));
            let size = lengths(0).sum::<usize>() as f64 / shares[0];
            for (id, share) in (0..).zip(shares) {
                let excess = lengths(id).sum::<usize>() as f64 - share * size;
                prop_assert!((-1e-6..LONGEST as f64).contains(&excess), "set {id} is {excess} tokens over");
            }
        }
    }
}
