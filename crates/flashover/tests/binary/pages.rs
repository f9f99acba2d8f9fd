//! The page that a run leaves, and the one that compares several.

use serde_json::Value;

use crate::sandbox::Sandbox;

fn runs_on(page: &str) -> Vec<Value> {
    let data = page.split_once("application/json\">").unwrap().1.split_once("</script>").unwrap().0;
    serde_json::from_str::<Value>(data).unwrap()["runs"].as_array().unwrap().clone()
}

#[test]
fn a_page_has_the_whole_run_with_its_base_models_routing_and_keeps_text_as_text() {
    let (sandbox, name) = (Sandbox::with_fixture("mixtral"), "</script><b>");
    let job = format!("train job.json --save_strategy steps --save_steps 2 --run_name {name}");
    sandbox.run(&format!("{job} --max_steps 2")).succeeded();
    let first = runs_on(&sandbox.read("out/training.html")).remove(0);
    sandbox.run(&format!("{job} --max_steps 4")).succeeded();
    let whole = runs_on(&sandbox.read("out/training.html")).remove(0);
    assert!(whole["job"]["run_name"] == name && whole["routing"][0] == first["routing"][0], "{whole}");
    assert_eq!(Vec::from_iter(whole["routing"].as_array().unwrap().iter().map(|it| it["step"].clone())), [1, 2, 3, 4]);
    let losses = whole["curves"]["loss"].as_array().unwrap().iter().map(|point| point[1].as_f64().unwrap());
    assert_eq!(Vec::from_iter(losses), sandbox.logged("out", "loss"));

    sandbox.write("other/trainer_state.json", r#"{"log_history": [{"step": 10, "loss": 0.5}]}"#);
    let runs = runs_on(sandbox.run("compare out other").succeeded());
    assert!(runs[0] == whole && runs[1]["curves"]["loss"][0][1] == 0.5, "{runs:?}");
    sandbox.run("compare out model").failed(1, "model has no training.html");
}
