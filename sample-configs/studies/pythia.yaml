# Three experts of Pythia 70M, their average and c-BTM, and both baselines. docs/experts.md says where the data is from.
output_dir: out/study
job:
  model_name_or_path: EleutherAI/pythia-70m
  max_seq_length: 256
  per_device_train_batch_size: 4
  learning_rate: 3e-5
  warmup_steps: 4
  lr_scheduler_type: cosine
  num_train_epochs: 1
domains:
  - name: maths
    data_paths: [data/gsm8k/train.jsonl]
    validation_paths: [data/gsm8k/test.jsonl]
    max_validation_examples: 24
    plain_text: true
    data_handlers:
      - name: apply_custom_jinja_template
        arguments:
          fn_kwargs: {formatted_text_column_name: text, template: "{{ question }}\n{{ answer }}"}
  - name: plays
    data_paths: [data/shakespeare.txt]
    max_validation_examples: 24
  - name: code
    data_paths: [data/humaneval/problems.jsonl]
    split: {train: 0.85, validation: 0.15}
    plain_text: true
    data_handlers:
      - name: apply_custom_jinja_template
        arguments:
          fn_kwargs: {formatted_text_column_name: text, template: "{{ prompt }}{{ canonical_solution }}"}
variations:
  - name: top
    trainable_layers: 3-5
    max_tokens: 36000
baselines: true
