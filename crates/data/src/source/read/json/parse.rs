//! One row's JSON to its columns, as Python wrote it.

use std::collections::BTreeMap;

use anyhow::Result;
use flashover_files::{mistake, printable};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::Scanner;
use crate::source::read::Place;
use crate::source::row::Row;

pub(in crate::source::read) fn parse(text: &[u8], place: &Place) -> Result<Row> {
    let text = std::str::from_utf8(text).map_err(|_| place.not_utf8())?;
    let row = |text: &str| {
        serde_json::from_str(text).map(|columns| Row::of_json(with_messages_as_written(columns, text), text))
    };
    let row = row(text).or_else(|error| without_bare_words(text).map_or(Err(error), |text| row(&text)));
    row.map_err(|error| malformed(&error, place))
}

/// Python writes a missing value as `NaN`, which becomes null, and `Infinity`, which becomes text. `None` if there is
/// neither.
pub(super) fn without_bare_words(text: &str) -> Option<String> {
    const WORDS: [(&str, &str); 3] = [("NaN", "null"), ("-Infinity", "\"-Infinity\""), ("Infinity", "\"Infinity\"")];
    let (mut result, mut copied, mut scanner) = (String::new(), 0, Scanner::default());
    for (at, byte) in text.bytes().enumerate() {
        if !scanner.in_string
            && at >= copied
            && let Some((word, json)) =
                WORDS.iter().find(|(word, _)| text.as_bytes()[at..].starts_with(word.as_bytes()))
        {
            result.extend([&text[copied..at], json]);
            copied = at + word.len();
        }
        scanner.step(byte);
    }
    (copied > 0).then(|| result + &text[copied..])
}

/// A message that is a number says that number as it was written. Numbers in its calls stay numbers.
fn with_messages_as_written(mut columns: Map<String, Value>, text: &str) -> Map<String, Value> {
    let key_of_number = |message: &Value| {
        let keys = [("role", "content"), ("from", "value")];
        keys.into_iter().find(|(role, said)| message[said].is_number() && message[role].is_string()).map(|keys| keys.1)
    };
    for (name, column) in &mut columns {
        let Some(messages) = column.as_array_mut().filter(|items| items.first().is_some_and(Value::is_object)) else {
            continue;
        };
        if !messages.iter().any(|message| key_of_number(message).is_some()) {
            continue;
        }
        let written = member(text, name).and_then(|list| serde_json::from_str::<Vec<&RawValue>>(list).ok());
        for (message, written) in messages.iter_mut().zip(written.unwrap_or_default()) {
            if let Some(key) = key_of_number(message) {
                message[key] = member(written.get(), key).into();
            }
        }
    }
    columns
}

/// The text of one value of an object.
fn member<'a>(object: &'a str, key: &str) -> Option<&'a str> {
    Some(serde_json::from_str::<BTreeMap<String, &RawValue>>(object).ok()?.remove(key)?.get())
}

pub(super) fn malformed(error: &serde_json::Error, place: &Place) -> anyhow::Error {
    let message = error.to_string();
    let cause = printable(message.rsplit_once(" at line ").map_or(message.as_str(), |(cause, _)| cause));
    match (error.line(), error.column()) {
        (0 | 1, column) => mistake!("{place}: the row is not valid JSON: {cause}, at its character {column}"),
        (2, 0) => mistake!("{place}: the row is not valid JSON: it is not closed where its line ends"),
        (line, _) => {
            mistake!("{place}: the row is not valid JSON: {cause}, on line {}", place.number + line as u64 - 1)
        }
    }
}
