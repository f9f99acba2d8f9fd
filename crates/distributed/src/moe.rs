//! The bookkeeping that tells experts' parameters from shared ones, after DeepSpeed's `deepspeed.moe.utils`.
//!
//! The two kinds have different replicas, so they are never reduced or gathered together.

use anyhow::Result;
use flashover_backend::{Parameter, Role, Tensor};

use crate::Sharding;

/// DeepSpeed's default bound on a group of experts' parameters, in values.
pub const MAX_GROUP_SIZE: usize = 178_956_971;

/// Parameters that the optimizer and the collectives treat together.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ParameterGroup {
    /// Splitting names a group of experts after its expert group, as `ep_size_2`.
    pub name: String,
    /// In the model's order.
    pub parameters: Vec<Parameter>,
    role: Role,
}

impl ParameterGroup {
    /// A group that has not been split yet, and so counts as shared.
    pub fn new(name: impl Into<String>, parameters: Vec<Parameter>) -> Self {
        Self { name: name.into(), parameters, role: Role::Shared }
    }

    /// Whether [`split_groups`] made it of experts' parameters.
    pub fn is_expert(&self) -> bool {
        self.role == Role::Expert
    }

    /// The same as a [`Role`].
    pub fn role(&self) -> Role {
        self.role
    }
}

/// Whether a parameter belongs to routed experts.
pub fn is_expert(parameter: &Parameter) -> bool {
    parameter.role() == Role::Expert
}

/// How many experts a layer has on all ranks together, or `None` if the model has no MoE layer.
pub fn expert_count<'a>(model: impl IntoIterator<Item = &'a Parameter>, sharding: Sharding) -> Option<usize> {
    model.into_iter().find(|parameter| is_expert(parameter)).map(|stack| stack.shape()[0] * sharding.ep_degree())
}

/// The shared parameters, and the experts'.
pub fn split_parameters<'a>(parameters: impl IntoIterator<Item = &'a Parameter>) -> (Vec<Parameter>, Vec<Parameter>) {
    parameters.into_iter().cloned().partition(|parameter| !is_expert(parameter))
}

/// The gradients of the shared parameters, and of the experts'. Frozen parameters have none.
pub fn split_gradients<'a>(parameters: impl IntoIterator<Item = &'a Parameter>) -> Result<(Vec<Tensor>, Vec<Tensor>)> {
    let gradients = |parameters: Vec<Parameter>| -> Result<Vec<Tensor>> {
        parameters.iter().filter_map(|parameter| parameter.summed_gradient().transpose()).collect()
    };
    let (shared, experts) = split_parameters(parameters);
    Ok((gradients(shared)?, gradients(experts)?))
}

/// Moves experts' parameters out of each group, into new groups after all the others. Each of those has at most
/// `max_size` values, or one parameter. Splitting again changes nothing.
pub fn split_groups(groups: Vec<ParameterGroup>, sharding: Sharding, max_size: Option<usize>) -> Vec<ParameterGroup> {
    if groups.iter().any(ParameterGroup::is_expert) {
        return groups;
    }
    let (mut shared, mut expert) = (Vec::new(), Vec::<ParameterGroup>::new());
    for group in groups {
        let (own, experts) = split_parameters(&group.parameters);
        shared.push(ParameterGroup { parameters: own, ..group });
        // Groups may differ in their settings, so each starts expert groups of its own.
        let mut filled = None;
        for parameter in experts {
            let size: usize = parameter.shape().iter().product();
            filled = filled.map(|filled| filled + size).filter(|&filled| max_size.is_none_or(|most| filled <= most));
            match expert.last_mut().filter(|_| filled.is_some()) {
                Some(last) => last.parameters.push(parameter),
                None => {
                    filled = Some(size);
                    let name = format!("ep_size_{}", sharding.ep_degree());
                    expert.push(ParameterGroup { name, parameters: vec![parameter], role: Role::Expert });
                }
            }
        }
    }
    shared.into_iter().chain(expert).collect()
}

#[cfg(test)]
mod tests {
    use flashover_backend::{DType, Device};

    use super::*;

    /// Those whose name starts with `e` are stacks of two experts.
    fn parameters(sizes: &[(&str, usize)]) -> Vec<Parameter> {
        let parameter = |&(name, size): &(&str, usize)| {
            let role = if name.starts_with('e') { Role::Expert } else { Role::Shared };
            Parameter::new(name, Tensor::zeros(Device::Cpu, &[2, size / 2], DType::F32).unwrap(), role)
        };
        sizes.iter().map(parameter).collect()
    }

    fn outline(groups: &[ParameterGroup]) -> Vec<String> {
        let names = |group: &ParameterGroup| group.parameters.iter().map(Parameter::name).collect::<Vec<_>>().join(" ");
        groups.iter().map(|group| format!("{} {}: {}", group.name, group.is_expert(), names(group))).collect()
    }

    #[test]
    fn groups_split_by_role_and_size_and_only_once() {
        let sharding = Sharding::new(4, 2, 2).unwrap();
        let groups = vec![
            ParameterGroup::new("decay", parameters(&[("e1", 6), ("s1", 50), ("e2", 4), ("e3", 20), ("e4", 2)])),
            ParameterGroup::new("rest", parameters(&[("s2", 2), ("e5", 2)])),
        ];
        let split = split_groups(groups.clone(), sharding, Some(10));
        let experts = ["e1 e2", "e3", "e4", "e5"].map(|names| format!("ep_size_2 true: {names}"));
        assert_eq!(outline(&split)[..2], ["decay false: s1", "rest false: s2"]);
        assert_eq!(outline(&split)[2..], experts);
        assert_eq!(outline(&split_groups(split.clone(), sharding, Some(2))), outline(&split));
        assert_eq!(outline(&split_groups(groups, sharding, None))[2], "ep_size_2 true: e1 e2 e3 e4");
    }

    #[test]
    fn experts_are_counted_over_ranks_and_frozen_ones_have_no_gradient() {
        let (sharding, mut model) = (Sharding::new(4, 2, 2).unwrap(), parameters(&[("s", 2), ("e1", 4), ("e2", 6)]));
        assert_eq!((expert_count(&model, sharding), expert_count(&model[..1], sharding)), (Some(4), None));
        model[2] = model[2].clone().trainable().unwrap();
        let (shared, experts) = split_gradients(&model).unwrap();
        assert_eq!((shared.len(), experts.iter().map(Tensor::len).collect()), (0, vec![6]));
    }
}
