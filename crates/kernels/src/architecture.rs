//! NVIDIA's architectures, and what each offers the kernels.

use std::fmt;

/// A compute capability. It displays as the compiler's name for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Architecture {
    pub major: u32,
    pub minor: u32,
}

impl Architecture {
    pub const HOPPER: Architecture = Architecture { major: 9, minor: 0 };

    /// Ampere brought `cp.async` and tensor cores for bf16.
    pub fn is_supported(self) -> bool {
        self.major >= 8
    }

    /// Later architectures dropped it again.
    pub fn has_wgmma(self) -> bool {
        self == Architecture::HOPPER
    }

    /// Whether a kernel can start while the one before it ends.
    pub fn has_dependent_launch(self) -> bool {
        self.major >= 9
    }

    /// Blackwell's assembler spills in the largest tiles that fit the registers of earlier cards.
    pub fn spills_sooner(self) -> bool {
        self.major > 9
    }

    /// GeForce cards multiply int8 four times as fast as halves with f32 sums.
    pub fn prefers_int8(self) -> bool {
        matches!((self.major, self.minor), (8, 6 | 9) | (12, _))
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sm_{}{}{}", self.major, self.minor, if self.has_wgmma() { "a" } else { "" })
    }
}
