# Experts divided over two ranks, without padding and with fused operations.
plugins:
  training:
    moe:
      scattermoe:
        ep_degree: 2
    attention:
      padding_free:
        method: huggingface
    fused_ops_and_kernels:
      fast_loss: true
      fast_rms_layernorm: true
      fast_rope_embeddings: true
