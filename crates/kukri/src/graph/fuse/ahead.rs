//! Weights that set out before their product's turn. These passes come last, and change no step's place.

use super::products::{products, products_mut};
use crate::fused::Products;
use crate::graph::program::Program;
use crate::step::{Op, Step};
use kukri_kernels::attention::{Addresses, Call};

/// With more tokens a product does not wait for its weights.
const AHEAD_TOKENS: usize = 256;

/// Each product starts the next one's weights on their way, where it is known which they are.
pub(super) fn look_ahead(program: &mut Program) {
    let places: Vec<usize> = (0..program.steps.len()).filter(|&at| products(&program.steps[at]).is_some()).collect();
    for pair in places.windows(2) {
        let [step, next] = [pair[0], pair[1]].map(|at| &program.steps[at]);
        let [op, next_op] = [step, next].map(|step| products(step).expect("the step is products").members[0]);
        let would_stay = !program.steps[pair[0]..pair[1]].iter().any(|step| floods_l2(step));
        if op.is_plain() && next_op.is_plain() && op.m() <= AHEAD_TOKENS && would_stay {
            let weights = (0..next.outputs.len()).map(|member| Products::operands(next, member).weight);
            let weights = weights.chain(&next.inputs[Products::UP]).cloned().collect();
            products_mut(&mut program.steps[pair[0]]).ahead = weights;
        }
    }
}

fn floods_l2(step: &Step) -> bool {
    let (Op::Attention(op), Ok(gpu)) = (&step.op, step.device.gpu()) else { return false };
    Call::new(*op, Addresses::default()).problem.is_long(&gpu)
}

/// Experts that follow others of the same ids load their weights while those are at work.
pub(super) fn share_ids(program: &mut Program) {
    let direct_ids = |step: &Step| {
        let is_direct = step.device.as_cuda().ok()?.has_direct_jobs(products(step)?, step);
        Products::operands(step, 0).ids.filter(|_| is_direct).cloned()
    };
    for at in 1..program.steps.len() {
        if let [Some(before), Some(own)] = [at - 1, at].map(|at| direct_ids(&program.steps[at])) {
            products_mut(&mut program.steps[at]).has_ids = before.is(&own) && !program.is_written(&own, at - 1..at);
        }
    }
}
