# LoRA on a GPTQ checkpoint.
plugins:
  peft:
    quantization:
      auto_gptq:
        kernel: triton_v2
        from_quantized: true
