"""What the benchmark trains: the models' shapes and the size of a step."""

from typing import Any

STEPS = 24
WARM_STEPS = 3
LEARNING_RATE = 5e-5
EXAMPLES_PER_STEP = {"instruct": 128, "long": 8}

HEADLINE = "granite-3b"
HYBRIDS = ["qwen3.5-35b-8-layers", "granite-4-h-tiny"]
# In the keys that PEFT and Flashover share.
LORA: dict[str, Any] = dict(
    r=16,
    lora_alpha=16,
    lora_dropout=0.0,
    target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
    target_parameters=["experts.gate_up_proj", "experts.down_proj"],
)
GRANITE: dict[str, Any] = dict(
    model_type="granitemoe",
    num_key_value_heads=8,
    num_experts_per_tok=8,
    intermediate_size=512,
    vocab_size=49155,
    attention_multiplier=0.015625,
    embedding_multiplier=12.0,
    residual_multiplier=0.22,
    logits_scaling=6.0,
    tie_word_embeddings=True,
)
SHAPES: dict[str, dict[str, Any]] = {
    HEADLINE: dict(GRANITE, hidden_size=1536, num_hidden_layers=32, num_attention_heads=24, num_local_experts=40),
    "granite-1b": dict(GRANITE, hidden_size=1024, num_hidden_layers=24, num_attention_heads=16, num_local_experts=32),
    "mixtral-2-layers": dict(
        model_type="mixtral",
        hidden_size=4096,
        num_hidden_layers=2,
        num_attention_heads=32,
        num_key_value_heads=8,
        num_local_experts=8,
        num_experts_per_tok=2,
        intermediate_size=14336,
        vocab_size=32000,
    ),
    "qwen3-moe-4-layers": dict(
        model_type="qwen3_moe",
        hidden_size=2048,
        num_hidden_layers=4,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
        vocab_size=151936,
    ),
    "qwen3.5-35b-8-layers": dict(
        model_type="qwen3_5_moe_text",
        hidden_size=2048,
        num_hidden_layers=8,
        num_attention_heads=16,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=32,
        num_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
        vocab_size=248320,
    ),
    "granite-4-h-tiny": dict(
        GRANITE,
        model_type="granitemoehybrid",
        hidden_size=1536,
        num_hidden_layers=40,
        layer_types=["attention" if layer % 10 == 5 else "mamba" for layer in range(40)],
        num_attention_heads=12,
        num_key_value_heads=4,
        attention_multiplier=0.0078125,
        num_local_experts=64,
        num_experts_per_tok=6,
        shared_intermediate_size=1024,
        mamba_n_heads=48,
        mamba_d_state=128,
        vocab_size=100352,
    ),
    "llama-1b": dict(
        model_type="llama",
        hidden_size=2048,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        intermediate_size=8192,
        vocab_size=128256,
        tie_word_embeddings=True,
    ),
    # For trying the scripts without a GPU.
    "tiny": dict(
        GRANITE,
        hidden_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_local_experts=40,
        intermediate_size=32,
        vocab_size=515,
    ),
}
