//! `datasets`, `test_datasets` and `pretraining_dataset`: where the rows are, and the chats among them.

use anyhow::{Result, bail};
use serde_json::{Map, Value};

use super::preferences::{self, Objective};
use super::{prompts, tables, weights};
use crate::Project;
use crate::data::{Data, Dataset, Form, Part, has_data_extension, read_split};
use crate::draft::Draft;
use crate::keys::Keys;
use crate::notes::Effect;
use crate::prompt::literal;
use crate::templates::Named;
use crate::training::is_among;

const BUILDERS: &str = "json csv parquet arrow text";
/// The speakers that Flashover takes for each role.
const ROLES: [(&str, &str); 4] = [
    ("system", "system developer"),
    ("user", "user human"),
    ("assistant", "assistant gpt bot model"),
    ("tool", "tool observation function"),
];

/// A template's name, with the Jinja that goes with the name `jinja`.
pub(super) type Template = (String, Option<String>);

/// What the job says of all its data sets.
pub(super) struct Shared {
    pub learns_prompts: bool,
    pub eos: Option<String>,
    pub template: Template,
    /// Those of the data sets that are chats.
    pub templates_used: Vec<Template>,
    pub template_variables: Option<Value>,
}

pub(super) fn convert(keys: &mut Keys, draft: &mut Draft, model: &str, objective: Objective) -> Result<Data> {
    let mut shared = Shared {
        learns_prompts: keys.is_on("train_on_inputs")?,
        eos: weights::tokens(keys, draft)?,
        template: template_in(keys)?.unwrap_or(("tokenizer_default".into(), None)),
        templates_used: Vec::new(),
        template_variables: keys.take("chat_template_kwargs"),
    };
    let pretrains = keys.has("pretraining_dataset");
    let mut data = Data { is_streamed: keys.is_on("streaming")? || pretrains, ..Data::default() };
    let training = match keys.peek("pretraining_dataset") {
        Some(Value::String(_)) => {
            let path = keys.take("pretraining_dataset").map(|path| ("path".into(), path));
            vec![Keys::new("pretraining_dataset.", Map::from_iter(path))]
        }
        Some(_) => keys.sections("pretraining_dataset")?,
        None => keys.sections("datasets")?,
    };
    draft.pass_over(keys, "datasets", "Axolotl trains on `pretraining_dataset` alone.");
    if training.is_empty() {
        bail!("this is no training job: it has neither `datasets` nor a `pretraining_dataset`");
    }
    let validation = keys.sections("test_datasets")?.into_iter().map(|entry| (entry, true));
    for (mut entry, validates) in training.into_iter().map(|entry| (entry, false)).chain(validation) {
        let mut set = Dataset { validates, ..located(&mut entry, draft)? };
        match objective {
            Objective::Supervised => supervised(&mut entry, draft, &mut shared, &mut set, pretrains && !validates)?,
            _ => preferences::rows(&mut entry, draft, &mut shared, &mut set, objective)?,
        }
        draft.list_rest(entry, tables::DATASET);
        data.sets.push(set);
    }
    if data.validates() {
        draft.pass_over(keys, "val_set_size", "`test_datasets` are the validation data.");
    }
    data.hold_out(draft, "val_set_size", keys.number("val_set_size")?.unwrap_or(0.0));
    chat_template(draft, &shared, model)?;
    lengths(keys, draft, &mut data, objective)?;
    if keys.is_on("curriculum_sampling")? {
        draft.set("train_sampling_strategy", "sequential");
    }
    if keys.has("processor_type") && keys.is_on("skip_prepare_dataset")? {
        let reason = "Flashover trains only on text, and refuses rows with images or audio.";
        draft.lose("processor_type", reason, "Keep the rows that are text alone.");
        keys.take("processor_type");
    }
    Ok(data)
}

fn lengths(keys: &mut Keys, draft: &mut Draft, data: &mut Data, objective: Objective) -> Result<()> {
    let length = keys.count("sequence_len")?.unwrap_or(512);
    draft.set("max_seq_length", length);
    let has_documents = data.sets.iter().any(|set| matches!(set.form, Form::PlainText(_)));
    let packs = objective == Objective::Supervised && keys.is_on("sample_packing")?;
    draft.set_if_any("packing", packs.then_some(true));
    draft.pass_over(keys, "sample_packing", "Preferences are not packed.");
    if has_documents && !packs && !data.is_streamed {
        draft.lose(
            "sample_packing",
            "Plain text is always packed into full rows, so a step has more tokens than one of single documents.",
            "Lower `per_device_train_batch_size` or `max_seq_length` to match.",
        );
    }
    if keys.flag("pretrain_multipack_attn")? == Some(false) {
        draft.lose("pretrain_multipack_attn", "The documents of a row never attend to each other.", "");
    }
    if keys.text_or("excess_length_strategy", "drop")? != "truncate" {
        data.drop_above =
            data.sets.iter().any(|set| !matches!(set.form, Form::Found | Form::PlainText(_))).then_some(length);
        if data.sets.iter().any(|set| matches!(set.form, Form::Found)) {
            let reason = "Axolotl leaves out rows that are longer than `sequence_len`, and these rows are cut instead.";
            draft.note(Effect::Depends, "excess_length_strategy", reason, "`--dry_run` counts them.");
        }
    }
    Ok(())
}

fn located(entry: &mut Keys, draft: &mut Draft) -> Result<Dataset> {
    let Some(path) = entry.text("path")? else { bail!("`{}` is missing", entry.path("path")) };
    let name = path.trim_end_matches('/').rsplit('/').next().and_then(|name| name.split('.').next());
    let mut set = Dataset { name: name.filter(|it| !it.is_empty()).unwrap_or("data").into(), ..Dataset::default() };
    let (files, subsets) = (entry.list("data_files")?, entry.list("name")?);
    let builder = entry.text("ds_type")?.or(is_among(&path, BUILDERS).then(|| path.clone()));
    // With a local folder, `data_files` start at the working folder and not at that one.
    let is_local = builder.is_some() || path.starts_with(['.', '/', '~']) || !path.trim_end_matches('/').contains('/');
    set.paths = match (files.is_empty(), subsets.is_empty()) {
        (false, _) if is_local => files.clone(),
        (_, false) if !has_data_extension(&path) => subsets.iter().map(|subset| format!("{path}/{subset}")).collect(),
        _ => vec![path.clone()],
    };
    set.builder = builder.filter(|_| !set.paths.iter().all(|path| has_data_extension(path)));
    if !files.is_empty() && !is_local {
        let reason = "Single files of a data set on the Hub cannot be chosen, so its whole split is read.";
        draft.lose(&entry.path("data_files"), reason, "Download those files, and name them in `data_paths`.");
    }
    if set.paths.iter().any(|path| path.contains("://")) {
        let reason = "Flashover reads only local files and the Hub, so `train` refuses this address.";
        draft.lose(&entry.path("path"), reason, "Download the data, and name the copy.");
    }
    if let Some(written) = entry.text("split")? {
        let (split, part) = read_split(draft, &entry.path("split"), &written);
        (set.split, set.part) = (Some(split), part);
    }
    Ok(set)
}

fn supervised(
    entry: &mut Keys,
    draft: &mut Draft,
    shared: &mut Shared,
    set: &mut Dataset,
    pretrains: bool,
) -> Result<()> {
    let key = entry.path("type");
    if entry.peek("type").is_some_and(Value::is_object) {
        set.form = prompts::own(entry.section("type")?, draft, shared)?;
        return Ok(());
    }
    match entry.text("type")?.or(pretrains.then(|| "pretrain".into())).as_deref() {
        // The rows are tokenized already.
        None => {}
        Some("chat_template") => set.form = chat(entry, draft, shared, set)?,
        Some("completion" | "pretrain") => {
            let column = entry.text("text_column")?.or(entry.text("field")?);
            set.form = Form::PlainText(column.unwrap_or("text".into()));
            if shared.eos.is_some() {
                let reason = "Documents end in the tokenizer's own EOS, which matters only if the job names another.";
                draft.note(
                    Effect::Depends,
                    "special_tokens.eos_token",
                    reason,
                    "To change it, edit a copy of the tokenizer.",
                );
            }
            if matches!(set.part, Part::Rows(_)) {
                let reason = "The cap counts full rows of plain text here, where it counted documents.";
                draft.lose(&entry.path("split"), reason, "Give `max_tokens` in place of `max_examples`.");
            }
        }
        Some(name) => set.form = prompts::named(name, &key, draft, shared)?,
    }
    Ok(())
}

fn chat(entry: &mut Keys, draft: &mut Draft, shared: &mut Shared, set: &mut Dataset) -> Result<Form> {
    messages(entry, draft, shared, set)?;
    let is_assistant = |role: &String| is_among(role, ROLES[2].1);
    let has_roles = entry.has("roles_to_train");
    let roles = entry.list("roles_to_train")?;
    let reason = "Only the assistant's turns of a chat are learned, each with the token that ends it.";
    if shared.learns_prompts {
        draft.lose("train_on_inputs", reason, "");
    }
    if (has_roles && roles.is_empty()) || !roles.iter().all(is_assistant) {
        draft.lose(&entry.path("roles_to_train"), reason, "A message with `weight: 0` is not learned.");
    }
    for key in ["train_on_eos", "train_on_eot"] {
        if entry.text(key)?.is_some_and(|which| which != "turn") {
            draft.lose(&entry.path(key), reason, "");
        }
    }
    Ok(Form::Chat(entry.text_or("field_messages", "messages")?))
}

/// Records a chat's template, and checks that Flashover finds the parts of its messages by itself.
pub(super) fn messages(entry: &mut Keys, draft: &mut Draft, shared: &mut Shared, set: &mut Dataset) -> Result<()> {
    shared.templates_used.push(template_in(entry)?.unwrap_or(shared.template.clone()));
    set.made.extend(shared.template_variables.iter().map(|it| ("chat_template_kwargs", literal(&it.to_string()))));
    let mut mappings = entry.section("message_property_mappings")?;
    for (is_mapping, key, known) in [
        (true, "role", "role from speaker"),
        (true, "content", "content value text"),
        (false, "message_field_role", "role from speaker"),
        (false, "message_field_content", "content value text"),
        (false, "message_field_training", "weight loss_weight loss loss_mask train training trainable"),
        (false, "field_thinking", "reasoning_content reasoning thinking"),
        (false, "field_tools", "tools functions available_tools"),
    ] {
        let keys = if is_mapping { &mut mappings } else { &mut *entry };
        if keys.text(key)?.is_some_and(|name| !is_among(&name, known)) {
            let reason = format!("Flashover looks for this only under `{}`.", known.replace(' ', "`, `"));
            draft.lose(&keys.path(key), &reason, "Rename it in the data.");
        }
    }
    draft.list_rest(mappings, &[]);
    let mut roles = entry.section("roles")?;
    for (role, known) in ROLES {
        if !roles.list(role)?.iter().all(|speaker| is_among(&speaker.to_lowercase(), known)) {
            let reason = format!("Flashover takes only `{}` for this role.", known.replace(' ', "`, `"));
            draft.lose(&roles.path(role), &reason, "Rename the speaker in the data.");
        }
    }
    draft.list_rest(roles, &[]);
    Ok(())
}

fn template_in(keys: &mut Keys) -> Result<Option<Template>> {
    let jinja = keys.text("chat_template_jinja")?;
    Ok(keys.text("chat_template")?.or(jinja.as_ref().map(|_| "jinja".into())).map(|name| (name, jinja)))
}

fn chat_template(draft: &mut Draft, shared: &Shared, model: &str) -> Result<()> {
    let key = "chat_template";
    let Some(first @ (name, jinja)) = shared.templates_used.first() else {
        for (key, is_given) in [
            (key, shared.template.0 != "tokenizer_default"),
            ("chat_template_kwargs", shared.template_variables.is_some()),
        ] {
            if is_given {
                draft.note(
                    Effect::Harmless,
                    key,
                    "No data set is read as a chat, so the model keeps its own template.",
                    "",
                );
            }
        }
        return Ok(());
    };
    if shared.templates_used.iter().any(|other| other != first) {
        draft.lose(key, "A job has one template, so all of its chats take that of the first data set.", "");
    }
    match (name.as_str(), jinja) {
        ("jinja", Some(jinja)) => draft.set(key, jinja.as_str()),
        ("tokenizer_default", _) => {}
        _ if name.starts_with("tokenizer_default_fallback_") => {
            let reason = "The model's own template is used, and there is none to fall back on.";
            draft.note(Effect::Depends, key, reason, "If the model has none, give one in `chat_template`.");
        }
        _ => {
            _ = Named { project: Project::Axolotl, key, name, default_system: None, has_tools: false }
                .carry(draft, model)?
        }
    }
    Ok(())
}
