//! What a saved adapter does to the embedding and the head: it may resize, replace or adapt either, and so untie them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::Stored;
use crate::adapter::settings::Settings;
use crate::adapter::{MAX_RANK, PREFIX};
use crate::config::Config;
use crate::config::{Form, TokenChange};
use crate::spec::{Spelling, module_of};
use crate::weights::reversed;

/// By the names of the parameters: their changes, and how those that are saved though frozen are.
type TokenMatrices = (BTreeMap<String, TokenChange>, BTreeMap<String, Spelling>);

/// A change, with its `[rank, hidden]` and `[rank, vocabulary]` values.
type Factors = (TokenChange, [Vec<f32>; 2]);

impl Stored {
    /// Settles the vocabulary and the tying of `config`.
    pub(super) fn attach_token_matrices(
        &mut self,
        config: &mut Config,
        embedding: &str,
        settings: &Settings,
    ) -> Result<TokenMatrices> {
        let (names, tensors) = (config.blueprint.names, self.files.names());
        let is_present = |module: &&str| tensors.iter().any(|name| name.starts_with(&format!("{PREFIX}{module}.")));
        let head = names.head.iter().copied().map(module_of).find(is_present);
        let modules = [embedding.to_owned(), head.map_or(config.head_module(), str::to_owned)];
        // PEFT saves the matrix under an adapted module's factors too, and a tied module then shares it.
        let wrapped = modules.each_ref().map(|module| format!("{PREFIX}{module}.base_layer.weight"));
        let plain = modules.each_ref().map(|module| format!("{PREFIX}{module}.weight"));
        let mut saved = [0, 1].map(|at| [&wrapped[at], &plain[at]].into_iter().find(|name| tensors.contains(name)));
        for (own, other) in [(0, 1), (1, 0)] {
            if config.tied && saved[own].is_none() && saved[other] == Some(&wrapped[other]) {
                self.files.alias(&wrapped[other], &wrapped[own]);
                saved[own] = Some(&wrapped[own]);
            }
        }
        if let Some(&[rows, _]) = saved.iter().flatten().find_map(|name| self.files.shape(name)) {
            config.set_vocabulary(rows)?;
        }

        let is_kept_tied = config.tied && self.keys.flag("ensure_weight_tying")?;
        let targeted = modules.each_ref().map(|module| settings.targets(module, None));
        let mut factors = [None, None];
        for (at, module) in modules.iter().enumerate() {
            let is_target = targeted[at] || (is_kept_tied && targeted.contains(&true));
            factors[at] = self.token_factors(config, settings, module, at == 0, is_target)?;
        }
        // Unless it is told otherwise, PEFT trains a copy of the one that is listed, or gives it factors of its own.
        let [embedding, head] = saved.map(|name| self.files.get(name?));
        let [of_embedding, of_head] = factors.each_ref().map(|it| it.as_ref().map(|(it, values)| (it.scale, values)));
        config.tied &= (embedding == head || (head.is_none() && is_kept_tied))
            && (of_embedding == of_head || (of_head.is_none() && is_kept_tied));

        let (mut changes, mut carried) = (BTreeMap::new(), BTreeMap::new());
        let tables = if config.tied { &["embedding"][..] } else { &["embedding", "head"] };
        for ((at, &table), factors) in tables.iter().enumerate().zip(factors) {
            if let Some(name) = saved[at].filter(|&name| factors.is_some() || *name == wrapped[at]) {
                carried
                    .insert(table.to_owned(), Spelling::of([(name.clone(), vec![config.vocabulary, config.hidden])]));
            }
            changes.extend(factors.map(|(change, _)| (table.to_owned(), change)));
        }
        Ok((changes, carried))
    }

    /// Those of one module, if it has any that fit it.
    fn token_factors(
        &mut self,
        config: &Config,
        settings: &Settings,
        module: &str,
        is_embedding: bool,
        is_target: bool,
    ) -> Result<Option<Factors>> {
        let names = TokenChange::tensor_names(module, is_embedding);
        if !is_target {
            names.iter().for_each(|name| self.files.remove(name));
        }
        let read = |name: &str, width: usize, is_transposed: bool| {
            let raw = self.files.raw(name)?;
            match (raw.shape, is_transposed) {
                (&[_, own], false) if own == width => raw.floats(),
                (&[own, rank], true) if own == width => Some(reversed(&raw.floats()?, [1, 1, width, rank])),
                _ => None,
            }
        };
        let (a, b) = (read(&names[0], config.hidden, is_embedding), read(&names[1], config.vocabulary, !is_embedding));
        let Some((a, b)) = a.zip(b) else { return Ok(None) };
        let (rank, choice) = (a.len() / config.hidden, settings.choice(module, 1, true));
        let selected = selected_rows(&b, config.vocabulary);
        if rank == 0 || b.len() != rank * config.vocabulary || (rank > MAX_RANK && selected.is_none()) {
            return Ok(None);
        }
        self.check_rank(module, rank, &choice)?;
        let form = selected.map_or(Form::Factors(rank), Form::Rows);
        Ok(Some((TokenChange { form, scale: choice.scale, module: module.to_owned(), is_embedding }, [a, b])))
    }
}

/// The ids, if each row of `b` is zero but for a one at an id of its own.
fn selected_rows(b: &[f32], vocabulary: usize) -> Option<Vec<u32>> {
    let id_of = |row: &[f32]| {
        let mut set = (0..).zip(row).filter(|(_, value)| **value != 0.0);
        set.next().filter(|(_, value)| **value == 1.0 && set.next().is_none()).map(|(id, _)| id)
    };
    let ids: Vec<u32> = b.chunks(vocabulary).map(id_of).collect::<Option<_>>()?;
    (ids.iter().collect::<BTreeSet<_>>().len() == ids.len()).then_some(ids)
}
