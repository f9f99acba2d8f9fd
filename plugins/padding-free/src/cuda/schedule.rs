//! Divides a batch into the kernels' tasks, and orders them.
//!
//! The kernels see one stream of tokens. What keeps sequences apart, and what makes a sliding window, is only each
//! token's limits: the first key that it sees and the last query that sees it.

use std::cmp::Reverse;

use bytemuck::{Pod, Zeroable};
use flashover_slots::Heads;

/// A slab is this many consecutive tokens of one head.
pub(super) const SLAB_TOKENS: usize = 64;

/// The most slabs in a task. The last task's may lie past the last token.
const MOST_SLABS: usize = 3;

/// `Task` of `kernels/problem.cuh`.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Task {
    first_slab: i32,
    key_value_head: i32,
    begin: i32,
    end: i32,
}

impl Task {
    fn cost(&self) -> usize {
        ((self.end - self.begin) as usize).div_ceil(SLAB_TOKENS)
    }
}

/// Which rows a pass holds while the others stream by.
#[derive(Debug, Clone, Copy)]
pub(super) enum Held {
    Queries,
    Keys,
}

/// Who sees whom in a batch.
pub(super) struct Visibility<'a> {
    bounds: &'a [usize],
    /// `[padded tokens]`. Padding sees only itself.
    pub(super) first_keys: Vec<i32>,
    /// `[padded tokens]`.
    pub(super) last_queries: Vec<i32>,
}

impl<'a> Visibility<'a> {
    /// `bounds` are those of [`flashover_slots::Sequences`].
    pub(super) fn new(bounds: &'a [usize], window: Option<usize>) -> Self {
        let (tokens, reach) = (bounds[bounds.len() - 1], window.unwrap_or(usize::MAX) - 1);
        let padding = tokens..tokens.next_multiple_of(SLAB_TOKENS) + (MOST_SLABS - 1) * SLAB_TOKENS;
        let sequences = bounds.windows(2).map(|pair| pair[0]..pair[1]).chain(padding.map(|token| token..token + 1));
        let limits = sequences.flat_map(|sequence| {
            sequence.clone().map(move |token| {
                let (before, after) = (token - sequence.start, sequence.end - 1 - token);
                ((token - before.min(reach)) as i32, (token + after.min(reach)) as i32)
            })
        });
        let (first_keys, last_queries) = limits.unzip();
        Self { bounds, first_keys, last_queries }
    }

    fn tokens(&self) -> usize {
        self.bounds[self.bounds.len() - 1]
    }

    /// How many scores one query head has.
    pub(super) fn pairs(&self) -> usize {
        self.first_keys[..self.tokens()].iter().enumerate().map(|(token, &first)| token + 1 - first as usize).sum()
    }

    /// Tasks of `slabs` each, in the order for `workers` that each take the next when they finish one.
    pub(super) fn tasks(&self, held: Held, heads: &Heads, slabs: usize, workers: usize) -> Vec<Task> {
        assert!(slabs <= MOST_SLABS);
        let slabs_abreast = match held {
            Held::Queries => heads.group(),
            Held::Keys => 1,
        };
        let slab_count = self.tokens().div_ceil(SLAB_TOKENS) * slabs_abreast;
        let token_of = |slab: usize| slab / slabs_abreast * SLAB_TOKENS;
        let sequence_of = |slab: usize| self.bounds.partition_point(|&bound| bound <= token_of(slab));
        let task = |first: usize, head: usize| {
            let (start, end) = (token_of(first), token_of((first + slabs).min(slab_count) - 1) + SLAB_TOKENS);
            let (begin, end) = match held {
                Held::Queries => (self.first_keys[start], end as i32),
                Held::Keys => (start as i32, self.last_queries[end.min(self.tokens()) - 1] + 1),
            };
            Task { first_slab: first as i32, key_value_head: head as i32, begin, end }
        };

        // Tasks that stream the same tokens, those of one sequence and head, come together and share the L2 cache.
        let firsts: Vec<usize> = (0..slab_count).step_by(slabs).collect();
        let mut tasks = Vec::new();
        for firsts in firsts.chunk_by(|&a, &b| sequence_of(a) == sequence_of(b)) {
            for head in 0..heads.key_value {
                tasks.extend(firsts.iter().map(|&first| task(first, head)));
            }
        }
        sort_sections(&mut tasks, workers);
        tasks
    }
}

/// Puts the longest first, but only within sections just large enough that the workers finish together.
fn sort_sections(tasks: &mut [Task], workers: usize) {
    let section_cost = workers * tasks.iter().map(Task::cost).max().unwrap_or(0);
    let (mut end, mut cost) = (tasks.len(), 0);
    for start in (0..tasks.len()).rev() {
        cost += tasks[start].cost();
        if cost >= section_cost || start == 0 {
            tasks[start..end].sort_by_key(|task| Reverse(task.cost()));
            (end, cost) = (start, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;
    use crate::check::bounds;

    /// When the last of `workers` finishes, as a multiple of the best possible.
    fn finish(tasks: &[Task], workers: usize) -> f64 {
        let mut busy = vec![0; workers];
        tasks.iter().for_each(|task| *busy.iter_mut().min().unwrap() += task.cost());
        (busy.iter().max().unwrap() * workers) as f64 / busy.iter().sum::<usize>() as f64
    }

    #[test]
    fn workers_finish_together_on_long_sequences() {
        let bounds = bounds(&[4096; 4]);
        for (held, slabs) in [(Held::Queries, 3), (Held::Keys, 2)] {
            let tasks = Visibility::new(&bounds, None).tasks(held, &Heads::new(24, 8, 64), slabs, 132);
            assert!(finish(&tasks, 132) < 1.03, "{held:?}: {}", finish(&tasks, 132));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(64))]

        #[test]
        fn every_row_is_held_once_and_meets_all_that_it_sees(
            lengths in prop::collection::vec(0usize..150, 0..5),
            window in prop::option::of(1usize..100),
            (group, key_value, slabs, workers) in (1usize..6, 1usize..3, 1..=MOST_SLABS, 1usize..9),
        ) {
            let (bounds, heads) = (bounds(&lengths), Heads::new(group * key_value, key_value, 64));
            let visibility = Visibility::new(&bounds, window);
            let (tokens, sequence_of) = (visibility.tokens(), |token| bounds.partition_point(|&bound| bound <= token));
            let sees = |query: usize, key: usize| {
                key <= query && query - key < window.unwrap_or(usize::MAX) && sequence_of(query) == sequence_of(key)
            };
            let pairs = (0..tokens).map(|query| (0..tokens).filter(|&key| sees(query, key)).count());
            prop_assert_eq!(visibility.pairs(), pairs.sum::<usize>());
            for token in 0..tokens {
                prop_assert_eq!(Some(visibility.first_keys[token] as usize), (0..tokens).find(|&key| sees(token, key)));
                let last = (0..tokens).rfind(|&query| sees(query, token));
                prop_assert_eq!(Some(visibility.last_queries[token] as usize), last);
            }

            let sides = [(Held::Queries, group, &visibility.first_keys), (Held::Keys, 1, &visibility.last_queries)];
            for (held, abreast, limits) in sides {
                let mut rows = BTreeSet::new();
                for task in visibility.tasks(held, &heads, slabs, workers) {
                    for slab in (task.first_slab as usize..).take(slabs) {
                        let start = slab / abreast * SLAB_TOKENS;
                        prop_assert!(start + SLAB_TOKENS <= limits.len());
                        for (token, limit) in (start..tokens).zip(&limits[start..start + SLAB_TOKENS]) {
                            prop_assert!(rows.insert((task.key_value_head, slab % abreast, token)));
                            let streamed = task.begin..task.end;
                            prop_assert!(streamed.contains(&(token as i32)) && streamed.contains(limit));
                        }
                    }
                }
                prop_assert_eq!(rows.len(), key_value * abreast * tokens);
            }
        }
    }
}
