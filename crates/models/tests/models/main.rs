//! Whole models on each device that is present. `fixtures/make_models.py` says where the references come from.

mod logits;
#[path = "../../../kukri/tests/device/portable_gpu.rs"]
mod portable_gpu;
mod refusals;
mod sessions;
mod synth;
mod tokenizers;

use kukri::{Device, DeviceId};
use kukri_models::{Model, Options, Source};
use libtest_mimic::{Arguments, Trial};
use std::path::{Path, PathBuf};
use std::{fmt::Display, process::ExitCode};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn main() -> ExitCode {
    let mut suite = Suite::default();
    logits::register(&mut suite);
    refusals::register(&mut suite);
    sessions::register(&mut suite);
    synth::register(&mut suite);
    tokenizers::register(&mut suite);
    libtest_mimic::run(&Arguments::from_args(), suite.0).exit_code()
}

#[derive(Default)]
struct Suite(Vec<Trial>);

impl Suite {
    fn add(&mut self, name: impl Display, test: impl FnOnce() -> Outcome + Send + 'static) {
        self.add_unless(false, name, test);
    }

    fn add_unless(&mut self, ignored: bool, name: impl Display, test: impl FnOnce() -> Outcome + Send + 'static) {
        self.0.push(Trial::test(name.to_string(), || Ok(test()?)).with_ignored_flag(ignored));
    }

    fn add_for_each_device(&mut self, name: impl Display, test: impl Fn(&Device) -> Outcome + Copy + Send + 'static) {
        self.add(format!("cpu::{name}"), move || test(&Device::cpu()));
        self.add_unless(lacks_gpu(), format!("cuda::{name}"), move || test(&Device::cuda(0)?));
        // Only CUDA and the CPU promise those.
        if !name.to_string().contains("same_bits") {
            let name = format!("{}::{name}", portable_gpu::API);
            self.add_unless(portable_gpu::is_absent(), name, move || test(&Device::open(portable_gpu::id())?));
        }
    }
}

/// A GPU that is present but cannot be opened fails its tests.
fn lacks_gpu() -> bool {
    Device::list().is_ok_and(|devices| !devices.contains(&DeviceId::Cuda(0)))
}

/// Tests run in their crate's folder.
fn fixture(name: &str) -> PathBuf {
    Path::new("tests/fixtures").join(name)
}

fn load(path: &Path, device: &Device, options: Options) -> Outcome<Model> {
    Ok(Model::load(&Source::open(path)?, device, &options, |_, _| ())?)
}

/// The largest ‖y − ref‖ / ‖ref‖ of a row of `width`, or NaN.
fn worst_error(actual: &[f32], expected: &[f32], width: usize) -> f32 {
    assert_eq!(actual.len(), expected.len());
    let error = |(actual, expected): (&[f32], &[f32])| {
        let differences: f32 = actual.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
        (differences / expected.iter().map(|b| b * b).sum::<f32>()).sqrt()
    };
    actual.chunks(width).zip(expected.chunks(width)).map(error).map(f32::abs).max_by(f32::total_cmp).unwrap_or(0.0)
}

fn assert_refused<T>(result: Result<T, impl Display>, phrase: &str) {
    let message = result.err().unwrap_or_else(|| panic!("nothing was refused for {phrase:?}")).to_string();
    assert!(message.contains(phrase) && !message.contains('\n'), "{message}");
}
