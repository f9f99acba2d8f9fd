//! The value of `trainable_layers`.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::Result;
use flashover_files::{mistake, refuse};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::declare::key_types;

key_types! {
    LayerSet => List "ranges",
}

/// Some zero-based decoder layers, at least one, written as `9`, `9-13` or `4-8,14-16`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "String")]
pub struct LayerSet {
    /// Ascending, and neither overlapping nor touching, so that equal sets compare equal.
    ranges: Vec<RangeInclusive<usize>>,
}

impl LayerSet {
    /// Whether `layer` is in the set.
    pub fn contains(&self, layer: usize) -> bool {
        self.ranges.iter().any(|range| range.contains(&layer))
    }

    /// Refuses a set that names a layer which a model of `layer_count` layers lacks.
    pub fn check(&self, layer_count: usize) -> Result<()> {
        if self.ranges.iter().any(|range| *range.end() >= layer_count) {
            let last = layer_count.saturating_sub(1);
            refuse!("trainable_layers is {self}, but the model's {layer_count} layers are numbered 0 to {last}");
        }
        Ok(())
    }
}

impl FromStr for LayerSet {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut written = text.split(',').map(parse_range).collect::<Result<Vec<_>>>()?;
        written.sort_by_key(|range| *range.start());
        let mut ranges: Vec<RangeInclusive<usize>> = Vec::new();
        for range in written {
            match ranges.last_mut() {
                Some(last) if *range.start() <= last.end().saturating_add(1) => {
                    *last = *last.start()..=*last.end().max(range.end());
                }
                _ => ranges.push(range),
            }
        }
        Ok(Self { ranges })
    }
}

fn parse_range(text: &str) -> Result<RangeInclusive<usize>> {
    // Word processors turn the hyphen of a range into an en dash.
    let (first, last) = text.split_once(['-', '–']).unwrap_or((text, text));
    let layer = |number: &str| {
        let malformed = |_| mistake!("`{}` is not a layer or a range; write 9, 9-13 or 4-8,14-16", text.trim());
        number.trim().parse::<usize>().map_err(malformed)
    };
    let (first, last) = (layer(first)?, layer(last)?);
    if first > last {
        refuse!("the range {first}-{last} runs backwards; write {last}-{first}");
    }
    Ok(first..=last)
}

impl fmt::Display for LayerSet {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let written = self.ranges.iter().map(|range| match (range.start(), range.end()) {
            (first, last) if first == last => first.to_string(),
            (first, last) => format!("{first}-{last}"),
        });
        formatter.write_str(&written.collect::<Vec<_>>().join(","))
    }
}

impl TryFrom<Value> for LayerSet {
    type Error = anyhow::Error;

    /// YAML reads `9` as a number, and people write lists.
    fn try_from(value: Value) -> Result<Self> {
        let parts = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
        let text = |part: &Value| part.as_str().map_or_else(|| part.to_string(), str::to_owned);
        parts.iter().map(text).collect::<Vec<_>>().join(",").parse()
    }
}

impl From<LayerSet> for String {
    fn from(layers: LayerSet) -> Self {
        layers.to_string()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn numbers_lists_and_text_mean_the_same() {
        for value in [json!("4-6, 9"), json!([9, "4 – 5", 6])] {
            assert_eq!(LayerSet::try_from(value).unwrap().to_string(), "4-6,9");
        }
        assert_eq!(LayerSet::try_from(json!(9)).unwrap().to_string(), "9");
    }

    #[test]
    fn malformed_sets_are_refused() {
        for text in ["", "3-", "-3", "1,,2", "5-2", "1-2-3", "a", "1.5", "99999999999999999999999"] {
            assert!(text.parse::<LayerSet>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn holds_exactly_the_written_layers(spans in prop::collection::vec((0..40_usize, 0..6_usize), 1..6)) {
            let written: Vec<_> = spans.iter().map(|(first, more)| format!("{first}-{}", first + more)).collect();
            let layers: LayerSet = written.join(",").parse().unwrap();
            for layer in 0..50 {
                let expected = spans.iter().any(|&(first, more)| (first..=first + more).contains(&layer));
                prop_assert_eq!(layers.contains(layer), expected);
            }
            let highest = spans.iter().map(|(first, more)| first + more).max().unwrap();
            prop_assert!(layers.check(highest).is_err() && layers.check(highest + 1).is_ok());
            prop_assert_eq!(layers.to_string().parse::<LayerSet>().unwrap(), layers);
        }

        #[test]
        fn any_text_parses_or_is_a_mistake(text in "[-0-9, –é]{0,24}") {
            prop_assert!(text.parse::<LayerSet>().err().is_none_or(|error| flashover_files::is_mistake(&error)));
        }
    }
}
