//! The data sets that a job names, as `dataset_info.json` describes them, and their template.

use std::path::Path;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::tables;
use crate::data::{Data, Dataset, Form, Part, read_split};
use crate::draft::Draft;
use crate::keys::Keys;
use crate::notes::Effect;
use crate::templates::Named;
use crate::training::is_among;
use crate::{Project, Read};

pub(super) fn convert(keys: &mut Keys, draft: &mut Draft, model: &str, stage: &str, read: Read) -> Result<Data> {
    let folder = keys.text_or("dataset_dir", "data")?;
    let (training, validation) = (keys.comma_list("dataset")?, keys.comma_list("eval_dataset")?);
    if training.is_empty() {
        bail!("the job names no `dataset`; give the folder of `tokenized_path` as `training_data_path` in a new job");
    } else if folder.starts_with("REMOTE:") {
        bail!(
            "`dataset_dir` is on the Hub; download it, and name the copy there so that `dataset_info.json` can be read"
        );
    }
    let file = Path::new(&folder).join("dataset_info.json");
    let hint = "it describes the job's data sets, so convert the job in the folder that it is trained from";
    let info = (folder != "ONLINE").then(|| read(&file)).transpose();
    let info = info.with_context(|| format!("cannot read {}; {hint}", file.display()))?;

    let mut data = Data { is_streamed: keys.is_on("streaming")?, ..Data::default() };
    let (most, mut has_tools) = (keys.count("max_samples")?, false);
    for (name, validates) in training.iter().map(|name| (name, false)).chain(validation.iter().map(|name| (name, true)))
    {
        let described = info.as_ref().map_or(json!({"hf_hub_url": name}), |info| info[name].clone());
        let Value::Object(described) = described else { bail!("{} has no data set {name:?}", file.display()) };
        let mut entry = Keys::new(&format!("dataset_info.{name}."), described);
        let mut set = Dataset { name: name.clone(), validates, ..located(&mut entry, draft, &folder, most)? };
        has_tools |= columns(&mut entry, draft, &mut set, stage)?;
        if stage == "pt" && matches!(set.part, Part::Rows(_)) {
            let reason = "The cap counts full rows of plain text here, where it counted documents.";
            draft.lose("max_samples", reason, "Give `max_tokens` in place of `max_examples`.");
        }
        draft.list_rest(entry, tables::DATASET);
        data.sets.push(set);
    }
    data.hold_out(draft, "val_size", keys.number("val_size")?.unwrap_or(0.0));
    mixing(keys, draft, &mut data, training.len())?;
    if stage == "pt" {
        draft.pass_over(keys, "template default_system", "Plain text takes no template.");
    } else {
        template(keys, draft, model, has_tools)?;
    }
    lengths(keys, draft, stage)?;
    Ok(data)
}

fn located(entry: &mut Keys, draft: &mut Draft, folder: &str, most: Option<u64>) -> Result<Dataset> {
    let (subset, subfolder) = (entry.text("subset")?, entry.text("folder")?);
    let path = if let Some(repository) = entry.text("hf_hub_url")? {
        subset.or(subfolder).map_or(repository.clone(), |part| format!("{repository}/{part}"))
    } else if let Some(key) =
        ["ms_hub_url", "om_hub_url", "script_url", "cloud_file_name"].into_iter().find(|it| entry.has(it))
    {
        let reason = "Flashover reads only local files and the Hugging Face Hub, and runs no script.";
        draft.lose(&entry.path(key), reason, "Save the rows as a file, and name that.");
        entry.text_or(key, "")?
    } else {
        let name = entry.text("file_name")?.with_context(|| format!("`{}` is missing", entry.path("file_name")))?;
        Path::new(folder).join(name).display().to_string()
    };
    let (split, mut part) = read_split(draft, &entry.path("split"), &entry.text_or("split", "train")?);
    let sampled = entry.count("num_samples")?;
    if sampled.is_some() {
        let reason = "The first so many rows train, where they were drawn at random and repeated if too few.";
        draft.lose(&entry.path("num_samples"), reason, "Shuffle the file first, and repeat it with `passes`.");
    }
    for cap in sampled.into_iter().chain(most) {
        part = match part {
            Part::All => Part::Rows(cap),
            Part::Rows(rows) => Part::Rows(rows.min(cap)),
            Part::Share(_) => {
                draft.lose("max_samples", "A split's share is carried in place of this cap.", "Add `max_examples`.");
                part
            }
        };
    }
    Ok(Dataset { paths: vec![path], split: Some(split), part, ..Dataset::default() })
}

/// Returns whether the rows have tools.
fn columns(entry: &mut Keys, draft: &mut Draft, set: &mut Dataset, stage: &str) -> Result<bool> {
    let is_alpaca = entry.text_or("formatting", "alpaca")? == "alpaca";
    let (has_own, is_ranked) = (entry.has("columns"), entry.is_on("ranking")?);
    let mut columns = entry.section("columns")?;
    if stage == "pt" {
        set.form = Form::PlainText(columns.text_or("prompt", "instruction")?);
    }
    // A `columns` section unsets the columns that it leaves out.
    let (mut mapped, mut is_usual) = (Vec::new(), true);
    for (key, usual) in tables::COLUMNS {
        if let Some(column) = columns.text(key)? {
            is_usual &= usual.contains(&column.as_str());
            mapped.push((column, usual[0]));
        }
    }
    let has = |ours: &str| mapped.iter().any(|(_, own)| *own == ours);
    let has_tools = has("tools");
    let leaves_input_out = is_alpaca && has_own && !has("input");
    if stage != "pt" && (!is_usual || leaves_input_out) {
        set.kept = mapped;
    } else if stage == "sft" && !is_alpaca && !is_ranked {
        let chat = mapped.into_iter().find(|(_, ours)| *ours == "messages");
        set.form = Form::Chat(chat.map_or("conversations".into(), |(theirs, _)| theirs));
    }
    draft.list_rest(columns, tables::MEDIA);

    let mut tags = entry.section("tags")?;
    for (key, known) in tables::TAGS {
        if tags.text(key)?.is_some_and(|tag| !is_among(&tag.to_lowercase(), known)) {
            let reason = format!("Flashover takes only `{}` for this.", known.replace(' ', "`, `"));
            draft.lose(&tags.path(key), &reason, "Rename it in the data.");
        }
    }
    draft.list_rest(tags, &[]);
    Ok(has_tools)
}

fn mixing(keys: &mut Keys, draft: &mut Draft, data: &mut Data, count: usize) -> Result<()> {
    let strategy = keys.text_or("mix_strategy", "concat")?;
    data.stopping = match strategy.as_str() {
        _ if count == 1 || strategy == "concat" => None,
        "interleave_under" => Some("first_exhausted"),
        "interleave_over" => Some("all_exhausted"),
        _ => {
            draft.note(Effect::Depends, "mix_strategy", "Every row is still used once, but in an even shuffle.", "");
            None
        }
    };
    if data.stopping.is_none() {
        draft.pass_over(keys, "interleave_probs", "The data sets are not interleaved.");
        return Ok(());
    }
    let shares: Result<Vec<f64>, _> = keys.comma_list("interleave_probs")?.iter().map(|share| share.parse()).collect();
    let shares = match shares {
        Ok(shares) if shares.is_empty() => vec![1.0; count],
        Ok(shares) if shares.len() == count => shares,
        _ => bail!("`interleave_probs` needs a number for each of the {count} data sets"),
    };
    let sum: f64 = shares.iter().sum();
    data.sets.iter_mut().zip(shares).for_each(|(set, share)| set.sampling = Some(share / sum));
    Ok(())
}

fn template(keys: &mut Keys, draft: &mut Draft, model: &str, has_tools: bool) -> Result<()> {
    let (name, system) = (keys.text("template")?, keys.text("default_system")?);
    let named = |name| Named {
        project: Project::LlamaFactory,
        key: "template",
        name,
        default_system: system.as_deref(),
        has_tools,
    };
    let is_written = name.as_deref().map(|name| named(name).carry(draft, model)).transpose()? == Some(true);
    if is_written {
        draft.pass_over(keys, "enable_thinking preserve_thinking", "This template has no thinking mode.");
    } else if system.is_some() {
        draft.lose(
            "default_system",
            "The model's own template gives the default.",
            "Add a `system` column to the rows.",
        );
    }
    if keys.flag("enable_thinking")? == Some(false) {
        let remedy = "Remove it from the data, and give each row `chat_template_kwargs: {enable_thinking: false}`.";
        draft.lose("enable_thinking", "A row's reasoning is always learned.", remedy);
    }
    Ok(())
}

fn lengths(keys: &mut Keys, draft: &mut Draft, stage: &str) -> Result<()> {
    draft.set("max_seq_length", keys.count("cutoff_len")?.unwrap_or(2048));
    let (keeps_apart, packing) = (keys.is_on("neat_packing")?, keys.flag("packing")?);
    let packs = keeps_apart || packing.unwrap_or(stage == "pt");
    draft.set_if_any("packing", (packs && stage == "sft").then_some(true));
    if packs && !keeps_apart && is_among(stage, "sft pt") {
        draft.lose(
            "packing",
            "The examples of a packed row do not attend to each other here, as with `neat_packing`.",
            "",
        );
    } else if stage == "pt" {
        draft.lose("packing", "Plain text is always packed into full rows, and none of a document is cut off.", "");
    }
    if stage != "pt" {
        draft.note(
            Effect::Depends,
            "cutoff_len",
            "A longer example loses its end, where LLaMA-Factory shortens both its prompt and its answer.",
            "`--dry_run` counts those. Raise `max_seq_length` if there are many.",
        );
    }
    Ok(())
}
