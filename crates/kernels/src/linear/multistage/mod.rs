//! The product on every card since Ampere: `cp.async` and `mma.sync`.
#![allow(unused)]

use super::epilogue::Epilogue;
use super::fragment::Decoder;
use super::{Gpu, Problem, Product, Staging};
use crate::{Launch, Shape};
use cubecl::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kernel;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan;

/// What a call's kernels depend on, beside the plan.
pub(super) struct Operands {
    pub problem: Problem,
    pub decoder: Decoder,
    pub epilogue: Epilogue,
    /// What the stage kernel did first, if it ran.
    pub staging: Option<Staging>,
    /// Runs of four of the caller's activations are contiguous and aligned.
    pub aligned: bool,
}

impl Kernel {
    pub(crate) fn shape(&self) -> Shape {
        todo!()
    }

    pub(crate) fn define(&self, builder: &mut KernelBuilder) {
        todo!()
    }
}

pub(super) fn candidates(problem: &Problem, gpu: &Gpu) -> Vec<Plan> {
    todo!()
}

impl Plan {
    pub(super) fn quantizes(&self) -> bool {
        todo!()
    }

    pub(super) fn slices(&self) -> u32 {
        todo!()
    }

    pub(super) fn estimate(&self, problem: &Problem, gpu: &Gpu) -> f64 {
        todo!()
    }

    pub(super) fn scratch_bytes(&self, problem: &Problem) -> usize {
        todo!()
    }

    pub(super) fn kernels(&self, operands: &Operands) -> Vec<crate::Kernel> {
        todo!()
    }

    pub(super) fn launches(&self, operands: &Operands, product: Product, scratch: u64) -> Vec<Launch> {
        todo!()
    }
}
