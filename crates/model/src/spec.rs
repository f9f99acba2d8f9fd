//! One parameter, and where it lies in a Hugging Face checkpoint.
//!
//! A parameter is its checkpoint tensors end to end, then any padding: queries, keys and values make one matrix, as do
//! the gate and up projections of all experts. So loading and saving only ever copy ranges.

use std::collections::BTreeSet;
use std::ops::Range;

use flashover_backend::Role;
use flashover_distributed::Sharding;

use crate::adapter::Part;

/// What is known of a parameter before any weight is read.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ParameterSpec {
    /// Its name in memory, the same in every family, such as `layers.3.experts.gate_up`.
    pub name: String,
    /// Its shape in memory, with any padding.
    pub shape: Vec<usize>,
    /// Its layer; `None` for the embedding, the final norm and the head.
    pub layer: Option<usize>,
    /// Whether it is a stack of routed experts, one for each index of its first axis. All else is shared.
    pub expert: bool,
    /// Whether a quantizer may pack it: a layer's large matrices, unless an adapter trains them whole.
    pub is_packable: bool,
    /// `None` for a parameter of a model that has no adapter.
    pub(crate) part: Option<Part>,
    /// The ways in which a checkpoint may hold it. We write the first.
    pub(crate) spellings: Vec<Spelling>,
}

/// Named tensors, `repeats` times over with the repeat's index for `*`.
#[derive(Clone, Debug)]
pub(crate) struct Spelling {
    pub(crate) tensors: Vec<(String, Vec<usize>)>,
    repeats: usize,
    reversed: Option<[usize; 3]>,
}

/// One checkpoint tensor, and the elements of its parameter that it holds.
#[derive(Clone, Debug)]
pub(crate) struct Piece {
    pub(crate) name: String,
    pub(crate) shape: Vec<usize>,
    pub(crate) elements: Range<usize>,
    /// Set to its sizes in memory if the file has those axes in the reverse order.
    pub(crate) reversed: Option<[usize; 3]>,
}

impl Spelling {
    pub(crate) fn of(tensors: impl IntoIterator<Item = (String, Vec<usize>)>) -> Self {
        Self { tensors: tensors.into_iter().collect(), repeats: 1, reversed: None }
    }

    pub(crate) fn repeated(self, repeats: usize) -> Self {
        Self { repeats, ..self }
    }

    pub(crate) fn reversing(self, reversed: Option<[usize; 3]>) -> Self {
        Self { reversed, ..self }
    }

    pub(crate) fn pieces(&self) -> impl Iterator<Item = Piece> {
        let tensors = (0..self.repeats).flat_map(|index| self.tensors.iter().map(move |tensor| (index, tensor)));
        tensors.scan(0, |end, (index, (name, shape))| {
            let start = *end;
            *end += shape.iter().product::<usize>();
            Some(Piece {
                name: name.replace('*', &index.to_string()),
                shape: shape.clone(),
                elements: start..*end,
                reversed: self.reversed,
            })
        })
    }
}

impl ParameterSpec {
    /// The number of its weights, without padding.
    pub fn count(&self) -> usize {
        let Spelling { tensors, repeats, .. } = &self.spellings[0];
        repeats * tensors.iter().map(|(_, shape)| shape.iter().product::<usize>()).sum::<usize>()
    }

    /// The number of its values in memory, with any padding.
    pub fn padded_count(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether it is shared or the experts'.
    pub fn role(&self) -> Role {
        if self.expert { Role::Expert } else { Role::Shared }
    }

    /// Its shape on one rank, which has only its own experts.
    pub fn held_shape(&self, sharding: Sharding) -> Vec<usize> {
        [&[sharding.held(self.role(), self.shape[0], 0).len()], &self.shape[1..]].concat()
    }

    /// Whether weight decay applies. As in transformers, it spares norms and biases.
    pub fn decayed(&self) -> bool {
        self.shape.len() > 1
    }

    /// Whether it trains when only `trainable_layers` do; `None` stands for the whole model.
    pub fn is_trainable(&self, trainable_layers: Option<&BTreeSet<usize>>) -> bool {
        let is_among = |layers: &BTreeSet<usize>| match self.layer {
            Some(layer) => layers.contains(&layer),
            None => self.part.is_some() && !layers.is_empty(),
        };
        self.is_saved() && self.part != Some(Part::Carried) && trainable_layers.is_none_or(is_among)
    }

    /// The matrices that a published checkpoint has of it, in order: each one's module and `[outputs, inputs]`.
    pub fn matrices(&self) -> Vec<(String, [usize; 2])> {
        let of_piece = |piece: Piece| {
            let (stack, &matrix) = piece.shape.split_last_chunk()?;
            Some(vec![(piece.name.trim_end_matches(".weight").to_owned(), matrix); stack.iter().product()])
        };
        self.pieces().filter_map(of_piece).flatten().collect()
    }

    /// Under an adapter, the base model is not.
    pub(crate) fn is_saved(&self) -> bool {
        self.part != Some(Part::Frozen)
    }

    pub(crate) fn is_factor(&self) -> bool {
        matches!(self.part, Some(Part::A | Part::B | Part::Rows))
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.part == Some(Part::Whole)
    }

    /// Whether it is added to a frozen embedding or head. That matrix then has a gradient for a moment in each pass.
    pub fn changes_a_token_matrix(&self) -> bool {
        self.layer.is_none() && self.is_factor()
    }

    pub(crate) fn pieces(&self) -> impl Iterator<Item = Piece> {
        self.spellings[0].pieces()
    }

    pub(crate) fn has_a_row_per_token(&self) -> bool {
        self.layer.is_none() && self.shape.len() == 2 && !self.is_factor()
    }
}
