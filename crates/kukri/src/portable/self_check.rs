//! Before a device's first use, a few kernels run against the reference. A note in the cache remembers that they passed.
//!
//! They rest on what a driver need not give: subnormal halves, infinities, and arithmetic in the order written.

use super::Error;
use crate::check::{self, Check};
use crate::cuda::{cache_folder, write_atomically};
use crate::{Device, Result};

/// `identity` names the GPU and its driver.
pub(super) fn once(device: &Device, identity: &str) -> Result<()> {
    let name =
        |build: &[u8]| format!("checked-{}", &blake3::hash(&[build, identity.as_bytes()].concat()).to_hex()[..32]);
    let note = cache_folder().zip(buildid::build_id()).map(|(folder, build)| folder.join(name(build)));
    if note.as_ref().is_some_and(|note| note.exists()) {
        return Ok(());
    }
    for check in check::all().into_iter().filter(Check::is_quick) {
        if !check.run(device)?.passed() {
            return Err(Error::SelfCheck { device: device.id(), check: check.name().to_owned() }.into());
        }
    }
    // A cache that cannot be written costs only time.
    let _ = note.map(|note| write_atomically(&note, identity.as_bytes()));
    Ok(())
}
