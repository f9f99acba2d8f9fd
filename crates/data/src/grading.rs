//! Whether a generated answer is the one that its row has.

use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde::Deserialize;

const REASONING_STARTS: [&str; 3] = ["<think>", "[THINK]", "<|channel|>analysis"];
const REASONING_ENDS: [&str; 3] = ["</think>", "[/THINK]", "<|channel|>final<|message|>"];
const BOX: &str = "\\boxed{";
/// How LaTeX dresses a number up.
static DRESSING: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\\(?:text|mathrm)\{[^0-9{}]*\}|\\[$%,!]|\{,\}|[$% ]").expect("the pattern is valid"));

/// A minus is a sign unless it follows a word or a number. Commas count only between groups of three digits.
static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    let fraction = r"\\[dt]?frac\{(?<above>-?[0-9]+)\}\{(?<below>[0-9]+)\}";
    let decimal = r"(?<digits>(?:[0-9]{1,3}(?:,[0-9]{3})+\b|[0-9]+)(?:\.[0-9]+)?|\B\.[0-9]+)(?:/(?<divisor>[0-9]+))?";
    Regex::new(&format!(r"(?<minus>\B[-−]\\?[$€£]?)?(?:{fraction}|{decimal})")).expect("the pattern is valid")
});

/// How two answers are compared.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Grading {
    /// As texts, without any reasoning before them or whitespace around them.
    ExactMatch,
    /// By their results: the number in `\boxed{}` or after `####`, or else the last one.
    FinalNumber,
}

impl Grading {
    /// Whether `generated` gives the `answer`.
    pub fn accepts(self, generated: &str, answer: &str) -> bool {
        let [generated, answer] = [generated, answer].map(without_reasoning);
        match self {
            Self::ExactMatch => generated == answer,
            Self::FinalNumber => are_equal(final_number(generated), final_number(answer)),
        }
    }

    /// The same for a text that was cut short. Its last number is chance, so only a whole, marked result counts.
    pub fn accepts_unfinished(self, generated: &str, answer: &str) -> bool {
        let whole = without_reasoning(generated.trim_end_matches(|it: char| it.is_ascii_digit() || ",./".contains(it)));
        match self {
            Self::ExactMatch => self.accepts(generated, answer),
            Self::FinalNumber => are_equal(marked_number(whole), final_number(without_reasoning(answer))),
        }
    }

    /// Why nothing can be graded against `answer`, if so.
    pub(crate) fn fault_of(self, answer: &str) -> Option<&'static str> {
        let lacks_number = self == Self::FinalNumber && final_number(without_reasoning(answer)).is_none();
        lacks_number.then_some("its answer has no number for final_number to compare")
    }
}

/// Whether `prompt` opens a reasoning that its `continuation` does not end.
pub fn leaves_reasoning_open(prompt: &str, continuation: &str) -> bool {
    REASONING_STARTS.iter().any(|start| prompt.trim_end().ends_with(start))
        && !REASONING_ENDS.iter().any(|end| continuation.contains(end))
}

/// Reasoning that has not ended leaves nothing.
fn without_reasoning(text: &str) -> &str {
    let rest =
        REASONING_ENDS.iter().fold(text, |text, end| text.rsplit_once(end).map_or(text, |(_, rest)| rest)).trim();
    if REASONING_STARTS.iter().any(|start| rest.starts_with(start)) { "" } else { rest }
}

fn are_equal(own: Option<f64>, right: Option<f64>) -> bool {
    own.zip(right).is_some_and(|(own, right)| own == right || (own - right).abs() <= 1e-12 * right.abs().min(1e3))
}

fn final_number(text: &str) -> Option<f64> {
    marked_number(text).or_else(|| value_of(&NUMBER.captures_iter(text).last().filter(|_| !text.contains(BOX))?))
}

fn marked_number(text: &str) -> Option<f64> {
    if let Some((_, rest)) = text.rsplit_once(BOX) {
        // A box that holds more than a number, such as `2\sqrt{3}`, has no result that can be compared.
        let rest = DRESSING.replace_all(rest, "");
        return value_of(&at_start(&rest).filter(|found| rest[found[0].len()..].starts_with('}'))?);
    }
    // In Markdown, `####` opens a heading, which may be numbered.
    let marked = text.rsplit_once("####").map(|(_, rest)| rest.trim_start_matches([' ', '$', '*']));
    let marked = marked.and_then(|rest| at_start(rest).filter(|found| !rest[found[0].len()..].starts_with(". ")));
    value_of(&marked?)
}

fn at_start(text: &str) -> Option<Captures<'_>> {
    NUMBER.captures(text).filter(|found| found.get_match().start() == 0)
}

fn value_of(found: &Captures) -> Option<f64> {
    let part = |names: [&str; 2]| names.into_iter().find_map(|name| found.name(name));
    let [above, below] = [["above", "digits"], ["below", "divisor"]]
        .map(|names| part(names).map_or(Ok(1.0), |digits| digits.as_str().replace(',', "").parse::<f64>()).ok());
    Some(if found.name("minus").is_some() { -above? } else { above? } / below?)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_final_number_is_read_as_people_write_it() {
        for (text, number) in [
            ("She has 3 + 4 = 7 eggs.", 7.0),
            ("48/2 = 24\n#### 1,200\nQuestion 2: and so on", 1200.0),
            ("It costs $1,234.50.", 1234.5),
            ("so 10-5", 5.0),
            ("It falls to -$5", -5.0),
            ("Of 1,2,3", 3.0),
            ("about .5", 0.5),
            ("\\boxed{\\$1{,}200 \\text{ dollars}}", 1200.0),
            ("\\boxed{\\frac{-1}{4}}", -0.25),
            ("That is \\boxed{-\\frac{1}{4}}, in 2 steps", -0.25),
            ("#### Step 1\n#### 2. Add them\nIt makes 3/4", 0.75),
        ] {
            assert_eq!(final_number(text), Some(number), "{text}");
        }
        assert!(Grading::FinalNumber.accepts("<think>9</think> 72.0 clips", "#### 72"));
        assert!(!Grading::FinalNumber.accepts("<think>72</think> unknown", "72"));
        for other in ["<think>It may be 2", "\\boxed{2\\sqrt{3}}", "\\boxed{2^{10}}, as 1 + 1 = 2"] {
            assert!(!Grading::FinalNumber.accepts(other, "2"), "{other}");
        }
        assert!(Grading::ExactMatch.accepts("<think>Hm</think>\nParis ", " Paris"));
        assert!(!Grading::ExactMatch.accepts("paris", "Paris"));
    }

    #[test]
    fn an_unfinished_answer_counts_only_by_a_whole_marked_result() {
        for (text, is_right) in [
            ("2 + 2", false),
            ("It is 2, and so", false),
            ("#### 2", false),
            ("#### 2,", false),
            ("\\boxed{2", false),
            ("#### 2\nQuestion 3", true),
            ("\\boxed{2}", true),
        ] {
            assert_eq!(Grading::FinalNumber.accepts_unfinished(text, "2"), is_right, "{text}");
        }
        assert!(leaves_reasoning_open("assistant\n<think>\n", "\\boxed{2}, or"));
        assert!(!leaves_reasoning_open("<think>", "Hm</think>2") && !leaves_reasoning_open("<think></think>", "2"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(0), ..Default::default() })]
        #[test]
        fn a_number_matches_only_itself(number in -1e12..1e12f64, before in "[a-z0-9 ,.#/-]{0,20}") {
            let (number, grading) = (number.round(), Grading::FinalNumber);
            let text = format!("{before} is {number}.");
            prop_assume!(!before.contains("####"));
            prop_assert!(grading.accepts(&text, &number.to_string()) && !grading.accepts(&text, &(number + 1.0).to_string()));
        }
    }
}
