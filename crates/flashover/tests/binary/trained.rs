//! Which model `eval` and `generate` take from a job that trains one.

use crate::cli::sandbox;
use crate::sandbox::Sandbox;

const FAST: &str = "--learning_rate 2e-2";

fn loss(sandbox: &Sandbox, arguments: &str) -> f64 {
    sandbox.run(&format!("eval {arguments} --validation_data_path rows.jsonl")).json()["eval_loss"].as_f64().unwrap()
}

fn add_keys(sandbox: &Sandbox, keys: &str) {
    sandbox.write("job.yaml", sandbox.read("job.yaml") + keys);
}

#[test]
fn a_job_stands_for_its_base_until_it_has_trained_and_then_for_its_model() {
    let lora = "peft_method: lora\nr: 4\nadd_special_tokens: [<new>]\n";
    for (keys, folder) in [("", "out"), ("save_model_dir: saved\n", "saved"), (lora, "out")] {
        let sandbox = sandbox();
        add_keys(&sandbox, keys);
        let untrained = loss(&sandbox, "job.yaml");
        sandbox.run(&format!("train job.yaml {FAST}")).succeeded();
        let trained = loss(&sandbox, "job.yaml");
        let data = "--dataset_text_field output --response_template Response:";
        assert!(trained < untrained && trained == loss(&sandbox, &format!("--model_name_or_path {folder} {data}")));
        assert_eq!(loss(&sandbox, "job.yaml --model_name_or_path moe"), untrained);
        assert_eq!(loss(&sandbox, &format!("{folder}/flashover_job.json")), trained);

        let ran = sandbox.run("generate job.yaml --prompt one --max_new_tokens 2");
        ran.succeeded();
        assert!(ran.stderr.contains(&format!("the model that the job trained, in {folder}")), "{}", ran.stderr);
    }
}

#[test]
fn a_run_without_a_final_model_stands_for_its_last_checkpoint() {
    let sandbox = sandbox();
    sandbox.run(&format!("train job.yaml {FAST} --max_steps 2 --save_steps 1 --save_final_model false")).succeeded();
    std::fs::remove_file(sandbox.path("out/.complete")).unwrap();
    assert_eq!(loss(&sandbox, "job.yaml"), loss(&sandbox, "job.yaml --model_name_or_path out/checkpoint-2"));
}

#[test]
fn another_jobs_model_and_a_missing_one_are_refused() {
    let sandbox = sandbox();
    let generate = |job: &str| sandbox.run(&format!("generate {job} --prompt one --max_new_tokens 1"));
    sandbox.write("other.yaml", sandbox.read("job.yaml") + "learning_rate: 1e-3\n");
    sandbox.run("train job.yaml --save_strategy no --save_model_dir saved").succeeded();
    generate("job.yaml").failed(1, "out holds no model");
    generate("other.yaml --save_model_dir saved").failed(1, "another job, whose learning_rate was");
    generate("job.yaml --output_dir new --save_model_dir dense").failed(1, "a model that this job did not save");
    sandbox.write("job.yaml", sandbox.read("job.yaml").replace("moe", "dense"));
    generate("job.yaml --save_model_dir saved").failed(1, "whose model_name_or_path was");
}

#[test]
fn lora_keys_without_their_method_are_refused_and_steps_alone_save() {
    let sandbox = sandbox();
    sandbox.run("train job.yaml --r 16").failed(1, "add `peft_method: lora`");
    sandbox
        .run("train job.yaml --acceleration none --bnb_qlora nf4")
        .failed(1, "would turn off the plugin bitsandbytes");
    sandbox.run("train job.yaml --do_train false").failed(1, "do_train");
    sandbox.run("train job.yaml --save_strategy epoch --save_steps 1").failed(1, "save_strategy is `epoch`");
    sandbox.run("train job.yaml --save_steps 1 --max_steps 2 --per_device_train_batch_size 1").succeeded();
    assert!(sandbox.path("out/checkpoint-1").exists());
    sandbox.run("train job.yaml --output_dir b --save_steps 1 --save_strategy no").succeeded();
    assert!(!sandbox.path("b/checkpoint-1").exists());
}
