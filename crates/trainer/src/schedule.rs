//! Learning-rate schedules, with transformers' names, settings and values.

#[cfg(test)]
mod tests;

use std::f64::consts::PI;

use anyhow::Result;
use flashover_core::{Job, Scheduler};
use flashover_files::{from_value_closed, refuse};
use serde::Deserialize;
use serde::de::DeserializeOwned;

/// The learning rate of each step of a run.
#[derive(Clone, Debug)]
pub(crate) struct Schedule {
    curve: Curve,
    peak: f64,
    warmup: f64,
    total: f64,
}

/// A schedule's shape, checked before the run's length is known. A `floor` is a share of the peak.
#[derive(Clone, Debug)]
pub(crate) enum Curve {
    Constant,
    Polynomial {
        power: f64,
        floor: f64,
    },
    Cosine {
        cycles: f64,
        floor: f64,
    },
    /// One step ahead of `Cosine`, so that the first step learns and the last reaches the floor.
    EagerCosine {
        cycles: f64,
        floor: f64,
        first: Option<f64>,
    },
    Restarts {
        cycles: f64,
        floor: f64,
    },
    InverseSqrt {
        timescale: Option<f64>,
    },
    Plateau(Plateau),
}

/// The settings of `warmup_stable_decay`.
#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Plateau {
    num_decay_steps: u32,
    num_stable_steps: Option<u32>,
    warmup_type: Option<Ramp>,
    decay_type: Option<Ramp>,
    #[serde(default)]
    min_lr_ratio: f64,
    num_cycles: Option<f64>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
enum Ramp {
    #[serde(rename = "linear")]
    Linear,
    #[serde(rename = "cosine")]
    Cosine,
    #[serde(rename = "1-sqrt")]
    Root,
}

#[derive(Deserialize)]
struct NoSettings {}

#[derive(Deserialize)]
struct Floored {
    num_cycles: Option<f64>,
    min_lr: Option<f64>,
    min_lr_rate: Option<f64>,
    warmup_lr_rate: Option<f64>,
}

#[derive(Deserialize)]
struct Powered {
    lr_end: Option<f64>,
    power: Option<f64>,
}

#[derive(Deserialize)]
struct Timed {
    timescale: Option<f64>,
}

impl Curve {
    /// Reads `lr_scheduler_type`, `lr_scheduler_kwargs` and `min_lr`.
    pub(crate) fn of(job: &Job) -> Result<Self> {
        let (name, peak) = (job.lr_scheduler_type, job.learning_rate);
        let curve = match name {
            // transformers' `constant` passes over a warm-up that the job asks for.
            Scheduler::Constant | Scheduler::ConstantWithWarmup => settings(job).map(|NoSettings {}| Self::Constant)?,
            Scheduler::Linear => settings(job).map(|NoSettings {}| Self::Polynomial { power: 1.0, floor: 0.0 })?,
            Scheduler::WarmupStableDecay => Self::Plateau(settings(job)?),
            Scheduler::InverseSqrt => match settings::<Timed>(job)?.timescale {
                Some(0.0) => refuse!("lr_scheduler_kwargs: timescale must be above 0"),
                timescale => Self::InverseSqrt { timescale },
            },
            Scheduler::Polynomial => {
                let Powered { lr_end, power } = settings(job)?;
                let end = lr_end.unwrap_or(1e-7);
                if end >= peak {
                    refuse!("lr_scheduler_kwargs: lr_end ({end:?}) must be below learning_rate ({peak:?})");
                }
                Self::Polynomial { power: power.unwrap_or(1.0), floor: share_of(peak, end) }
            }
            Scheduler::Cosine
            | Scheduler::CosineWithRestarts
            | Scheduler::CosineWithMinLr
            | Scheduler::CosineWarmupWithMinLr => return Self::cosine(job),
            _ => refuse!("the {name} schedule is not supported"),
        };
        if job.min_lr.is_some() {
            refuse!("min_lr is where a cosine schedule ends, and lr_scheduler_type is {name}; change one of them");
        }
        Ok(curve)
    }

    fn cosine(job: &Job) -> Result<Self> {
        let Floored { num_cycles, min_lr, min_lr_rate, warmup_lr_rate: first } = settings(job)?;
        let (name, peak) = (job.lr_scheduler_type, job.learning_rate);
        let floor = match (job.min_lr, min_lr, min_lr_rate) {
            (Some(rate), None, None) | (None, Some(rate), None) if !(0.0..=peak).contains(&rate) => {
                refuse!("min_lr ({rate:?}) must be between 0 and learning_rate ({peak:?})")
            }
            (Some(rate), None, None) | (None, Some(rate), None) => share_of(peak, rate),
            (None, None, Some(share)) => share,
            (None, None, None) if matches!(name, Scheduler::Cosine | Scheduler::CosineWithRestarts) => 0.0,
            (Some(_), ..) => refuse!("min_lr and lr_scheduler_kwargs both say where the schedule ends; keep one"),
            _ => refuse!("the {name} schedule needs either min_lr or min_lr_rate in lr_scheduler_kwargs"),
        };
        let cycles = num_cycles.unwrap_or(0.5);
        Ok(match name {
            Scheduler::CosineWarmupWithMinLr => Self::EagerCosine { cycles, floor, first },
            _ if first.is_some() => refuse!("warmup_lr_rate needs the cosine_warmup_with_min_lr schedule"),
            Scheduler::CosineWithRestarts => Self::Restarts { cycles: num_cycles.unwrap_or(1.0), floor },
            _ => Self::Cosine { cycles, floor },
        })
    }

    /// The schedule of `job` if it takes `total` steps.
    pub(crate) fn over(self, job: &Job, total: usize) -> Schedule {
        Schedule { curve: self, peak: job.learning_rate, warmup: job.warmup(total) as f64, total: total as f64 }
    }
}

fn share_of(peak: f64, rate: f64) -> f64 {
    if peak > 0.0 { rate / peak } else { 0.0 }
}

fn settings<T: DeserializeOwned>(job: &Job) -> Result<T> {
    let origin = format!("lr_scheduler_kwargs of the {} schedule", job.lr_scheduler_type);
    for (key, value) in &job.lr_scheduler_kwargs {
        match flashover_files::from_value::<f64>(value, &origin) {
            Ok(number) if number < 0.0 => refuse!("{origin}: {key} must not be negative"),
            Ok(number) if number > f32::MAX.into() => refuse!("{origin}: {key} is too large for float32"),
            Ok(share) if share > 1.0 && (key.ends_with("_rate") || key.ends_with("_ratio")) => {
                refuse!("{origin}: {key} is a share of learning_rate, so it must be at most 1")
            }
            _ => {}
        }
    }
    from_value_closed(&job.lr_scheduler_kwargs.clone().into(), &origin)
}

impl Schedule {
    /// The rate of the step that follows `steps_done` others.
    pub(crate) fn learning_rate(&self, steps_done: usize) -> f64 {
        let Self { warmup, total, .. } = *self;
        let step = steps_done as f64;
        let progress = |step: f64| (step - warmup) / (total - warmup).max(1.0);
        let share = match self.curve {
            Curve::Plateau(ref plateau) => plateau.share(step, warmup, total),
            Curve::EagerCosine { first, .. } if step < warmup => {
                first.map_or((step + 1.0) / warmup, |first| raised(step / (warmup - 1.0).max(1.0), first))
            }
            _ if step < warmup => step / warmup,
            Curve::Constant => 1.0,
            Curve::Polynomial { power, floor } => raised((1.0 - progress(step)).powf(power), floor),
            Curve::Cosine { cycles, floor } => raised(wave(cycles * progress(step)), floor),
            Curve::EagerCosine { cycles, floor, .. } => raised(wave(cycles * progress(step + 1.0)), floor),
            Curve::Restarts { cycles, floor } => raised(wave((cycles * progress(step)).fract() / 2.0), floor),
            Curve::InverseSqrt { timescale } => {
                let timescale = timescale.unwrap_or(if warmup > 0.0 { warmup } else { 10_000.0 });
                (timescale / (timescale + step - warmup)).sqrt()
            }
        };
        self.peak * share
    }
}

impl Plateau {
    fn share(&self, step: f64, warmup: f64, total: f64) -> f64 {
        let decay = f64::from(self.num_decay_steps);
        let decay_start = self.num_stable_steps.map_or(total - decay, |stable| warmup + f64::from(stable));
        let height = if step < warmup {
            self.warmup_type.unwrap_or(Ramp::Linear).falling(1.0 - step / warmup, 0.5)
        } else if step < decay_start {
            1.0
        } else if step < decay_start + decay {
            let ramp = self.decay_type.unwrap_or(Ramp::Cosine);
            ramp.falling((step - decay_start) / decay, self.num_cycles.unwrap_or(0.5))
        } else {
            0.0
        };
        raised(height, self.min_lr_ratio)
    }
}

impl Ramp {
    fn falling(self, progress: f64, cycles: f64) -> f64 {
        match self {
            Self::Linear => 1.0 - progress,
            Self::Cosine => wave(cycles * progress),
            Self::Root => 1.0 - progress.sqrt(),
        }
    }
}

/// 1 at whole `turns`, and 0 halfway between.
fn wave(turns: f64) -> f64 {
    0.5 * (1.0 + (2.0 * PI * turns).cos())
}

/// Maps heights from 0 to 1 onto `floor` to 1.
fn raised(height: f64, floor: f64) -> f64 {
    floor + height * (1.0 - floor)
}
