//! The bundled model families. Each is one file that registers itself, and nothing outside this folder names one.

mod deepseek;
mod gemma3;
mod gemma4;
mod glm4_moe;
mod gpt_neox;
mod gpt_oss;
mod granite;
mod granite_hybrid;
mod granite_moe;
mod lfm2;
mod llama;
mod minimax_m2;
mod mistral;
mod mistral3;
mod mixtral;
mod nemotron_h;
mod olmoe;
mod openmoe;
mod qwen2;
mod qwen2_moe;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod qwen3_next;
