//! From a product of several matrices and its plan to launches.

use super::batch::axes;
use super::route::{COUNTED_ROWS, Placing, Route};
use super::{Batch, Groups, Routing};
use crate::linear::job::{ENTRY_BYTES, Jobs};
use crate::linear::scratch::STAGING_BYTES;
use crate::linear::{Call, Gain, Plan, Product};
use crate::{Kernel, Launch};
use kukri_ops::{LinearOp, View2};

/// Where the tables lie, in bytes from the start of the scratch. The staged rows come first.
struct Tables {
    jobs: usize,
    output_rows: usize,
    places: usize,
    end: usize,
}

/// A call whose rows are all the tokens of one product.
pub(in crate::linear) struct Flat {
    call: Call,
    batch: Batch,
    pub groups: Groups,
}

impl Call {
    /// Whether it needs a table of jobs, or a job for each row.
    pub(in crate::linear) fn is_grouped(&self) -> bool {
        !self.op.is_plain() || matches!(self.gain, Gain::Surveyed(_))
    }

    /// What the planner is asked, unless this is a single product. It must be one of [`Call::pieces`].
    pub fn groups(&self) -> Option<Groups> {
        self.flat().map(|flat| flat.groups)
    }

    pub(in crate::linear) fn flat(&self) -> Option<Flat> {
        let (batch, op) = self.is_grouped().then(|| Batch::flatten(&self.op, self.addresses.ids))??;
        let call = Call { op, ..*self };
        let (used, surveyed) = (self.op.ids_offset.map(|_| batch.inner.len), matches!(self.gain, Gain::Surveyed(_)));
        let groups = Groups { problem: call.problem_of(op.m()), matrices: batch.matrices, used, surveyed };
        (op.m() == 1 || op.m() * call.staged_pitch() <= STAGING_BYTES).then_some(Flat { call, batch, groups })
    }

    /// Calls that do this one's work in turn, each within the limits of a launch and of the scratch.
    pub fn pieces(self) -> Vec<Call> {
        if !self.is_grouped() || self.flat().is_some() {
            return vec![self];
        }
        let axes = axes(&self.op);
        let at = axes.iter().position(|axis| axis.len > 1).expect("one row is within the limits");
        let (axis, half) = (axes[at], axes[at].len / 2);
        let piece = |(first, len): (usize, usize)| {
            let (mut op, mut addresses) = (self.op, self.addresses);
            let rows = op.batch.get_mut(at).map_or(len, |axis| {
                axis.len = len;
                self.op.m()
            });
            let moved = |view: View2, stride: usize| View2 { rows, offset: view.offset + first * stride, ..view };
            match &mut op.ids_offset {
                Some(offset) => *offset += first * axis.weight,
                None => addresses.weights += (first * axis.weight) as u64 * self.matrix_bytes(),
            }
            let residual = op.residual.map(|residual| moved(residual, axis.residual));
            Call { op: LinearOp { x: moved(op.x, axis.x), y: moved(op.y, axis.y), residual, ..op }, addresses, ..self }
                .pieces()
        };
        [(0, half), (half, axis.len - half)].map(piece).concat()
    }
}

impl Flat {
    fn most_jobs(&self, plan: &Plan) -> u32 {
        if self.groups.is_direct(plan) {
            self.groups.problem.m
        } else {
            self.groups.most_jobs(self.groups.job_tokens(plan))
        }
    }

    fn tables(&self, plan: &Plan) -> Tables {
        let rows = self.call.op.m();
        let jobs = self.call.staged_bytes(rows);
        let output_rows = jobs + ((self.most_jobs(plan) + 1) * ENTRY_BYTES) as usize;
        Tables {
            jobs,
            output_rows,
            places: output_rows + 4 * rows,
            end: (output_rows + 8 * rows).next_multiple_of(256),
        }
    }

    pub fn scratch_bytes(&self, plan: &Plan) -> usize {
        if self.groups.is_direct(plan) { 0 } else { self.tables(plan).end }
    }

    pub fn launches(&self, plan: &Plan, scratch: u64) -> Vec<Launch> {
        let (call, rows, job_tokens) = (&self.call, self.groups.problem.m, self.groups.job_tokens(plan));
        let mut product = Product { batch: self.batch, most_jobs: self.most_jobs(plan), ..call.product(0, job_tokens) };
        if self.groups.is_direct(plan) {
            return call.multiply(plan, product, Jobs::Direct, scratch);
        }

        let (tables, staging) = (self.tables(plan), call.staging_apart());
        let at = |offset: usize| scratch + offset as u64;
        (product.jobs, product.output.rows) = (at(tables.jobs), at(tables.output_rows));
        let placing = match self.groups.used {
            None => Placing::InOrder,
            Some(_) if rows <= COUNTED_ROWS => Placing::Counted,
            Some(_) => Placing::Sorted,
        };
        let route = Route {
            stage: call.stage_into(scratch, rows, &mut product),
            batch: self.batch,
            output: product.output,
            rows,
            copies: if placing == Placing::Sorted && self.batch.inner.x == 0 { self.batch.inner.len } else { 1 },
            places: at(tables.places),
            jobs: product.jobs,
            most_jobs: product.most_jobs,
            job_tokens,
            reach: match call.gain {
                Gain::Surveyed(address) if call.decoder().takes_gain() => address,
                _ => 0,
            },
        };
        let launch = |routing, blocks, experts| {
            Launch::new(Kernel::Route(routing), blocks, Routing::shared_bytes(experts), &route)
        };
        let stage = Routing::Stage { staging, placing, y: call.op.y.dtype };
        let routing = match placing {
            Placing::InOrder => vec![launch(stage, rows + 1, 0)],
            Placing::Counted => vec![launch(stage, rows + 1, self.batch.matrices)],
            Placing::Sorted => {
                vec![launch(Routing::Sort, 1, self.batch.matrices), launch(stage, rows / route.copies, 0)]
            }
        };
        [routing, call.multiply(plan, product, Jobs::Listed, at(tables.end))].concat()
    }
}
