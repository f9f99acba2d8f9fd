# Experts divided over two ranks, without padding.
plugins:
  training:
    moe:
      scattermoe:
        ep_degree: 2
    attention:
      padding_free:
        method: huggingface
