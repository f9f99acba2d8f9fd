# ScatterMoE and padding-free batches, for a mixture of experts.
plugins:
  training:
    moe:
      scattermoe:
        ep_degree: 1
    attention:
      padding_free:
        method: huggingface
