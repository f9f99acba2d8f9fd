//! What vLLM needs to serve an adapter, as its `lora` package reads one.

use super::PREFIX;
use super::sites::{Site, sites_of};
use crate::config::Config;
use crate::spec::Kind;

/// The values that `--max-lora-rank` takes.
const RANKS: [usize; 8] = [8, 16, 32, 64, 128, 256, 320, 512];

/// Whether vLLM serves an adapter as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Serving {
    /// It does.
    Direct {
        /// For `--max-lora-rank`.
        max_rank: usize,
        /// Whether it needs `--enable-mixed-moe-lora-format`.
        adapts_experts: bool,
    },
    /// Only once it is merged, since the adapter has this.
    Merged(&'static str),
}

impl Config {
    /// `None` without an adapter.
    pub fn serving(&self) -> Option<Serving> {
        let (adapter, roots) = (self.adapter.as_ref()?, self.blueprint.names.roots);
        let mut bases = self.rooted(adapter.root).parameters();
        bases.retain(|spec| !spec.is_factor() && !spec.is_whole());
        let sites = sites_of(&bases);
        let adapted = || sites.iter().filter(|site| adapter.adapts(site));
        let experts: Vec<_> = adapted().filter(|site| site.spec.kind == Kind::Experts).collect();
        let has_other_name = |site: &Site| {
            !adapter.targets[&site.spec.name][0].saved_key.starts_with(&format!("{PREFIX}{}", site.served_module()))
        };
        let ranks = adapter.targets.values().flatten().map(|target| target.rank);
        let rank = ranks.chain(self.token_changes.values().map(|change| change.rank())).max().unwrap_or(1);
        Some(match RANKS.into_iter().find(|&limit| rank <= limit) {
            _ if adapter.is_decomposed() => Serving::Merged("DoRA's magnitudes"),
            _ if !adapter.whole.is_empty() => Serving::Merged("whole modules, from modules_to_save or for new tokens"),
            _ if ![roots[0], roots[roots.len() - 1]].contains(&adapter.root) => {
                Serving::Merged("the names of the text model alone")
            }
            _ if !adapter.carried.is_empty() => Serving::Merged("an embedding of its own"),
            _ if adapted().any(|site| site.spec.kind == Kind::Router && !site.module().ends_with(".gate")) => {
                Serving::Merged("factors on this family's routers")
            }
            _ if experts.chunk_by(|one, next| one.module() == next.module()).any(|layer| layer.len() == 1) => {
                Serving::Merged("factors on only one of the experts' two matrices")
            }
            _ if adapted().filter(|site| !site.is_module()).any(has_other_name) => {
                Serving::Merged("factors on experts or routers under names that vLLM passes over")
            }
            Some(max_rank) => Serving::Direct { max_rank, adapts_experts: !experts.is_empty() },
            None => Serving::Merged("a rank above 512"),
        })
    }
}
