//! Rows that say which answers are good: a `chosen` one beside a `rejected` one, or one answer with a verdict.
//!
//! Each answer is put in a row of its own, in a form that supervised tuning reads, so that all of those forms serve.

use anyhow::Result;
use flashover_files::{parse_bool, refuse};
use serde_json::Value;

use super::chat::{
    COLUMNS, PREAMBLES, QUESTIONS, REASONING, SYSTEM, holds_messages, parsed, read_messages, usual_column,
};
use super::pair::ANSWERS;
use super::signals::{REJECTED, VERDICTS, filled};
use super::tokens::IDS;
use super::{Message, Role, Sample};
use crate::settings::Answers;
use crate::source::row::{Row, TEXT_COLUMN};
use crate::unusable::Cause;

pub(super) const CHOSEN: [&str; 2] = ["chosen", "chosen_response"];

/// The answers of a row, each with whether it is a preferred one. Of a pair, that comes first.
pub(super) fn answers_in(row: &Row, wanted: Answers) -> Result<Vec<(Row, bool)>> {
    let column = |names: [&'static str; 2]| names.into_iter().find(|name| row.has(name));
    match (column(CHOSEN).zip(column(REJECTED)), filled(row, &VERDICTS).next()) {
        (Some((chosen, rejected)), _) => {
            let row = &with_messages_parsed(row, [chosen, rejected]);
            Ok(vec![(answered(row, chosen, rejected)?, true), (answered(row, rejected, chosen)?, false)])
        }
        (None, Some((key, value))) if wanted == Answers::Judged => {
            Ok(vec![(without(row, &[&VERDICTS]), verdict(key, value)?)])
        }
        (None, Some((key, _))) => {
            refuse!("the row has one answer and a `{key}`, where this objective needs a pair; set `objective: kto`")
        }
        (None, None) => refuse!(
            "this objective needs rows with a `chosen` and a `rejected` answer{}: {}",
            if wanted == Answers::Judged { ", or with one answer and a `label` of true or false" } else { "" },
            row.describe_columns()
        ),
    }
}

/// Whether a row's prompt is only what its two texts start with, and so may end in the middle of a turn.
pub(super) fn has_whole_texts(row: &Row) -> bool {
    let has_no = |columns: &[&str]| !columns.iter().any(|column| row.has(column));
    has_no(&[&COLUMNS[..], &QUESTIONS, &PREAMBLES].concat())
        && filled(row, &CHOSEN).any(|(it, _)| !holds_messages(row, it))
}

/// Leaves only what is judged to be learned: where two chats part, or what follows the last question of one.
pub(super) fn mask_prompts(samples: &mut [(Sample, bool)]) -> Result<()> {
    let mut chats: Vec<&mut Vec<Message>> = samples
        .iter_mut()
        .filter_map(|(sample, _)| if let Sample::Chat(chat) = sample { Some(&mut chat.messages) } else { None })
        .collect();
    let parting = match &chats[..] {
        [one, other] if one != other => Some(one.iter().zip(other.iter()).take_while(|(a, b)| a == b).count()),
        _ => None,
    };
    for messages in &mut chats {
        if parting.and_then(|at| messages.get(at)).is_some_and(|first| first.role != Role::Assistant) {
            return Err(Cause::AnswerInParts.because("the two chats differ before their answers"));
        }
        let last_question = messages.iter().rposition(|message| message.role == Role::User).unwrap_or(0);
        let prompt = parting.unwrap_or(last_question);
        messages[..prompt].iter_mut().for_each(|message| message.is_learned = false);
    }
    Ok(())
}

/// A table holds a lone message as text.
fn with_messages_parsed(row: &Row, columns: [&str; 2]) -> Row {
    let mut all = row.clone();
    for name in columns.into_iter().filter_map(|column| row.name_of(column)) {
        all.0[name] = parsed(&row.0[name]);
    }
    if columns.iter().all(|column| holds_messages(&all, column)) { all } else { row.clone() }
}

fn verdict(key: &str, value: &Value) -> Result<bool> {
    let text = value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_owned());
    match (text.parse::<f64>(), parse_bool(&text)) {
        (Ok(number), _) if number == 0.0 || number == 1.0 => Ok(number == 1.0),
        (_, Some(is_good)) => Ok(is_good),
        _ => refuse!("`{key}` is {text:.40}; it must be true or 1 for a good answer, and false or 0 for a bad one"),
    }
}

/// `row` with the answer in column `own`, and without the `other` one.
fn answered(row: &Row, own: &str, other: &str) -> Result<Row> {
    if let Some((column, _)) = filled(row, &REASONING).next() {
        refuse!(
            "column `{column}` cannot be the reasoning of both answers; put an answer's own in its message as \
             `reasoning_content`, or remove the column if it is the judge's"
        );
    }
    let mut alone = without(row, &[&CHOSEN, &REJECTED, &VERDICTS, &ANSWERS, &[IDS]]);
    let is_messages = holds_messages(row, own);
    let answer = match row.get(own)? {
        message @ Value::Object(_) => Value::from(vec![message.clone()]),
        _ if is_messages => row.list(own)?.into_owned().into(),
        _ => row.text(own)?.into(),
    };
    let has_question = |columns: &[&str]| columns.iter().any(|column| row.has(column));
    if is_messages && is_whole_chat(row, &read_messages(row, own)?)? {
        alone = without(&alone, &[&COLUMNS, &QUESTIONS, &[TEXT_COLUMN]]);
        alone.0.insert(COLUMNS[0].into(), answer);
    } else if let Some(column) = usual_column(row).filter(|_| !has_question(&QUESTIONS)) {
        if read_messages(row, column)?.last().is_some_and(|last| last.role == Role::Assistant) {
            refuse!("the chat in `{column}` has its answer already; end it with the question that `{own}` answers");
        }
        let mut messages = row.list(column)?.into_owned();
        match answer {
            Value::Array(more) => messages.extend(more),
            text => messages.push(serde_json::json!({"role": "assistant", "content": text})),
        }
        alone = without(&alone, &[&COLUMNS]);
        alone.0.insert(column.into(), messages.into());
    } else if has_question(&QUESTIONS) || has_question(&PREAMBLES) {
        alone = without(&alone, &[&COLUMNS]);
        alone.0.insert("completion".into(), answer);
    } else if let Some(text) = answer.as_str() {
        let (prompt, answer) = text.split_at(shared_start(text, &row.text(other)?));
        if prompt.trim().is_empty() {
            refuse!("`{own}` and `{other}` start with no common prompt, and no column holds one; add a `prompt`");
        }
        let is_unsaid = |text: &str| text.trim().contains(' ') && !prompt.contains(text.trim());
        let known = [&SYSTEM[..], &[TEXT_COLUMN]].concat();
        let others = without(&alone, &[&known]);
        if let Some((column, _)) = others.0.iter().find(|(_, value)| value.as_str().is_some_and(is_unsaid)) {
            refuse!(
                "the row has no `prompt`; if column `{column:.60}` is the question, rename it so, or else remove it"
            );
        }
        alone.0.extend([("prompt".into(), prompt.into()), ("completion".into(), answer.into())]);
    } else {
        refuse!("the messages in `{own}` answer no question; add a `prompt`: {}", row.describe_columns());
    }
    Ok(alone)
}

/// Whether an answer's `messages` begin with their question, and with all of any prompt that is messages too.
fn is_whole_chat(row: &Row, messages: &[Message]) -> Result<bool> {
    let opening = messages.iter().find(|message| !matches!(message.role, Role::System | Role::Developer));
    let prompt = filled(row, &QUESTIONS).find(|(column, _)| holds_messages(row, column));
    let prompt = prompt.map(|(column, _)| read_messages(row, column)).transpose()?.unwrap_or_default();
    Ok(opening.is_some_and(|first| first.role == Role::User) && messages.starts_with(&prompt))
}

/// The bytes of the whole words that two texts start with. The space after them belongs to the answer, as tokenizers have it.
fn shared_start(one: &str, other: &str) -> usize {
    let shared: usize = one.chars().zip(other.chars()).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum();
    one[..shared].rfind(char::is_whitespace).unwrap_or(shared)
}

pub(super) fn without(row: &Row, columns: &[&[&str]]) -> Row {
    let mut rest = row.clone();
    for name in columns.concat().into_iter().filter_map(|column| row.name_of(column)) {
        rest.0.shift_remove(name);
    }
    rest
}
