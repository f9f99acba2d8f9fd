//! A family that another crate registers.

use std::path::Path;

use anyhow::Result;
use flashover_backend::Device;
use flashover_model::blocks::{Attention, Mixture, Mlp, QkNorm, shared};
use flashover_model::{Batch, Blueprint, Family, Keys, LoadOptions, Model, ModelSource, SaveOptions, register_family};
use serde_json::{Value, json};

register_family!(Family::new("AcmeForCausalLM", "acme", describe).with_defaults(r#"{"dense_layers": 1}"#));

fn describe(keys: &Keys) -> Result<Blueprint> {
    let attention = Attention::read(keys)?.with_qk_norm(QkNorm::EachHead, keys.positive("rms_norm_eps")?);
    let (mlp, mixture) = (Mlp::read(keys, "intermediate_size")?, Mixture::read(keys, "expert_width")?);
    let dense_layers = keys.size("dense_layers", 100)?;
    Blueprint::like_llama(keys, |layer| {
        Ok([shared(&attention), if layer < dense_layers { shared(&mlp) } else { shared(&mixture) }])
    })
}

fn load(folder: &Path) -> Result<Model> {
    Model::load(&ModelSource::local(folder)?.checkpoint()?, &LoadOptions::new(Device::Cpu))
}

/// Acme is Qwen3-MoE under other keys.
#[test]
fn it_loads_computes_and_is_saved_like_a_bundled_one() -> Result<()> {
    let original = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/qwen3_moe/model");
    let mut config: Value = serde_json::from_slice(&std::fs::read(original.join("config.json"))?)?;
    (config["architectures"], config["model_type"]) = (json!(["AcmeForCausalLM"]), json!("acme"));
    config["expert_width"] = config["moe_intermediate_size"].take();
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("config.json"), config.to_string())?;
    std::fs::copy(original.join("model.safetensors"), folder.path().join("model.safetensors"))?;
    load(folder.path())?.save(&folder.path().join("saved"), &SaveOptions::default())?;

    let batch =
        Batch { ids: &[5, 9, 3], bounds: &[0, 3], padding: &[false; 3], target_rows: &[1, 2], target_ids: &[3, 7] };
    let saved = load(&folder.path().join("saved"))?;
    assert_eq!(saved.config().architecture(), "AcmeForCausalLM");
    assert_eq!(
        saved.evaluate(&batch)?.losses.to_vec::<f32>()?,
        load(&original)?.evaluate(&batch)?.losses.to_vec::<f32>()?
    );
    Ok(())
}
