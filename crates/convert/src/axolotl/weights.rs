//! The model, its tokens, and which of its weights train.

use anyhow::Result;

use super::tables;
use crate::draft::Draft;
use crate::keys::{Keys, is_off};
use crate::notes::Effect;
use crate::patterns::expand;
use crate::training::{self, is_among};

const ADAPTER_KEYS: &str = "lora_r lora_alpha lora_dropout lora_target_modules lora_target_linear \
    lora_target_parameters lora_exclude_modules lora_modules_to_save lora_rank_pattern lora_alpha_pattern \
    peft_use_rslora peft_use_dora peft_layers_to_transform peft_init_lora_weights";
const TOWERS: [&str; 5] = ["vision", "visual", "audio", "projector", "multi_modal"];

pub(super) fn convert(keys: &mut Keys, draft: &mut Draft, model: &str) -> Result<()> {
    let adapter = keys.text("adapter")?;
    let continued = if adapter.is_some() { keys.text("lora_model_dir")? } else { None };
    draft.set("model_name_or_path", continued.as_deref().unwrap_or(model));
    if continued.is_some() {
        draft.set("base_model_name_or_path", model);
    } else {
        draft.rename(keys, &[("revision_of_model", "model_revision"), ("model_revision", "model_revision")]);
    }
    draft.rename(keys, &[("tokenizer_config", "tokenizer_name_or_path")]);
    draft.set_if_any("embedding_size_multiple_of", keys.is_on("resize_token_embeddings_to_32x")?.then_some(32));
    for key in ["model_config", "overrides_of_model_config"] {
        overrides(keys.section(key)?, draft)?;
    }

    match adapter.as_deref() {
        None => {
            draft.pass_over(keys, &format!("{ADAPTER_KEYS} lora_model_dir"), "The job has no `adapter`.");
            unfrozen(keys, draft)?;
        }
        Some(_) if continued.is_some() => {
            draft.pass_over(keys, ADAPTER_KEYS, "An adapter goes on with its own settings.")
        }
        Some("lora" | "qlora") => lora(keys, draft)?,
        Some(other) => {
            draft.lose("adapter", &format!("Flashover has no `{other}`, so LoRA takes its place."), "");
            lora(keys, draft)?;
        }
    }
    if adapter.as_deref() == Some("qlora") && keys.is_on("load_in_4bit")? {
        let mut settings = keys.section("bnb_config_kwargs")?;
        draft.set("bnb_qlora", settings.text_or("bnb_4bit_quant_type", "nf4")?);
        if settings.flag("bnb_4bit_use_double_quant")? == Some(false) {
            let key = settings.path("bnb_4bit_use_double_quant");
            draft.lose(&key, "The scales are always quantized too, which changes the frozen weights a little.", "");
        }
        draft.list_rest(settings, tables::BITSANDBYTES);
    }
    draft.pass_over(
        keys,
        "load_in_4bit bnb_config_kwargs",
        "Axolotl quantizes only with both `qlora` and `load_in_4bit`.",
    );
    Ok(())
}

/// Of the model's config, only the routers' balance loss has a key of ours.
fn overrides(mut keys: Keys, draft: &mut Draft) -> Result<()> {
    let (switch, weight) = ("output_router_logits", "router_aux_loss_coef");
    match (keys.flag(switch)?, keys.number(weight)?) {
        (Some(false), _) => draft.set(weight, 0),
        (Some(true), Some(value)) => draft.set(weight, value),
        (None, None) => {}
        (is_on, _) => draft.lose(
            &keys.path(if is_on.is_some() { switch } else { weight }),
            "The routers' balance loss stays as the model's own config has it, which is usually off.",
            "`router_aux_loss_coef` turns it on with that weight.",
        ),
    }
    for key in keys.names() {
        draft.lose(
            &keys.path(&key),
            "The model is loaded as its config is.",
            "Make the change in a copy of its folder.",
        );
    }
    Ok(())
}

fn lora(keys: &mut Keys, draft: &mut Draft) -> Result<()> {
    draft.set("peft_method", "lora");
    draft.rename(keys, &[("lora_r", "r"), ("lora_alpha", "lora_alpha")]);
    draft.set("lora_dropout", keys.number("lora_dropout")?.unwrap_or(0.0));
    if keys.is_on("lora_target_linear")? {
        training::target_modules(draft, "lora_target_linear", vec!["all-linear".into()]);
    }
    let key = "lora_target_modules";
    let is_pattern = keys.peek(key).is_some_and(|it| it.is_string() && it != "all-linear");
    let mut names = keys.list(key)?;
    if is_pattern {
        names = modules_matching(draft, key, &names[0]);
    }
    training::target_modules(draft, key, names);
    draft.extend("target_parameters", keys.list("lora_target_parameters")?);
    if draft.get("target_modules").or(draft.get("target_parameters")).is_none() {
        draft.lose(
            key,
            "No target is carried, so all of attention's projections are adapted.",
            "Set `target_modules`.",
        );
    }
    draft.extend("exclude_modules", keys.list("lora_exclude_modules")?);
    draft.extend("modules_to_save", keys.list("lora_modules_to_save")?);
    draft.rename(keys, tables::LORA);
    match keys.text("peft_init_lora_weights")?.as_deref() {
        // Axolotl passes no `false` on.
        None | Some("true" | "false") => {}
        Some("gaussian") => draft.set("init_lora_weights", "gaussian"),
        Some(other) => draft.lose("peft_init_lora_weights", &format!("An adapter cannot start from `{other}`."), ""),
    }
    Ok(())
}

/// PEFT takes a lone text for a regular expression over whole paths. We take the ends of names.
fn modules_matching(draft: &mut Draft, key: &str, pattern: &str) -> Vec<String> {
    let mut names = Vec::new();
    for path in expand(pattern).unwrap_or(vec!["*".into()]) {
        let name = match path.split_once("layers.") {
            Some((_, rest)) => rest.strip_prefix("*.").map_or(format!("layers.{rest}"), Into::into),
            None => path.trim_start_matches(['*', '.']).into(),
        };
        if TOWERS.iter().any(|tower| path.contains(tower)) {
            draft.note(
                Effect::Harmless,
                key,
                "Its vision and audio modules are left out, as text never reaches them.",
                "",
            );
        } else if name.is_empty() || name.contains('*') {
            let reason = "This regular expression could not be written out as names of modules.";
            draft.lose(key, reason, "List the ends of their names in `target_modules`.");
            return Vec::new();
        } else if can_exist(&name) {
            names.push(name);
        }
    }
    names
}

/// `(mlp|self_attn).(up|q)_proj` spells names that no model has, and our job refuses a name that matches nothing.
fn can_exist(name: &str) -> bool {
    match name.rsplit('.').collect::<Vec<_>>()[..] {
        _ if name.contains("cross_attn") || name.contains("_checkpoint_wrapped_module") => false,
        [last, "mlp", ..] => !is_among(last, "q_proj k_proj v_proj o_proj"),
        [last, "self_attn", ..] => !is_among(last, "gate_proj up_proj down_proj"),
        _ => true,
    }
}

/// Axolotl's patterns match the start of a name, and ours whole parts of it.
fn unfrozen(keys: &mut Keys, draft: &mut Draft) -> Result<()> {
    let key = "unfrozen_parameters";
    let whole_parts = |pattern: &String| {
        let ending = if pattern.ends_with(['$', '.']) || pattern.ends_with(".*") { "" } else { "*" };
        // Its `[a:b]` or `[a]` at the end picks rows of a tensor.
        let picks_rows = pattern.strip_suffix(']').and_then(|it| it.rsplit_once('['));
        let picks_rows = picks_rows.is_some_and(|(_, rows)| rows.chars().all(|c| c.is_ascii_digit() || c == ':'));
        let names = expand(pattern).filter(|_| !picks_rows)?;
        Some(names.iter().map(|name| format!("{}{ending}", name.trim_end_matches(['.', '*']))).collect::<Vec<_>>())
    };
    let Some(names) = keys.list(key)?.iter().map(whole_parts).collect::<Option<Vec<_>>>() else {
        let reason = "A pattern picks rows of a tensor or is too intricate to write out, so every weight trains.";
        draft.lose(key, reason, "Set `trainable_parameters`.");
        return Ok(());
    };
    let names = names.concat();
    let has = |part: &str| names.iter().any(|name| name.trim_end_matches('*') == part);
    if has("model.language_model") && has("lm_head") {
        draft.note(
            Effect::Harmless,
            key,
            "It names all of the language model, which is all that ever trains here.",
            "",
        );
    } else {
        draft.extend("trainable_parameters", names);
    }
    Ok(())
}

/// Adds the job's tokens, and returns its `eos_token`.
pub(super) fn tokens(keys: &mut Keys, draft: &mut Draft) -> Result<Option<String>> {
    let mut special = keys.section("special_tokens")?;
    let eos = special.text("eos_token")?;
    draft.extend("add_special_tokens", eos.clone());
    draft.extend("add_special_tokens", special.list("additional_special_tokens")?);
    if special.take("bos_token").is_some() {
        let reason = "The tokenizer keeps its own first token, which matters only if the job names another.";
        draft.note(Effect::Depends, &special.path("bos_token"), reason, "To change it, edit a copy of the tokenizer.");
    }
    draft.list_rest(special, tables::SPECIAL_TOKENS);
    // Anything but a list is left to be listed as unknown.
    if keys.peek("tokens").is_some_and(|it| it.is_array() || is_off(it)) {
        draft.extend("add_special_tokens", keys.list("tokens")?);
    }
    Ok(eos)
}
