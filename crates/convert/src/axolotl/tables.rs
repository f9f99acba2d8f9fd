//! Axolotl's keys that are only renamed, and those that are never carried.

use crate::notes::{Group, changes, harmless};

pub(super) const LORA: &[(&str, &str)] = &[
    ("peft_use_rslora", "use_rslora"),
    ("peft_use_dora", "use_dora"),
    ("peft_layers_to_transform", "layers_to_transform"),
    ("lora_rank_pattern", "rank_pattern"),
    ("lora_alpha_pattern", "alpha_pattern"),
];
pub(super) const KTO: &[(&str, &str)] =
    &[("kto_desirable_weight", "desirable_weight"), ("kto_undesirable_weight", "undesirable_weight")];

pub(super) const HARMLESS_PLUGINS: &str =
    "CutCrossEntropyPlugin LigerPlugin KernelsPlugin ExpertParallelPlugin SwanLabPlugin LMEvalPlugin";
pub(super) const KERNELS: &str = "Flashover has its own kernels, trackers and ways of saving memory.";

/// The first group that has a key counts.
pub(super) const JOB: &[Group] = &[
    changes(
        "load_in_8bit",
        "The frozen weights stay in 16 bits, which takes more memory.",
        "`bnb_qlora: nf4` takes less.",
    ),
    changes("unfrozen_parameters", "Beside an adapter, no weight trains by a pattern.", "See `modules_to_save`."),
    changes(
        "peft peft_layer_replication peft_trainable_token_indices loraplus_lr_ratio relora relora_steps",
        "Flashover lacks this variant of LoRA, so the adapter is a plain one.",
        "",
    ),
    changes(
        "qat fp8 use_onebitllms nvfp4_merge_aware llmcompressor",
        "Training is in 16 bits, and does not prepare the model for quantization or pruning.",
        "Quantize the trained model afterwards.",
    ),
    changes(
        "use_eaft diffusion dpo_use_weighting dpo_label_smoothing dpo_norm_loss rpo_alpha scaling_softmax use_pose",
        "Flashover lacks this change to the loss or to attention, and trains without it.",
        "",
    ),
    changes(
        "trl ebft orpo_alpha simpo_gamma cpo_alpha num_labels center_rewards_coefficient max_prompt_len rl_beta \
         dpo_beta dpo_loss_type dpo_loss_weights kto_desirable_weight kto_undesirable_weight",
        "This belongs to an objective that the converted job does not have.",
        "",
    ),
    changes(
        "embedding_lr embedding_lr_scale lr_groups lr_quadratic_warmup cosine_constant_lr_ratio jagged_restart_steps",
        "All weights have one learning rate, which follows one of transformers' schedules.",
        "Choose the nearest `lr_scheduler_type`.",
    ),
    changes(
        "lisa_n_layers",
        "The layers that train do not change during a run, so all of them train.",
        "See `trainable_layers`.",
    ),
    changes("optim_args optim_target_modules", "Flashover's AdamW has no such settings.", ""),
    changes("group_by_length", "Examples are not grouped by length, so each step is a random sample.", ""),
    changes(
        "dataset_exact_deduplication min_sample_len dataset_shard_num dataset_shard_idx",
        "Rows are not left out in this way, so more of them train.",
        "Remove them from the data first.",
    ),
    changes("reinit_weights", "Training starts from the model's own weights.", "Save a new model, and name that."),
    changes(
        "rope_scaling base_model_config overrides_of_model_kwargs model_kwargs added_tokens_overrides tokens \
         revision_of_model model_revision",
        "The model and its tokenizer are loaded as their files are.",
        "Make the change in a copy of the model's folder.",
    ),
    changes("trainer_cls", "Flashover runs no Python, and trains with its own loop.", "A plugin can change the loop."),
    harmless(
        "eta_min adam_eps default_system_message max_packed_sequence_len",
        "Axolotl 0.19 does not apply this either.",
        "",
    ),
    harmless(
        "loraplus_lr_embedding relora_* jagged_restart_* lisa_* eaft_* dion_* qgalore_* fp8_* pose_* scaling_softmax_* \
         lr_div_factor adam_beta3 adam_epsilon2 vllm image_size image_resize_algorithm processor_kwargs \
         freeze_mm_modules role_boundaries quantization",
        "This acts only with something that is off or was not carried.",
        "",
    ),
    harmless(
        "flash_attention flash_attn_* flash_optimum attn_implementation xformers_attention sdp_attention sdpa_varlen \
         flex_attention flex_attn_* eager_attention sage_attention gemma4_hybrid_attn_impl large_head_attention \
         fused_attn_kernel liger_* cut_cross_entropy chunked_cross_entropy* tiled_mlp* unsloth_* lora_mlp_kernel \
         lora_qkv_kernel lora_o_kernel lora_embedding_kernel use_kernels use_scattermoe use_sonicmoe use_dsv4_kernels \
         use_glm_dsa_kernels dsv4_* experts_implementation llama4_linearized_experts torch_compile* deepcompile \
         gradient_checkpointing_kwargs selective_checkpointing activation_offloading layer_offloading ple_cpu_offload \
         batch_flattening dpo_padding_free dpo_use_liger_kernel precompute_ref_log_probs gc_steps gc_collect_steps \
         torch_empty_cache_steps auto_find_batch_size",
        KERNELS,
        "",
    ),
    harmless(
        "bf16 fp16 tf32 bfloat16 float16 torch_dtype fp32_norms fp32_norm_classes embeddings_skip_upcast \
         peft_autocast_adapter_dtype",
        "A GPU computes in bfloat16, and the CPU in float32.",
        "",
    ),
    harmless("quantize_moe_experts", "`bnb_qlora` always quantizes the experts too.", ""),
    harmless(
        "model_type type_of_model cls_model_config tokenizer_type tokenizer_use_fast tokenizer_legacy \
         tokenizer_use_mistral_common tokenizer_save_jinja_files processor_type trust_remote_code gptq gptq_* \
         model_quantization_config* is_falcon_derived_model is_llama_derived_model is_mistral_derived_model \
         is_qwen_derived_model lora_fan_in_fan_out peft_layers_pattern peft_ensure_weight_tying \
         base_model_ignore_patterns low_cpu_mem_usage experimental_skip_move_to_device qlora_sharded_model_loading \
         lora_on_cpu strict debug",
        "Flashover tells how to load a model and its tokenizer from their own files.",
        "",
    ),
    harmless(
        "eot_tokens fix_untrained_tokens mean_resizing_embeddings",
        "Flashover finds the token that ends a turn, and trains the rows of new and untrained tokens.",
        "",
    ),
    harmless(
        "dataset_prepared_path dataset_processes dataset_num_proc dataset_keep_in_memory dataloader_* \
         skip_prepare_dataset num_dataset_shards_to_save push_dataset_to_hub remove_unused_columns pad_to_* \
         sample_packing_* eval_sample_packing eval_sequence_len multipack_real_batches shuffle_merged_datasets \
         shuffle_before_merging_datasets streaming_multipack_buffer_size pretrain_multipack_buffer_size",
        "Flashover tokenizes, shuffles and batches the data by itself.",
        "",
    ),
    harmless(
        "ddp ddp_* fsdp_* expert_parallel_* heads_k_stride ring_attn_func \
         accelerator_config device device_map world_size local_rank max_memory gpu_memory_limit use_ray ray_* \
         resources_per_worker",
        "Flashover starts its own processes and divides the model among them.",
        "See `num_processes` and `zero_stage`.",
    ),
    harmless(
        "use_wandb wandb_* use_comet comet_* use_swanlab swanlab_* use_trackio trackio_* use_otel_metrics otel_* \
         mlflow_* hf_mlflow_log_artifacts include_tokens_per_second include_tkps profiler_*",
        "This tracker or report is not carried.",
        "See `trackers`.",
    ),
    harmless(
        "loss_watchdog_*",
        "A run ends by itself only if its loss is not finite.",
        "See `trainer_controller_config_file`.",
    ),
    harmless(
        "do_causal_lm_eval eval_causal_lm_metrics eval_table_size eval_max_new_tokens do_bench_eval bench_* lm_eval_* \
         generate_samples num_generation_samples generation_* gradio_*",
        "Evaluation gives the loss, and generates no text.",
        "Use `flashover generate` on a checkpoint.",
    ),
    harmless(
        "save_safetensors hub_strategy hub_revision hf_use_auth_token dynamic_checkpoint merge_lora merge_method",
        "Flashover saves safetensors, uploads only the final model, and merges with `flashover merge`.",
        "",
    ),
];

pub(super) const DATASET: &[Group] = &[
    changes(
        "shards shards_idx skip",
        "Rows are not left out in this way, so more of them train.",
        "See `max_examples`.",
    ),
    changes("revision", "A data set is read from its main branch.", "Download that revision, and name the copy."),
    changes("drop_system_message", "A chat's system prompt stays in it.", "Remove it from the data first."),
    changes(
        "message_field_training_detail",
        "A message is learned whole or not at all.",
        "Give it a `weight` of 0 or 1.",
    ),
    harmless("template_thinking_key split_thinking", "Flashover finds where a template takes reasoning.", ""),
    harmless("trust_remote_code preprocess_shards", "Flashover reads and tokenizes the files by itself.", ""),
];

pub(super) const SPECIAL_TOKENS: &[Group] =
    &[harmless("pad_token unk_token", "Padding is masked by position, and the tokenizer keeps its own tokens.", "")];

pub(super) const BITSANDBYTES: &[Group] =
    &[harmless("bnb_4bit_compute_dtype bnb_4bit_quant_storage llm_int8_has_fp16_weight", KERNELS, "")];
