# Fused operations, for any model.
plugins:
  training:
    fused_ops_and_kernels:
      fast_loss: true
      fast_rms_layernorm: true
      fast_rope_embeddings: true
