//! What can be tested of CUDA with NVRTC and no GPU.
//!
//! Where NVRTC is missing its tests show as ignored, unless `KUKRI_REQUIRE_NVRTC` is set.

mod attention;
mod blas;
mod blocks;
mod cache;
mod cards;
mod common;
mod fused;
mod layers;
mod missing;
mod quantize;
mod sources;

use kukri::cuda::{
    self,
    kernels::{Architecture, Kernel},
};
use libtest_mimic::{Arguments, Failed, Trial};
use std::{collections::HashSet, path::Path, process::ExitCode};

fn main() -> ExitCode {
    cache::act_as_child();
    if missing::act_as_child() || sources::act_as_child() {
        return ExitCode::SUCCESS;
    }
    // NVRTC gives no report on what it finds in the driver's cache.
    // SAFETY: there is no other thread yet.
    unsafe { std::env::set_var("CUDA_CACHE_DISABLE", "1") };
    let skipped = cuda::nvrtc_version().is_err() && std::env::var_os("KUKRI_REQUIRE_NVRTC").is_none();
    let compiling = kernel_trials().into_iter().chain(cache::trials()).map(|trial| trial.with_ignored_flag(skipped));
    let trials = compiling.chain(missing::trials()).chain([sources::trial()]);
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
}

/// Each kernel once for each architecture, named after its first use.
fn kernel_trials() -> Vec<Trial> {
    let hopper = common::uses().into_iter().map(|(name, kernels)| (Architecture::HOPPER, name, kernels));
    let (mut trials, mut seen) = (Vec::new(), HashSet::new());
    for (architecture, name, kernels) in hopper.chain(cards::uses()) {
        for kernel in kernels.into_iter().filter(|&kernel| seen.insert((architecture, kernel))) {
            let name = format!("flawless::{architecture}::{name}::{}", kernel.shape().name);
            trials.push(Trial::test(name, move || flawless(architecture, &kernel)));
        }
    }
    trials
}

fn flawless(architecture: Architecture, kernel: &Kernel) -> Result<(), Failed> {
    let compiled =
        cuda::compile_for(architecture, kernel, Some(&Path::new(env!("CARGO_TARGET_TMPDIR")).join("kernels")))?;
    let fault = match (
        compiled.flaw(),
        compiled.registers(),
        kernel.shape().trades_registers.then_some(kernel.shape().registers),
    ) {
        (Some(flaw), ..) => flaw.to_owned(),
        (_, None, _) => format!("the report names no registers: {:?}", compiled.log),
        (_, Some(actual), Some(traded)) if actual != traded => format!("it got {actual} registers, not {traded}"),
        _ => return Ok(()),
    };
    Err(format!("{kernel:?}\n{fault}").into())
}
