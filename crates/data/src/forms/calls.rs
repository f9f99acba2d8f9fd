//! Tool calls, whose parts may each be an object or JSON inside a string.

use anyhow::Result;
use serde_json::{Map, Value, json};

use super::conversation::{Call, Conversation};
use crate::source::literal;
use crate::unusable::Cause;

const ARGUMENT_KEYS: [&str; 4] = ["arguments", "parameters", "args", "input"];

/// One call, or a list of them.
pub(super) fn read_calls(written: &Value) -> Result<Vec<Call>> {
    match decoded(written, "a call")? {
        Value::Null => Ok(Vec::new()),
        Value::Array(calls) => calls.iter().map(read_call).collect(),
        call => Ok(vec![read_call(&call)?]),
    }
}

fn read_call(call: &Value) -> Result<Call> {
    let call = decoded(call, "a call")?;
    let is_nested = call["function"].is_object();
    let function = if is_nested { &call["function"] } else { &call };
    let name = function["name"].as_str().filter(|name| !name.trim().is_empty());
    let name = name.ok_or_else(|| Cause::MalformedCall.because("a call has no `name`"))?;
    let arguments = ARGUMENT_KEYS.iter().map(|key| &function[key]).find(|arguments| !arguments.is_null());
    let what = format!("the `arguments` of a call of `{name:.60}`");
    let arguments = match decoded(arguments.unwrap_or(&Value::Null), &what)? {
        Value::Null => Map::new(),
        Value::Object(arguments) => arguments,
        _ => return Err(Cause::MalformedCall.because(format!("{what} are not an object"))),
    };
    if arguments.values().any(has_rounded_integer) {
        return Err(Cause::MalformedCall.because(format!("{what} hold a number of over 19 digits; write it as text")));
    }
    let is_kept = |(key, value): &(&String, &Value)| !value.is_null() && (is_nested || *key == "id");
    let kept = call.as_object().into_iter().flatten().filter(is_kept);
    let mut written: Map<_, _> = kept.map(|(key, value)| (key.clone(), value.clone())).collect();
    written.entry("type").or_insert("function".into());
    written.insert("function".into(), json!({}));
    Ok(Call { name: name.into(), arguments, written })
}

/// A table gives each tool the parameters of all the others, and each call their arguments, as nulls. They stay when it
/// is saved as CSV or JSON. A null for a parameter that the tool has is the row's own.
pub(super) fn drop_padding(Conversation { tools, messages, .. }: &mut Conversation) {
    for tool in tools {
        let function = if tool["function"].is_object() { &mut tool["function"] } else { tool };
        if function["parameters"]["properties"].as_object().is_some_and(|all| all.values().any(Value::is_null)) {
            drop_nulls(function);
        }
        let Some(parameters) = function["parameters"]["properties"].as_object() else { continue };
        for call in messages.iter_mut().flat_map(|it| &mut it.calls).filter(|call| function["name"] == call.name) {
            call.arguments.retain(|key, value| !value.is_null() || parameters.contains_key(key));
        }
    }
}

fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

/// What a string holds as JSON or as Python prints it, and any other value as it is. A blank string holds null.
fn decoded(value: &Value, what: &str) -> Result<Value> {
    match value.as_str().map(str::trim) {
        None => Ok(value.clone()),
        Some("") => Ok(Value::Null),
        Some(text) => serde_json::from_str(text)
            .or_else(|error| literal::parse(text).map_err(|_| error))
            .map_err(|error| Cause::MalformedCall.because(format!("cannot read {what} as JSON: {error}"))),
    }
}

/// Parsing turns an integer beyond 64 bits into a float, whose digits are no longer the row's.
fn has_rounded_integer(value: &Value) -> bool {
    match value {
        Value::Number(number) if number.is_f64() => {
            let size = number.as_f64().unwrap_or_default().abs();
            size >= 2f64.powi(63) && format!("{size:e}").find('e').is_some_and(|digits| digits > f64::DIGITS as usize)
        }
        Value::Array(items) => items.iter().any(has_rounded_integer),
        Value::Object(fields) => fields.values().any(has_rounded_integer),
        _ => false,
    }
}
