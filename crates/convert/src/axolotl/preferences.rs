//! `rl`: the objective, and the types of data set that go with DPO and KTO.

use anyhow::Result;
use serde_json::Value;

use super::datasets::{self, Shared};
use super::tables;
use crate::data::Dataset;
use crate::draft::Draft;
use crate::keys::Keys;
use crate::notes::Effect;
use crate::prompt::{column, column_or, jinja};
use crate::training::{self, is_among};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Objective {
    Supervised,
    Dpo,
    Kto,
    Other,
}

/// After `chatml.` or `llama3.`, these name columns that Flashover finds by itself.
const USUAL_COLUMNS: &str = "default argilla argilla_chat icr intel prompt_pairs ultra";

pub(super) fn objective(keys: &mut Keys, draft: &mut Draft) -> Result<Objective> {
    for key in ["reward_model", "process_reward_model"] {
        if keys.is_on(key)? {
            training::other_objective(draft, key, key);
            return Ok(Objective::Other);
        }
    }
    let name = keys.text("rl")?;
    let objective = match name.as_deref() {
        None => return Ok(Objective::Supervised),
        Some("dpo" | "ipo") => Objective::Dpo,
        Some("kto") => Objective::Kto,
        Some(other) => {
            training::other_objective(draft, "rl", other);
            return Ok(Objective::Other);
        }
    };
    draft.set("objective", if objective == Objective::Dpo { "dpo" } else { "kto" });
    // Of several, the last counts.
    draft.rename(keys, &[("dpo_beta", "beta"), ("rl_beta", "beta")]);
    let mut trl = keys.section("trl")?;
    draft.copy(&mut trl, "beta");
    draft.list_rest(trl, &[]);
    match name.as_deref() {
        Some("ipo") => draft.extend("loss_type", ["ipo"]),
        Some("dpo") => {
            let losses = keys.list("dpo_loss_type")?;
            training::dpo_losses(draft, "dpo_loss_type", &losses);
            draft.rename(keys, &[("dpo_loss_weights", "loss_weights")]);
            if losses.iter().any(|loss| is_among(loss, "robust exo_pair")) {
                draft.rename(keys, &[("dpo_label_smoothing", "label_smoothing")]);
            }
        }
        _ => draft.rename(keys, tables::KTO),
    }
    Ok(objective)
}

pub(super) fn rows(
    entry: &mut Keys,
    draft: &mut Draft,
    shared: &mut Shared,
    set: &mut Dataset,
    objective: Objective,
) -> Result<()> {
    if entry.peek("type").is_some_and(Value::is_object) && objective != Objective::Other {
        return own_wording(entry.section("type")?, draft, set, objective);
    }
    let Some(name) = entry.take("type") else { return Ok(()) };
    let name = name.as_str().unwrap_or("its mapping");
    let keep = |pairs: &[(&str, &'static str)]| pairs.iter().map(|&(theirs, ours)| (theirs.to_owned(), ours)).collect();
    match (objective, name.split_once('.').unwrap_or((name, "default"))) {
        (Objective::Dpo, ("passthrough", "default")) => {}
        (Objective::Dpo, ("chat_template", kind @ ("default" | "argilla_chat"))) => {
            datasets::messages(entry, draft, shared, set)?;
            let (chosen, rejected) =
                (entry.text_or("field_chosen", "chosen")?, entry.text_or("field_rejected", "rejected")?);
            let prompt = entry.text_or("field_messages", "messages")?;
            let columns = [(&*chosen, "chosen"), (&*rejected, "rejected"), (&*prompt, "prompt")];
            set.kept = keep(&columns[..if kind == "default" { 3 } else { 2 }]);
            set.kept.extend(set.made.iter().map(|&(column, _)| (column.into(), column)));
            if shared.templates_used.last().is_some_and(|(template, _)| template == "tokenizer_default") {
                draft.note(
                    Effect::Depends,
                    &entry.path("type"),
                    "If the prompt and the answers are all bare texts, they do not go through the model's template.",
                    "For such rows, name the template's file in `chat_template`.",
                );
            }
        }
        (Objective::Dpo | Objective::Kto, (template @ ("chatml" | "llama3"), kind))
            if is_among(kind, USUAL_COLUMNS) =>
        {
            shared.templates_used.push((template.into(), None));
            if (objective, kind) == (Objective::Kto, "argilla_chat") {
                set.kept = keep(&[("completion", "messages"), ("label", "label")]);
            }
        }
        _ => draft.lose(
            &entry.path("type"),
            &format!("What `{name}` does to a row is not carried, so the rows are read by the names of their columns."),
            "Check the examples that `--dry_run` shows.",
        ),
    }
    Ok(())
}

fn own_wording(mut keys: Keys, draft: &mut Draft, set: &mut Dataset, objective: Objective) -> Result<()> {
    // Each is made under a name that no template reads, since a handler sees the columns of the one before.
    let parts: &[_] = match objective {
        Objective::Dpo => &[("prompt", "_prompt"), ("chosen", "_chosen"), ("rejected", "_rejected")],
        _ => &[("prompt", "_prompt"), ("completion", "_completion")],
    };
    let system = column_or(&keys.text_or("field_system", "system")?, "");
    for &(part, made) in parts {
        let source = column(&keys.text_or(&format!("field_{part}"), part)?);
        let format = keys.text_or(&format!("{part}_format"), &format!("{{{part}}}"))?;
        set.made.push((made, jinja(&format, &[(part, &source), ("system", &system)])?));
        set.kept.push((made.into(), part));
    }
    if objective == Objective::Kto {
        set.kept.push((keys.text_or("field_label", "label")?, "label"));
    }
    draft.list_rest(keys, &[]);
    Ok(())
}
