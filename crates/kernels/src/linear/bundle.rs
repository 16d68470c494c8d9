//! Products that read the same tokens through the same prologue, and so stage them once.

use super::job::Jobs;
use super::pipelined::Part;
use super::{Call, Plan, Question};
use crate::{Kernel, Launch};

/// Each call is its own only piece.
#[derive(Clone, Copy, Debug)]
pub struct Bundle<'a>(pub &'a [Call]);

impl Bundle<'_> {
    /// What the planner is asked, unless one launch cannot take these calls.
    pub fn question(&self) -> Option<Question> {
        let is_simple = |call: &Call| {
            !call.is_grouped() && call.addresses.columns.is_none() && call.problem().m as usize == call.op.m()
        };
        (self.0.len() > 1 && self.0.iter().all(is_simple))
            .then(|| Question::Bundle(self.0.iter().map(Call::problem).collect()))
    }

    pub fn scratch_bytes(&self, plans: &[Plan]) -> usize {
        self.0.iter().zip(plans).map(|(call, plan)| call.scratch_bytes(plan)).max().unwrap_or(0)
    }

    /// For the plans that answer [`Bundle::question`].
    pub fn joint_launches(&self, plans: &[Plan], scratch: u64) -> Vec<Launch> {
        let (mut staging, mut parts) = (None, Vec::new());
        for (call, plan) in self.0.iter().zip(plans) {
            let (stage, product) = call.round(plan, 0, scratch);
            staging = stage;
            parts.extend(call.part(plan, product, Jobs::Tiles));
        }
        staging.into_iter().chain([Part::launch(&parts)]).collect()
    }

    /// For each call's own plan.
    pub fn launches(&self, plans: &[Plan], scratch: u64) -> Vec<Launch> {
        let (mut all, mut staged) = (Vec::new(), None);
        for (call, plan) in self.0.iter().zip(plans) {
            let launches = call.launches(plan, scratch);
            let staging = |launch: &Launch| {
                matches!(launch.kernel, Kernel::Stage(_)).then(|| (launch.kernel, launch.scalars.clone()))
            };
            let is_staged = staged.is_some() && staged == staging(&launches[0]);
            staged = launches.iter().rev().find_map(staging);
            all.extend(launches.into_iter().skip(is_staged.into()));
        }
        all
    }
}
