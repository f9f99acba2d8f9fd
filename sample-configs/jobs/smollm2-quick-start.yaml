# Teaches SmolLM2-135M, a small dense model, to answer like a pirate, on a laptop with 4 GiB to spare.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
training_data_path: sample-configs/data/pirate.jsonl
output_dir: out/smollm2
save_model_dir: out/smollm2/model

memory_limit_gib: 4
num_train_epochs: 2
per_device_train_batch_size: 4
learning_rate: 2e-4
lr_scheduler_type: linear

logging_steps: 1
save_strategy: "no"
