# Teaches SmolLM2-135M to answer in one sentence, with GRPO on an adapter, in two minutes on a CPU.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
training_data_path: sample-configs/data/pirate.jsonl
validation_split: 0.25
output_dir: out/smollm2-grpo
save_model_dir: out/smollm2-grpo/model

objective: grpo
reward_funcs: regex
reward_pattern: '^[^.!?\n]{20,}[.!?]$'
max_completion_length: 32
peft_method: lora
target_modules: all-linear

max_steps: 20
per_device_train_batch_size: 16
learning_rate: 1e-3
lr_scheduler_type: constant

eval_on_start: true
logging_steps: 1
save_strategy: "no"
