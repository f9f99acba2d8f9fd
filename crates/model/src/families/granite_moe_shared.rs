//! GraniteMoeShared: GraniteMoe with one more expert, which every token visits.

use super::{Family, MlpNames, MoeNames, granite_moe};
use crate::config::MAX_INTERMEDIATE;

const WIDTH_KEY: &str = "shared_intermediate_size";

pub(super) static FAMILY: Family = Family {
    architecture: "GraniteMoeSharedForCausalLM",
    model_type: "granitemoeshared",
    dialect: &super::LLAMA_DIALECT,
    defaults: granite_moe::FAMILY.defaults,
    configure: |keys, config| {
        (granite_moe::FAMILY.configure)(keys, config)?;
        if let Some(experts) = &mut config.experts
            && keys.get(WIDTH_KEY)? != Some(0)
        {
            experts.shared_intermediate = keys.optional_size(WIDTH_KEY, MAX_INTERMEDIATE)?;
        }
        Ok(())
    },
    moe: Some(&MoeNames {
        shared_expert: Some(MlpNames {
            gate_up: &["shared_mlp.input_linear.weight"],
            down: "shared_mlp.output_linear.weight",
        }),
        ..granite_moe::NAMES
    }),
};
