# Padding-free batches, for any model.
plugins:
  training:
    attention:
      padding_free:
        method: huggingface
