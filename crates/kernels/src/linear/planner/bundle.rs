//! One launch for products that read the same tokens. They have one tile, and the blocks are dealt among them.

use super::{Gpu, Pipeline, Plan, Problem, REPRODUCIBLE_TOKENS, Slicing, reproducible_slicing};
use crate::linear::{MAX_MEMBERS, Tile};
use crate::packed::{Order, STRIP};

/// A plan for each of the problems, which differ only in their weights, if a joint launch suits them.
pub fn plan(members: &[Problem], gpu: &Gpu) -> Option<Vec<Plan>> {
    let m = members[0].m;
    let fastest = |m, slicing: Option<Slicing>| {
        let allowed = options(members, m, gpu).into_iter().filter(|it| slicing.is_none_or(|s| it.1[0].slicing() == s));
        allowed.min_by(|a, b| a.0.total_cmp(&b.0))
    };
    if m > REPRODUCIBLE_TOKENS {
        let apart: f64 = members.iter().map(|member| member.estimate(&member.plan(gpu), gpu)).sum();
        return fastest(m, None).filter(|(time, _)| *time < apart).map(|(_, plans)| plans);
    }
    let slicing = reproducible_slicing(|m| options(members, m, gpu).iter().map(|it| (it.0, it.1[0])).collect())?;
    // Launched apart they would slice K otherwise, so every count of tokens is joint or none is.
    let mut plans: Vec<_> = (1..=REPRODUCIBLE_TOKENS).map(|m| fastest(m, Some(slicing))).collect::<Option<_>>()?;
    Some(plans.swap_remove(m as usize - 1).1)
}

/// The candidates that every member's format has for all the rows, each with the slowest member's time.
pub fn options(members: &[Problem], m: u32, gpu: &Gpu) -> Vec<(f64, Vec<Plan>)> {
    let is_plain = |member: &Problem| member.layout.order() == Order::Natural && !member.gated;
    if !gpu.runs_hopper_kernels() || !(2..=MAX_MEMBERS).contains(&members.len()) || !members.iter().all(is_plain) {
        return Vec::new();
    }
    let strips: u32 = members.iter().map(Problem::strips).sum();
    // No block spans two members, and a heavier format wants fewer rows, so wider tiles than the rows need may be better.
    let sizes =
        [strips, strips + strips / 8, strips + strips / 3].into_iter().filter_map(|strips| strips.checked_mul(STRIP));
    let row_parts = |plan: &Plan| plan.pipeline().map_or(1, |pipeline| pipeline.row_parts);
    let of_size = |n: u32| {
        let lists: Vec<_> = members.iter().map(|member| Problem { m, n, ..*member }.candidates(gpu)).collect();
        let joint = |first: &Plan| {
            let like = |list: &Vec<Plan>| list.iter().copied().find(|plan| grid(plan) == grid(first));
            let plans: Vec<Plan> = lists.iter().map(like).collect::<Option<_>>()?;
            let dealt = deal(members, m, &plans)?;
            let time = |((member, plan), own): ((&Problem, &Plan), &Plan)| {
                // As if every block had what this member's have.
                let n = member.strips().div_ceil(row_parts(own)) * row_parts(plan) * STRIP;
                Problem { m, n, ..*member }.estimate(plan, gpu)
            };
            Some((members.iter().zip(&plans).zip(&dealt).map(time).fold(0.0, f64::max), dealt))
        };
        lists[0].iter().filter_map(joint).collect::<Vec<_>>()
    };
    sizes.flat_map(of_size).collect()
}

/// A plan less what depends on the format.
fn grid(plan: &Plan) -> Plan {
    let bare = |pipeline| Pipeline { weight_stages: 0, activation_stages: 0, flying_stages: 0, ..pipeline };
    match *plan {
        Plan::Streaming(tile, pipeline) => Plan::Streaming(tile, bare(pipeline)),
        Plan::Tiled(tile, pipeline) => Plan::Tiled(Tile { registers: 0, ..tile }, bare(pipeline)),
        other => other,
    }
}

/// Shares out the parts of plans that take one tile for each cluster.
fn deal(members: &[Problem], m: u32, plans: &[Plan]) -> Option<Vec<Plan>> {
    let (strips, part_blocks, pipeline) = match plans[0] {
        Plan::Streaming(tile, pipeline) => (tile.strips(), tile.split, pipeline),
        Plan::Tiled(tile, pipeline) if tile.sharers == 1 => {
            (tile.strips(), tile.split * m.div_ceil(tile.tokens), pipeline)
        }
        _ => return None,
    };
    if pipeline.row_parts.checked_mul(part_blocks)? != pipeline.blocks {
        return None;
    }
    let mut parts: Vec<u32> = members.iter().map(|member| member.strips().div_ceil(strips)).collect();
    for _ in 0..pipeline.row_parts.checked_sub(parts.iter().sum())? {
        let bytes = |at: &usize| members[*at].strips().div_ceil(parts[*at]) * members[*at].layout.tile_bytes();
        let busiest = (0..parts.len()).max_by_key(bytes)?;
        parts[busiest] += 1;
    }
    let registers = plans.iter().map(|plan| if let Plan::Tiled(tile, _) = plan { tile.registers } else { 0 }).max()?;
    let own = |(&plan, row_parts): (&Plan, u32)| {
        let dealt = |pipeline| Pipeline { row_parts, blocks: row_parts * part_blocks, ..pipeline };
        match plan {
            Plan::Streaming(tile, pipeline) => Plan::Streaming(tile, dealt(pipeline)),
            Plan::Tiled(tile, pipeline) => Plan::Tiled(Tile { registers, ..tile }, dealt(pipeline)),
            other => other,
        }
    };
    Some(plans.iter().zip(parts).map(own).collect())
}
