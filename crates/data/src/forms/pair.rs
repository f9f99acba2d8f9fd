//! Rows with a prompt in some columns and its answer in another: `input` and `output`, Alpaca's, and TRL's.

use std::fmt;

use anyhow::Result;
use flashover_files::refuse;
use serde_json::Value;

use super::Sample;
use super::chat::{
    PREAMBLES, QUESTIONS, REASONING, SYSTEM, TOOLS, check_length, holds_messages, read_messages, unsaid,
    with_surroundings,
};
use super::conversation::{Message, Role};
use super::signals::filled;
use crate::source::row::{Row, TEXT_COLUMN};

/// Where a row has both columns of one of these, no other is taken for the question or the answer.
const USUAL: [[&str; 2]; 2] = [["input", "output"], ["prompt", "completion"]];
pub(super) const ANSWERS: [&str; 4] = ["output", "completion", "response", "answer"];
pub(super) const HISTORY: &str = "history";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Pair {
    /// Alpaca's rows may have an instruction alone.
    question: Option<&'static str>,
    answer: &'static str,
}

impl Pair {
    /// `input` and `output`, or `prompt` and `completion`.
    pub fn usual_in(row: &Row) -> Option<Self> {
        let [question, answer] = USUAL.into_iter().find(|pair| pair.iter().all(|column| row.has(column)))?;
        Some(Self { question: Some(question), answer })
    }

    /// Under any of the other spellings.
    pub fn spelt_in(row: &Row) -> Result<Option<Self>> {
        let only = |columns: &[&'static str], what: &str| {
            let mut present = columns.iter().copied().filter(|column| row.has(column));
            match (present.next(), present.next()) {
                (Some(one), Some(other)) => {
                    refuse!(
                        "either `{one}` or `{other}` could be the {what}; remove one, or set `data_formatter_template`"
                    )
                }
                (found, _) => Ok(found),
            }
        };
        let has_preamble = PREAMBLES.iter().any(|column| row.has(column));
        if !has_preamble && !QUESTIONS.iter().chain(&[TEXT_COLUMN]).any(|column| row.has(column)) {
            return Ok(None);
        }
        let Some(answer) = only(&ANSWERS, "answer")? else { return Ok(None) };
        // Beside an instruction, `text` is the whole example written out.
        let text = (row.has(TEXT_COLUMN) && !row.has("instruction")).then_some(TEXT_COLUMN);
        Ok(Some(Self { question: only(&QUESTIONS, "question")?.or(text), answer }))
    }

    pub fn is_in(&self, row: &Row) -> bool {
        let has_question = match self.question {
            Some(column) => row.has(column),
            None => !QUESTIONS.iter().any(|column| row.has(column)) && PREAMBLES.iter().any(|column| row.has(column)),
        };
        has_question && row.has(self.answer)
    }

    /// Whether it is TRL's form, whose texts are joined with nothing between.
    pub fn is_completion(&self) -> bool {
        [self.question, Some(self.answer)] == USUAL[1].map(Some)
    }

    /// A column of `row` that only a chat template has a place for, or else its system prompt.
    pub fn chat_column(row: &Row) -> Option<&str> {
        let groups = [&TOOLS[..], &[HISTORY], &["documents"], &REASONING, &SYSTEM];
        groups.into_iter().find_map(|columns| Some(filled(row, columns).next()?.0))
    }

    /// Whether it holds messages, and not texts.
    pub fn has_messages(&self, row: &Row) -> bool {
        self.question.into_iter().chain([self.answer]).any(|column| holds_messages(row, column))
    }

    /// As text, which has no place for the other columns of a chat but the system prompt.
    pub fn read_as_completion(&self, row: &Row) -> Result<Sample> {
        let mut parts =
            filled(row, &SYSTEM).map(|(column, _)| Ok(row.text(column)?.into())).collect::<Result<Vec<_>>>()?;
        parts.extend(self.prompt_parts(row)?);
        let (prompt, answer) = (parts.join("\n"), row.text(self.answer)?.into_owned());
        Ok(Sample::Completion { answer: if self.is_completion() { answer } else { spaced(&prompt, answer) }, prompt })
    }

    pub fn read_as_chat(&self, row: &Row) -> Result<Sample> {
        let mut messages = history(row)?;
        match self.question.filter(|column| holds_messages(row, column)) {
            Some(column) => {
                let prompt = read_messages(row, column)?;
                if let Some(unused) = unsaid(row, &PREAMBLES, &prompt) {
                    refuse!(
                        "the messages in `{column}` lack the text of column `{unused}`; put it there, or remove it"
                    );
                }
                messages.extend(prompt.into_iter().map(|message| Message { is_learned: false, ..message }));
            }
            None => messages.push(Message::new(Role::User, self.prompt_parts(row)?.join("\n"))),
        }
        if holds_messages(row, self.answer) {
            messages.extend(read_messages(row, self.answer)?);
        } else {
            let reasoning = filled(row, &REASONING).find_map(|(_, value)| value.as_str()).map(Into::into);
            messages.push(Message { reasoning, ..Message::new(Role::Assistant, row.text(self.answer)?) });
        }
        check_length(messages.len(), self.answer)?;
        with_surroundings(messages, row).map(Sample::Chat)
    }

    fn prompt_parts(&self, row: &Row) -> Result<Vec<String>> {
        let columns = filled(row, &PREAMBLES).map(|(column, _)| column).chain(self.question);
        let mut parts: Vec<String> = columns.map(|column| Ok(row.text(column)?.into())).collect::<Result<_>>()?;
        parts.retain(|part| !part.is_empty());
        // Many data sets keep the bare question beside the one that they have formatted.
        let is_unused = |(_, value): &(&str, &Value)| {
            let overlaps =
                |text: &str| parts.iter().any(|part| part.contains(text.trim()) || text.contains(part.trim()));
            value.as_str().is_some_and(|text| !overlaps(text))
        };
        if let Some((unused, _)) = filled(row, &QUESTIONS).find(is_unused) {
            refuse!(
                "the row has {self}, and another question in `{unused}`; join them with `data_formatter_template`, or \
                 remove one"
            );
        }
        Ok(parts)
    }
}

impl fmt::Display for Pair {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "`{}` and `{}`", self.question.unwrap_or(PREAMBLES[0]), self.answer)
    }
}

/// `answer` with a space before it, unless there is one between it and `prompt`.
pub(crate) fn spaced(prompt: &str, answer: String) -> String {
    const SPACES: [char; 3] = [' ', '\t', '\n'];
    if prompt.ends_with(SPACES) || answer.starts_with(SPACES) { answer } else { format!(" {answer}") }
}

/// Earlier questions and answers, in pairs. The answers are learned, as LLaMA-Factory learns them.
fn history(row: &Row) -> Result<Vec<Message>> {
    if filled(row, &[HISTORY]).next().is_none() {
        return Ok(Vec::new());
    } else if holds_messages(row, HISTORY) {
        return read_messages(row, HISTORY);
    }
    let mut messages = Vec::new();
    for turn in row.list(HISTORY)?.iter() {
        let Some([Value::String(question), Value::String(answer)]) = turn.as_array().map(Vec::as_slice) else {
            refuse!("column `{HISTORY}` should hold pairs of a question and its answer");
        };
        messages.extend([Message::new(Role::User, question), Message::new(Role::Assistant, answer)]);
    }
    Ok(messages)
}
