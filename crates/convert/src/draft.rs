//! Our job while it is written, with the notes on it.

use serde_json::{Map, Value};

use crate::keys::{Keys, is_off};
use crate::notes::{Effect, Group, Note};

#[derive(Default)]
pub(crate) struct Draft {
    job: Map<String, Value>,
    notes: Vec<Note>,
}

impl Draft {
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.job.insert(key.into(), tidy(value.into()));
    }

    pub fn set_if_any(&mut self, key: &str, value: Option<impl Into<Value>>) {
        if let Some(value) = value {
            self.set(key, value);
        }
    }

    /// Adds to a list what it lacks.
    pub fn extend(&mut self, key: &str, items: impl IntoIterator<Item = impl Into<Value>>) {
        for item in items.into_iter().map(Into::into) {
            let list = self.job.entry(key).or_insert_with(|| Value::Array(Vec::new()));
            if let Some(list) = list.as_array_mut().filter(|list| !list.contains(&item)) {
                list.push(item);
            }
        }
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.job.get(key)
    }

    pub fn number(&self, key: &str) -> Option<f64> {
        self.get(key)?.as_f64()
    }

    /// Carries keys that mean the same on both sides. Each pair is their name and ours.
    pub fn rename(&mut self, keys: &mut Keys, pairs: &[(&str, &str)]) {
        pairs.iter().for_each(|(theirs, ours)| self.set_if_any(ours, keys.take(theirs)));
    }

    /// Carries keys that have our names. They are separated by spaces.
    pub fn copy(&mut self, keys: &mut Keys, names: &str) {
        names.split_whitespace().for_each(|name| self.set_if_any(name, keys.take(name)));
    }

    /// Keys with the same reason share a note.
    pub fn note(&mut self, effect: Effect, key: &str, reason: &str, remedy: &str) {
        match self.notes.iter_mut().find(|note| note.effect == effect && note.reason == reason && note.remedy == remedy)
        {
            Some(note) if note.keys.iter().any(|own| own == key) => {}
            Some(note) => note.keys.push(key.into()),
            None => {
                self.notes.push(Note { effect, keys: vec![key.into()], reason: reason.into(), remedy: remedy.into() })
            }
        }
    }

    pub fn lose(&mut self, key: &str, reason: &str, remedy: &str) {
        self.note(Effect::Changes, key, reason, remedy);
    }

    /// Lists those of `names` that the job has, as being of no consequence for this `reason`.
    pub fn pass_over(&mut self, keys: &mut Keys, names: &str, reason: &str) {
        for name in names.split_whitespace() {
            if keys.take(name).is_some() {
                self.note(Effect::Harmless, &keys.path(name), reason, "");
            }
        }
    }

    /// Lists every key that is still unread. Values are never quoted, since some are passwords.
    pub fn list_rest(&mut self, mut keys: Keys, groups: &[Group]) {
        for name in keys.names() {
            let (path, is_off) = (keys.path(&name), keys.take(&name).is_some_and(|value| is_off(&value)));
            match groups.iter().find(|group| group.has(&name)) {
                Some(group) if is_off && group.effect == Effect::Changes => {
                    self.note(Effect::Harmless, &path, "The job turns this off, and it is always off here.", "");
                }
                Some(group) => self.note(group.effect, &path, group.reason, group.remedy),
                None => self.lose(
                    &path,
                    "The conversion does not know this key, so it may matter.",
                    "Check its spelling, and look for its like in `flashover train --help`.",
                ),
            }
        }
    }

    pub fn finish(mut self) -> (Map<String, Value>, Vec<Note>) {
        self.notes.sort_by_key(|note| note.effect);
        (self.job, self.notes)
    }
}

/// Writes 4 for 4.0, and 0.19 for 0.19000000000000003.
pub(crate) fn tidy(value: Value) -> Value {
    match value.as_f64().filter(|_| value.is_f64()) {
        Some(number) if number.fract() == 0.0 && number.abs() < 1e15 => (number as i64).into(),
        Some(number) => {
            let short = format!("{number:.9e}").parse().unwrap_or(number);
            if (short - number).abs() <= number.abs() * 1e-14 { short.into() } else { value }
        }
        None => value,
    }
}
