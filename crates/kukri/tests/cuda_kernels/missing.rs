//! The errors of a machine with no driver or no NVRTC, in a child process that can load neither.

use kukri::Device;
use kukri::cuda::{compile, kernels::Kernel};
use libtest_mimic::{Failed, Trial};
use std::process::Command;

/// Tells the child which library to use.
const ROLE: &str = "KUKRI_TEST_LIBRARY";

pub fn trials() -> [Trial; 2] {
    [("cuda", ["libcuda", "install release 570"]), ("nvrtc", ["libnvrtc", "pip install nvidia-cuda-nvrtc"])].map(
        |(library, cause_and_cure)| {
            Trial::test(format!("missing::lib{library}"), move || refused(library, cause_and_cure))
                .with_ignored_flag(!cfg!(target_os = "linux"))
        },
    )
}

/// If this process is the child, prints its error and returns true.
pub fn act_as_child() -> bool {
    let Ok(library) = std::env::var(ROLE) else { return false };
    if library == "cuda" {
        assert_eq!(Device::best().expect("the CPU serves").id(), Device::cpu().id());
        print!("{}", Device::cuda(0).expect_err("the driver is hidden"));
    } else {
        print!("{}", compile(&Kernel::ReadCeiling, None).err().expect("NVRTC is hidden"));
    }
    true
}

fn refused(library: &str, cause_and_cure: [&str; 2]) -> Result<(), Failed> {
    // The loader gives up at the first file of the name, so empty ones hide an installed library.
    let decoys = tempfile::tempdir()?;
    for version in ["", ".1", ".9", ".10", ".11", ".12", ".13"] {
        std::fs::write(decoys.path().join(format!("lib{library}.so{version}")), [])?;
    }
    let child =
        Command::new(std::env::current_exe()?).env(ROLE, library).env("LD_LIBRARY_PATH", decoys.path()).output()?;
    assert!(child.status.success(), "{}", String::from_utf8_lossy(&child.stderr));
    let message = String::from_utf8(child.stdout)?;
    assert!(cause_and_cure.iter().all(|part| message.contains(part)) && !message.contains('\n'), "{message:?}");
    Ok(())
}
