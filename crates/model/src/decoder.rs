//! The decoder of every family: it walks the blueprint's blocks, forward only. The tape supplies the backward pass.

use std::rc::Rc;
use std::sync::LazyLock;

use anyhow::Result;
use flashover_backend::{Parameter, Tensor, noise_seed};
use flashover_distributed::Group;
use flashover_slots::{Precision, Projection, Routing, Sequences, Slot, Tape, Traced, Var};
use xxhash_rust::xxh3::xxh3_64;

use crate::blocks::{Cache, Context, Continued, Host, Loans, LocalExperts, Mode, Norm, Reroute, RouterLog, Scope, add};
use crate::blueprint::{Blueprint, Sublayer};
use crate::model::{Dropout, Model, with_decomposed_factors, with_factors};
use crate::pass::Batch;
use crate::spec::name_in_layer;
use crate::{exchange, ops};

/// Has a rank that holds all experts send their tokens to itself, which shows what dispatch costs without a network.
static FORCES_DISPATCH: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("FLASHOVER_FORCE_DISPATCH").is_some_and(|it| it == "1"));

/// What passes between layers, each `[T, H]`: the residual stream in its [unit](Blueprint::stream_unit), and its norm by
/// the weight of whatever comes next. So a layer ends with its successor's norm, and every residual add is fused into
/// a norm.
pub(crate) type Stream<T = Var> = [T; 2];

/// A model applied to one batch.
pub(crate) struct Decoder<'a> {
    model: &'a Model,
    blueprint: &'a Blueprint,
    stream_unit: f32,
    /// `[T]`, or empty in generation, where only the device has them.
    ids: &'a [u32],
    sequences: Sequences,
    context: Context,
    /// `[T]`, or empty if there is none.
    padding: &'a [bool],
    mode: Mode,
    /// Set in training, where an adapter may have dropout.
    pub(crate) dropout_seed: Option<u64>,
    /// NEFTune's alpha, which takes that seed too.
    pub(crate) embedding_noise: f32,
    pub(crate) routers: RouterLog,
    /// Set in generation, whose passes have caches.
    continued: Option<&'a Continued>,
    loans: Loans,
}

impl<'a> Decoder<'a> {
    pub(crate) fn new(model: &'a Model, ids: &'a [u32], sequences: Sequences, padding: &'a [bool], mode: Mode) -> Self {
        let (blueprint, routers) = (&model.config().blueprint, RouterLog::default());
        let context = Context { group: Group::default(), sequences: sequences.clone() };
        Self {
            model,
            blueprint,
            stream_unit: blueprint.stream_unit(),
            ids,
            sequences,
            context,
            padding,
            mode,
            dropout_seed: None,
            embedding_noise: 0.0,
            routers,
            continued: None,
            loans: Loans::default(),
        }
    }

    /// For a pass of generation.
    pub(crate) fn continuing(model: &'a Model, continued: &'a Continued, sequences: Sequences) -> Self {
        Self { continued: Some(continued), ..Self::new(model, &[], sequences, &[], Mode::Generating) }
    }

    /// For this rank's part of a batch that it may share.
    pub(crate) fn of_batch(model: &'a Model, batch: &Batch<'a>, mode: Mode) -> Result<Self> {
        let (group, tokens) = (model.mesh().context().clone(), batch.ids.len());
        let padding = Some(group.size() * tokens).filter(|end| batch.bounds.last() < Some(end));
        let whole = Sequences::new(model.device(), &[batch.bounds, padding.as_slice()].concat())?;
        let own = Self::new(
            model,
            batch.ids,
            whole.part(group.rank() * tokens..(group.rank() + 1) * tokens),
            batch.padding,
            mode,
        );
        Ok(Self { context: Context { group, sequences: whole }, ..own })
    }

    /// The residual stream below the first layer.
    pub(crate) fn embed(&self, tape: &mut Tape) -> Result<Var> {
        let [residual] = tape.apply([], |[]| {
            let mut embedded =
                self.look_up(self.parameter("embedding"), self.blueprint.embedding_scale / self.stream_unit)?;
            if let Some(seed) = self.dropout_seed.filter(|_| self.embedding_noise > 0.0) {
                embedded.outputs = [ops::add_noise(&embedded.outputs[0], &self.noise_bounds(), noise_seed(&[seed]))?];
            }
            Ok(embedded)
        })?;
        match &self.blueprint.entry {
            Some(entry) => entry.forward(&mut self.scope(tape, None, None), residual),
            None => Ok(residual),
        }
    }

    /// `[T]`: the most that NEFTune adds to each value of a token's embedding.
    fn noise_bounds(&self) -> Vec<f32> {
        let (alpha, width) =
            (self.embedding_noise * self.blueprint.noise_scale / self.stream_unit, self.model.config().hidden);
        // Ranks that share a batch know only their own padding, and count it.
        let is_whole = self.context.group.size() == 1;
        let of_sequence = |rows: std::ops::Range<usize>| {
            let tokens = rows.clone().filter(|&row| !is_whole || !self.padding[row]).count().max(1);
            rows.map(move |_| alpha / ((tokens * width) as f32).sqrt())
        };
        let all = self.context.sequences.ranges().flat_map(of_sequence);
        all.skip(self.context.group.rank() * self.ids.len()).take(self.ids.len()).collect()
    }

    /// The input of layer `index`, from the residual stream below it.
    pub(crate) fn enter(&self, tape: &mut Tape, index: usize, residual: Var) -> Result<Stream> {
        let (layer, norm) = self.first_norm(index);
        Ok([
            residual.clone(),
            norm.in_units_of(self.stream_unit).forward(&mut self.scope(tape, layer, None), residual)?,
        ])
    }

    /// One layer. The last one's normed output is the head's input. `caches` has one for each block, or none.
    pub(crate) fn layer(&self, tape: &mut Tape, index: usize, input: Stream, caches: &mut [Cache]) -> Result<Stream> {
        let (sublayers, [mut residual, mut normed]) = (&self.blueprint.layers[index].0, input);
        for (at, sublayer) in sublayers.iter().enumerate() {
            let branch = sublayer.block.forward(&mut self.scope(tape, Some(index), caches.get_mut(at)), normed)?;
            let next = sublayers.get(at + 1);
            let (layer, norm) = next.map_or_else(|| self.first_norm(index + 1), |next| (Some(index), &next.norm));
            let (norm, scope) = (norm.in_units_of(self.stream_unit), &mut self.scope(tape, layer, None));
            if next.is_some_and(|next| next.is_parallel) {
                normed = norm.forward(scope, residual.clone())?;
                [residual] = tape.apply([residual, branch], add)?;
            } else if sublayer.stream_scale.is_some() {
                let scale = self.parameter(&name_in_layer(index, Sublayer::STREAM_SCALE)).value()?;
                [residual] = scope.tape.apply([residual, branch], |terms| ops::scaled_sum(terms, scale))?;
                normed = norm.forward(scope, residual.clone())?;
            } else {
                [residual, normed] =
                    norm.after_adding(scope, [residual, branch], self.blueprint.branch_scale / self.stream_unit)?;
            }
        }
        Ok([residual, normed])
    }

    /// The stream after the lowest `layers`, with nothing kept. `caches` has an entry for each layer, or none.
    pub(crate) fn infer(&self, layers: usize, caches: &mut [Vec<Cache>]) -> Result<Stream<Tensor>> {
        Ok(Self::infer_together(self.model, &[self], layers, caches)?.remove(0))
    }

    /// The same for several batches, which all go through one layer before the next. Only a lone one may have `caches`.
    pub(crate) fn infer_together(
        model: &Model,
        decoders: &[&Self],
        layers: usize,
        caches: &mut [Vec<Cache>],
    ) -> Result<Vec<Stream<Tensor>>> {
        // Training runs only its frozen layers this way, and updates the others as it reaches them.
        if decoders.iter().any(|decoder| decoder.mode != Mode::Training) {
            model.finish_update()?;
        }
        let (tape, mut streams) = (&mut Tape::discarding(), Vec::new());
        for decoder in decoders {
            let embedded = decoder.embed(tape)?;
            streams.push(decoder.enter(tape, 0, embedded)?);
        }
        model.ascend(0..layers, |index| {
            let caches = caches.get_mut(index).map_or(&mut [][..], Vec::as_mut_slice);
            for (decoder, stream) in decoders.iter().zip(std::mem::take(&mut streams)) {
                streams.push(decoder.layer(tape, index, stream, caches)?);
            }
            Ok(Vec::new())
        })?;
        Ok(streams.into_iter().map(|stream| stream.map(Var::into_value)).collect())
    }

    /// The norm at the start of layer `index`, with that layer; past the last one, the final norm.
    fn first_norm(&self, index: usize) -> (Option<usize>, &Norm) {
        let layer = self.blueprint.layers.get(index);
        layer.map_or((None, &self.blueprint.final_norm), |layer| (Some(index), &layer.0[0].norm))
    }

    fn scope<'b>(&'b self, tape: &'b mut Tape, layer: Option<usize>, cache: Option<&'b mut Cache>) -> Scope<'b> {
        let Self { model, sequences, context, padding, mode, routers, loans, .. } = self;
        Scope {
            tape,
            slots: &model.slots,
            sequences,
            context,
            padding,
            mode: *mode,
            host: self,
            routers,
            loans,
            layer,
            cache: cache.zip(self.continued),
        }
    }
}

impl Host for Decoder<'_> {
    fn parameter(&self, name: &str) -> &Parameter {
        &self.model.weights[name]
    }

    fn look_up(&self, table: &Parameter, scale: f32) -> Result<Traced<0, 1>> {
        let Some(continued) = self.continued else {
            return ops::embed(table, self.ids, scale, self.model.config().padding_id);
        };
        assert!(table.shape()[0] >= self.model.config().vocabulary, "{table:?} lacks some tokens");
        // SAFETY: the ids were checked against the vocabulary.
        Ok(Traced::new([unsafe { ops::rows_by_id(table, &continued.ids, scale) }?], |_| Ok([])))
    }

    fn precision(&self) -> Precision {
        self.model.precision_in(self.mode)
    }

    fn project(&self, input: Tensor, projection: &Projection) -> Result<Traced<1, 1>> {
        let (Model { slots, factors, .. }, adapter) = (self.model, &self.model.config().adapter);
        let Some(parts) = factors.get(projection.weight.name()) else { return slots.linear.forward(input, projection) };
        let rate = adapter.as_ref().map(|it| it.dropout).filter(|&rate| rate > 0.0 && parts[0].target.takes_dropout);
        // A recomputed layer gets the same one.
        let dropout = rate
            .zip(self.dropout_seed)
            .map(|(rate, seed)| Dropout { rate, seed: noise_seed(&[seed, xxh3_64(parts[0].a.name().as_bytes())]) });
        let frozen = slots.linear.forward(input.clone(), projection)?;
        match parts[0].magnitude {
            Some(_) => with_decomposed_factors((input, projection.weight.clone()), frozen, parts, dropout),
            None => with_factors(input, frozen, parts, dropout),
        }
    }

    fn is_plain(&self, projection: &Projection) -> bool {
        let Model { slots, factors, .. } = self.model;
        Slot::Linear.is_plain(slots)
            && projection.precision == Precision::Compute
            && !factors.contains_key(projection.weight.name())
    }

    fn project_passing_on(&self, input: Tensor, projection: &Projection) -> Result<Traced<1, 2>> {
        if self.model.factors.contains_key(projection.weight.name()) {
            return Ok(self.project(input.clone(), projection)?.passing_on(input));
        }
        self.model.slots.linear.forward_passing_on(input, projection)
    }

    fn dispatch(
        &self,
        inputs: [Tensor; 2],
        (routing, reroute): (Routing, Reroute),
        kept: Option<Vec<i32>>,
        local: LocalExperts,
    ) -> Result<Traced<2, 1>> {
        let peers = self.model.mesh().expert_peers();
        if peers.size() == 1 && kept.is_none() && !*FORCES_DISPATCH {
            return local(inputs, routing, None);
        }
        let (all, device) = (routing.experts(), self.model.device());
        let chosen = kept.map_or_else(|| Ok(all.clone()), |kept| Tensor::from_slice(device, all.shape(), &kept))?;
        let upload_padding = || ops::integers(device, self.padding.iter().map(|&is_padding| is_padding.into()));
        let padding =
            self.padding.contains(&true).then(|| self.sequences.cached("padding", upload_padding)).transpose()?;
        let choices = ops::Choices { chosen, padding: padding.as_deref().cloned(), experts: routing.scored() };
        let local =
            move |[x, logits]: [Tensor; 2], admitted| local([x, logits.clone()], reroute(&logits)?, Some(admitted));
        exchange::run_experts(peers, &self.model.surplus, inputs, &choices, Rc::new(local))
    }
}
