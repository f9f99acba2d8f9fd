//! Scores the answers of an objective's step, in whichever batches and ranks they end up.

use anyhow::{Result, ensure};
use flashover_core::{Objective, Setup};
use flashover_data::{Batch, Example, IGNORED, MicroBatch, StepSize};
use flashover_files::refuse;
use flashover_model::{Criterion, Model};

use crate::feed::passes;

/// The sequences of a step or of a part of an evaluation, on all ranks, in the order of their numbers.
#[derive(Default)]
pub(crate) struct Numbered {
    pub(crate) answers: Vec<Answer>,
    /// This rank's batches of those that are only scored, which have the last numbers.
    probes: Vec<Batch>,
}

#[derive(Clone, Copy)]
pub(crate) struct Answer {
    /// In a row of preferences, unless it is a probe.
    pub(crate) is_preferred: Option<bool>,
    pub(crate) targets: usize,
}

/// Of the targets of all answers, end to end. All ranks have the same but for `places`.
pub(crate) struct TargetScores {
    pub(crate) log_probs: Vec<f32>,
    /// Whether each had the largest logit.
    pub(crate) correct: Vec<bool>,
    /// Where among those the targets of this rank's batches are, end to end.
    pub(crate) places: Vec<usize>,
}

pub(crate) fn check_step_size(Setup { job, objective, .. }: &Setup, size: StepSize) -> Result<()> {
    let (name, examples) = (&job.objective, size.examples());
    match objective.as_deref() {
        Some(Objective::Preference(loss)) if examples < loss.fewest_examples() => refuse!(
            "the objective {name} needs {} or more examples in a step; raise gradient_accumulation_steps",
            loss.fewest_examples()
        ),
        Some(Objective::Policy(loss)) if !examples.is_multiple_of(loss.generations()) => refuse!(
            "a step has {examples} answers, which is no multiple of the {} that each prompt gets; change num_generations, \
             per_device_train_batch_size or gradient_accumulation_steps",
            loss.generations()
        ),
        _ => Ok(()),
    }
}

impl Numbered {
    /// Numbers the sequences of `micro_batches`. `own_batches` makes this rank's batches, in which no sequence may be longer
    /// than `longest`.
    pub(crate) fn new(
        objective: &Objective,
        micro_batches: &mut [MicroBatch],
        longest: usize,
        own_batches: impl Fn(Vec<MicroBatch>) -> Vec<Batch>,
    ) -> Self {
        let mut probes = match objective {
            Objective::Preference(loss) => loss.probes(&Vec::from_iter(micro_batches.iter().flatten()), longest),
            _ => Vec::new(),
        };
        let (batch_size, mut answers) = (micro_batches.first().map_or(1, Vec::len), Vec::new());
        let mut number = |example: &mut Example, is_probe: bool| {
            example.number_from(answers.len());
            answers.extend(example.sequences().map(|sequence| Answer {
                is_preferred: sequence.is_preferred.filter(|_| !is_probe),
                targets: sequence.labels.iter().filter(|&&label| label != IGNORED).count(),
            }));
        };
        micro_batches.iter_mut().flatten().for_each(|example| number(example, false));
        probes.iter_mut().for_each(|probe| number(probe, true));
        Self { answers, probes: own_batches(probes.chunks(batch_size).map(<[_]>::to_vec).collect()) }
    }

    /// From this rank's `batches` of them, of which so many make a round. All ranks call it.
    pub(crate) fn score(
        &self,
        model: &Model,
        criterion: Criterion,
        batches: &[Batch],
        in_a_round: usize,
    ) -> Result<TargetScores> {
        let (world, mut own) = (model.mesh().world(), Vec::new());
        for batches in [batches, &self.probes] {
            let rounds = passes(batches, world)?;
            let outputs = rounds.chunks(in_a_round).map(|round| model.evaluate_round(round, criterion));
            for (batch, output) in batches.iter().zip(outputs.collect::<Result<Vec<_>>>()?.into_iter().flatten()) {
                let values = output.losses.to_vec::<f32>()?.into_iter().zip(output.correct.to_vec::<f32>()?);
                // As bits, since JSON has no NaN.
                let scored = |(&number, (loss, correct)): (&usize, (f32, f32))| (number, loss.to_bits(), correct > 0.0);
                own.extend(batch.target_sequences.iter().zip(values).map(scored));
            }
        }
        // Ranks that share a sequence have its parts in their own order.
        let all = world.gather(&own)?;
        let (first, mut all) = (
            all[..world.rank()].iter().map(Vec::len).sum::<usize>(),
            all.concat().into_iter().enumerate().collect::<Vec<_>>(),
        );
        all.sort_by_key(|(_, (number, ..))| *number);
        let expected = self.answers.iter().enumerate().flat_map(|(number, it)| std::iter::repeat_n(number, it.targets));
        ensure!(
            all.iter().map(|(_, (number, ..))| *number).eq(expected),
            "a plugin's batching or dealing has made examples of its own, in which an objective cannot find its answers"
        );
        let mut places = vec![0; all.len()];
        all.iter().enumerate().for_each(|(place, (at, _))| places[*at] = place);
        let (log_probs, correct) =
            all.into_iter().map(|(_, (_, loss, correct))| (-f32::from_bits(loss), correct)).unzip();
        Ok(TargetScores { log_probs, correct, places: places[first..first + own.len()].to_vec() })
    }
}
