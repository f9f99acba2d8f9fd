//! The model, its tokens, and which of its weights train.

use std::path::Path;

use anyhow::Result;

use crate::Read;
use crate::draft::Draft;
use crate::keys::Keys;
use crate::training::{self, is_among};

const LORA_KEYS: &str = "lora_rank lora_alpha lora_dropout lora_target additional_target use_rslora use_dora";
const FREEZE_KEYS: &str = "freeze_trainable_layers freeze_trainable_modules freeze_extra_modules";

pub(super) fn convert(keys: &mut Keys, draft: &mut Draft, model: &str, stage: &str, read: Read) -> Result<()> {
    let mut adapters = keys.comma_list("adapter_name_or_path")?;
    let continued = if keys.is_on("create_new_adapter")? { None } else { adapters.pop() };
    draft.set("model_name_or_path", continued.as_deref().unwrap_or(model));
    draft.set_if_any("base_model_name_or_path", continued.as_ref().map(|_| model));
    draft.copy(keys, "model_revision cache_dir");
    if !adapters.is_empty() {
        draft.lose(
            "adapter_name_or_path",
            "Adapters are not merged into the model as it loads, so the job trains without those.",
            "Run `flashover merge --adapter`, and name the result as the model.",
        );
    }
    if continued.is_some() && is_among(stage, "dpo kto") {
        draft.lose(
            "adapter_name_or_path",
            "The reference is the model with this adapter, where it was the model without.",
            "For the usual recipe, which has the tuned model as its reference, change nothing.",
        );
    }
    for key in ["add_tokens", "add_special_tokens"] {
        draft.extend("add_special_tokens", keys.comma_list(key)?);
    }

    match keys.text_or("finetuning_type", "lora")?.as_str() {
        _ if continued.is_some() => draft.pass_over(keys, LORA_KEYS, "An adapter goes on with its own settings."),
        "full" => {}
        "freeze" => some_layers(keys, draft, model, read)?,
        "lora" => lora(keys, draft)?,
        other => {
            draft.lose("finetuning_type", &format!("Flashover has no `{other}`, so LoRA takes its place."), "");
            lora(keys, draft)?;
        }
    }
    draft.pass_over(keys, &format!("{LORA_KEYS} {FREEZE_KEYS}"), "This is for another `finetuning_type`.");
    quantization(keys, draft)
}

fn lora(keys: &mut Keys, draft: &mut Draft) -> Result<()> {
    let rank = keys.count("lora_rank")?.unwrap_or(8);
    draft.set("peft_method", "lora");
    draft.set("r", rank);
    draft.set("lora_alpha", keys.number("lora_alpha")?.filter(|alpha| *alpha != 0.0).unwrap_or(2.0 * rank as f64));
    draft.set("lora_dropout", keys.number("lora_dropout")?.unwrap_or(0.0));
    draft.copy(keys, "use_rslora use_dora");
    let names = Some(keys.comma_list("lora_target")?).filter(|names| !names.is_empty() && *names != ["all"]);
    training::target_modules(draft, "lora_target", names.unwrap_or(vec!["all-linear".into()]));
    draft.extend("modules_to_save", keys.comma_list("additional_target")?);
    Ok(())
}

/// A positive count is of the last layers, and a negative one of the first.
fn some_layers(keys: &mut Keys, draft: &mut Draft, model: &str, read: Read) -> Result<()> {
    let count = keys.number("freeze_trainable_layers")?.unwrap_or(2.0);
    let (modules, extra) = (keys.comma_list("freeze_trainable_modules")?, keys.comma_list("freeze_extra_modules")?);
    let config = read(&Path::new(model).join("config.json")).unwrap_or_default();
    // A model has fewer layers than this, and the list below stays small.
    let all = config.get("text_config").unwrap_or(&config)["num_hidden_layers"].as_u64().filter(|all| *all < 4096);
    let size = (count.abs() as u64).min(all.unwrap_or(4096));
    let layers = if count > 0.0 { all.map(|all| all - size..all) } else { Some(0..size) };
    let Some(layers) = layers.filter(|layers| !layers.is_empty()) else {
        draft.lose(
            "freeze_trainable_layers",
            "The model's `config.json` is not at hand to say which layers those are, so every weight trains.",
            &format!("Set `trainable_layers` to the range of the last {size}, counting from zero."),
        );
        return Ok(());
    };
    let is_whole = modules.is_empty() || modules.iter().any(|name| name == "all");
    if is_whole && extra.is_empty() {
        draft.set("trainable_layers", format!("{}-{}", layers.start, layers.end - 1));
        return Ok(());
    }
    let start = format!("layers.({})", layers.map(|layer| layer.to_string()).collect::<Vec<_>>().join("|"));
    let within = if is_whole { vec![start] } else { modules.iter().map(|name| format!("{start}.{name}")).collect() };
    draft.extend("trainable_parameters", within.into_iter().chain(extra));
    Ok(())
}

fn quantization(keys: &mut Keys, draft: &mut Draft) -> Result<()> {
    let Some(bits) = keys.count("quantization_bit")? else {
        let names = "quantization_method quantization_type double_quantization";
        draft.pass_over(keys, names, "The job has no `quantization_bit`.");
        return Ok(());
    };
    let (method, kind) = (keys.text_or("quantization_method", "bnb")?, keys.text_or("quantization_type", "nf4")?);
    draft.set_if_any("bnb_qlora", (bits <= 4).then_some(kind));
    if bits != 4 || !is_among(&method, "bnb bitsandbytes") {
        let reason = "Flashover quantizes only as bitsandbytes does in four bits. That stands in for four bits or fewer, \
            and otherwise the frozen weights stay in 16.";
        draft.lose("quantization_bit", reason, "See `bnb_qlora`.");
    }
    if keys.flag("double_quantization")? == Some(false) {
        draft.lose(
            "double_quantization",
            "The scales are always quantized too, which changes the frozen weights a little.",
            "",
        );
    }
    Ok(())
}
