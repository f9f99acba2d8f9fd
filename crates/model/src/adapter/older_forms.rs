//! Brings the tensors that other versions of PEFT and transformers write into the one form that the rest reads.

use anyhow::Result;
use flashover_files::refuse;

use super::sites::Site;
use super::{MAX_RANK, PREFIX};
use crate::spec::module_of;
use crate::weights::TensorFiles;

/// With a resized vocabulary, PEFT saves a module of `modules_to_save` twice more: the trained copy again, and the
/// original, which is not used.
pub(super) fn drop_wrapped_copies(files: &mut TensorFiles) {
    for name in files.names() {
        let plain = name.replace(".modules_to_save.", ".");
        if plain != name && files.shape(&plain).is_none() {
            files.alias(&name, &plain);
        }
        if plain != name || name.contains(".original_module.") {
            files.remove(&name);
        }
    }
}

/// transformers 4 has a module for each matrix of each expert, with factors of its own. As PEFT does, this stacks them,
/// and joins those of the gate and up projections into one pair of twice the rank, whose `B` is block-diagonal.
///
/// Returns the paths of the sites that had such factors.
pub(super) fn stack_experts(files: &mut TensorFiles, sites: &[Site]) -> Result<Vec<String>> {
    let has_own_factors = |site: &&Site| {
        let has_factors = |module: &String| files.shape(&format!("{PREFIX}{module}.lora_A.weight")).is_some();
        site.has_a_module_per_expert() && site.published.iter().any(has_factors)
    };
    let stacked: Vec<_> = sites.iter().filter(has_own_factors).collect();
    for (at, site) in stacked.iter().enumerate() {
        let is_inner = stacked.get(at + 1).is_some_and(|next| next.module() == site.module());
        stack(files, site, &format!("{PREFIX}{}{}", site.served_module(), if is_inner { ".base_layer" } else { "" }))?;
    }
    Ok(stacked.into_iter().map(|site| site.path.clone()).collect())
}

fn stack(files: &mut TensorFiles, site: &Site, key: &str) -> Result<()> {
    let &[experts, outputs, inputs] = &site.spec.shape[..] else { unreachable!("experts are a stack") };
    let (parts, mut rank) = (site.published.len(), None);
    let (mut a, mut b) = (Vec::new(), Vec::new());
    for (index, piece) in site.spec.pieces().enumerate() {
        let (module, expert, part, rows) = (module_of(&piece.name), index / parts, index % parts, outputs / parts);
        let names = ["A", "B"].map(|factor| format!("{PREFIX}{module}.lora_{factor}.weight"));
        let own_rank = files.shape(&names[0]).and_then(|shape| shape.first().copied());
        let rank = *rank.get_or_insert(own_rank.unwrap_or(0).min(MAX_RANK));
        let read = |name: &str, shape: [usize; 2]| files.raw(name).filter(|it| rank > 0 && it.shape == shape)?.floats();
        let Some((own_a, own_b)) = read(&names[0], [rank, inputs]).zip(read(&names[1], [rows, rank])) else {
            refuse!(
                "the adapter lacks factors for {module} like those of its other experts; transformers 5 joins a layer's \
                 experts, and their gate and up projections, so all need factors of one rank that fit the base model"
            );
        };
        a.extend(own_a);
        // PEFT's `B` is `[outputs, rank, experts]`.
        b.resize(outputs * parts * rank * experts, 0.0);
        for (at, value) in own_b.into_iter().enumerate() {
            b[((part * rows + at / rank) * parts * rank + part * rank + at % rank) * experts + expert] = value;
        }
        names.iter().for_each(|name| files.remove(name));
    }
    files.insert(&format!("{key}.lora_A.weight"), [a.len() / inputs, inputs], &a);
    files.insert(&format!("{key}.lora_B.weight"), [outputs, b.len() / outputs], &b);
    Ok(())
}
