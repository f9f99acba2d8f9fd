use crate::{Converted, assert_has, attempt, yaml};

pub const BASE: &str = "{model_name_or_path: model, do_train: true, template: qwen, dataset: plain}";
pub const INFO: &str = "
plain: {file_name: plain.json}
renamed: {hf_hub_url: a/b, subset: en, columns: {prompt: ask, response: reply}}
calls: {file_name: calls.json, formatting: sharegpt, columns: {messages: turns, tools: functions}}
pictures: {file_name: p.json, formatting: sharegpt, columns: {messages: messages, images: images}, tags: {user_tag: me}}
prose: {file_name: prose.jsonl, columns: {prompt: body}}
";

fn converted(more: &str) -> Converted {
    attempt(BASE, more, &[("data/dataset_info.json", INFO), ("model/config.json", "num_hidden_layers: 12")]).unwrap()
}

#[test]
fn defaults_that_differ_from_ours_are_written_out_in_one_file() {
    let it = converted("lora_rank: 32");
    assert_has(
        &it.job,
        "{peft_method: lora, r: 32, lora_alpha: 64, lora_dropout: 0, target_modules: [all-linear], \
         max_seq_length: 2048, save_steps: 500, training_data_path: data/plain.json}",
    );
    assert!(it.job["chat_template"].as_str().unwrap().contains("You are Qwen"));
    assert!(it.data.is_null() && it.lost().is_empty());
    assert!(!converted("default_system: ''").job["chat_template"].as_str().unwrap().contains("You are Qwen"));
}

#[test]
fn data_sets_keep_their_columns_caps_and_shares() {
    let it = converted(
        "{dataset: 'renamed, plain', max_samples: 50, mix_strategy: interleave_under, interleave_probs: '0.75,0.25'}",
    );
    assert_has(&it.data["datasets"][0], "{data_paths: [a/b/en], max_examples: 50, sampling: 0.75}");
    assert_eq!(it.handlers()[1]["column_mapping"], yaml("{ask: instruction, reply: output}"));
    assert_has(&it.data["dataprocessor"], "sampling_stopping_strategy: first_exhausted");
}

#[test]
fn rows_with_tools_take_the_template_of_the_model() {
    let it = converted("{dataset: calls, model_name_or_path: Qwen/Qwen2.5-7B-Instruct}");
    assert!(it.job["chat_template"].is_null() && it.lost().is_empty());
    assert_eq!(converted("dataset: calls").lost(), ["template"]);
}

#[test]
fn layers_to_train_are_counted_from_either_end() {
    for (theirs, ours) in [
        ("", "trainable_layers: 10-11"),
        (", freeze_trainable_layers: -3", "trainable_layers: 0-2"),
        (
            ", freeze_trainable_modules: mlp, freeze_extra_modules: norm",
            "trainable_parameters: [layers.(10|11).mlp, norm]",
        ),
    ] {
        assert_has(&converted(&format!("{{finetuning_type: freeze{theirs}}}")).job, ours);
    }
    assert_eq!(converted("{finetuning_type: freeze, model_name_or_path: a/b}").lost(), ["freeze_trainable_layers"]);
}

#[test]
fn stages_become_objectives() {
    assert_has(
        &converted("{stage: dpo, pref_beta: 0.2, pref_ftx: 0.5}").job,
        "{objective: dpo, beta: 0.2, loss_type: [sigmoid, sft], loss_weights: [1.0, 0.5], learning_rate: 5e-5}",
    );
    assert_has(&converted("{stage: kto, kto_rejected_weight: 3}").job, "{objective: kto, undesirable_weight: 3}");
    assert_has(&converted("{stage: dpo, pref_loss: simpo}").job, "objective: simpo");
    assert_has(&converted("{stage: pt, dataset: prose}").data["datasets"][0], "plain_text: body");
}

#[test]
fn keys_that_transformers_overrules_are_left_out() {
    let it = converted(
        "{save_strategy: epoch, save_steps: 9, eval_steps: 9, val_size: 0.1, warmup_steps: 3, warmup_ratio: 0.1}",
    );
    assert_has(
        &it.job,
        "{save_strategy: epoch, save_steps: null, eval_steps: null, warmup_steps: 3, warmup_ratio: null}",
    );
}

#[test]
fn an_adapter_goes_on_with_its_own_settings() {
    let it = converted("{adapter_name_or_path: out/first, lora_rank: 4}");
    assert_has(&it.job, "{model_name_or_path: out/first, base_model_name_or_path: model, r: null}");
}

#[test]
fn what_changes_the_learning_is_listed() {
    for (theirs, key) in [
        ("pissa_init: true", "pissa_init"),
        ("quantization_bit: 8", "quantization_bit"),
        ("packing: true", "packing"),
        ("mask_history: true", "mask_history"),
        ("stage: ppo", "stage"),
        ("template: vicuna", "template"),
        ("{adapter_name_or_path: first, create_new_adapter: true}", "adapter_name_or_path"),
    ] {
        assert_eq!(converted(theirs).lost(), [key]);
    }
    let lost = ["dataset_info.pictures.columns.images", "dataset_info.pictures.tags.user_tag"];
    assert_eq!(converted("dataset: pictures").lost(), lost);
}
