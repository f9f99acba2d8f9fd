# Teaches the top layers of Granite 1B-A400M, a mixture of experts, to answer like a pirate. A CPU is enough.
model_name_or_path: ibm-granite/granite-3.1-1b-a400m-instruct
training_data_path: sample-configs/data/pirate.jsonl
output_dir: out/granite
save_model_dir: out/granite/model

trainable_layers: 20-23
num_train_epochs: 1
per_device_train_batch_size: 2
learning_rate: 5e-5
lr_scheduler_type: linear

logging_steps: 1
save_strategy: "no"
