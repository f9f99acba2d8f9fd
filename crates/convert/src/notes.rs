//! The list of what was not carried as it is.

use crate::Project;

const WIDTH: usize = 116;

/// What a difference does to the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effect {
    /// The model learns something else than under the source job.
    Changes,
    /// It may, depending on the data, the model or the machine, none of which the conversion sees.
    Depends,
    /// It learns the same.
    Harmless,
}

/// One difference between the source job and ours.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Note {
    /// How much it matters.
    pub effect: Effect,
    /// The keys that it concerns. A default of the source goes by the key that would change it.
    pub keys: Vec<String>,
    /// Why they were not carried, in whole sentences.
    pub reason: String,
    /// What to do about it. It is empty if there is nothing to do.
    pub remedy: String,
}

/// Keys that are never carried, and why.
pub(crate) struct Group {
    pub effect: Effect,
    /// Separated by spaces. A final `*` stands for any ending.
    pub keys: &'static str,
    pub reason: &'static str,
    pub remedy: &'static str,
}

pub(crate) const fn changes(keys: &'static str, reason: &'static str, remedy: &'static str) -> Group {
    Group { effect: Effect::Changes, keys, reason, remedy }
}

pub(crate) const fn harmless(keys: &'static str, reason: &'static str, remedy: &'static str) -> Group {
    Group { effect: Effect::Harmless, keys, reason, remedy }
}

impl Group {
    pub fn has(&self, key: &str) -> bool {
        self.keys.split_whitespace().any(|own| own.strip_suffix('*').map_or(own == key, |start| key.starts_with(start)))
    }
}

pub(crate) fn report(project: Project, notes: &[Note]) -> String {
    let mut text = format!("Converted from {project}.\n");
    for (effect, heading) in [
        (Effect::Changes, "Not carried, and this changes what the model learns:"),
        (Effect::Depends, "This may change it, depending on your data, model or machine:"),
        (Effect::Harmless, "Not carried, with no effect on what the model learns:"),
    ] {
        let items: String = notes.iter().filter(|note| note.effect == effect).map(item).collect();
        if !items.is_empty() {
            text += &format!("\n{heading}\n{items}");
        }
    }
    text
}

/// A note quotes the user's text, which must neither end a YAML comment nor steer a terminal.
fn item(note: &Note) -> String {
    let whole = format!("{}: {} {}", note.keys.join(", "), note.reason, note.remedy);
    let is_unsafe = |c: char| c.is_whitespace() || c.is_control() || matches!(c, '\u{feff}' | '\u{fffe}' | '\u{ffff}');
    let (mut text, mut column) = (String::from("-"), 1);
    for word in whole.split(is_unsafe).filter(|word| !word.is_empty()) {
        if column > 1 && column + 1 + word.len() > WIDTH {
            text += "\n ";
            column = 1;
        }
        text.push(' ');
        text += word;
        column += 1 + word.len();
    }
    text + "\n"
}
