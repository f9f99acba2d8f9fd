# Padding-free batches, with tokens balanced across ranks.
plugins:
  training:
    attention:
      padding_free:
        method: huggingface
    dataloader:
      multipack:
        num_processes: 16
