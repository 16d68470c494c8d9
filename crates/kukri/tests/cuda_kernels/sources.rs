//! A kernel's source is the key to the cache, so every process must write the same text.

use kukri::cuda::kernels::{Architecture, Kernel};
use libtest_mimic::{Failed, Trial};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::process::Command;

/// Tells the child to print its digests.
const ROLE: &str = "KUKRI_TEST_SOURCES";

pub fn trial() -> Trial {
    Trial::test("sources::are_the_same_in_another_process", are_the_same)
}

/// If this process is the child, prints its digests and returns true.
pub fn act_as_child() -> bool {
    std::env::var_os(ROLE).inspect(|_| print!("{}", digests().join("\n"))).is_some()
}

/// Of the kernels that have several arrays of shared memory, among others.
fn digests() -> Vec<String> {
    let layers = crate::layers::uses().into_iter().filter(|(name, _)| !name.ends_with("_m4096"));
    let digest = |kernel: Kernel| {
        let source = kernel.cuda_source(Architecture::HOPPER);
        format!("{:x} {kernel:?}", BuildHasherDefault::<DefaultHasher>::default().hash_one(source))
    };
    layers
        .chain(crate::blas::uses().expect("the operands agree"))
        .flat_map(|(_, kernels)| kernels)
        .map(digest)
        .collect()
}

fn are_the_same() -> Result<(), Failed> {
    let child = Command::new(std::env::current_exe()?).env(ROLE, "").output()?;
    let (own, theirs) = (digests(), String::from_utf8(child.stdout)?);
    let differing: Vec<_> = own.iter().filter(|own| !theirs.contains(*own)).collect();
    assert!(differing.is_empty(), "{} of {} differ, such as {}", differing.len(), own.len(), differing[0]);
    Ok(())
}
