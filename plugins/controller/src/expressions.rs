//! Rules and log formats, which are written as Python. minijinja evaluates them, on values alone and with a limit on its
//! work, so they can run no code.

use std::cmp::Ordering;
use std::collections::HashSet;

use anyhow::Result;
use flashover_core::Metrics;
use flashover_files::{did_you_mean, mistake, refuse};
use minijinja::formatting::{FormatStyle, format};
use minijinja::value::{Kwargs, Rest, Serde, ValueKind};
use minijinja::{Environment, Error, ErrorKind, UndefinedBehavior, Value, filters};
use regex::Regex;

const FUEL: u64 = 100_000;
const FUNCTIONS: [&str; 9] = ["len", "abs", "sqrt", "float", "int", "round", "min", "max", "sum"];

pub(crate) struct Evaluator(Environment<'static>);

impl Evaluator {
    pub(crate) fn new() -> Self {
        let mut environment = Environment::empty();
        environment.set_undefined_behavior(UndefinedBehavior::Strict);
        environment.set_fuel(Some(FUEL));
        environment.add_test("None", |value: &Value| value.is_none());
        environment.add_function("len", |value: Value| {
            value.len().ok_or_else(|| Error::new(ErrorKind::InvalidOperation, "it has no length"))
        });
        environment.add_function("abs", filters::abs);
        environment.add_function("round", filters::round);
        environment.add_function("sqrt", f64::sqrt);
        environment.add_function("float", |number: f64| number);
        environment.add_function("int", |number: f64| number as i64);
        environment.add_function("min", |all: Rest<Value>| fold(&all, f64::min));
        environment.add_function("max", |all: Rest<Value>| fold(&all, f64::max));
        environment.add_function("sum", |list: Vec<f64>| list.iter().sum::<f64>());
        Self(environment)
    }

    /// The metrics that `rule` names.
    pub(crate) fn names_in(&self, rule: &str) -> Result<HashSet<String>> {
        let mut names = self.0.compile_expression(rule).map_err(explain)?.undeclared_variables(false);
        names.retain(|name| !FUNCTIONS.contains(&name.as_str()));
        Ok(names)
    }

    /// Tries each operand of `rule` by itself. As a whole, it would pass over those that `and` and `or` do not reach,
    /// and would put a list and a number in order, where Python raises an error.
    pub(crate) fn check_operands(&self, rule: &str, metrics: &Metrics) -> Result<()> {
        let mut compared = None;
        for (text, is_ordered) in operands(rule) {
            // Splitting inside a call can leave parts that are no expressions.
            let kind = match self.0.compile_expression(text).map(|operand| operand.eval(Serde(metrics))) {
                Err(_) => None,
                Ok(Err(error)) => refuse!("`{text}` has no value ({}){}", explain(error), self.hint(text, metrics)),
                Ok(Ok(value)) if value.is_undefined() => refuse!("`{text}` has no value{}", self.hint(text, metrics)),
                Ok(Ok(value)) => Some(value.kind()),
            };
            if let Some(((left, of_left), kind)) = compared.zip(kind).filter(|((_, one), other)| one != other) {
                refuse!("it compares the {of_left} `{left}` with the {kind} `{text}`");
            }
            compared = kind.filter(|_| is_ordered).map(|kind| (text, kind));
        }
        Ok(())
    }

    /// Of the first quoted key in `operand` that its mapping lacks.
    fn hint(&self, operand: &str, metrics: &Metrics) -> String {
        let keyed = Regex::new(r#"\w+|\[\s*["']([^"']*)["']\s*\]"#).expect("it is valid");
        let mut mapping = None;
        for part in keyed.captures_iter(operand) {
            match (part.get(1).map(|key| key.as_str()), mapping.and_then(serde_json::Value::as_object)) {
                (None, _) => mapping = metrics.get(&part[0]),
                (Some(key), Some(known)) if !known.contains_key(key) => {
                    return did_you_mean(key, known.keys().map(String::as_str));
                }
                (Some(key), known) => mapping = known.and_then(|known| known.get(key)),
            }
        }
        "; check its indices against window_size".to_owned()
    }

    pub(crate) fn holds(&self, rule: &str, metrics: &Metrics) -> Result<bool> {
        let value = self.0.compile_expression(rule).and_then(|it| it.eval(Serde(metrics))).map_err(explain)?;
        if value.kind() != ValueKind::Bool {
            refuse!("it must be true or false, but is of the kind `{}`", value.kind());
        }
        Ok(value.is_true())
    }
}

/// What stands between a rule's comparisons and connectives, each with whether `<` or `>` follows it.
fn operands(rule: &str) -> Vec<(&str, bool)> {
    let quoted_or_operator = r#""[^"]*"|'[^']*'|(\b(?:and|or|not|if|else|is|in)\b|[<>]=?|[=!]=)"#;
    let pattern = Regex::new(quoted_or_operator).expect("it is valid");
    let (mut operands, mut start) = (Vec::new(), 0);
    for operator in pattern.captures_iter(rule).filter_map(|found| found.get(1)) {
        operands.push((balanced(&rule[start..operator.start()]), operator.as_str().starts_with(['<', '>'])));
        start = operator.end();
    }
    operands.push((balanced(&rule[start..]), false));
    operands
}

/// Without the parentheses of the groups that it opens or closes.
fn balanced(operand: &str) -> &str {
    let operand = operand.trim();
    let shorter = match operand.matches('(').count().cmp(&operand.matches(')').count()) {
        Ordering::Greater => operand.strip_prefix('('),
        Ordering::Less => operand.strip_suffix(')'),
        Ordering::Equal => None,
    };
    shorter.map_or(operand, balanced)
}

/// As Python's `str.format` with these keywords.
pub(crate) fn formatted(text: &str, keywords: &Metrics) -> Result<String> {
    let keywords: Kwargs = keywords.iter().map(|(name, value)| (name.as_str(), Value::from(Serde(value)))).collect();
    format(FormatStyle::StrFormat, text, &[keywords.into()]).map_err(explain)
}

/// Of one list, or of several numbers.
fn fold(arguments: &[Value], pick: fn(f64, f64) -> f64) -> Result<f64, Error> {
    let values = if let [list] = arguments { list.try_iter()?.collect() } else { arguments.to_vec() };
    let numbers = values.into_iter().map(f64::try_from).collect::<Result<Vec<_>, _>>()?;
    numbers.into_iter().reduce(pick).ok_or_else(|| Error::new(ErrorKind::InvalidOperation, "the list is empty"))
}

fn explain(error: Error) -> anyhow::Error {
    mistake!("{}{}", error.kind(), error.detail().map_or(String::new(), |detail| format!(": {detail}")))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn metrics() -> Metrics {
        serde_json::from_value(json!({"w": {"loss": [3.0, 2.5, 2.0], "size": 3}, "gone": null})).unwrap()
    }

    #[test]
    fn rules_mean_what_they_do_in_python() {
        for rule in [
            "len(w['loss']) == w[\"size\"] and w['loss'][0] > w['loss'][-1]",
            "2 < sum(w['loss']) / len(w['loss']) < 3",
            "max(w['loss'][1:]) == 2.5 and min(4, w['size']) == 3",
            "abs(-2) ** 2 == 4 and sqrt(4) == 2 and int(2.9) == 2 and round(2.26, 1) == 2.3",
            "w != None and gone is None and w is not None and not False and 'loss' in w",
            "w['size'] % 2 == 1 and 1e-3 < 7 // 2",
        ] {
            assert!(Evaluator::new().holds(rule, &metrics()).unwrap(), "{rule}");
            Evaluator::new().check_operands(rule, &metrics()).unwrap();
        }
        assert!(!Evaluator::new().holds("w['size'] > 3", &metrics()).unwrap());
    }

    #[test]
    fn code_missing_values_and_answers_that_are_no_booleans_are_errors() {
        for rule in [
            "__import__('os').system('true') == 0",
            "open('rules.yaml') != None",
            "w.__class__ == 1",
            "len(range(9)) > 0",
            "w['los'] < 1",
            "w['los'] != 1",
            "absent == None",
            "w['loss'][3] < 1",
            "w['size']",
            "len('a' * 10 ** 12) > 0",
        ] {
            assert!(Evaluator::new().holds(rule, &metrics()).is_err(), "{rule}");
        }
    }

    #[test]
    fn an_operand_that_is_not_reached_or_has_another_kind_is_refused_by_name() {
        for (rule, cause) in [
            ("w['size'] > 9 and (1 < 2 or w['sise'] > 3)", "`w['sise']` has no value; did you mean `size`?"),
            ("len(w['los']) > 0", "did you mean `loss`?"),
            ("False and w['loss'][3] < 1", "window_size"),
            ("w['loss'] > 100", "the sequence `w['loss']` with the number `100`"),
            ("(w['size'] > '1 and 2')", "with the string `'1 and 2'`"),
        ] {
            let message = Evaluator::new().check_operands(rule, &metrics()).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }

    #[test]
    fn formats_are_pythons() {
        assert_eq!(formatted("{w[loss][0]:.0f} of {w[size]:>2}, {{}}", &metrics()).unwrap(), "3 of  3, {}");
    }
}
