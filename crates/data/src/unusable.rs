//! A row that is well formed, and yet cannot be learned whole.

use std::fmt;

/// Any stage raises it as an error. The corpus then leaves the row out and lists it, or refuses the job if there are many.
#[derive(Clone, Debug)]
pub(crate) struct Unusable {
    pub cause: Cause,
    /// What is wrong with this row.
    pub detail: String,
    /// Its length, if that is the cause.
    pub tokens: usize,
}

/// Rows are counted by this, since each has one remedy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Cause {
    LongerThanModel,
    CutBeforeTargets,
    NoMarker,
    NoTargets,
    EmptyAnswer,
    MalformedCall,
    ResultInAnswer,
    SeveralCalls,
    LostInTemplate,
    RejectedByTemplate,
    AnswerInParts,
    EmptyPrompt,
    Ungradable,
}

impl Cause {
    pub fn remedy(self) -> &'static str {
        match self {
            Self::LongerThanModel => "shorten them, use a model with more positions, or set max_seq_length to cut them",
            Self::CutBeforeTargets => "raise max_seq_length to that, or leave it unset",
            Self::NoMarker => "the marker must match the text exactly",
            Self::NoTargets => "give each row something to learn",
            Self::EmptyAnswer => "fill in the answers, or remove those rows",
            Self::MalformedCall => "write each call as a `name` with `arguments` that are a JSON object",
            Self::ResultInAnswer => "give each result a message of its own, with the role `tool`",
            Self::SeveralCalls => "give each call a message of its own, followed by its result",
            Self::RejectedByTemplate => "mend those rows, or give a `chat_template` that takes them",
            Self::AnswerInParts => "let the answers of a row differ only in their last turn",
            Self::EmptyPrompt => "give each row a question, or remove those rows",
            Self::Ungradable => "put the right answer in a column named `answer`, or grade in another way",
            Self::LostInTemplate => {
                "give a `chat_template` that prints it, use a model whose template does, or take it out of the rows"
            }
        }
    }

    pub fn because(self, detail: impl Into<String>) -> anyhow::Error {
        Unusable { cause: self, detail: detail.into(), tokens: 0 }.into()
    }
}

impl fmt::Display for Unusable {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.detail)
    }
}

impl std::error::Error for Unusable {}
