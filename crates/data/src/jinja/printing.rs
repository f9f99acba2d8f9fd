//! Numbers as Python prints them.

use std::fmt;

use minijinja::value::{Object, ObjectRepr, ValueKind};
use minijinja::{Environment, State, Value, escape_formatter, filters};

/// Lists and maps below this are printed as minijinja prints them, so that a template cannot make the walk endless.
const MAX_VALUES: usize = 1 << 14;

/// A variable that maps a row's numbers to how its file spells them, such as `1.50`. No template can name it.
pub(crate) const SPELLINGS: &str = "spellings of numbers";

pub(super) fn install(environment: &mut Environment) {
    environment.set_formatter(|output, state, value| {
        let spelt = (value.is_number() && !value.is_integer()).then(|| state.lookup(SPELLINGS)?.get_item(value).ok());
        let spelt = spelt.flatten().filter(|spelling| !spelling.is_undefined());
        escape_formatter(output, state, &spelt.unwrap_or_else(|| printable(value)))
    });
    environment.add_filter("string", |state: &State, value: &Value| filters::string(state, &printable(value)));
}

fn printable(value: &Value) -> Value {
    with_python_floats(value, &mut { MAX_VALUES }, 0)
}

fn with_python_floats(value: &Value, budget: &mut usize, depth: usize) -> Value {
    const MAX_DEPTH: usize = 64;
    let size = match value.kind() {
        ValueKind::Number if !value.is_integer() => {
            return value.clone().try_into().map_or_else(|_| value.clone(), |number| Value::from_object(Float(number)));
        }
        ValueKind::Seq | ValueKind::Map if depth < MAX_DEPTH => value.len(),
        _ => None,
    };
    let (Some(left), Ok(items)) = (size.and_then(|size| budget.checked_sub(size)), value.try_iter()) else {
        return value.clone();
    };
    *budget = left;
    let mut convert = |item: &Value| with_python_floats(item, budget, depth + 1);
    match value.kind() {
        ValueKind::Map => {
            Value::from_pairs(items.map(|key| (key.clone(), convert(&value.get_item(&key).unwrap_or_default()))))
        }
        _ if value.is_tuple() => value.clone(),
        _ => items.map(|item| convert(&item)).collect::<Vec<_>>().into(),
    }
}

struct Float(f64);

impl fmt::Debug for Float {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&float(self.0))
    }
}

impl Object for Float {
    fn repr(self: &std::sync::Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }
}

/// Rust's `Debug` takes to exponents at the same sizes as Python, but Python gives them a sign and two digits.
pub(super) fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
