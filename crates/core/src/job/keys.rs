//! Every key of a job, with its type, default and help. Flags, `--help` and `docs/jobs.md` derive from this list.

use std::path::PathBuf;

use serde_json::{Map, Value};

use super::LayerSet;
use super::declare::job;
use super::values::{
    Acceleration, DeviceChoice, Interval, LogLevel, LoraStart, PeftMethod, Resume, SamplingStrategy, Scheduler, Steps,
    TorchDtype, mapping_or_json,
};

job! {
    "Model" {
        /// A Hugging Face model or LoRA adapter: a folder, or a name on the Hub. Required.
        model_name_or_path: String,
        /// A branch, tag or commit of a model on the Hub. The commit that was used is saved with the output.
        model_revision: Option<String>,
        /// If the model is an adapter, its base model, in place of the one that it names.
        base_model_name_or_path: Option<String>,
        /// The tokenizer's folder or Hub name, if it is not the model's.
        tokenizer_name_or_path: Option<String>,
        /// Where Hub downloads are kept, in place of the cache under `HF_HOME`.
        cache_dir: Option<PathBuf>,
        /// The dtype of saved weights; unset or `auto`, each tensor keeps its source's. On a GPU, `float32` also keeps
        /// float32 master weights and moments. The CPU always computes in float32.
        torch_dtype: Option<TorchDtype>,
        /// Where to run. `auto` takes a GPU if there is a usable one, and otherwise says why not.
        device: DeviceChoice = DeviceChoice::Auto,
    }
    "Data" {
        /// A file, folder, glob or Hub data set to train on.
        training_data_path: Option<String>,
        /// A file, folder, glob or Hub data set to evaluate on.
        validation_data_path: Option<String>,
        /// The share of `training_data_path` to hold out and evaluate on, such as 0.05.
        validation_split: Option<f64>,
        /// The split of `training_data_path` to read, if that is a folder or on the Hub. Unset, it is `train`.
        dataset_train_split: Option<String>,
        /// The same for `validation_data_path`. Unset, it is `validation`, or else `test`.
        dataset_test_split: Option<String>,
        /// A `data_config` file with data sets, splits, weights and handlers, in place of the two paths.
        data_config_path: Option<PathBuf>,
        /// The column that holds an example's whole text.
        dataset_text_field: Option<String>,
        /// A column that is learned whole in any row that has it and is no chat, no `prompt` with its `completion`, and no
        /// tokens. That is what `dataset_text_field` means to TRL.
        default_text_field: Option<String>,
        /// The column that holds a chat. A `messages` or ShareGPT column is found without it.
        dataset_conversation_field: Option<String>,
        /// A Jinja template that makes the text from a row's columns.
        data_formatter_template: Option<String>,
        /// The marker after which tokens are targets.
        response_template: Option<String>,
        /// In a chat, the marker at which tokens stop being targets.
        instruction_template: Option<String>,
        /// A Jinja chat template that replaces the tokenizer's: its text, or the path of a file that holds it.
        chat_template: Option<String>,
        /// A `.jinja` file with such a template, or a model whose template to take, with the special tokens that it needs.
        chat_template_path: Option<String>,
        /// A token of the vocabulary that replaces the tokenizer's EOS.
        eos_token: Option<String>,
        /// One that the saved tokenizer pads with. Training tells padding by its position.
        pad_token: Option<String>,
        /// Puts questions and answers that are plain text through the chat template, as a user's turn and the assistant's.
        chat: bool,
        /// A system prompt for every chat that has none. It implies `chat`.
        system_prompt: Option<String>,
        /// Special tokens to add to the tokenizer. The embeddings grow if they have no spare rows.
        add_special_tokens: Vec<String>,
        /// Rounds the number of embedding rows up to a multiple of this.
        embedding_size_multiple_of: usize = 1,
        /// Cuts longer examples to this many tokens. Unset, nothing is cut, and the limit is the model's positions.
        max_seq_length: Option<usize>,
        /// The share of a data set's rows that may be left out as unusable. With more, the job is refused.
        max_skipped_rows: f64 = 0.01,
        /// `true` insists that only a chat's assistant turns are learned, and refuses rows that are learned whole.
        /// `false` learns all turns of rows that are whole chats.
        assistant_only_loss: Option<bool>,
        /// `true` insists that no prompt is learned, and refuses rows that are learned whole. `false` learns prompts too.
        completion_only_loss: Option<bool>,
        /// Bins whole examples into rows of `max_seq_length` tokens, or else 4,096, keeping their masks and boundaries.
        packing: bool,
        /// The order of training examples: shuffled each epoch, or as in the files.
        train_sampling_strategy: SamplingStrategy = SamplingStrategy::Random,
        /// The seed of that shuffle, if it is not `seed`.
        data_seed: Option<u64>,
        /// Writes the tokenized data as Parquet under `output_dir` and stops.
        do_dataprocessing_only: bool,
    }
    "Training" {
        /// What to train on: `sft` for the targets' cross-entropy, `dpo` or `kto` for preferences, `grpo` for rewards,
        /// `distillation` for a teacher's predictions, or a plugin's own.
        objective: String = Job::SUPERVISED.to_owned(),
        /// How closely an objective holds the model to its reference. Unset, it is 0.1 in DPO and KTO, and 0 in GRPO. In
        /// distillation it goes from the forward KL divergence at 0 to the reverse one at 1, the default.
        beta: Option<f64>,
        /// The folder or Hub name of an objective's reference. Unset, that is the model as the run finds it.
        ref_model_name_or_path: Option<String>,
        /// The objective's loss, by TRL's name. DPO can add up several.
        loss_type: Vec<String>,
        /// Moves this share of each label's probability to all tokens evenly. Evaluations use none.
        label_smoothing_factor: f64,
        /// NEFTune: adds uniform noise to the embeddings in training, up to this over the root of a sequence's tokens times
        /// the model's width.
        neftune_noise_alpha: f64,
        /// Leaves out the examples at an epoch's end that do not fill a micro-batch.
        dataloader_drop_last: bool,
        /// Passes over the data; a fraction stops partway through one.
        num_train_epochs: f64 = 3.0,
        /// If positive, the number of optimizer steps, in place of `num_train_epochs`.
        max_steps: i64 = -1,
        /// Examples in a micro-batch.
        per_device_train_batch_size: usize = 8,
        /// Micro-batches in an optimizer step.
        gradient_accumulation_steps: usize = 1,
        /// Decoder layers to train, such as `9`, `9-13` or `4-8,14-16`: zero-based and inclusive. Everything else is
        /// then frozen, but for the rows of new or untrained tokens.
        trainable_layers: Option<LayerSet>,
        /// Only the tensors that match one of these patterns train. A pattern is some whole parts of a checkpoint's
        /// name, with `*` for any text and `(a|b)` for either, such as `experts` or `layers.3.*experts.(5|17)`.
        trainable_parameters: Vec<String>,
        /// The tensors that match one of these patterns do not train, such as `mlp.gate` for Qwen's routers.
        frozen_parameters: Vec<String>,
        /// The optimizer: AdamW, under any of transformers' names for it. `adamw_8bit` keeps each moment in one byte.
        optim: String = "adamw_torch".to_owned(),
        /// The peak learning rate.
        learning_rate: f64 = 5e-5,
        /// How the learning rate changes, by transformers' name.
        lr_scheduler_type: Scheduler = Scheduler::Linear,
        /// The schedule's own settings, by transformers' names, such as `{"min_lr": 1e-6}`.
        #[serde(deserialize_with = "mapping_or_json")]
        lr_scheduler_kwargs: Map<String, Value>,
        /// The rate at which a cosine schedule ends, in place of zero.
        min_lr: Option<f64>,
        /// Steps over which the learning rate rises from zero, under any schedule.
        warmup_steps: Steps = Steps(0.0),
        /// The same as a fraction of all steps, in place of `warmup_steps`.
        warmup_ratio: f64,
        /// AdamW's decoupled weight decay. Norms and biases take none.
        weight_decay: f64,
        /// The decay of AdamW's first moment.
        adam_beta1: f64 = 0.9,
        /// The decay of AdamW's second moment.
        adam_beta2: f64 = 0.999,
        /// Added to the root of AdamW's second moment.
        adam_epsilon: f64 = 1e-8,
        /// Clips the norm of all gradients together to this; 0 turns clipping off.
        max_grad_norm: f64 = 1.0,
        /// Sums the loss over a step's targets instead of averaging it.
        enable_reduce_loss_sum: bool,
        /// The weight of the routers' load-balancing loss, in place of the model's own. Above 0, it turns that loss on.
        router_aux_loss_coef: Option<f64>,
        /// The seed of the data order and of stochastic rounding.
        seed: u64 = 42,
        /// Accepted either way: a GPU always computes in bfloat16, and the CPU in float32.
        bf16: bool,
        /// Runs as `bf16`, with a notice.
        fp16: bool,
    }
    "LoRA" {
        /// `lora` freezes the model and trains an adapter. A model that is an adapter goes on with its own settings.
        peft_method: PeftMethod = PeftMethod::None,
        /// The adapter's rank.
        r: usize = 8,
        /// The adapter's output is scaled by this over the rank.
        lora_alpha: f64 = 32.0,
        /// Scales by `lora_alpha` over the root of the rank instead.
        use_rslora: bool,
        /// DoRA: also learns the length of each adapted matrix's rows. It takes no experts or routers.
        use_dora: bool,
        /// The chance of dropping an input of the adapter. Those on experts and routers take none.
        lora_dropout: f64 = 0.05,
        /// The modules to adapt, by the ends of their names. `all-linear` is all but the routers, experts included.
        /// Without this and `target_parameters`, attention and the recurrent blocks are adapted.
        target_modules: Vec<String>,
        /// Modules to leave out of `target_modules`, by the ends of their names.
        exclude_modules: Vec<String>,
        /// The layers to adapt, from zero. Unset, it is all of them.
        layers_to_transform: Vec<usize>,
        /// The parameters to adapt, such as `experts.gate_up_proj` and `experts.down_proj`.
        target_parameters: Vec<String>,
        /// Modules to train whole, such as `embed_tokens`, `lm_head` or norms. New tokens add the first two.
        modules_to_save: Vec<String>,
        /// Other ranks for some targets, by regular expressions for the ends of their names.
        #[serde(deserialize_with = "mapping_or_json")]
        rank_pattern: Map<String, Value>,
        /// The same for `lora_alpha`.
        #[serde(deserialize_with = "mapping_or_json")]
        alpha_pattern: Map<String, Value>,
        /// How the first factor starts: as in PEFT, uniform or `gaussian`. The second starts at zero.
        init_lora_weights: LoraStart = LoraStart::Uniform,
        /// Refuses, before training, an adapter that vLLM could not serve; `merge --adapter` serves any.
        lora_post_process_for_vllm: bool,
    }

    "Acceleration" {
        /// Which plugins run. `auto`: those named, and every default-on plugin that fits the model. `listed`: only
        /// those named, and flash attention. `none`: the plain loop.
        acceleration: Acceleration = Acceleration::Auto,
        /// The framework file, whose `plugins` section names plugins and their settings.
        /// `ACCELERATION_FRAMEWORK_CONFIG_FILE` also names it.
        acceleration_framework_config_file: Option<PathBuf>,
    }
    "Ranks" {
        /// Starts this many processes on this node, one for each GPU. Unset, it is 1; for a job from the
        /// `SFT_TRAINER_CONFIG_JSON_*` variables it is every GPU, unless `SET_NUM_PROCESSES_TO_NUM_GPUS` is false.
        num_processes: Option<usize>,
        /// What ranks divide among them: 0 nothing, 1 the optimizer's state, 2 the gradients too, 3 the weights as well.
        /// Unset, it is what `fsdp` or `deepspeed` means, or else 2, or 3 if that is faster or the job needs it.
        zero_stage: Option<u8>,
        /// Seconds that a rank waits for the others to start, or for one that shows no sign of life. Slow work is no
        /// such silence.
        ddp_timeout: u64 = 1800,
    }
    "Memory" {
        /// Recomputes each layer's activations in the backward pass. Unset, only as many layers are recomputed as
        /// memory demands.
        gradient_checkpointing: Option<bool>,
        /// The memory that the token budget and recomputation are fitted to, in GiB. Unset, it is the free memory.
        memory_limit_gib: Option<f64>,
        /// The most tokens that padding-free puts through the model at once. Unset, it is fitted to memory.
        token_budget: Option<usize>,
    }
    "Evaluation" {
        /// When to evaluate during training. Validation data is scored at the end in any case.
        eval_strategy: Interval = Interval::No,
        /// Steps between evaluations. It implies `eval_strategy: steps`, under which its default is `logging_steps`.
        eval_steps: Option<Steps>,
        /// Also evaluates before the first step.
        eval_on_start: bool,
        /// Examples in an evaluation batch.
        per_device_eval_batch_size: usize = 8,
        /// Stops after this many evaluations in a row that do not improve `eval_loss`, and ends with the best weights.
        early_stopping_patience: Option<usize>,
        /// How far `eval_loss` must fall below its best to count as an improvement.
        early_stopping_threshold: f64,
        /// Keeps the checkpoint with the lowest `eval_loss`, and ends with its weights. Every save must fall on an
        /// evaluation.
        load_best_model_at_end: bool,
        /// What those three keys go by, in place of `eval_loss`: any figure of an evaluation, with or without its `eval_`.
        metric_for_best_model: Option<String>,
        /// Whether more of that is better. Unset, it is unless its name ends in `loss`.
        greater_is_better: Option<bool>,
    }
    "Generation" {
        /// The most tokens to generate for a prompt. Unset, it is as in the model's `generation_config.json`, or else 512.
        max_new_tokens: Option<usize>,
        /// Whether to sample, or to take the likeliest token. Unset, any of the next four keys turns sampling on.
        do_sample: Option<bool>,
        /// Divides the logits before sampling. At 0 the likeliest token is taken.
        temperature: Option<f64>,
        /// Samples among only this many likeliest tokens; 0 is all.
        top_k: Option<usize>,
        /// Samples among the fewest likeliest tokens whose probabilities reach this.
        top_p: Option<f64>,
        /// Samples among the tokens that have at least this share of the likeliest one's probability.
        min_p: Option<f64>,
        /// Above 1, makes the tokens that a text has already less likely.
        repetition_penalty: Option<f64>,
    }
    "Saving" {
        /// The folder for checkpoints, logs and `trainer_state.json`.
        output_dir: PathBuf = "trainer_output".into(),
        /// The folder for the final model and tokenizer. Unset, it is `output_dir`.
        save_model_dir: Option<PathBuf>,
        /// Saves the model when training ends. Turn it off only for a run whose model is not wanted.
        save_final_model: bool = true,
        /// Lets the final model replace one that no run in this `output_dir` saved, and keeps no copy of a replaced
        /// model.
        overwrite_output_dir: bool,
        /// When to write `output_dir/checkpoint-STEP`.
        save_strategy: Interval = Interval::Epoch,
        /// Steps between checkpoints. It implies `save_strategy: steps`.
        save_steps: Steps = Steps(500.0),
        /// More steps at which to write a checkpoint, whatever `save_strategy` says.
        save_at_steps: Vec<usize>,
        /// Keeps only this many checkpoints, deleting the oldest. It spares the best, those of `save_at_steps`, and any
        /// that was edited.
        save_total_limit: Option<usize>,
        /// Leaves the optimizer's state out of checkpoints, so that they cannot be resumed.
        save_only_model: bool,
        /// `true` continues from the last checkpoint in `output_dir`, if there is one; `false` starts afresh; anything
        /// else is a checkpoint's folder. Checkpoints that the run leaves behind move to `output_dir/abandoned-N`.
        resume_from_checkpoint: Resume = Resume::Latest,
    }
    "Publishing" {
        /// Uploads the final model to the Hub when training has finished.
        push_to_hub: bool,
        /// The repository to upload to. Unset, it is named after `output_dir`, under the token's user.
        hub_model_id: Option<String>,
        /// The branch to commit to, which is created if need be. Unset, it is `main`.
        hub_revision: Option<String>,
        /// Uploads only to a private repository. `false` creates a public one, and allows one that is public already.
        hub_private_repo: bool = true,
        /// The token to upload with, in place of `HF_TOKEN` or the stored one. It is never saved or logged.
        #[serde(skip_serializing)]
        hub_token: Option<String>,
    }
    "Logging" {
        /// When to log the loss.
        logging_strategy: Interval = Interval::Epoch,
        /// Steps between logs. It implies `logging_strategy: steps`.
        logging_steps: Steps = Steps(500.0),
        /// Also logs the first step.
        logging_first_step: bool,
        /// How much goes to standard error. `passive` leaves it to `LOG_LEVEL`, and is `info` without that.
        log_level: LogLevel = LogLevel::Passive,
        /// Hides the progress bars.
        disable_tqdm: bool,
        /// Shows a full-screen dashboard in place of the progress bar.
        dashboard: bool,
        /// Where metrics go: `tensorboard`, `mlflow`, `hf_resource_scanner`, or a plugin's tracker. `file_logger` is
        /// always on.
        trackers: Vec<String> = vec!["file_logger".to_owned()],
        /// More trackers, under transformers' key.
        report_to: Vec<String> = vec!["none".to_owned()],
        /// The file logger's file, in `output_dir`.
        training_logs_filename: String = "training_logs.jsonl".to_owned(),
        /// The folder for TensorBoard's event files. Unset, it is under `output_dir/runs`.
        logging_dir: Option<PathBuf>,
        /// The MLflow server's address. Unset, it is `MLFLOW_TRACKING_URI`. It may hold a password, so it is never
        /// saved.
        #[serde(skip_serializing)]
        mlflow_tracking_uri: Option<String>,
        /// The MLflow experiment, which is created if need be. Unset, `MLFLOW_EXPERIMENT_NAME` or `_ID` comes first.
        mlflow_experiment: String = "fms-hf-tuning".to_owned(),
        /// The folder for `mlflow_tracker.json` and the other trackers' like it. Unset, it is `output_dir`.
        mlflow_run_uri_export_path: Option<PathBuf>,
        /// The run's name in the trackers.
        run_name: Option<String>,
        /// Keys and values of your own, recorded with the run in MLflow, W&B, Aim and ClearML.
        #[serde(deserialize_with = "mapping_or_json")]
        exp_metadata: Map<String, Value>,
        /// The file for the time and memory that `hf_resource_scanner` reports, in `output_dir`.
        scanner_output_filename: String = "scanner_output.json".to_owned(),
    }
    "Inspection" {
        /// Loads no weights; shows the plugins, the data's counts, a few examples with their targets marked, and the
        /// memory estimate. With `device: cuda` and a `memory_limit_gib`, it needs no GPU.
        dry_run: bool,
        /// A safetensors file for the first step's raw gradients, under the checkpoint's tensor names.
        dump_gradients: Option<PathBuf>,
        /// Prints where a step's time goes, by kernel, with the rate that each achieves.
        profile: bool,
    }
}
