use proptest::prelude::*;
use serde::Deserialize;
use serde_json::json;

use super::*;
use crate::registry::in_order;
use crate::testing::{assert_refused, job};
use crate::{AccelerationPlugin, LayerSet, PluginKey, Values};

/// Does what its settings say.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Probe {
    /// Fills the sampling slot with an order that starts at this.
    first: Option<usize>,
    /// The same, by default.
    suggests: Option<usize>,
    loads: bool,
    unfit: bool,
    freezes: Option<LayerSet>,
    ep_degree: usize,
}

struct StartingAt(usize);

impl Sampling for StartingAt {
    fn order(&self, count: usize, _: u64) -> Vec<usize> {
        (self.0..count).chain(0..self.0).collect()
    }
}

struct NoWeights;

impl ModelLoader for NoWeights {
    fn packed_bits(&self, _: &flashover_model::ParameterSpec) -> Option<f64> {
        None
    }

    fn load(
        &self,
        _: &Checkpoint,
        _: &flashover_model::ParameterSpec,
        _: &LoadOptions,
    ) -> Result<flashover_backend::Parameter> {
        anyhow::bail!("not loaded by these tests")
    }
}

impl AccelerationPlugin for Probe {
    fn check(&self, _: &Setup) -> Result<()> {
        anyhow::ensure!(!self.unfit, "it is unfit");
        Ok(())
    }

    fn model_loader(&self, _: &Setup) -> Option<Box<dyn ModelLoader>> {
        self.loads.then(|| Box::new(NoWeights) as _)
    }

    fn augmentation(&self, setup: &mut Setup) -> Result<()> {
        if let Some(first) = self.first {
            setup.sampling = Arc::new(StartingAt(first));
        }
        setup.job.trainable_layers = self.freezes.clone();
        setup.job.run_name = Some(self.ep_degree.to_string());
        Ok(())
    }

    fn default_augmentation(&self, setup: &mut Setup) -> Result<()> {
        if let Some(first) = self.suggests {
            setup.sampling = Arc::new(StartingAt(first));
        }
        Ok(())
    }
}

const A: Registration = Registration::new::<Probe>("a").any_of(&["training.alpha", "peft.alpha"]);
const B: Registration = Registration::new::<Probe>("b").any_of(&["training.group.beta"]);
const MOE: Registration = Registration::new::<Probe>("moe")
    .any_of(&["training.moe.scattermoe"])
    .on_by_default("{ep_degree: 4}")
    .with_keys(KEYS);
const KEYS: &[PluginKey] = &[
    PluginKey::new::<Values>("probe", "A degree.").sets("training.moe.scattermoe", |value| {
        Values::in_order(value, [("ep_degree", 1.into())]).context("it takes one degree")
    }),
    PluginKey::new::<bool>("is_probed", "A switch.").defaulting_to("true"),
];

// Jobs know the keys of the plugins that are linked in.
crate::register_plugin!(MOE);

/// `plugins` is the YAML under that key of a framework file, or empty for no file.
fn framework(registered: &[Registration], plugins: &str, keys: &str) -> Result<Framework> {
    let mut job = job(keys)?;
    let file = tempfile::NamedTempFile::new()?;
    if !plugins.is_empty() {
        std::fs::write(&file, format!("plugins: {plugins}"))?;
        job.acceleration_framework_config_file = Some(file.path().into());
    }
    let config = json!({
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 8, "hidden_size": 8,
        "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1,
    });
    Framework::among(&in_order(registered.to_vec())?, &job, &Config::from_json(config, "config")?, Device::Cpu, 1)
}

fn active(registered: &[Registration], plugins: &str, keys: &str) -> Vec<&'static str> {
    framework(registered, plugins, keys).unwrap().active().iter().map(|plugin| plugin.name).collect()
}

#[test]
fn any_of_activates_once_and_reads_every_form() {
    let both = "{training: {alpha: {first: 2}}, peft: {alpha: {freezes: 0}}}";
    let framework = framework(&[A, B], both, "").unwrap();
    let [only] = framework.active() else { panic!("{:?}", framework.active()) };
    assert_eq!(only.to_string(), "plugin a is active (named) and replaces the plain sampling");
    assert_eq!(framework.setup().sampling.order(3, 0), [2, 0, 1]);
    assert_eq!(framework.setup().job.trainable_layers, "0".parse().ok());
}

#[test]
fn all_of_needs_every_path() {
    let needy = Registration::new::<Probe>("needy").all_of(&["training.needy", "training.group"]);
    assert_eq!(active(&[needy, B], "{training: {needy: {}, group: {beta: {}}}}", ""), ["b", "needy"]);
    assert_eq!(active(&[needy, B], "{training: {group: {beta: {}}}}", ""), ["b"]);
    assert_refused(framework(&[needy, B], "{training: {needy: {}}}", ""), "also needs `training.group`");
}

#[test]
fn acceleration_decides_which_unnamed_plugins_run() {
    let registered = [A, B.implied_by(|job| job.plugin_key("is_probed") == Some(true)), MOE];
    let file = "{training: {alpha: {}}}";
    assert_eq!(active(&registered, "", ""), ["b", "moe"]);
    assert_eq!(active(&registered, "", "probe: false"), ["b"]);
    assert_eq!(active(&registered, file, ""), ["a", "b", "moe"]);
    assert_eq!(active(&registered, "{training: {moe: {scattermoe: false}}}", ""), ["b"]);
    assert_eq!(active(&registered, file, "acceleration: listed"), ["a", "b"]);
    assert_eq!(active(&registered, file, "acceleration: listed\nis_probed: 'no'"), ["a"]);
    assert!(active(&registered, file, "acceleration: none").is_empty());
}

#[test]
fn acceleration_none_spares_a_watcher_and_hides_no_change_of_results() {
    let file = "{training: {alpha: {}}}";
    assert_eq!(active(&[A.not_acceleration()], file, "acceleration: none"), ["a"]);
    assert_eq!(active(&[A.tracker_named("mlflow")], "", "acceleration: none\nreport_to: MLflow"), ["a"]);
    assert_refused(framework(&[A.changing_results()], file, "acceleration: none"), "changes the result");
    assert_refused(framework(&[A.changing_results()], "{training: {alpha: null}}", ""), "is null");
}

#[test]
fn a_key_replaces_its_section_and_an_empty_section_has_the_default_settings() {
    let degree = |section: &str, keys: &str| {
        let framework = framework(&[MOE], &format!("{{training: {{moe: {{scattermoe: {section}}}}}}}"), keys);
        framework.unwrap().setup().job.run_name.clone()
    };
    assert_eq!([degree("{ep_degree: 8}", ""), degree("{}", "")], ["8", "4"].map(|it| Some(it.into())));
    for (value, seen) in [("['2']", Some("2")), ("'True'", Some("1")), ("false", None)] {
        assert_eq!(degree("{ep_degree: 8}", &format!("probe: {value}")).as_deref(), seen);
    }
    assert_refused(framework(&[MOE], "", "probe: [1, 2]"), "probe is [1,2]: it takes one degree");
    assert_refused(job("is_probed: maybe"), "job.yaml: is_probed: expected");
}

#[test]
fn a_named_plugin_displaces_an_automatic_one_before_or_after_it() {
    for (named, automatic) in [(A.after(&["b"]), B), (A, B.after(&["a"]))] {
        let registered = [named, automatic.on_by_default("{first: 1}")];
        let framework = framework(&registered, "{training: {alpha: {first: 2}}}", "acceleration: auto").unwrap();
        assert_eq!(framework.setup().sampling.order(3, 0)[0], 2);
        assert!(framework.active().iter().all(|plugin| plugin.slots.is_empty() != plugin.named));
    }
}

#[test]
fn what_a_named_plugin_fills_by_default_gives_way_to_another_named_one() {
    for registered in [[A.after(&["b"]), B], [A, B.after(&["a"])]] {
        let first_with = |beta| {
            let plugins = format!("{{training: {{alpha: {{suggests: 1}}, group: {{beta: {beta}}}}}}}");
            framework(&registered, &plugins, "").unwrap().setup().sampling.order(3, 0)[0]
        };
        assert_eq!([first_with("{}"), first_with("{first: 2}")], [1, 2]);
    }
}

#[test]
fn a_misfit_is_refused_when_named_and_skipped_when_automatic() {
    let mixtral_only = A.restricted_to(&["MixtralForCausalLM"]).on_by_default("{}");
    assert!(active(&[mixtral_only, B.on_by_default("{unfit: true}")], "", "").is_empty());
    assert_refused(framework(&[mixtral_only], "{peft: {alpha: {}}}", ""), "the model is LlamaForCausalLM");
    assert_refused(framework(&[A], "{peft: {alpha: {unfit: yes}}}", ""), "plugin a does not fit this job: it is unfit");
}

#[test]
fn mistakes_in_the_file_name_the_path_and_the_remedy() {
    for (plugins, expected) in [
        ("null", "`plugins` is missing or empty"),
        ("{}", "`plugins` is missing or empty"),
        ("{training: {alpha: null}}", "`plugins` is missing or empty"),
        ("[alpha]", "`plugins` must be a mapping"),
        ("{}\nplugin: {}", "did you mean `plugins`?"),
        ("{training: {alhpa: {}}}", "unknown plugin path `training.alhpa`; did you mean `training.alpha`?"),
        ("{peft: {alhpa: {}}}", "did you mean `peft.alpha`?"),
        ("{training: {beta: {}}}", "did you mean `training.group.beta`?"),
        ("{training: {alpha: {frist: 1}}}", "training.alpha: unknown key `frist`; did you mean `first`?"),
        ("{training: {alpha: 3}}", "must hold settings"),
        ("{training: {alpha: {}}, training.alpha: {}}", "given twice"),
        ("{training: {alpha: {first: 1}}, peft: {alpha: {first: 2}}}", "disagree about `first`"),
        ("{training: {alpha: {first: 1}, group: {beta: {first: 2}}}}", "a and b both fill the sampling slot"),
        ("{training: {alpha: {loads: true}, group: {beta: {loads: true}}}}", "a and b both load the model"),
    ] {
        assert_refused(framework(&[A, B], plugins, ""), expected);
    }
}

#[test]
fn contradicting_registrations_are_diagnosed() {
    for (registered, expected) in [
        (vec![Registration::new::<Probe>("pathless")], "pathless registers no path"),
        (vec![A, A.any_of(&["other"])], "two plugins are named a"),
        (vec![A, B.any_of(&["peft.alpha"])], "a and b both register `peft.alpha`"),
        (vec![A, B.any_of(&["peft.alpha.inner"])], "both register"),
        (vec![MOE, B.with_keys(KEYS)], "the key `probe` of the plugin b is taken"),
        (vec![B.with_keys(KEYS)], "no path of the plugin b"),
        (vec![A.after(&["b"]), B.after(&["a"])], "cycle (a after b; b after a)"),
    ] {
        let message = in_order(registered).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn the_order_is_the_declared_one_however_plugins_are_linked_or_written(
        registered in Just(vec![A.after(&["moe", "unlinked"]), B, MOE]).prop_shuffle(),
        sections in Just(vec!["alpha: {}", "group: {beta: {}}", "moe: {scattermoe: {}}"]).prop_shuffle(),
    ) {
        let file = format!("{{training: {{{}}}}}", sections.join(", "));
        prop_assert_eq!(active(&registered, &file, ""), ["b", "moe", "a"]);
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn a_path_activates_its_plugin_however_it_is_nested_and_any_other_is_refused(
        parts in prop::collection::vec(prop::sample::select(vec!["training", "group", "beta", "bet"]), 1..5),
        nests in any::<[bool; 4]>(),
    ) {
        let wrap = |inner: String, (part, nests): (&&str, bool)| match nests {
            true => format!("{part}: {{{inner}}}"),
            false => format!("{part}.{inner}"),
        };
        let (last, groups) = parts.split_last().unwrap();
        let file = format!("{{{}}}", groups.iter().zip(nests).rev().fold(format!("{last}: true"), wrap));
        match framework(&[A, B], &file, "") {
            Ok(framework) => {
                prop_assert_eq!(parts, ["training", "group", "beta"]);
                prop_assert_eq!(framework.active().iter().map(|plugin| plugin.name).collect::<Vec<_>>(), ["b"]);
            }
            Err(error) => prop_assert!(flashover_files::is_mistake(&error) && parts != ["training", "group", "beta"]),
        }
    }
}

/// Fills the activation slot, as a plugin does that knows of no feature.
#[derive(Deserialize)]
struct Silent {}

impl flashover_slots::Activation for Silent {
    fn swiglu(&self, _: flashover_backend::Tensor) -> Result<flashover_slots::Traced<1, 1>> {
        anyhow::bail!("not run by these tests")
    }
}

impl AccelerationPlugin for Silent {
    fn augmentation(&self, setup: &mut Setup) -> Result<()> {
        setup.slots.activation = Arc::new(Self {});
        Ok(())
    }
}

#[test]
fn a_slot_that_does_not_answer_takes_no_model_with_a_feature() {
    let silent = Registration::new::<Silent>("silent").any_of(&["custom.silent"]).on_by_default("{}");
    let pythia = json!({
        "architectures": ["GPTNeoXForCausalLM"], "model_type": "gpt_neox", "vocab_size": 8, "hidden_size": 8,
        "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1,
    });
    let pythia = Config::from_json(pythia, "config").unwrap();
    let slots = |registration, device| {
        let framework = Framework::among(&[registration], &job(device)?, &pythia, Device::Cpu, 1)?;
        anyhow::Ok((framework.active()[0].slots.clone(), Slot::Activation.is_plain(&framework.setup().slots)))
    };
    assert_eq!(slots(silent, "device: cpu").unwrap(), (vec!["activation"], false));
    assert_eq!(slots(silent, "device: cuda").unwrap(), (vec![], true));
    let refusal = slots(silent.needed_by(|_| true), "device: cuda").unwrap_err().to_string();
    assert!(refusal.contains("does not support float32 on a GPU, which GPTNeoXForCausalLM needs"), "{refusal}");
}

/// A rotary embedding that may take its positions from the sequences' bounds, among two ranks that share them.
#[derive(Deserialize)]
struct Turning {}

impl flashover_slots::Rotary for Turning {
    fn forward(
        &self,
        _: flashover_backend::Tensor,
        _: &flashover_slots::Heads,
        _: &flashover_slots::RotaryTable,
        _: &flashover_slots::Sequences,
    ) -> Result<flashover_slots::Traced<1, 1>> {
        anyhow::bail!("not run by these tests")
    }
}

impl AccelerationPlugin for Turning {
    fn augmentation(&self, setup: &mut Setup) -> Result<()> {
        (setup.slots.rotary, setup.context_size) = (Arc::new(Self {}), 2);
        Ok(())
    }
}

#[test]
fn a_rotary_embedding_that_does_not_answer_takes_no_shared_sequences() {
    let turning = Registration::new::<Turning>("turning").any_of(&["custom.turning"]).on_by_default("{}");
    let refusal = framework(&[turning], "", "").err().unwrap().to_string();
    assert!(refusal.contains("plugin turning does not support sequences that several ranks share"), "{refusal}");
}
