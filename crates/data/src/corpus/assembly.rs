//! Puts the data sets' training examples together as the training data, stored or streamed.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use flashover_files::refuse;
use xxhash_rust::xxh3::xxh3_128;

use super::config::{DataConfig, Limits};
use super::mixing::{End, MAX_MIXED_EXAMPLES, concatenated, interleaved, repeated};
use super::online::{OnlineData, Pool};
use super::packing::{next_window, packed};
use super::plan::Use;
use super::portion::Portion;
use super::store::{Counts, Store, all_of};
use super::training::{Origin, STREAM_WINDOW, TrainingData};
use crate::encode::length::Length;
use crate::example::{Example, Source};
use crate::settings::DataSettings;

pub(crate) struct Assembly<'a> {
    settings: &'a DataSettings,
    config: &'a DataConfig,
    length: Length,
    parts: Vec<Part>,
}

struct Part {
    portion: Portion,
    used_as: Use,
    /// With all of its `passes`.
    source: Source,
    /// One pass, if that was worth keeping.
    store: Option<Arc<Store>>,
    passes_begun: Arc<AtomicUsize>,
}

impl<'a> Assembly<'a> {
    pub fn new(settings: &'a DataSettings, config: &'a DataConfig, length: Length) -> Self {
        Self { settings, config, length, parts: Vec::new() }
    }

    pub fn add(&mut self, portion: Portion, used_as: Use) -> Result<()> {
        let source = portion.source.clone();
        let (DataConfig { end, unit, streaming, online, .. }, number) = (self.config, self.parts.len());
        let (weight, passes) = (used_as.weight, used_as.limits.passes.unwrap_or(1));
        let is_read_whole = *end == End::AllUsed || *end == End::Used(number);
        // What is gone through many times is tokenized once. What may be a vast corpus is read only as far as needed.
        let is_kept = online.is_some() || passes > 1 || (weight.is_some() && (is_read_whole || unit.is_none()));
        let store = (is_kept && !streaming).then(|| self.store(source()).map(Arc::new)).transpose()?;
        if let Some(store) = store.as_ref().filter(|_| is_read_whole && online.is_none()) {
            let epoch = store.counts.examples as f64 * passes as f64 / weight.unwrap_or(1.0);
            if epoch > MAX_MIXED_EXAMPLES {
                refuse!(
                    "to see all of {}, an epoch would have about {epoch:.0} examples; raise its `sampling`, lower its \
                     `passes`, or set `mix_size` or `streaming: true`",
                    portion.label()
                );
            }
        }
        let (one_pass, passes_begun) = (store.clone().map_or(source, all_of), Arc::new(AtomicUsize::new(0)));
        let begun = passes_begun.clone();
        let marked: Source = Arc::new(move || {
            begun.fetch_add(1, Relaxed);
            Box::new(one_pass().map(move |example| example.map(|example| example.of_source(number))))
        });
        self.parts.push(Part { portion, used_as, source: repeated(marked, passes), store, passes_begun });
        Ok(())
    }

    pub fn finish(self) -> Result<TrainingData> {
        let DataConfig { end, unit, seed, streaming, online, .. } = self.config;
        let sources = self.parts.iter().map(|part| part.source.clone());
        let is_interleaved = online.is_none() && (unit.is_some() || self.parts[0].used_as.weight.is_some());
        let shares = self.parts.iter().map(|part| part.used_as.weight.unwrap_or(1.0));
        let mixture = match is_interleaved {
            true => interleaved(sources.zip(shares).collect(), *unit, *end, *seed),
            false => concatenated(sources.collect()),
        };
        let mut data = if *streaming { self.streamed(mixture) } else { self.stored(mixture) }?;
        if let Some(settings) = online {
            let pools: Vec<_> = self.parts.iter().map(|part| self.pool(part)).collect();
            let shape: Vec<_> = pools.iter().map(|pool| (&pool.name, pool.count(), pool.weight)).collect();
            let identity = serde_json::to_vec(&(data.fingerprint(), seed, settings, shape))?;
            (data.fingerprint, data.online) = (xxh3_128(&identity), Some(OnlineData { seed: *seed, pools }));
        }
        Ok(data)
    }

    fn stored(&self, mixture: Source) -> Result<TrainingData> {
        let shares = Arc::new(Mutex::new(vec![Counts::default(); self.parts.len()]));
        let counted = shares.clone();
        let mixture: Source = Arc::new(move || {
            let counted = counted.clone();
            Box::new(mixture().inspect(move |example| {
                if let Ok(example @ Example { source: Some(number), .. }) = example {
                    counted.lock().unwrap_or_else(PoisonError::into_inner)[*number as usize].add(example);
                }
            }))
        });
        let mut store = self.store(self.rows_of(mixture)())?;
        self.parts.iter().for_each(|part| part.portion.add_losses_to(&mut store.counts));
        let shares = shares.lock().unwrap_or_else(PoisonError::into_inner).clone();
        log_counts("Training data", store.counts);
        for (part, Counts { examples, tokens, .. }) in self.parts.iter().zip(&shares).filter(|_| shares.len() > 1) {
            let percent = 100.0 * *tokens as f64 / store.counts.tokens as f64;
            let passes = part.passes_begun.load(Relaxed);
            let repeats = if passes > 1 { format!(", repeated in {passes} passes") } else { String::new() };
            tracing::info!(
                "  from `{}`: {examples} examples, {tokens} tokens ({percent:.1}%){repeats}",
                part.used_as.name
            );
        }
        let sources = self.names().zip(shares).collect();
        Ok(TrainingData {
            repeats: 1,
            epoch_multiple: 1,
            fingerprint: store.hash,
            origin: Origin::Stored(Arc::new(store)),
            sources,
            online: None,
            longest_allowed: self.length.longest_example(),
            added_tokens: Default::default(),
        })
    }

    fn streamed(&self, mixture: Source) -> Result<TrainingData> {
        let (source, parts) = (self.rows_of(mixture), &self.parts);
        let end = match self.config.end {
            End::AllUsed => 0,
            End::OneUsed => 1,
            End::Used(number) => 2 | (number as u128) << 2,
            End::Size(size) => 3 | (size as u128) << 2,
        };
        // A mistake in the keys or at the start of any file shows now, and not hours into the run.
        let mut identity = vec![end, u128::from(self.config.seed)];
        let mut max_tokens = self.length.width;
        for (source, most) in parts.iter().map(|part| (&part.source, 1)).chain([(&source, STREAM_WINDOW)]) {
            let start = next_window(&mut source(), most)?.unwrap_or_default();
            let start = self.store(start.into_iter().map(Ok))?;
            identity.push(start.hash);
            max_tokens = max_tokens.max(start.counts.longest);
        }
        for Part { portion, used_as: Use { weight, limits, .. }, .. } in parts {
            identity.extend(portion.file_sizes().map(u128::from));
            identity.push(weight.map_or(0, f64::to_bits).into());
            let Limits { examples, tokens, passes, .. } = *limits;
            let limits = (0..).zip([examples, tokens, passes]);
            identity.extend(limits.filter_map(|(kind, limit)| Some((limit? as u128) << 2 | kind)));
        }
        tracing::info!("Training data: streamed");
        let max_steps = self.settings.max_steps.context("streaming needs max_steps")?;
        Ok(TrainingData {
            repeats: 1,
            epoch_multiple: 1,
            origin: Origin::Streamed { source, max_steps, max_tokens },
            fingerprint: xxh3_128(bytemuck::cast_slice(&identity)),
            sources: self.names().map(|name| (name, Counts::default())).collect(),
            online: None,
            longest_allowed: self.length.longest_example(),
            added_tokens: Default::default(),
        })
    }

    fn pool(&self, Part { used_as, store, .. }: &Part) -> Pool {
        let mut pool = Pool::new(used_as.name.clone(), store.clone().expect("data sets for online mixing are kept"));
        pool.weight = used_as.weight;
        pool.packing = self.settings.packing.then(|| (self.length.width, self.settings.scratch_dir.clone()));
        pool
    }

    fn rows_of(&self, source: Source) -> Source {
        if self.settings.packing { packed(source, self.length.width) } else { source }
    }

    fn names(&self) -> impl Iterator<Item = String> {
        self.parts.iter().map(|part| part.used_as.name.clone())
    }

    fn store(&self, examples: impl Iterator<Item = Result<Example>>) -> Result<Store> {
        Store::collect(examples, self.settings.scratch_dir.as_deref())
    }
}

pub(crate) fn log_counts(what: &str, counts: Counts) {
    let Counts { examples, tokens, targets, longest, .. } = counts;
    tracing::info!("{what}: {examples} examples, {tokens} tokens, {targets} targets; the longest has {longest} tokens");
}
