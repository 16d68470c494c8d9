//! What the planner is asked, in one form for a single product and for the jobs of several matrices.

use super::Plan;
use crate::linear::planner::REPRODUCIBLE_TOKENS;
use crate::linear::{Gpu, Groups, Kernels, Problem};
use kukri_ops::Precision;

/// Beyond about this many tokens a GeForce card's tensor cores fall behind its memory, unless they multiply int8.
const LONG_PROMPT_TOKENS: f64 = 32.0;

#[derive(Clone, Copy)]
pub(super) struct Work {
    pub problem: Problem,
    pub groups: Option<Groups>,
    /// Whether each job is one token, which its blocks stage.
    pub inline: bool,
}

impl Work {
    pub fn single(problem: &Problem) -> Work {
        Work { problem: *problem, groups: None, inline: problem.stages_inline() }
    }

    /// The most tokens that one job can have.
    pub fn tokens(&self) -> u32 {
        if self.inline { 1 } else { self.groups.map_or(self.problem.m, |groups| groups.tokens()) }
    }

    /// The mean tokens of a matrix.
    pub fn load(&self) -> f64 {
        self.groups.map_or(self.problem.m.into(), |groups| groups.load())
    }

    /// How many jobs to expect, in tiles of `tokens`.
    pub fn jobs(&self, tokens: u32) -> u32 {
        match self.groups {
            Some(groups) if !self.inline => groups.expected_jobs(tokens),
            _ => self.problem.m.div_ceil(tokens),
        }
    }

    pub fn quantizes(&self, gpu: &Gpu) -> bool {
        let is_long = gpu.kernels == Kernels::Int8 || self.load() > LONG_PROMPT_TOKENS;
        let wanted = is_long && gpu.kernels.may_quantize(gpu.architecture);
        wanted && self.tokens() > REPRODUCIBLE_TOKENS && self.problem.layout.has_int8_product()
    }

    fn fastest(&self, plans: impl IntoIterator<Item = Plan>, gpu: &Gpu) -> Plan {
        let timed = plans.into_iter().map(|plan| (self.estimate(&plan, gpu), plan));
        timed.min_by(|a, b| a.0.total_cmp(&b.0)).expect("the smallest tiles fit every format").1
    }
}

pub(in crate::linear) fn candidates(problem: &Problem, gpu: &Gpu) -> Vec<Plan> {
    Work::single(problem).candidates(gpu)
}

impl Problem {
    /// Whether the GPU rounds this product's activations to int8.
    pub fn quantizes(&self, gpu: &Gpu) -> bool {
        self.precision == Precision::Fast && Work::single(self).quantizes(gpu)
    }
}

impl Plan {
    /// In microseconds.
    pub(in crate::linear) fn estimate(&self, problem: &Problem, gpu: &Gpu) -> f64 {
        Work::single(problem).estimate(self, gpu)
    }
}

/// The plan for several matrices. With `lone_rows`, each row is to be a job of its own.
pub fn plan_jobs(groups: &Groups, lone_rows: bool, gpu: &Gpu) -> Plan {
    let problem = groups.problem;
    if groups.matrices == 1 && groups.used.is_none() {
        // Its tokens get the bits that they have in a single product. That of two never stages inline.
        let crate::linear::Plan::Multistage(plan) = Problem { m: problem.m.max(2), ..problem }.plan(gpu) else {
            unreachable!("the GPU runs these kernels")
        };
        return plan;
    }
    let work = Work { problem, groups: Some(*groups), inline: lone_rows };
    if groups.tokens() > REPRODUCIBLE_TOKENS {
        return work.fastest(work.candidates(gpu), gpu);
    }
    // The teams fix the order of a sum, so they are those that suit a single token, staged in either way.
    let problem = Problem { m: problem.m / groups.tokens(), ..problem };
    let [listed, inline] =
        [false, true].map(|inline| Work { problem, groups: Some(Groups { problem, ..*groups }), inline });
    let most_teams = inline.candidates(gpu).iter().map(|plan| plan.tile.teams).max().unwrap_or(u32::MAX);
    let teams =
        listed.fastest(listed.candidates(gpu).into_iter().filter(|plan| plan.tile.teams <= most_teams), gpu).tile.teams;
    work.fastest(work.candidates(gpu).into_iter().filter(|plan| plan.tile.teams == teams), gpu)
}
