//! A job's data sets, whichever project described them, written as the job's keys or else as a `data_config`.

use serde_json::{Map, Value, json};

use crate::draft::{Draft, tidy};
use crate::notes::Effect;

#[derive(Default)]
pub(crate) struct Data {
    pub sets: Vec<Dataset>,
    /// The share of each training set that is held out.
    pub held_out: f64,
    /// Examples with more tokens are left out, where they would otherwise be cut.
    pub drop_above: Option<u64>,
    pub is_streamed: bool,
    /// Our `sampling_stopping_strategy`, if the sets are interleaved.
    pub stopping: Option<&'static str>,
}

#[derive(Default)]
pub(crate) struct Dataset {
    pub name: String,
    pub paths: Vec<String>,
    pub builder: Option<String>,
    pub split: Option<String>,
    pub part: Part,
    pub validates: bool,
    pub sampling: Option<f64>,
    /// Columns to make, each from a Jinja template over the row.
    pub made: Vec<(&'static str, String)>,
    /// If there are any, only these columns are kept. Each pair is its name in the file and ours.
    pub kept: Vec<(String, &'static str)>,
    pub form: Form,
}

/// How much of a split is used, from its start.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Part {
    #[default]
    All,
    Share(f64),
    Rows(u64),
}

/// What is learned from a row, once its columns are made and kept.
#[derive(Default)]
pub(crate) enum Form {
    /// Flashover tells by the columns' names.
    #[default]
    Found,
    /// The assistant's turns of the chat in this column.
    Chat(String),
    /// The second of these templates, which follows the first and ends in its own EOS.
    Answer(String, String),
    /// All of this template.
    Whole(String),
    /// This column, as documents in full rows.
    PlainText(String),
}

impl Data {
    pub fn validates(&self) -> bool {
        self.held_out > 0.0 || self.sets.iter().any(|set| set.validates)
    }

    /// Both projects take a share or a number of rows.
    pub fn hold_out(&mut self, draft: &mut Draft, key: &str, size: f64) {
        if size >= 1.0 || (size > 0.0 && self.is_streamed) {
            draft.lose(
                key,
                "Flashover holds out only a share of the rows, and none of streamed data, so all of them train.",
                "Give the share in `validation_split`, or in each data set's `split`.",
            );
        } else if size > 0.0 {
            self.held_out = size;
            let reason = "As many rows are held out, but not the same ones, so compare no validation losses.";
            draft.note(Effect::Harmless, key, reason, "");
        }
    }

    /// Sets the job's keys, and returns the `data_config` if they do not suffice.
    pub fn write(&self, draft: &mut Draft, data_config_path: &str) -> Option<Value> {
        let Some((training, validation)) = self.as_paths() else {
            draft.set("data_config_path", data_config_path);
            return Some(self.config());
        };
        draft.set("training_data_path", training.paths[0].as_str());
        draft.set_if_any("validation_data_path", validation.map(|set| set.paths[0].as_str()));
        draft.set_if_any("validation_split", Some(self.held_out).filter(|share| *share > 0.0));
        draft.set_if_any("dataset_conversation_field", training.chat_column());
        None
    }

    fn as_paths(&self) -> Option<(&Dataset, Option<&Dataset>)> {
        let (training, validation) = match &self.sets[..] {
            [training] => (training, None),
            [training, validation] if validation.validates && self.held_out == 0.0 => (training, Some(validation)),
            _ => return None,
        };
        let is_simple = |set: &Dataset| {
            // Without a `data_config`, a folder's `validation` split validates, where the projects read `train`.
            let is_file = set.paths.len() == 1 && has_data_extension(&set.paths[0]);
            let has_usual_split = set.split.as_deref().is_none_or(|it| it == "train") && (is_file || !set.validates);
            let is_bare = set.builder.is_none() && set.made.is_empty() && set.kept.is_empty() && set.part == Part::All;
            let is_read_alike =
                matches!(set.form, Form::Found | Form::Chat(_)) && set.chat_column() == training.chat_column();
            set.paths.len() == 1 && has_usual_split && is_bare && is_read_alike
        };
        (!self.is_streamed && self.drop_above.is_none() && self.sets.iter().all(is_simple))
            .then_some((training, validation))
    }

    fn config(&self) -> Value {
        let mut processor = Map::new();
        processor.extend(self.is_streamed.then(|| ("streaming".into(), true.into())));
        processor.extend(self.stopping.map(|it| ("sampling_stopping_strategy".into(), it.into())));
        let entry = |(at, set): (usize, &Dataset)| {
            let is_repeated = self.sets[..at].iter().any(|earlier| earlier.name == set.name);
            self.entry(set, if is_repeated { format!("{}_{}", set.name, at + 1) } else { set.name.clone() })
        };
        let datasets: Vec<_> = self.sets.iter().enumerate().map(entry).collect();
        if processor.is_empty() {
            json!({"datasets": datasets})
        } else {
            json!({"dataprocessor": processor, "datasets": datasets})
        }
    }

    fn entry(&self, set: &Dataset, name: String) -> Value {
        let mut entry = json!({"name": name, "data_paths": set.paths});
        if let Some(builder) = &set.builder {
            entry["builder"] = builder.as_str().into();
        }
        if !set.paths.iter().all(|path| has_data_extension(path)) {
            entry["dataset_split_name"] = set.split.as_deref().unwrap_or("train").into();
        }
        let held_out = if set.validates { 1.0 } else { self.held_out };
        let share = if let Part::Share(share) = set.part { share } else { 1.0 };
        if held_out > 0.0 || share < 1.0 {
            let [train, validation] = [1.0 - held_out, held_out].map(|part| tidy((share * part).into()));
            entry["split"] = json!({"train": train, "validation": validation});
            if set.part != Part::All {
                entry["shuffle"] = false.into();
            }
        }
        if let Part::Rows(rows) = set.part {
            let validation = ((rows as f64 * held_out).ceil() as u64).min(rows);
            for (key, most) in [("max_examples", rows - validation), ("max_validation_examples", validation)] {
                if most > 0 {
                    entry[key] = most.into();
                }
            }
        }
        if let Some(sampling) = set.sampling {
            entry["sampling"] = sampling.into();
        }
        if let Form::PlainText(column) = &set.form {
            entry["plain_text"] = column.as_str().into();
        }
        let handlers = set.handlers(self.drop_above);
        if !handlers.is_empty() {
            entry["data_handlers"] = handlers.into();
        }
        entry
    }
}

impl Dataset {
    fn chat_column(&self) -> Option<&str> {
        if let Form::Chat(column) = &self.form { Some(column) } else { None }
    }

    fn handlers(&self, drop_above: Option<u64>) -> Vec<Value> {
        let call = |name: &str, arguments: Value| json!({"name": name, "arguments": {"fn_kwargs": arguments}});
        let make = |column: &str, template: &str| {
            call("apply_custom_jinja_template", json!({"formatted_text_column_name": column, "template": template}))
        };
        let mut all: Vec<_> = self.made.iter().map(|(column, template)| make(column, template)).collect();
        if !self.kept.is_empty() {
            let names: Vec<_> = self.kept.iter().map(|(theirs, _)| theirs).collect();
            all.push(json!({"name": "select_columns", "arguments": {"column_names": names}}));
        }
        let renamed = self.kept.iter().filter(|(theirs, ours)| theirs != ours);
        let renamed: Map<_, _> = renamed.map(|(theirs, ours)| (theirs.clone(), Value::from(*ours))).collect();
        if !renamed.is_empty() {
            all.push(json!({"name": "rename_columns", "arguments": {"column_mapping": renamed}}));
        }
        // The made columns have names that no template reads, since each handler sees those of the one before.
        let tokenizing = match &self.form {
            Form::Found | Form::PlainText(_) => return all,
            Form::Chat(column) => {
                call("tokenize_and_apply_chat_template_with_masking", json!({"conversation_column": column}))
            }
            Form::Answer(prompt, answer) => {
                all.extend([make("_prompt", prompt), make("_answer", answer)]);
                let columns =
                    json!({"input_column_name": "_prompt", "output_column_name": "_answer", "add_eos_token": false});
                call("tokenize_and_apply_input_masking", columns)
            }
            Form::Whole(text) => {
                all.push(make("_text", text));
                call("tokenize", json!({"text_column_name": "_text"}))
            }
        };
        all.push(tokenizing);
        if let Some(last) = all.last_mut() {
            last["arguments"]["remove_columns"] = "all".into();
        }
        let limit = |most| json!({"column_name": "input_ids", "max_allowed_length": most});
        all.extend(drop_above.map(|most| call("skip_samples_with_large_columns", limit(most))));
        all
    }
}

pub(crate) fn has_data_extension(path: &str) -> bool {
    let path = path.trim_end_matches(".gz").trim_end_matches(".zst");
    let known = ["json", "jsonl", "ndjson", "csv", "tsv", "parquet", "arrow", "feather", "txt", "md"];
    path.rsplit_once('.').is_some_and(|(_, extension)| known.contains(&extension))
}

/// Reads `datasets`' notation, such as `train[:20%]`. A slice that does not start at the first row is listed.
pub(crate) fn read_split(draft: &mut Draft, key: &str, written: &str) -> (String, Part) {
    let (name, slice) = written.split_at(written.find(['[', '+']).unwrap_or(written.len()));
    let end = slice.strip_prefix("[:").or(slice.strip_prefix("[0:")).and_then(|it| it.strip_suffix(']'));
    let part = end.and_then(|end| match end.strip_suffix('%') {
        Some(percent) => {
            percent.parse().ok().filter(|it| *it > 0.0 && *it <= 100.0).map(|it: f64| Part::Share(it / 100.0))
        }
        None => end.parse().ok().filter(|rows| *rows > 0).map(Part::Rows),
    });
    if part.is_none() && !slice.is_empty() {
        draft.lose(
            key,
            &format!(
                "Only the start of one split can be chosen, so all of `{}` is read in place of `{written}`.",
                name.trim()
            ),
            "Save those rows as a file, or choose them with `where`.",
        );
    }
    (name.trim().into(), part.unwrap_or_default())
}
