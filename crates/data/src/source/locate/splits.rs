//! Splits, as `datasets` tells them from the names of files, and which of them a job wants.

use std::collections::BTreeMap;

use super::names::{file_name, shard_series};

/// Which files of a folder or Hub data set are wanted. A file or a glob is taken as it is.
#[derive(Clone, Copy)]
pub(crate) enum Split<'a> {
    Train,
    /// The validation split, or else the test split; never the training split.
    Validation,
    /// The test split if there is one, and otherwise nothing.
    TestIfAny,
    Named(&'a str),
}

/// A usual split: its name, and the other words for it.
type Keywords = &'static [&'static str];

const TRAIN: Keywords = &["train", "training"];
const VALIDATION: Keywords = &["validation", "valid", "val", "dev"];
const TEST: Keywords = &["test", "testing", "eval", "evaluation"];
const USUAL: [Keywords; 3] = [TRAIN, VALIDATION, TEST];

/// The files of each split, by its name.
pub(super) struct Splits<'a>(pub BTreeMap<String, Vec<&'a str>>);

impl<'a> Splits<'a> {
    /// By the first of `datasets`' rules that finds any: `data/SPLIT-00000-of-00003.*`, a keyword in the name of a
    /// folder, or one in that of the file. Letter case is ignored, so that `Test.csv` is not trained on.
    pub fn by_names(names: &[&'a str]) -> Self {
        let rules: [fn(&str) -> Option<&str>; 3] = [
            |name| shard_series(name)?.0.strip_prefix("data/").filter(|split| !split.contains('/')),
            |name| usual_split(name.rsplit_once('/')?.0),
            |name| usual_split(file_name(name)),
        ];
        let by_rule = |rule: fn(&str) -> Option<&str>| {
            let mut splits = BTreeMap::<String, Vec<&str>>::new();
            for (split, name) in names.iter().filter_map(|&name| Some((rule(name)?, name))) {
                splits.entry(split.into()).or_default().push(name);
            }
            splits
        };
        Self(rules.into_iter().map(by_rule).find(|splits| !splits.is_empty()).unwrap_or_default())
    }

    /// The name of the split that is meant, if that is clear.
    pub fn meant(&self, split: Split) -> Option<&str> {
        let all = || self.0.keys().map(String::as_str);
        let named = |name: &str| all().find(|own| *own == name);
        let like = |keywords: Keywords| all().filter(|own| usual_split(own) == Some(keywords[0])).collect::<Vec<_>>();
        let only = |keywords: Keywords| match like(keywords)[..] {
            [only] => Some(only),
            _ => named(keywords[0]),
        };
        match split {
            Split::Train => {
                only(TRAIN).or_else(|| all().next().filter(|own| self.0.len() == 1 && usual_split(own).is_none()))
            }
            Split::Validation if like(VALIDATION).is_empty() => only(TEST),
            Split::Validation => only(VALIDATION),
            Split::TestIfAny => only(TEST),
            Split::Named(name) => named(name),
        }
    }
}

/// The usual split that `text` has a keyword of, if it has those of only one.
fn usual_split(text: &str) -> Option<&'static str> {
    let text = text.to_lowercase();
    let words = || text.split(|letter: char| "-._ /".contains(letter) || letter.is_ascii_digit());
    let mut found = USUAL.into_iter().filter(|keywords| words().any(|word| keywords.contains(&word)));
    found.next().filter(|_| found.next().is_none()).map(|keywords| keywords[0])
}

/// Whether the file or one of its folders is named for `split`, as `train_sft-0.jsonl` is for `train_sft`.
pub(super) fn is_named_for(name: &str, split: &str) -> bool {
    name.split('/')
        .filter_map(|part| part.strip_prefix(split))
        .any(|rest| rest.is_empty() || rest.starts_with(['-', '.']))
}
