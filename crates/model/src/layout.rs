//! The decoder's parameters, and the checkpoint tensors that each is made of in each family.

use anyhow::Result;

use crate::config::{Config, ExpertsConfig};
use crate::families::MlpNames;
use crate::spec::{ParameterSpec, Spelling};

const DENSE_MLP: MlpNames =
    MlpNames { gate_up: &["mlp.gate_proj.weight", "mlp.up_proj.weight"], down: "mlp.down_proj.weight" };

/// The decoder's parameters, each as a `P`.
pub(crate) struct Weights<P> {
    pub(crate) embedding: P,
    pub(crate) layers: Vec<Layer<P>>,
    pub(crate) final_norm: Dense<P>,
    /// `None` when the embedding serves.
    pub(crate) head: Option<P>,
}

pub(crate) struct Layer<P> {
    pub(crate) attention_norm: Dense<P>,
    pub(crate) qkv: Dense<P>,
    pub(crate) qk_norm: Option<[P; 2]>,
    pub(crate) attention_output: Dense<P>,
    pub(crate) mlp_norm: Dense<P>,
    pub(crate) feed_forward: FeedForward<P>,
}

/// A projection's parameters, or a norm's.
pub(crate) struct Dense<P> {
    pub(crate) weight: P,
    pub(crate) bias: Option<P>,
}

pub(crate) enum FeedForward<P> {
    Dense(Mlp<P>),
    Sparse(Mixture<P>),
    /// GPT-NeoX's MLP, which has no gate.
    Ungated {
        up: Dense<P>,
        down: Dense<P>,
    },
    /// OpenMoE's two kinds of layer.
    TripleDense(TripleMlp<P>),
    TripleSparse(TripleMixture<P>),
}

#[derive(Clone)]
pub(crate) struct TripleMlp<P> {
    pub(crate) gates: P,
    pub(crate) up: P,
    pub(crate) down: P,
}

pub(crate) struct TripleMixture<P> {
    pub(crate) router: P,
    pub(crate) experts: TripleMlp<P>,
    pub(crate) extra_norm: Dense<P>,
    pub(crate) extra_mlp: TripleMlp<P>,
}

pub(crate) struct Mlp<P> {
    pub(crate) gate_up: Dense<P>,
    pub(crate) down: Dense<P>,
}

pub(crate) struct Mixture<P> {
    pub(crate) router: P,
    pub(crate) gate_up: P,
    pub(crate) down: P,
    pub(crate) shared_expert: Option<Mlp<P>>,
    pub(crate) shared_expert_gate: Option<P>,
}

type Make<'a, P> = &'a mut dyn FnMut(ParameterSpec) -> Result<P>;

impl<P> Weights<P> {
    /// Calls `make` for each parameter, from the bottom of the model to the top.
    pub(crate) fn build(config: &Config, make: Make<P>) -> Result<Self> {
        let (mut builder, names) = (Builder { config, make, layer: None }, config.family.dialect);
        // Some writers keep only the head's name for a tied matrix.
        let aliases = [&[names.embedding][..], if config.tied { names.head } else { &[] }].concat();
        let embedding = builder.token_matrix("embedding", &aliases)?;
        let layers = (0..config.layers.len()).map(|index| builder.layer(index)).collect::<Result<_>>()?;
        builder.layer = None;
        let final_norm = builder.norm("final_norm", names.final_norm)?;
        let head = (!config.tied).then(|| builder.token_matrix("head", names.head)).transpose()?;
        Ok(Self { embedding, layers, final_norm, head })
    }
}

struct Builder<'a, P> {
    config: &'a Config,
    make: Make<'a, P>,
    layer: Option<usize>,
}

impl<P> Builder<'_, P> {
    fn layer(&mut self, index: usize) -> Result<Layer<P>> {
        self.layer = Some(index);
        if self.config.gpt_neox.is_some() {
            return self.gpt_neox_layer();
        }
        let Config { hidden, attention, .. } = self.config;
        let (queries, keys) = (attention.query_width(), attention.key_width());
        let qkv = [
            ("self_attn.q_proj.weight", queries),
            ("self_attn.k_proj.weight", keys),
            ("self_attn.v_proj.weight", keys),
        ];
        let output = [("self_attn.o_proj.weight", *hidden)];
        let is_openmoe = self.config.openmoe.is_some();
        Ok(Layer {
            attention_norm: self.norm("attention_norm", "input_layernorm.weight")?,
            qkv: self.dense("qkv", &qkv, *hidden, attention.qkv_bias)?,
            qk_norm: match attention.qk_norm_widths() {
                Some([query, key]) => Some([
                    self.whole("query_norm", &["self_attn.q_norm.weight"], &[query])?,
                    self.whole("key_norm", &["self_attn.k_norm.weight"], &[key])?,
                ]),
                None => None,
            },
            attention_output: self.dense("attention_output", &output, queries, attention.output_bias)?,
            mlp_norm: self.norm("mlp_norm", "post_attention_layernorm.weight")?,
            feed_forward: match self.config.experts.as_ref().filter(|_| self.config.layers[index].sparse) {
                Some(experts) if is_openmoe => FeedForward::TripleSparse(self.triple_mixture(experts.count)?),
                None if is_openmoe => FeedForward::TripleDense(self.triple_mlp("mlp")?),
                Some(experts) => FeedForward::Sparse(self.mixture(experts)?),
                None => FeedForward::Dense(self.mlp("mlp", &DENSE_MLP, self.config.intermediate)?),
            },
        })
    }

    /// Its `qkv` stays as it is stored: each head's query, key and value together.
    fn gpt_neox_layer(&mut self) -> Result<Layer<P>> {
        let Config { hidden, intermediate: width, .. } = *self.config;
        let bias = self.config.attention.qkv_bias;
        Ok(Layer {
            attention_norm: self.norm("attention_norm", "input_layernorm.weight")?,
            qkv: self.dense("qkv", &[("attention.query_key_value.weight", 3 * hidden)], hidden, bias)?,
            qk_norm: None,
            attention_output: self.dense("attention_output", &[("attention.dense.weight", hidden)], hidden, bias)?,
            mlp_norm: self.norm("mlp_norm", "post_attention_layernorm.weight")?,
            feed_forward: FeedForward::Ungated {
                up: self.dense("mlp.up", &[("mlp.dense_h_to_4h.weight", width)], hidden, true)?,
                down: self.dense("mlp.down", &[("mlp.dense_4h_to_h.weight", hidden)], width, true)?,
            },
        })
    }

    fn norm(&mut self, name: &str, weight: &str) -> Result<Dense<P>> {
        let (shape, bias) = ([self.config.hidden], self.config.gpt_neox.map(|_| weight.replace(".weight", ".bias")));
        Ok(Dense {
            weight: self.whole(name, &[weight], &shape)?,
            bias: bias.map(|bias| self.whole(&format!("{name}.bias"), &[&bias], &shape)).transpose()?,
        })
    }

    fn mixture(&mut self, experts: &ExpertsConfig) -> Result<Mixture<P>> {
        let names = self.config.family.moe.expect("a family with experts names them");
        let (count, hidden, width) = (experts.count, self.config.hidden, experts.intermediate);
        let [published, stacked] = &names.experts;
        let shared = names.shared_expert.as_ref().zip(experts.shared_intermediate);
        Ok(Mixture {
            router: self.whole("router", &names.router, &[count, hidden])?,
            gate_up: self.experts(
                "experts.gate_up",
                [published.gate_up, stacked.gate_up],
                [count, 2 * width, hidden],
            )?,
            down: self.experts("experts.down", [&[published.down], &[stacked.down]], [count, hidden, width])?,
            shared_expert: shared.map(|(names, width)| self.mlp("shared_expert", names, width)).transpose()?,
            shared_expert_gate: match names.shared_expert_gate {
                Some(gate) => Some(self.whole("shared_expert_gate", &[gate], &[1, hidden])?),
                None => None,
            },
        })
    }

    /// These experts are stored with their inputs along the rows, and are multiplied that way.
    fn triple_mixture(&mut self, count: usize) -> Result<TripleMixture<P>> {
        let Config { hidden, intermediate: width, .. } = *self.config;
        Ok(TripleMixture {
            router: self.whole("router", &["mlp.gate_weight"], &[count, hidden])?,
            experts: TripleMlp {
                gates: self.whole("experts.gates", &["mlp.experts.wi_gate"], &[count, hidden, 2 * width])?,
                up: self.whole("experts.up", &["mlp.experts.wi_up"], &[count, hidden, width])?,
                down: self.whole("experts.down", &["mlp.experts.wo"], &[count, width, hidden])?,
            },
            extra_norm: self.norm("extra_norm", "pre_extra_mlp_layernorm.weight")?,
            extra_mlp: self.triple_mlp("extra_mlp")?,
        })
    }

    fn triple_mlp(&mut self, name: &str) -> Result<TripleMlp<P>> {
        let Config { hidden, intermediate: width, .. } = *self.config;
        let mut part = |part, shape: [usize; 2]| {
            self.whole(&format!("{name}.{part}.weight"), &[&format!("{name}.{part}_proj.weight")], &shape)
        };
        Ok(TripleMlp {
            gates: part("gate", [2 * width, hidden])?,
            up: part("up", [width, hidden])?,
            down: part("down", [hidden, width])?,
        })
    }

    fn experts(&mut self, name: &str, spellings: [&[&str]; 2], shape: [usize; 3]) -> Result<P> {
        let [count, rows, columns] = shape;
        let spell = |names: &[&str]| {
            let tensors = |shape: &[usize]| Spelling::of(names.iter().map(|&name| (name.to_owned(), shape.to_vec())));
            match names[0].contains('*') {
                true => tensors(&[rows / names.len(), columns]).repeated(count),
                false => tensors(&shape),
            }
        };
        self.parameter(name, &shape, spellings.map(spell).into())
    }

    fn mlp(&mut self, name: &str, names: &MlpNames, width: usize) -> Result<Mlp<P>> {
        let (hidden, bias) = (self.config.hidden, self.config.mlp_bias);
        let gate_up: Vec<_> = names.gate_up.iter().map(|&part| (part, 2 * width / names.gate_up.len())).collect();
        Ok(Mlp {
            gate_up: self.dense(&format!("{name}.gate_up"), &gate_up, hidden, bias)?,
            down: self.dense(&format!("{name}.down"), &[(names.down, hidden)], width, bias)?,
        })
    }

    /// One projection that joins the `parts`, each a weight's name and its number of outputs.
    fn dense(&mut self, name: &str, parts: &[(&str, usize)], inputs: usize, bias: bool) -> Result<Dense<P>> {
        let outputs = parts.iter().map(|(_, outputs)| outputs).sum();
        let weights = Spelling::of(parts.iter().map(|&(part, outputs)| (part.to_owned(), vec![outputs, inputs])));
        let biases =
            Spelling::of(parts.iter().map(|&(part, outputs)| (part.replace(".weight", ".bias"), vec![outputs])));
        Ok(Dense {
            weight: self.parameter(&format!("{name}.weight"), &[outputs, inputs], vec![weights])?,
            bias: bias.then(|| self.parameter(&format!("{name}.bias"), &[outputs], vec![biases])).transpose()?,
        })
    }

    fn token_matrix(&mut self, name: &str, aliases: &[&str]) -> Result<P> {
        let Config { vocabulary, hidden, .. } = *self.config;
        self.parameter(name, &[self.config.padded_vocabulary(), hidden], single(aliases, &[vocabulary, hidden]))
    }

    fn whole(&mut self, name: &str, aliases: &[&str], shape: &[usize]) -> Result<P> {
        self.parameter(name, shape, single(aliases, shape))
    }

    fn parameter(&mut self, name: &str, shape: &[usize], mut spellings: Vec<Spelling>) -> Result<P> {
        let is_packable = self.layer.is_some() && (shape.len() == 3 || name.ends_with(".weight"));
        let mut name = name.to_owned();
        if let Some(layer) = self.layer {
            name.insert_str(0, &format!("layers.{layer}."));
            for (tensor, _) in spellings.iter_mut().flat_map(|spelling| &mut spelling.tensors) {
                tensor.insert_str(0, &format!("{}.{layer}.", self.config.family.dialect.layers));
            }
        }
        (self.make)(ParameterSpec {
            name,
            shape: shape.to_vec(),
            layer: self.layer,
            expert: shape.len() == 3,
            is_packable,
            part: None,
            spellings,
        })
    }
}

/// One tensor under any of several names.
fn single(aliases: &[&str], shape: &[usize]) -> Vec<Spelling> {
    aliases.iter().map(|&name| Spelling::of([(name.to_owned(), shape.to_vec())])).collect()
}
