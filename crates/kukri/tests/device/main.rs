//! The public API on every device. Where there is no GPU its tests show as ignored.
//!
//! On CUDA each format, pair of types, epilogue and tile class is a kernel to compile, so cases vary one thing at a
//! time, and share the formats and token counts of `case`.

mod accuracy;
mod anisotropy;
mod attention;
mod batches;
mod blas;
mod blocks;
mod case;
mod cuda;
mod determinism;
mod epilogues;
mod errors;
mod experts;
mod extremes;
mod foreign;
mod formats;
mod fusions;
mod graph;
mod large;
mod layers;
mod lookup;
mod memory;
mod multistage;
mod portable;
mod portable_gpu;
mod properties;
mod quantize;
mod ragged;
mod raw;
mod refusals;
mod stack;
mod transposed;
mod views;
mod weights;

use kukri::{Device, DeviceId};
use libtest_mimic::{Arguments, Trial};
use std::{fmt::Display, process::ExitCode, sync::Arc};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn main() -> ExitCode {
    let mut suite = Suite::new();
    accuracy::register(&mut suite);
    anisotropy::register(&mut suite);
    attention::register(&mut suite);
    batches::register(&mut suite);
    blas::register(&mut suite);
    blocks::register(&mut suite);
    cuda::register(&mut suite);
    determinism::register(&mut suite);
    epilogues::register(&mut suite);
    errors::register(&mut suite);
    experts::register(&mut suite);
    extremes::register(&mut suite);
    foreign::register(&mut suite);
    formats::register(&mut suite);
    fusions::register(&mut suite);
    graph::register(&mut suite);
    large::register(&mut suite);
    layers::register(&mut suite);
    lookup::register(&mut suite);
    memory::register(&mut suite);
    multistage::register(&mut suite);
    portable::register(&mut suite);
    properties::register(&mut suite);
    quantize::register(&mut suite);
    ragged::register(&mut suite);
    raw::register(&mut suite);
    refusals::register(&mut suite);
    transposed::register(&mut suite);
    views::register(&mut suite);
    weights::register(&mut suite);
    libtest_mimic::run(&Arguments::from_args(), suite.trials).exit_code()
}

/// Picks the CPU, with each instruction set, for [`Suite::add_where`].
fn on_cpu(target: &str) -> bool {
    target.ends_with("cpu")
}

fn on_cuda(target: &str) -> bool {
    target == "cuda"
}

/// Metal and Vulkan, which promise neither subnormal floats, nor the same bits in a batch, nor buffers of 4 GiB.
fn on_portable(target: &str) -> bool {
    ["metal", "vulkan"].contains(&target)
}

fn keeps_subnormals(device: &Device) -> bool {
    device.portable_settings().is_err()
}

struct Target {
    name: &'static str,
    /// A device that is present but cannot be opened fails its tests.
    device: Result<Device, String>,
    absent: bool,
}

struct Suite {
    targets: Vec<Target>,
    trials: Vec<Trial>,
}

impl Suite {
    fn new() -> Suite {
        let cpu = Target { name: "cpu", device: Ok(Device::cpu()), absent: false };
        let portable = Target { name: "portable_cpu", device: Ok(Device::portable_cpu()), absent: false };
        // Where AVX2 is the widest set, `cpu` tests it.
        let set = |device: &Device| device.info().ok().map(|info| info.kernels);
        let narrower = Device::avx2_cpu().filter(|avx2| set(avx2) != set(&Device::cpu()));
        let avx2 = Target { name: "avx2_cpu", absent: narrower.is_none(), device: narrower.ok_or_else(String::new) };
        let kernels = std::env::var("KUKRI_TEST_KERNELS").map(|name| name.parse().expect("KUKRI_TEST_KERNELS")).ok();
        let cuda = Target {
            name: "cuda",
            device: Device::cuda(0)
                .and_then(|device| kernels.map_or(Ok(device.clone()), |kernels| device.with_kernels(kernels)))
                .map_err(|error| error.to_string()),
            absent: Device::list().is_ok_and(|devices| !devices.contains(&DeviceId::Cuda(0))),
        };
        let gpu = Target {
            name: portable_gpu::API,
            device: Device::open_unchecked(portable_gpu::id()).map_err(|error| error.to_string()),
            absent: portable_gpu::is_absent(),
        };
        Suite { targets: vec![cpu, avx2, portable, cuda, gpu], trials: Vec::new() }
    }

    /// Adds a test for each device.
    fn add(&mut self, name: impl Display, test: impl Fn(&Device) -> Outcome + Send + Sync + 'static) {
        self.add_where(|_| true, name, test);
    }

    /// Adds a test for each device whose name `wanted` accepts.
    fn add_where(
        &mut self,
        wanted: impl Fn(&str) -> bool,
        name: impl Display,
        test: impl Fn(&Device) -> Outcome + Send + Sync + 'static,
    ) {
        let test = Arc::new(test);
        for target in self.targets.iter().filter(|target| wanted(target.name)) {
            let (test, device) = (test.clone(), target.device.clone());
            let trial = Trial::test(format!("{}::{name}", target.name), move || Ok(test(&device?)?));
            self.trials.push(trial.with_ignored_flag(target.absent));
        }
    }
}
