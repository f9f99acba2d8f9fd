# ScatterMoE, padding-free batches and fused operations, for a mixture of experts.
plugins:
  training:
    moe:
      scattermoe:
        ep_degree: 1
    attention:
      padding_free:
        method: huggingface
    fused_ops_and_kernels:
      fast_loss: true
      fast_rms_layernorm: true
      fast_rope_embeddings: true
