//! Continuing a prompt.

use flashover_backend::Device;
use flashover_model::{Continuation, Generated, GenerationLimits, GenerationOptions, LoadOptions, Model, Request};

use crate::fixture::*;

fn greedy(max_new_tokens: usize) -> GenerationOptions {
    let mut options = GenerationOptions::default();
    options.max_new_tokens = max_new_tokens;
    options
}

fn generate_all(model: &Model, prompts: &[Vec<u32>], options: &GenerationOptions) -> anyhow::Result<Vec<Continuation>> {
    let (mut streamed, mut all) = (vec![Vec::new(); prompts.len()], vec![Continuation::default(); prompts.len()]);
    let earlier = |at: usize| prompts[..at].iter().filter(|&other| *other == prompts[at]).count() as u64;
    let requests = (0..prompts.len()).map(|at| Ok(Request { prompt: prompts[at].clone(), stream: earlier(at) }));
    model.generate(requests, options, |news| {
        match news {
            Generated::Token(number, id) => streamed[number].push(id),
            Generated::Done(number, continuation) => all[number] = continuation,
        }
        Ok(())
    })?;
    assert!(all.iter().map(|it| &it.ids).eq(&streamed));
    Ok(all)
}

pub fn generate(model: &Model, prompt: &[u32], options: &GenerationOptions) -> Vec<u32> {
    generate_all(model, &[prompt.to_vec()], options).unwrap().remove(0).ids
}

/// Texts join and leave, share prompts that end within a page and at its end, and take over each other's pages.
#[test]
fn a_batch_gives_what_its_prompts_give_alone_and_what_one_pass_scores() {
    let prompts = [21, 21, 21, 1, 40, 16, 16, 3, 33, 33]
        .map(|length| Vec::from_iter((0..length).map(|at| (at * at + length) % 61)));
    for name in names() {
        let (model, mut options) = (load(&model_folder(&name)), greedy(14));
        (options.temperature, options.stop_ids, options.limits.batch_size) = (1.0, (0..60).step_by(9).collect(), 1);
        let alone = generate_all(&model, &prompts, &options).unwrap();
        assert!(alone.iter().any(|it| it.ids.len() != alone[0].ids.len()), "{name}: no text leaves early");
        for (batch_size, pass_tokens, cache_bytes) in [(64, 256, usize::MAX), (4, 18, usize::MAX), (9, 50, 100_000)] {
            options.limits = GenerationLimits { batch_size, pass_tokens, cache_bytes };
            let together = generate_all(&model, &prompts, &options).unwrap();
            assert!(
                together.iter().map(|it| &it.ids).eq(alone.iter().map(|it| &it.ids)),
                "{name}, {:?}",
                options.limits
            );
            let row = |(prompt, it): (&Vec<u32>, &Continuation)| Row {
                input_ids: prompt.iter().chain(&it.ids).chain(&it.stop).copied().collect(),
                labels: prompt.iter().map(|_| -100).chain(it.ids.iter().chain(&it.stop).map(|&id| id as i32)).collect(),
            };
            let rows = Vec::from_iter(prompts.iter().zip(&together).map(row));
            let losses = values(&model.evaluate(&OwnedBatch::new(&rows, 0).view()).unwrap().losses);
            let sampled = Vec::from_iter(together.iter().flat_map(|it| &it.log_probs));
            let is_close =
                losses.len() == sampled.len() && losses.iter().zip(sampled).all(|(a, b)| (a + b).abs() < 2e-3);
            assert!(is_close, "{name}, {:?}", options.limits);
        }
    }
}

#[test]
fn greedy_continuations_match_transformers() {
    for name in names() {
        let Expected { prompt, continuation, .. } = expected(&name);
        assert_eq!(generate(&load(&model_folder(&name)), &prompt, &greedy(continuation.len())), continuation, "{name}");
    }
}

/// The share of 20 generated tokens that a pass without a cache predicts too.
fn agreement_after_a_long_prompt(name: &str, device: Device) -> f32 {
    let folder = altered(name, |config, _| config["max_position_embeddings"] = 1000.into());
    let model = load_with(folder.path(), &LoadOptions::frozen(device)).unwrap();
    let prompt: Vec<u32> = (0..505).map(|at| at * at % 67).collect();
    let continuation = generate(&model, &prompt, &greedy(20));
    let labels = prompt.iter().map(|_| -100).chain(continuation.iter().map(|&id| id as i32)).collect();
    let row = Row { input_ids: [prompt, continuation].concat(), labels };
    values(&model.evaluate(&OwnedBatch::new(&[row], 0).view()).unwrap().correct).iter().sum::<f32>() / 20.0
}

#[test]
fn a_prompt_read_in_parts_gives_what_one_pass_predicts() {
    for name in ["qwen2", "olmoe"] {
        assert_eq!(agreement_after_a_long_prompt(name, Device::Cpu), 1.0, "{name}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_cache_works_on_the_gpu() {
    assert!(agreement_after_a_long_prompt("qwen2", Device::cuda().unwrap()) >= 0.8);
}

#[test]
fn any_end_id_stops_the_text_and_is_left_out() {
    let Expected { prompt, continuation, .. } = expected("llama");
    let before = |stop: u32| continuation.split(|&id| id == stop).next().unwrap();
    let model = load(altered("llama", |config, _| config["eos_token_id"] = [66, continuation[5]].into()).path());
    let mut options = greedy(usize::MAX);
    assert_eq!(generate(&model, &prompt, &options), before(continuation[5]));
    options.stop_ids = vec![continuation[1]];
    assert_eq!(generate(&model, &prompt, &options), before(continuation[1]));
}

#[test]
fn the_text_ends_with_the_models_positions() {
    assert_eq!(generate(&load(&model_folder("llama")), &[3; 60], &greedy(usize::MAX)).len(), 5);
}

#[test]
fn a_seed_fixes_a_sample() {
    let model = load(&model_folder("llama"));
    let [first, again, other] = [1, 1, 2].map(|seed| {
        let mut options = greedy(12);
        (options.temperature, options.seed) = (1.5, seed);
        generate(&model, &[5], &options)
    });
    assert!(first == again && first != other && first.iter().all(|&id| id < 67));
}

#[test]
fn meaningless_requests_are_refused() {
    let model = load(&model_folder("llama"));
    let attempt = |prompt: &[u32], change: fn(&mut GenerationOptions)| {
        let mut options = greedy(1);
        change(&mut options);
        generate_all(&model, &[prompt.to_vec()], &options)
    };
    assert_refused(attempt(&[], |_| ()), "0 tokens");
    assert_refused(attempt(&[1; 65], |_| ()), "from 1 to 64");
    assert_refused(attempt(&[67], |_| ()), "token id 67");
    assert_refused(attempt(&[1], |options| options.temperature = f64::NAN), "temperature");
    assert_refused(attempt(&[1], |options| options.top_p = 0.0), "top_p");
    assert_refused(attempt(&[1], |options| options.min_p = 1.5), "min_p");
}
