//! LLaMA-Factory's keys that have our names, and those that are never carried.

use crate::notes::{Group, changes, harmless};

pub(super) const SAME: &str = "num_train_epochs max_steps per_device_train_batch_size per_device_eval_batch_size \
    gradient_accumulation_steps weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm seed data_seed";

/// Each key of `columns`, and the names under which Flashover finds that column.
pub(super) const COLUMNS: [(&str, &[&str]); 10] = [
    ("prompt", &["instruction"]),
    ("query", &["input"]),
    ("response", &["output"]),
    ("history", &["history"]),
    ("messages", &["messages", "conversations"]),
    ("system", &["system"]),
    ("tools", &["tools"]),
    ("chosen", &["chosen"]),
    ("rejected", &["rejected"]),
    ("kto_tag", &["label", "kto_tag"]),
];

/// Each key of `tags`, and the values that Flashover reads in the same way.
pub(super) const TAGS: [(&str, &str); 7] = [
    ("role_tag", "role from speaker"),
    ("content_tag", "content value text"),
    ("user_tag", "user human"),
    ("assistant_tag", "assistant gpt bot model"),
    ("observation_tag", "tool observation function"),
    ("function_tag", "function_call tool_call"),
    ("system_tag", "system developer"),
];

pub(super) const TRACKER: &str = "This tracker or report is not carried.";

/// The first group that has a key counts.
pub(super) const JOB: &[Group] = &[
    changes("pissa_init loraplus_lr_ratio", "Flashover lacks this variant of LoRA, so the adapter is a plain one.", ""),
    changes(
        "use_galore use_apollo use_badam use_adam_mini use_muon optim_args optim_target_modules",
        "The optimizer is plain AdamW, which may take more memory.",
        "Choose a `learning_rate` that suits it. `optim: adamw_8bit` takes less memory.",
    ),
    changes(
        "use_dft_loss use_asft_loss use_eaft_loss dpo_label_smoothing pref_bco_weight pref_ftx \
         ld_alpha shift_attn mixture_of_depths",
        "Flashover lacks this change to the loss or to the model, and trains without it.",
        "",
    ),
    changes(
        "use_llama_pro",
        "The layers that were added to the model are not singled out.",
        "Name them in `trainable_layers`.",
    ),
    changes("fp8", "Training is in 16 bits.", ""),
    changes("train_on_prompt", "Only the assistant's turns of a chat are learned.", ""),
    changes("mask_history", "All of the assistant's turns are learned.", "Give the earlier ones `weight: 0`."),
    changes(
        "tool_format preserve_thinking",
        "The model's own template writes tools and reasoning.",
        "See `chat_template`.",
    ),
    changes(
        "ref_model ref_model_*",
        "The reference is the model that the job starts from.",
        "Name another in `ref_model_name_or_path`.",
    ),
    changes(
        "reward_model reward_model_* ppo_* simpo_gamma kto_chosen_weight kto_rejected_weight",
        "This belongs to an objective that the converted job does not have.",
        "",
    ),
    changes("group_by_length", "Examples are not grouped by length, so each step is a random sample.", ""),
    changes("train_from_scratch", "Training starts from the model's own weights.", "Save a new model, and name that."),
    changes(
        "rope_scaling split_special_tokens new_special_tokens_config adapter_folder",
        "The model and its tokenizer are loaded as their files are.",
        "Make the change in a copy of the model's folder.",
    ),
    changes("freeze_language_model", "The language model is all that trains here.", ""),
    changes(
        "use_kt kt_*",
        "Flashover does not use KTransformers, and loads the experts from the model's own files.",
        "See `offload` and `bnb_qlora`.",
    ),
    changes(
        "tensor_model_parallel_size pipeline_model_parallel_size",
        "Each of those GPUs takes examples of its own here, so a step grows.",
        "Divide `gradient_accumulation_steps` by this number.",
    ),
    harmless(
        "galore_* apollo_* badam_* pissa_* oft_* module_dropout loraplus_lr_embedding asft_alpha eaft_alpha fp8_* \
         image_* video_* audio_* use_audio_in_video crop_to_patches media_dir freeze_vision_tower \
         freeze_multi_modal_projector",
        "This acts only with something that is off or was not carried.",
        "",
    ),
    harmless(
        "flash_attn use_unsloth use_unsloth_gc enable_liger_kernel use_v1_kernels torch_compile* use_kv_cache use_cache \
         gradient_checkpointing disable_gradient_checkpointing use_reentrant_gc auto_find_batch_size \
         bias_activation_fusion apply_rope_fusion moe_grouped_gemm moe_token_dispatcher_type recompute_granularity",
        "Flashover has its own kernels and ways of saving memory.",
        "",
    ),
    harmless(
        "bf16 fp16 tf32 pure_bf16 upcast_layernorm upcast_lmhead_output infer_dtype",
        "A GPU computes in bfloat16, and the CPU in float32.",
        "`torch_dtype: float32` keeps float32 master weights.",
    ),
    harmless(
        "trust_remote_code use_fast_tokenizer low_cpu_mem_usage resize_vocab init_special_tokens offload_folder \
         quantization_device_map save_safetensors",
        "Flashover tells how to load and resize a model from its own files.",
        "",
    ),
    harmless("hf_hub_token hub_token ms_hub_token om_hub_token", "A token is never copied.", "Set `HF_TOKEN`."),
    harmless(
        "overwrite_cache preprocessing_* dataloader_* buffer_size tokenized_path data_shared_file_system \
         ignore_pad_token_for_loss remove_unused_columns eval_on_each_dataset",
        "Flashover tokenizes, shuffles and batches the data by itself.",
        "",
    ),
    harmless(
        "ddp_* fsdp_* ray_* master_addr master_port resources_per_worker placement_strategy use_mca sequence_parallel \
         use_distributed_optimizer overlap_* expert_model_parallel_size",
        "Flashover starts its own processes and divides the model among them.",
        "See `num_processes` and `zero_stage`.",
    ),
    harmless(
        "plot_loss use_swanlab swanlab_* include_effective_tokens_per_second include_num_input_tokens_seen \
         print_param_status enable_torch_profiler profiler_* profile_modules log_level hub_strategy",
        TRACKER,
        "See `trackers`.",
    ),
    harmless(
        "do_eval do_predict predict_with_generate compute_accuracy eval_num_beams do_sample temperature top_p top_k \
         num_beams max_length max_new_tokens repetition_penalty length_penalty",
        "Validation data is always scored by its loss, and no text is generated.",
        "Use `flashover generate` on a checkpoint.",
    ),
];

pub(super) const DATASET: &[Group] =
    &[harmless("ms_hub_url om_hub_url file_name file_sha1", "The data set is read from its first source.", "")];

pub(super) const MEDIA: &[Group] = &[changes(
    "images videos audios",
    "Flashover trains only on text, and refuses rows with images, video or audio.",
    "Leave this data set out.",
)];
