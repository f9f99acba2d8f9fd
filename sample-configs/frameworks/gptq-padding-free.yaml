# LoRA on a GPTQ checkpoint, without padding.
plugins:
  peft:
    quantization:
      auto_gptq:
        kernel: triton_v2
        from_quantized: true
  training:
    attention:
      padding_free:
        method: huggingface
