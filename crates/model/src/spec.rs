//! One parameter, and where it lies in a Hugging Face checkpoint.
//!
//! A parameter is its checkpoint tensors end to end, then any padding: queries, keys and values make one matrix, as do
//! the gate and up projections of all experts. A tensor may have its axes in another order in the file.

use std::collections::BTreeSet;
use std::ops::Range;

use flashover_backend::{DType, Role};
use flashover_distributed::Sharding;

/// How many values move at a time, which bounds the memory that a conversion takes.
pub(crate) const CHUNK: usize = 1 << 24;

/// What a parameter is for. Its sharding, format and packing, and LoRA's targets all follow from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// The embedding or the head, with a row for each token id.
    Tokens,
    /// A projection that LoRA adapts by default: one of attention's, or of a recurrent block's.
    Attention,
    /// Any other dense projection.
    Projection,
    /// A router's matrix.
    Router,
    /// A stack of routed experts, one for each index of its first axis.
    Experts,
    /// The biases of such a stack.
    ExpertBiases,
    /// A further table with a row for each token id, which is never tied, grown or adapted.
    Lookup,
    /// A norm's weight, or a bias.
    Vector,
    /// A convolution's taps.
    Filter,
    /// What sets a scan's rates of decay, such as `A_log`. It stays float32.
    Dynamics,
    /// What stays float32 and never trains, such as a router's correction bias.
    Buffer,
}

/// A parameter's part in an adapter, or in training a frozen one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    Frozen,
    Whole,
    /// Frozen, but saved with the adapter.
    Carried,
    /// `[tokens, hidden]`: what is added to some rows of the embedding or the head.
    Rows,
    /// `[rank, inputs]`, or a stack of those.
    A,
    /// `[rank, outputs]`, or a stack: the reverse of PEFT's axes, so that one kernel serves both factors.
    B,
    /// `[outputs, 1]`: the lengths that DoRA gives an adapted matrix's rows.
    Magnitude,
    /// Flat: a copy of those tensors of a frozen parameter that the job has chosen to train.
    Chosen,
}

/// What is known of a parameter before any weight is read.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ParameterSpec {
    /// Its name in memory, the same in every family, such as `layers.3.experts.gate_up`.
    pub name: String,
    /// Its shape in memory, with any padding.
    pub shape: Vec<usize>,
    /// Its layer; `None` for what lies below the first or above the last.
    pub layer: Option<usize>,
    /// Whether it is used below the first layer. All else that has no layer lies above the last.
    pub(crate) is_below_layers: bool,
    /// Whether it is of its layer's first norm, which runs at the end of the layer below.
    pub(crate) opens_layer: bool,
    /// What it is for.
    pub kind: Kind,
    /// Whether a quantizer may pack it: a layer's large matrices, unless an adapter trains them whole.
    pub is_packable: bool,
    /// Whether LoRA may have factors on it, if it is a matrix.
    pub(crate) is_adaptable: bool,
    /// Whether it stays as it is, whichever layers train.
    pub(crate) is_frozen: bool,
    /// `None` for a parameter of a model that has no adapter.
    pub(crate) part: Option<Part>,
    /// The ways in which a checkpoint may hold it. We write the first.
    pub(crate) spellings: Vec<Spelling>,
}

/// The sizes of a run of values in memory, outermost first.
pub(crate) type Axes = [usize; 4];

/// Named tensors, `repeats` times over with the repeat's index for `*`.
#[derive(Clone, Debug)]
pub(crate) struct Spelling {
    pub(crate) tensors: Vec<(String, Vec<usize>)>,
    repeats: usize,
    reversed: Option<Axes>,
}

/// One checkpoint tensor, and the elements of its parameter that it holds.
#[derive(Clone, Debug)]
pub(crate) struct Piece {
    pub(crate) name: String,
    pub(crate) shape: Vec<usize>,
    pub(crate) elements: Range<usize>,
    /// Set if the file has each run of these sizes with its axes in the reverse order.
    pub(crate) reversed: Option<Axes>,
}

impl Piece {
    /// The values in each run that the file has reversed, if it has.
    pub(crate) fn run(&self) -> Option<usize> {
        self.reversed.map(|sizes| sizes.iter().product())
    }

    /// Cuts some of its `elements` into chunks, each within one such run.
    pub(crate) fn chunks(&self, elements: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let (size, origin, end) = (self.run().unwrap_or(CHUNK), self.elements.start, elements.end);
        let chunk = move |start: usize| (start < end).then(|| start..end.min(start + size - (start - origin) % size));
        std::iter::successors(chunk(elements.start), move |previous| chunk(previous.end))
    }
}

impl Spelling {
    pub(crate) fn of(tensors: impl IntoIterator<Item = (String, Vec<usize>)>) -> Self {
        Self { tensors: tensors.into_iter().collect(), repeats: 1, reversed: None }
    }

    pub(crate) fn repeated(self, repeats: usize) -> Self {
        Self { repeats, ..self }
    }

    pub(crate) fn reversing(self, reversed: Option<Axes>) -> Self {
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
    pub(crate) fn new(name: &str, kind: Kind, shape: &[usize], spellings: Vec<Spelling>) -> Self {
        let is_packable = matches!(kind, Kind::Attention | Kind::Projection | Kind::Experts);
        let (name, shape, is_frozen) = (name.to_owned(), shape.to_vec(), kind == Kind::Buffer);
        Self {
            name,
            shape,
            layer: None,
            is_below_layers: false,
            opens_layer: false,
            kind,
            is_packable,
            is_adaptable: true,
            is_frozen,
            part: None,
            spellings,
        }
    }

    /// One tensor, under any of several names.
    pub(crate) fn single(name: &str, kind: Kind, shape: &[usize], tensors: &[impl AsRef<str>]) -> Self {
        let spell = |tensor: &_| Spelling::of([(AsRef::<str>::as_ref(tensor).to_owned(), shape.to_vec())]);
        Self::new(name, kind, shape, tensors.iter().map(spell).collect())
    }

    /// From a block's names for it to the model's. `layers` comes before a layer's index in a checkpoint.
    pub(crate) fn in_layer(self, layer: usize, layers: &str) -> Self {
        let name = name_in_layer(layer, &self.name);
        Self { name, layer: Some(layer), ..self.renaming(|tensor| format!("{layers}.{layer}.{tensor}")) }
    }

    pub(crate) fn below_layers(self) -> Self {
        Self { is_below_layers: true, ..self }
    }

    /// The layer that alone computes with it, and whose backward pass completes its gradient.
    pub fn running_layer(&self) -> Option<usize> {
        self.layer.filter(|_| !self.opens_layer)
    }

    /// Whether each rank keeps only a part of its weight. That takes ZeRO stage 3, and a layer's large matrix.
    pub fn is_divided(&self, sharding: Sharding) -> bool {
        let is_large = matches!(self.kind, Kind::Attention | Kind::Projection | Kind::Experts) && !self.is_factor();
        is_large && self.running_layer().is_some() && sharding.divides_weights(self.role())
    }

    /// With other names for its tensors.
    pub(crate) fn renaming(mut self, rename: impl Fn(&str) -> String) -> Self {
        self.spellings.iter_mut().flat_map(|it| &mut it.tensors).for_each(|(tensor, _)| *tensor = rename(tensor));
        self
    }

    /// Its format on a device that computes in `compute`.
    pub fn dtype(&self, compute: DType) -> DType {
        if self.stays_float32() { DType::F32 } else { compute }
    }

    pub(crate) fn stays_float32(&self) -> bool {
        matches!(self.kind, Kind::Dynamics | Kind::Buffer)
    }

    /// Whether it is a stack of routed experts, or of their biases or factors. All else is shared.
    pub fn is_expert(&self) -> bool {
        matches!(self.kind, Kind::Experts | Kind::ExpertBiases)
    }

    /// The number of its weights, without padding.
    pub fn count(&self) -> usize {
        let Spelling { tensors, repeats, .. } = &self.spellings[0];
        repeats * tensors.iter().map(|(_, shape)| shape.iter().product::<usize>()).sum::<usize>()
    }

    /// The same, if transformers counts it among a model's parameters.
    pub(crate) fn listed_count(&self) -> usize {
        if self.kind == Kind::Buffer || self.is_chosen_part() { 0 } else { self.count() }
    }

    /// The number of its values in memory, with any padding.
    pub fn padded_count(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether it is shared or the experts'.
    pub fn role(&self) -> Role {
        if self.is_expert() { Role::Expert } else { Role::Shared }
    }

    /// Its shape on one rank, which has only its own experts.
    pub fn held_shape(&self, sharding: Sharding) -> Vec<usize> {
        [&[sharding.held(self.role(), self.shape[0], 0).len()], &self.shape[1..]].concat()
    }

    /// Whether weight decay applies. As in transformers, it spares what is named like a norm or a bias.
    pub fn decayed(&self) -> bool {
        let spares = |part: &str| part.ends_with("norm") || part.contains("layernorm") || part.ends_with("bias");
        !self.spellings[0].tensors[0].0.split('.').any(spares)
    }

    /// Whether it trains when only `trainable_layers` do; `None` stands for the whole model.
    pub fn is_trainable(&self, trainable_layers: Option<&BTreeSet<usize>>) -> bool {
        let is_among = |layers: &BTreeSet<usize>| match self.layer {
            Some(layer) => layers.contains(&layer),
            None => self.part.is_some() && !layers.is_empty(),
        };
        let may_train = !self.is_frozen && self.is_saved() && self.part != Some(Part::Carried);
        may_train && trainable_layers.is_none_or(is_among)
    }

    /// The matrices that a published checkpoint has of it, in order: each one's module and `[outputs, inputs]`.
    pub fn matrices(&self) -> Vec<(String, [usize; 2])> {
        let of_piece = |piece: Piece| {
            let (stack, &matrix) = piece.shape.split_last_chunk()?;
            let matrix = piece.reversed.map_or(matrix, |[.., inputs]| [matrix[0] * matrix[1] / inputs, inputs]);
            Some(vec![(piece.name.trim_end_matches(".weight").to_owned(), matrix); stack.iter().product()])
        };
        // Quantizers take experts one by one, if any layout of the family has them so.
        let spelling = self.spellings.iter().find(|spelling| spelling.repeats > 1).unwrap_or(&self.spellings[0]);
        spelling.pieces().filter_map(of_piece).flatten().collect()
    }

    /// Into how many parts a matrix's rows fall in memory, if the checkpoint has those parts' rows in turns.
    pub(crate) fn interleaved_parts(&self) -> usize {
        self.spellings[0].reversed.map_or(1, |[_, parts, ..]| parts)
    }

    /// Under an adapter, the base model is not.
    pub(crate) fn is_saved(&self) -> bool {
        self.part != Some(Part::Frozen)
    }

    /// Whether it only changes another parameter, and so is no tensor of the model's own.
    pub(crate) fn is_factor(&self) -> bool {
        matches!(self.part, Some(Part::A | Part::B | Part::Magnitude | Part::Rows | Part::Chosen))
    }

    /// Whether it is the trained part of a frozen parameter, which then has a gradient for a moment in each pass.
    pub fn is_chosen_part(&self) -> bool {
        self.part == Some(Part::Chosen)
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
        self.kind == Kind::Tokens
    }
}

pub(crate) fn name_in_layer(layer: usize, name: &str) -> String {
    format!("layers.{layer}.{name}")
}

pub(crate) fn module_of(tensor: &str) -> &str {
    tensor.strip_suffix(".weight").or(tensor.strip_suffix(".bias")).unwrap_or(tensor)
}
