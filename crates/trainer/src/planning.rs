//! `plan`: what a job would need on each kind of GPU, from its model's config alone.

mod report;

use anyhow::Result;
use flashover_backend::Device;
use flashover_core::{DeviceChoice, Job, PeftMethod, Setup, TorchDtype};
use flashover_data::{PreparedData, Purpose, StepSize, TrainingData};
use flashover_files::refuse;
use flashover_model::{LoadOptions, ParameterSpec};
use flashover_slots::Precision;

pub use self::report::Estimates;
use self::report::{Estimate, Needs};
use crate::cadence::total_steps;
use crate::layout::{Card, Layout};
use crate::memory::{GIB, GPUS_IN_A_MACHINE, Habits, Workload};
use crate::{Rank, Session};

const MOST_GPUS: usize = 1024;
/// A number of ranks that the degrees of published models' experts and heads divide.
const FOR_ANY_DEGREE: usize = MOST_GPUS * 9 * 5 * 7;
/// Sharing a sequence is tried only while it leaves each rank this many tokens.
const SHORTEST_SHARE: usize = 4096;
/// What a machine is taken to spare for each of its GPUs, unless the job has a limit.
const HOST_GIB_FOR_A_GPU: f64 = 110.0;

/// A way to tune.
#[derive(Clone, Copy)]
enum Method {
    Full,
    EightBit,
    Lora,
    FourBit,
}

impl Method {
    const ALL: [Self; 4] = [Self::Full, Self::EightBit, Self::Lora, Self::FourBit];

    fn name(self) -> &'static str {
        match self {
            Self::Full => "full",
            Self::EightBit => "full, 8-bit AdamW",
            Self::Lora => "LoRA",
            Self::FourBit => "LoRA, 4-bit weights",
        }
    }

    /// A dry run of `job` in this way. The job's other keys stay, such as its rank and its targets.
    fn applied_to(self, job: &Job) -> Result<Job> {
        let mut job = job.clone();
        (job.dry_run, job.device, job.memory_limit_gib) = (true, DeviceChoice::Cuda, Some(1.0));
        job.unset("bnb_qlora");
        match self {
            Self::Full | Self::EightBit => {
                Job::lora_keys().chain(["peft_method", "optim"]).for_each(|key| job.unset(key))
            }
            Self::Lora | Self::FourBit => {
                ["trainable_parameters", "frozen_parameters"].into_iter().for_each(|key| job.unset(key));
                job.peft_method = PeftMethod::Lora;
            }
        }
        match self {
            Self::EightBit => job.optim = "adamw_8bit".to_owned(),
            Self::FourBit => job.set_plugin_key("bnb_qlora", &"nf4".into())?,
            _ => {}
        }
        Ok(job)
    }
}

/// For each way to tune and each of `cards`, the fewest GPUs that hold the job, and any fewer that do with offloading.
/// With `num_processes`, it is for that many. It needs no GPU and no weights.
pub fn plan(job: &Job, cards: &[Card]) -> Result<Estimates> {
    let (mut data, mut rows, mut left_out) = (None, Vec::new(), Vec::new());
    let (mut assumed_length, mut context_size, most) = (None, 1, job.num_processes.unwrap_or(MOST_GPUS));
    let mut is_fp8 = false;
    for method in Method::ALL {
        let mut session = match open(job, method) {
            Ok(session) => session,
            Err(reason) => {
                left_out.push((method.name(), reason));
                continue;
            }
        };
        if data.is_none() && (job.training_data_path.is_some() || job.data_config_path.is_some()) {
            data = Some(session.read_data(&session.framework.data_settings(), Purpose::Training)?);
        }
        assumed_length = data.is_none().then(|| Workload::assumed_length(session.setup()));
        let positions = session.setup().config.max_positions;
        if let Some(length) = assumed_length.filter(|&length| length > positions) {
            refuse!("max_seq_length is {length}, and the model has {positions} positions (max_position_embeddings)");
        }
        context_size = session.setup().context_size;
        is_fp8 |= session.setup().slots.precision == Precision::Fp8;
        let planner = Planner { setup: session.setup(), options: session.load_options()?, data: data.as_ref() };
        for &card in cards {
            // The job's own limit may leave less of a card.
            let mut card = card;
            card.memory_gib = card.memory_gib.min(job.memory_limit_gib.unwrap_or(f64::INFINITY));
            let row =
                |offloads, needs| Estimate { method: method.name(), card: card.name, most_gpus: most, offloads, needs };
            let resident = planner.may_be_resident().then(|| planner.fewest(card, false, most)).transpose()?;
            let fewest_resident = resident.iter().flatten().next().map(|it| it.gpus);
            match planner.fewest(card, true, fewest_resident.map_or(most, |gpus| gpus - 1))? {
                None if fewest_resident.is_none() => rows.push(row(planner.setup.offloading.is_some(), None)),
                offloaded => {
                    rows.extend(offloaded.map(|needs| row(true, Some(needs))));
                    rows.extend(resident.map(|needs| row(false, needs)));
                }
            }
        }
    }
    if rows.is_empty() && !left_out.is_empty() {
        return Err(left_out.swap_remove(0).1);
    }
    let mut left_out = Vec::from_iter(left_out.into_iter().map(|(method, reason)| format!("{method}: {reason:#}")));
    left_out.extend(
        is_fp8.then(|| "FP8's gain in speed; its memory is counted, but only an H100 or H200 runs it".to_owned()),
    );
    let examples_per_gpu =
        (job.per_device_train_batch_size * job.gradient_accumulation_steps) as f64 / context_size as f64;
    Ok(Estimates { model: job.model_name_or_path.clone(), examples_per_gpu, assumed_length, rows, left_out })
}

fn open(job: &Job, method: Method) -> Result<Session> {
    let job = method.applied_to(job)?;
    let session = Session::open(&job, &Rank::alone(&job, job.num_processes.unwrap_or(FOR_ANY_DEGREE))?)?;
    let setup = session.setup();
    if matches!(method, Method::Lora) && matches!(setup.packing(), Some("nf4" | "fp4")) {
        refuse!("the job's framework file asks for 4-bit weights");
    }
    session.load_options().map(|_| session)
}

struct Planner<'a> {
    setup: &'a Setup,
    options: LoadOptions,
    data: Option<&'a PreparedData>,
}

impl Planner<'_> {
    fn may_be_resident(&self) -> bool {
        let Setup { offloading, config, .. } = self.setup;
        offloading.as_ref().is_none_or(|it| it.placements(config.layer_count())[0].is_resident())
    }

    /// Doubling from the fewest that its layout allows up to `most`, or for the job's own number.
    fn fewest(&self, card: Card, offloads: bool, most: usize) -> Result<Option<Needs>> {
        let Setup { job, ep_degree, context_size, offloading, .. } = self.setup;
        let least = (1..).map(|it| it * ep_degree).find(|it| it.is_multiple_of(*context_size));
        let doubling =
            std::iter::successors(job.num_processes.or(least), |it| job.num_processes.is_none().then_some(2 * it));
        for gpus in doubling.take_while(|&gpus| gpus <= most).filter(|_| !offloads || offloading.is_some()) {
            let mut setup = self.setup.clone();
            (setup.ranks, setup.device, setup.job.memory_limit_gib) = (gpus, Device::Cpu, Some(card.memory_gib));
            setup.offloading = offloading.clone().filter(|_| offloads);
            setup.host_memory_limit.get_or_insert((HOST_GIB_FOR_A_GPU * GIB) as usize * gpus.min(GPUS_IN_A_MACHINE));
            for size in self.context_sizes(gpus) {
                setup.context_size = size;
                if let Some(needs) = self.needs(&setup, card)? {
                    return Ok(Some(needs));
                }
            }
        }
        Ok(None)
    }

    /// The job's own, and then, if it has none and its examples are long, larger ones within a machine.
    fn context_sizes(&self, gpus: usize) -> impl Iterator<Item = usize> {
        let (Setup { config, context_size, .. }, training) =
            (self.setup, self.data.and_then(|it| it.training.as_ref()));
        let longest = training.map_or_else(|| Workload::assumed_length(self.setup), TrainingData::longest);
        let helps = move |&size: &usize| {
            let can_share = gpus.is_multiple_of(size) && config.check_context_size(size).is_ok();
            *context_size == 1 && can_share && longest / size >= SHORTEST_SHARE
        };
        std::iter::once(*context_size).chain([2, 4, GPUS_IN_A_MACHINE].into_iter().filter(helps))
    }

    fn needs(&self, setup: &Setup, card: Card) -> Result<Option<Needs>> {
        let (job, training) = (&setup.job, self.data.and_then(|data| data.training.as_ref()));
        let micro_batches = job.gradient_accumulation_steps * setup.data_ranks();
        let workload = Workload::new(training, self.data.map_or(&[], |data| &data.validation), micro_batches, None);
        let Layout { sharding, plan, pace, fits: true } = Layout::best(setup, &self.options, &workload, card)? else {
            return Ok(None);
        };
        let size = StepSize::new(job.per_device_train_batch_size, micro_batches);
        let steps = training.map(|data| total_steps(job, data, size)).transpose()?.or(job.step_limit());
        Ok(Some(Needs {
            gpus: setup.ranks,
            zero_stage: sharding.zero_stage(),
            ep_degree: sharding.ep_degree(),
            context_parallel_size: sharding.context_size(),
            recomputed_layers: plan.recomputed_layers,
            memory_gib: plan.peak() as f64 / GIB,
            host_memory_gib: plan.host_peak() as f64 / GIB,
            traffic_gib: pace.traffic.total() / GIB,
            checkpoint_gib: checkpoint_bytes(setup, &self.options) / GIB,
            tokens_per_second: workload.usual_step(setup) * setup.ranks as f64 / pace.seconds,
            // Nothing is known yet of how fast a card generates.
            hours: steps
                .filter(|_| setup.objective.as_ref().is_none_or(|it| it.generations().is_none()))
                .map(|steps| steps as f64 * pace.seconds / 3600.0),
        }))
    }
}

/// Of a model that is published in 16 bits. An adapter's factors are saved in float32, and 8-bit moments unpacked.
fn checkpoint_bytes(setup: &Setup, options: &LoadOptions) -> f64 {
    let (Setup { job, config, .. }, compute) = (setup, Habits::of(setup).compute.bytes());
    let exact = if job.torch_dtype == Some(TorchDtype::Float32) { size_of::<f32>() } else { compute };
    let bytes = |spec: &ParameterSpec| {
        let trains = usize::from(spec.is_trainable(options.trainable_layers.as_ref()));
        let weight = if config.adapter.is_some() { trains * size_of::<f32>() } else { exact };
        spec.count() * (weight + if job.save_only_model { 0 } else { 2 * trains * exact })
    };
    config.parameters().iter().map(bytes).sum::<usize>() as f64
}
