# Teaches SmolLM2-135M to prefer answers that end with an invitation, with DPO on an adapter, in a minute on a CPU.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
training_data_path: sample-configs/data/inviting.jsonl
validation_split: 0.25
output_dir: out/smollm2-dpo
save_model_dir: out/smollm2-dpo/model

objective: dpo
peft_method: lora
target_modules: all-linear

num_train_epochs: 2
per_device_train_batch_size: 4
learning_rate: 3e-4

eval_strategy: epoch
eval_on_start: true
logging_steps: 1
save_strategy: "no"
