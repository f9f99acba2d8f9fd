//! Small trained changes to an embedding or a head that is itself frozen: a few tokens' rows, or LoRA's factors.
//!
//! An adapter holds both as LoRA, since that is the one form that PEFT, transformers and vLLM all load. For rows, the
//! factor on the vocabulary's side is constant: it only selects them.

use super::{Config, PREFIX};
use crate::blueprint::Names;
use crate::spec::{Kind, ParameterSpec, Part, Spelling, module_of};

/// Adds `scale * bᵀ a` to a `[vocabulary, hidden]` matrix.
#[derive(Clone, Debug)]
pub(crate) struct TokenChange {
    pub(crate) form: Form,
    pub(crate) scale: f32,
    /// The embedding or the head, as PEFT names it.
    pub(crate) module: String,
    /// PEFT names and transposes an embedding's factors otherwise than a projection's.
    pub(crate) is_embedding: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Form {
    /// `a` has a row for each of these ids, and there is no `b`.
    Rows(Vec<u32>),
    /// Of this rank.
    Factors(usize),
}

impl TokenChange {
    pub(crate) fn rank(&self) -> usize {
        match &self.form {
            Form::Rows(ids) => ids.len(),
            Form::Factors(rank) => *rank,
        }
    }

    /// The names of `a` and `b` in an adapter's file.
    pub(crate) fn tensor_names(module: &str, is_embedding: bool) -> [String; 2] {
        let ends = if is_embedding { ["embedding_B", "embedding_A"] } else { ["A.weight", "B.weight"] };
        ends.map(|end| format!("{PREFIX}{module}.lora_{end}"))
    }

    /// `a`, `[rank, hidden]`, and `b`, `[rank, vocabulary]`, of the parameter named `table`.
    pub(crate) fn factors(&self, config: &Config, table: &str) -> [ParameterSpec; 2] {
        let ([a, b], rank) = (Self::tensor_names(&self.module, self.is_embedding), self.rank());
        let factor = |part: Part, tensor: String, width: usize, is_transposed: bool| {
            let spelling = Spelling::of([(tensor, if is_transposed { vec![width, rank] } else { vec![rank, width] })]);
            let spellings = vec![spelling.reversing(is_transposed.then_some([1, 1, rank, width]))];
            let spec =
                ParameterSpec::new(&format!("{table}.lora_{part:?}"), Kind::Projection, &[rank, width], spellings);
            ParameterSpec { is_packable: false, part: Some(part), ..spec }
        };
        let first = if matches!(self.form, Form::Rows(_)) { Part::Rows } else { Part::A };
        [factor(first, a, config.hidden, self.is_embedding), factor(Part::B, b, config.vocabulary, !self.is_embedding)]
    }
}

impl Config {
    /// Whether an adapter adds to a matrix that is both the embedding and the head.
    pub fn changes_tied_tokens(&self) -> bool {
        self.tied && !self.token_changes.is_empty()
    }

    /// The parameters that change `spec`, if it is the embedding or the head.
    pub(crate) fn token_parameters(&self, spec: &ParameterSpec) -> Vec<ParameterSpec> {
        let Some(change) = self.token_changes.get(&spec.name) else { return Vec::new() };
        let count = if matches!(change.form, Form::Rows(_)) { 1 } else { 2 };
        let beside_it = |factor| ParameterSpec { is_below_layers: spec.is_below_layers, ..factor };
        change.factors(self, &spec.name).into_iter().take(count).map(beside_it).collect()
    }

    /// Each change with the name of its parameter, as an adapter lists them: that of a tied matrix is the head's too.
    pub(crate) fn listed_token_changes(&self) -> Vec<(&str, TokenChange)> {
        let own = self.token_changes.iter().map(|(table, change)| (table.as_str(), change.clone()));
        let of_head =
            |(table, change)| (table, TokenChange { module: self.head_module(), is_embedding: false, ..change });
        own.clone().chain(own.filter(|_| self.tied).map(of_head)).collect()
    }

    /// As any adapter names it.
    pub(crate) fn embedding_module(&self) -> String {
        let names = self.blueprint.names;
        let root = self.adapter.as_ref().map_or(names.root, |adapter| adapter.root);
        Names { root, ..names }.rooted(module_of(names.embedding))
    }

    /// As transformers has it in memory.
    pub(crate) fn head_module(&self) -> String {
        module_of(self.blueprint.names.head.last().expect("the head has a name")).to_owned()
    }

    /// Those of the embedding and the head that an adapter neither trains whole nor has factors on, and that were not
    /// chosen to train.
    pub(crate) fn fixed_token_matrices(&self) -> Vec<ParameterSpec> {
        let has_factors =
            |name| matches!(self.token_changes.get(name), Some(TokenChange { form: Form::Factors(_), .. }));
        let specs = self.parameters();
        let is_chosen = |spec: &ParameterSpec| self.selection.is_some() && !spec.is_frozen;
        let is_fixed = |spec: &&ParameterSpec| spec.has_a_row_per_token() && !spec.is_whole() && !is_chosen(spec);
        specs.iter().filter(is_fixed).filter(|spec| !has_factors(&spec.name)).cloned().collect()
    }

    /// Lets the rows of `ids` train, after any that already do.
    pub(crate) fn train_tokens(&mut self, ids: &[u32]) {
        for spec in self.fixed_token_matrices().into_iter().filter(|_| !ids.is_empty()) {
            let is_embedding = spec.name == "embedding";
            let fresh = TokenChange {
                form: Form::Rows(Vec::new()),
                scale: self.adapter.as_ref().map_or(1.0, |adapter| adapter.usual_scale),
                module: if is_embedding { self.embedding_module() } else { self.head_module() },
                is_embedding,
            };
            if let Form::Rows(rows) = &mut self.token_changes.entry(spec.name).or_insert(fresh).form {
                let new: Vec<_> = ids.iter().filter(|id| !rows.contains(id)).collect();
                rows.extend(new);
            }
        }
        self.trained_tokens = ids.to_vec();
    }
}
