//! From ggml's nodes to Kukri's calls. A node is supported if it translates, so the two cannot disagree.

mod attention;
mod elementwise;
mod experts;
mod moves;
mod operands;
mod products;
mod recurrent;
mod rows;

pub use products::weight_rank;

use crate::flow::Flow;
use crate::node::{Node, require};
use kukri::{Device, Indices, Memory, Result, Tensor, Weight};
use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::Mutex;

/// Tensors of one value, by its bits. Making one waits for the device, which recording otherwise need not.
pub type Constants = Mutex<HashMap<u32, Tensor>>;

pub struct Translation<'a> {
    device: &'a Device,
    constants: &'a Constants,
    /// `None` while a node is tried out, when its tensors have no memory yet.
    flow: Option<&'a Flow<'a>>,
    weights: &'a HashMap<Node<'a>, Weight>,
    temporaries: RefCell<HashMap<Node<'a>, Memory>>,
    /// The ids of experts, where they are not a view of a whole sorted row.
    choices: RefCell<HashMap<Node<'a>, Indices>>,
    /// The temporaries whose memory is another tensor's.
    guests: RefCell<HashSet<Node<'a>>>,
    /// The views of temporaries that have another layout or type than ggml's.
    moved_views: RefCell<HashMap<Node<'a>, Tensor>>,
}

/// Makes the calls for a run of steps that Kukri has one operation for, and returns their number, which may be zero.
type Idiom<'a> = fn(&Translation<'a>, &[Node<'a>]) -> Result<usize>;

impl<'a> Translation<'a> {
    const IDIOMS: &'a [Idiom<'a>] = &[
        Self::router,
        Self::mixture,
        Self::biased_experts,
        Self::attention_for_product,
        Self::only_row,
        Self::twin_norms,
        Self::affine_norm,
        Self::joined_tokens,
        Self::activated_convolution,
        Self::delta_rule_to_cache,
        Self::chain,
    ];

    /// Makes the calls for a graph, with `weights` for the leaves that are packed.
    pub fn run(
        device: &'a Device,
        constants: &'a Constants,
        flow: &'a Flow<'a>,
        weights: &'a HashMap<Node<'a>, Weight>,
    ) -> Result<()> {
        let (temporaries, choices, guests, moved_views) = Default::default();
        let translation =
            Translation { device, constants, flow: Some(flow), weights, temporaries, choices, guests, moved_views };
        let mut steps = &flow.steps[..];
        while let Some(&step) = steps.first() {
            let mut taken = Self::IDIOMS.iter().map(|idiom| idiom(&translation, steps));
            let taken =
                taken.find(|taken| !matches!(taken, Ok(0))).unwrap_or_else(|| translation.node(step).map(|()| 1));
            steps = &steps[taken?..];
        }
        Ok(())
    }

    /// Makes the calls for one node, on tensors of its shapes.
    pub fn try_out(device: &Device, node: Node) -> Result<()> {
        let (constants, weights, temporaries, choices, guests, moved_views) = Default::default();
        let (constants, weights) = (&constants, &weights);
        Translation { device, constants, flow: None, weights, temporaries, choices, guests, moved_views }.node(node)
    }

    fn node(&self, node: Node<'a>) -> Result<()> {
        type Call<'a> = fn(&Translation<'a>, Node<'a>) -> Result<()>;
        // With the parameters and the sources that each is known to have. A later ggml may give a meaning to more.
        let (call, parameters, sources): (Call<'a>, usize, usize) = match node.op() {
            "MUL_MAT" => (Self::product, 4, 2),
            "MUL_MAT_ID" => (Self::product, 4, 3),
            "FLASH_ATTN_EXT" => (Self::attention, 5, 5),
            "SOFT_MAX" => (Self::softmax, 2, 3),
            "ROPE" => (Self::rope, 16, 3),
            "NORM" | "RMS_NORM" | "L2_NORM" => (Self::norm, 1, 1),
            "SUM_ROWS" | "MEAN" => (Self::sum, 0, 1),
            "ARGSORT" | "TOP_K" | "ARGMAX" => (Self::sort, 1, 1),
            "GET_ROWS" => (Self::gather, 0, 2),
            "SET_ROWS" => (Self::scatter, 0, 3),
            "ADD_ID" => (Self::add_rows, 0, 3),
            "CPY" | "CONT" | "DUP" => (Self::copy, 0, 2),
            "CONCAT" => (Self::concatenate, 1, 2),
            "REPEAT" => (Self::repeat, 0, 1),
            "PAD" => (Self::pad, 8, 1),
            "SSM_CONV" => (Self::convolution, 0, 2),
            "GATED_DELTA_NET" => (Self::delta_rule, 1, 6),
            "ADD" | "SUB" | "MUL" | "DIV" => (Self::elementwise, 0, 2),
            "REGLU" | "GEGLU" | "GEGLU_QUICK" | "SWIGLU" | "SWIGLU_OAI" | "SWIGLU_CLAMP" => (Self::gated_unit, 4, 2),
            _ => (Self::elementwise, 2, 1),
        };
        require(node.0.parameters[parameters..].iter().all(|&value| value == 0), "an unknown parameter")?;
        require(node.sources().all(|(slot, _)| slot < sources), "an unknown source")?;
        call(self, node)
    }

    /// Whether a node's memory is a temporary that steps read just `count` times.
    fn is_read(&self, node: Node<'a>, count: usize) -> bool {
        self.flow.and_then(|flow| flow.reads(node)) == Some(count)
    }

    /// Whether a step is a source of the next, with its shape, and of no other.
    fn feeds(&self, step: Node<'a>, next: Node<'a>) -> bool {
        let is_source = next.sources().any(|(_, source)| source == step) && next.shape() == step.shape();
        is_source && step.root() == step && step.type_name() == "f32" && self.is_read(step, 1)
    }
}
