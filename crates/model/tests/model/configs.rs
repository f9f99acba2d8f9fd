//! Reading `config.json`.

use anyhow::Result;
use flashover_backend::Device;
use flashover_model::{ActivationMemory, Config, LoadOptions};
use flashover_slots::Slots;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::fixture::*;

pub fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() }
}

fn json_of(name: &str) -> Value {
    read_json(&model_folder(name).join("config.json"))
}

fn changed(name: &str, changes: Value) -> Result<Config> {
    let mut json = json_of(name);
    json.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    Config::from_json(json, "config.json")
}

#[test]
fn parameter_counts_match_transformers() {
    for name in names() {
        assert_eq!(
            Config::read(&model_folder(&name)).unwrap().parameter_count(),
            expected(&name).parameter_count,
            "{name}"
        );
    }
}

#[test]
fn what_is_wrong_or_not_implemented_is_refused_by_key() {
    let cases = [
        (
            "llama",
            json!({"architectures": ["FalconForCausalLM"]}),
            "FalconForCausalLM, which Flashover lacks; docs/models.md lists",
        ),
        ("llama", json!({"architectures": null, "model_type": "gpt2"}), "model_type is gpt2"),
        ("llama", json!({"model_type": "mistral"}), "model_type is mistral"),
        ("llama", json!({"hidden_act": "gelu"}), "hidden_act is \"gelu\""),
        ("llama", json!({"hidden_size": 0}), "hidden_size is 0"),
        ("llama", json!({"hidden_size": null}), "hidden_size is missing"),
        ("llama", json!({"vocab_size": -1}), "vocab_size"),
        ("llama", json!({"num_hidden_layers": 1u64 << 40}), "from 1 to 1024"),
        ("llama", json!({"num_key_value_heads": 3}), "does not divide"),
        ("llama", json!({"head_dim": 7}), "head_dim comes to 7"),
        ("llama", json!({"rms_norm_eps": 1e-60}), "rms_norm_eps"),
        ("llama", json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        ("llama", json!({"rope_scaling": {"type": "dynamic", "factor": 2.0}}), "rope_type is dynamic"),
        ("llama", json!({"rope_parameters": {"rope_type": "longrope"}}), "rope_type is longrope"),
        ("llama", json!({"rope_parameters": {"rope_type": "llama3", "factor": 8}}), "low_freq_factor is missing"),
        ("qwen3", json!({"rope_parameters": {"full_attention": {"rope_theta": 5}}}), "full_attention"),
        ("qwen3", json!({"layer_types": ["full_attention"]}), "lists 1 layers of 2"),
        ("qwen3", json!({"layer_types": ["full_attention", "linear_attention"]}), "linear_attention"),
        ("mixtral", json!({"num_experts_per_tok": 5}), "num_experts_per_tok is 5; it must be from 1 to 4"),
        ("mixtral", json!({"sliding_window": 0}), "sliding_window is 0"),
        ("granite", json!({"logits_scaling": 0}), "logits_scaling"),
        ("olmoe", json!({"clip_qkv": 8.0}), "clip_qkv"),
    ];
    for (name, changes, phrase) in cases {
        assert_refused(changed(name, changes.clone()), phrase);
        assert_refused(changed(name, changes), "config.json: ");
    }
    assert_refused(Config::from_json(json!([]), "config.json"), "object");
}

#[test]
fn noise_and_absent_layers_are_refused_only_for_training() {
    let mut options = LoadOptions::new(Device::Cpu);
    for key in ["attention_dropout", "router_jitter_noise"] {
        let config = changed("mixtral", json!({key: 0.1})).unwrap();
        assert_refused(options.check(&config), key);
        LoadOptions::frozen(Device::Cpu).check(&config).unwrap();
    }
    options.trainable_layers = Some([1, 2].into());
    assert_refused(options.check(&changed("mixtral", json!({})).unwrap()), "layers are 0 to 1");
}

#[test]
fn an_absent_key_takes_the_familys_default_and_null_does_not() {
    let mut json = json_of("mistral");
    json.as_object_mut().unwrap().remove("sliding_window");
    let absent = Config::from_json(json, "").unwrap();
    let difference =
        |window: Value| absent.difference_from(&changed("mistral", json!({"sliding_window": window})).unwrap());
    assert_eq!(difference(4096.into()), None);
    assert_eq!(difference(Value::Null).unwrap(), "sliding window (4096 against null)");
}

#[test]
fn without_layer_types_the_windows_fall_where_transformers_puts_them() {
    for name in ["qwen2", "qwen2_moe"] {
        let difference = |one, other| changed(name, one).unwrap().difference_from(&changed(name, other).unwrap());
        assert_eq!(difference(json!({"layer_types": null}), json!({})), None, "{name}");
        let off = json!({"layer_types": null, "use_sliding_window": false});
        assert_eq!(difference(off.clone(), json!({"layer_types": ["full_attention", "full_attention"]})), None);
        assert_eq!(difference(off, json!({})).unwrap(), "sliding window (null against 6)");
    }
}

#[test]
fn every_second_layer_is_sparse_at_a_step_of_two() {
    let config =
        changed("qwen3_moe", json!({"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]}));
    assert_eq!(
        config.unwrap().blueprint.layers.iter().map(|layer| layer.is_sparse()).collect::<Vec<_>>(),
        [false, true, false, false, false, true]
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_value_of_any_key_is_refused_or_gives_a_usable_config(
        name in select(names()),
        key in any::<Index>(),
        value in select(vec![
            json!(null), json!(0), json!(1), json!(-1), json!(1000), json!(u64::MAX), json!(i64::MIN), json!(1e300),
            json!(0.5), json!(true), json!("x"), json!([]), json!([99]), json!({}), json!({"type": "yarn"}),
        ]),
    ) {
        let json = json_of(&name);
        let key = key.get(&json.as_object().unwrap().keys().collect::<Vec<_>>()).to_string();
        match changed(&name, json!({key: value})) {
            Ok(config) => prop_assert!(config.parameters().iter().all(|spec| spec.count() > 0)),
            Err(error) => prop_assert!(flashover_files::is_mistake(&error), "{error:#}"),
        }
    }

    #[test]
    fn memory_rises_with_tokens_and_does_not_with_recomputation(
        name in select(names()),
        tokens in 1..100_000usize,
        longest in 1..5000usize,
        recomputed in 0..3usize,
    ) {
        let config = changed(&name, json!({})).unwrap();
        let memory = ActivationMemory::new(&config, &Slots::default(), &LoadOptions::new(Device::Cpu), flashover_slots::Hardware::new(false, flashover_backend::DType::F32));
        let peak = |pass_tokens, others, recomputed| {
            let round = flashover_model::Round { pass_tokens, tokens: pass_tokens + others, longest };
            memory.peaks(round, recomputed, &Default::default()).into_iter().max()
        };
        for others in [0, 1000] {
            prop_assert!(peak(tokens + 1, others, recomputed) > peak(tokens, others, recomputed));
            prop_assert!(peak(tokens, others + 1, recomputed) > peak(tokens, others, recomputed));
            prop_assert!(peak(tokens, others, recomputed + 1) <= peak(tokens, others, recomputed));
        }
    }
}
