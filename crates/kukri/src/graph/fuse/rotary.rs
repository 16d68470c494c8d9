//! The norms, RoPE and cache writes of Q, K and V become one step.

use crate::graph::program::Program;
use crate::step::{Op, Step};
use kukri_kernels::layer::rotary::CHAINS;
use kukri_ops::layer::{Kind, LayerOp};

fn is_rope(step: &Step) -> bool {
    matches!(step.op, Op::Layer(LayerOp { kind: Kind::Rope(_), .. }))
}

fn is_norm(step: &Step) -> bool {
    matches!(step.op, Op::Layer(LayerOp { kind: Kind::Reduce(..), .. }))
}

fn is_scatter(step: &Step) -> bool {
    matches!(step.op, Op::Quantize(_) | Op::Layer(LayerOp { kind: Kind::Scatter(_), .. }))
}

/// The places of the longest chain about a RoPE that the backend takes, or of a scatter alone.
fn chain_at(program: &Program, at: usize) -> Option<Vec<usize>> {
    let (steps, step) = (&program.steps, &program.steps[at]);
    (is_rope(step) || is_scatter(step)).then_some(())?;
    let feeds = |from: usize, to: usize| {
        let between = &steps[from].outputs[0];
        let uses = [from, to].map(|at| steps[at].operands().filter(|operand| operand.is(between)).count());
        uses == [1, 1] && steps[to].input(0).is(between)
    };
    let norm = is_rope(step).then(|| program.sole_source(step.input(0), at)).flatten();
    let norm = norm.filter(|&from| is_norm(&steps[from]) && feeds(from, at));
    let scatter = is_rope(step).then(|| program.readers(&step.outputs[0], at)?.try_into().ok()).flatten();
    let scatter = scatter.map(|[to]: [usize; 1]| to).filter(|&to| is_scatter(&steps[to]) && feeds(at, to));
    let choices = [[norm, scatter], [norm, None], [None, scatter], [None, None]];
    choices.into_iter().map(|[norm, scatter]| Vec::from_iter(norm.into_iter().chain([at]).chain(scatter))).find(
        |places| {
            let (last, earlier) = places.split_last().expect("it has the step itself");
            let overwrites = earlier.iter().any(|&at| program.is_used(&steps[*last].outputs[0], at..at + 1));
            !overwrites && step.device.0.fuses_chain(&Vec::from_iter(places.iter().map(|&at| &*steps[at])))
        },
    )
}

/// Whether the chains could all run at once, in the place of their last step.
fn can_meet(program: &Program, chains: &[Vec<usize>]) -> bool {
    let end = chains.iter().flatten().max().map_or(0, |last| last + 1);
    chains.iter().all(|chain| {
        let passes = |at: usize, other: usize| chain.contains(&other) || program.can_move(at, other..other + 1);
        chain.iter().all(|&at| (at + 1..end).all(|other| passes(at, other)))
    })
}

/// Starts with a RoPE or a scatter, and takes on those that follow before its result is used.
pub(super) fn chains(program: &mut Program, at: usize) -> Option<()> {
    let mut chains = vec![chain_at(program, at)?];
    let last = *chains[0].last()?;
    let result = &program.steps[last].outputs[0];
    for later in
        (at + 1..program.steps.len()).take_while(|&later| later <= last || !program.is_used(result, later..later + 1))
    {
        let is_free = chains.len() < CHAINS && !chains.iter().flatten().any(|&taken| taken == later);
        if let Some(chain) = is_free.then(|| chain_at(program, later)).flatten() {
            chains.push(chain);
            chains.truncate(chains.len() - usize::from(!can_meet(program, &chains)));
        }
    }
    let places: Vec<usize> = chains.concat();
    if places.len() < 2 || !can_meet(program, &chains) {
        return None;
    }
    let chains: Vec<Vec<Step>> =
        chains.iter().map(|chain| chain.iter().map(|&at| Step::clone(&program.steps[at])).collect()).collect();
    // All but a chain's first step read a buffer that no longer exists.
    let inputs =
        chains.iter().flat_map(|chain| chain.iter().enumerate().flat_map(|(index, step)| &step.inputs[index.min(1)..]));
    let step = Step {
        device: program.steps[at].device.clone(),
        inputs: inputs.cloned().collect(),
        outputs: chains.iter().filter_map(|chain| Some(chain.last()?.outputs[0].clone())).collect(),
        op: Op::Fused(program.steps[at].device.0.join_chains(chains)),
    };
    program.replace(places.iter().copied().max()?, step, &places);
    Some(())
}
