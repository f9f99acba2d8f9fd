//! OpenMoE against the PyTorch reference in `tests/openmoe_reference.py`.

use flashover_backend::Device;
use flashover_model::{Generated, GenerationOptions, LoadOptions, Model, ModelSource, Request};

use crate::parity::assert_matches_transformers as assert_matches_the_reference;
use crate::sandbox::{Sandbox, fixture, fixture_json};
use crate::tensors::{Tensors, assert_numbers_close};

const FIXTURES: [&str; 2] = ["../openmoe/top_1", "../openmoe/top_2"];

#[test]
fn training_matches_the_reference_padded_or_not() {
    for name in FIXTURES {
        for flags in ["", "--acceleration none", "--gradient_checkpointing true --token_budget 1"] {
            assert_matches_the_reference(name, flags);
        }
    }
}

#[test]
fn evaluation_has_its_own_capacity_and_generation_drops_nothing() {
    for name in FIXTURES {
        let (sandbox, expected) = (Sandbox::with_fixture(name), fixture_json(&format!("{name}/expected.json")));
        sandbox.write_first_rows("first.jsonl", 4);
        let loss =
            sandbox.run("eval job.json --validation_data_path first.jsonl").json()["eval_loss"].as_f64().unwrap();
        assert_numbers_close(&[loss], &[expected["eval_loss"].as_f64().unwrap()], 1e-5, name);

        let ids = |key: &str| serde_json::from_value::<Vec<u32>>(expected[key].clone()).unwrap();
        let checkpoint = ModelSource::local(&fixture(name).join("model")).unwrap().checkpoint().unwrap();
        let (model, mut options) =
            (Model::load(&checkpoint, &LoadOptions::frozen(Device::Cpu)), GenerationOptions::default());
        options.max_new_tokens = ids("continuation").len();
        let (requests, mut generated) = ([Ok(Request { prompt: ids("prompt"), stream: 0 })], Vec::new());
        let listener = |news| {
            generated.extend(if let Generated::Token(_, id) = news { Some(id) } else { None });
            Ok(())
        };
        model.unwrap().generate(requests.into_iter(), &options, listener).unwrap();
        assert_eq!(generated, ids("continuation"));
    }
}

#[test]
fn transposed_tensors_in_a_pickle_are_read_by_their_strides() {
    let sandbox = Sandbox::with_fixture(FIXTURES[1]);
    sandbox.copy_fixture(&format!("{}/pickled", FIXTURES[1]), "pickled");
    let job = "train job.json --model_name_or_path pickled --learning_rate 0 --max_steps 1 --save_model_dir tuned";
    sandbox.run(job).succeeded();
    assert!(Tensors::read(&sandbox.path("tuned")) == Tensors::read(&sandbox.path("model")));
}

#[test]
fn a_pickle_that_calls_a_function_is_refused() {
    let sandbox = Sandbox::with_fixture(FIXTURES[0]);
    sandbox.copy_fixture(&format!("{}/pickled", FIXTURES[0]), "pickled");
    let mut bytes = std::fs::read(sandbox.path("pickled/pytorch_model.bin")).unwrap();
    let (harmless, other) = (b"collections\nOrderedDict", b"subprocess\ncheck_output");
    let at = bytes.windows(harmless.len()).position(|run| run == harmless).unwrap();
    bytes[at..][..other.len()].copy_from_slice(other);
    sandbox.write("pickled/pytorch_model.bin", bytes);
    sandbox.run("train job.json --model_name_or_path pickled").failed(1, "pytorch_model.bin");
}
