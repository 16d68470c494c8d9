//! What the planner knows of a GPU, and which kernels it may use there.

use crate::Architecture;
use std::{fmt, str::FromStr};

/// A family of kernels for [`kukri_ops::Precision::Fast`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kernels {
    /// The fastest for the card.
    #[default]
    Auto,
    /// Bulk copies and wgmma, which only compute capability 9.0 has.
    Hopper,
    /// `cp.async` and `mma.sync` on halves, which every supported card has.
    Mma,
    /// As `Mma`, but beyond 16 tokens the activations become int8 wherever the format's codes are integers.
    Int8,
}

impl Kernels {
    pub const ALL: [Kernels; 4] = [Kernels::Auto, Kernels::Hopper, Kernels::Mma, Kernels::Int8];

    /// Whether some products round their activations to int8 on such a card.
    pub fn may_quantize(self, architecture: Architecture) -> bool {
        self == Kernels::Int8 || (self == Kernels::Auto && architecture.prefers_int8())
    }
}

impl fmt::Display for Kernels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Kernels {
    type Err = String;

    fn from_str(text: &str) -> Result<Kernels, String> {
        let named = Kernels::ALL.into_iter().find(|kernels| kernels.to_string().eq_ignore_ascii_case(text));
        named.ok_or_else(|| format!("unknown kernels {text:?}: use auto, hopper, mma or int8"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gpu {
    pub architecture: Architecture,
    pub kernels: Kernels,
    pub multiprocessors: u32,
    /// Of one multiprocessor.
    pub shared_bytes: u32,
    pub l2_bytes: u32,
    /// On Hopper, at `[c - 1]`, how many clusters of `c` blocks run at once with one block on each multiprocessor.
    pub clusters: [u32; Gpu::MAX_CLUSTER],
}

/// Cards for planning with no GPU at hand.
impl Gpu {
    pub const A100: Gpu = Gpu::card((8, 0), 108, 164, 40);
    pub const RTX_3090: Gpu = Gpu::card((8, 6), 82, 100, 6);
    pub const RTX_4090: Gpu = Gpu::card((8, 9), 128, 100, 72);
    /// The 80GB HBM3.
    pub const H100: Gpu = Gpu { clusters: [132, 66, 39, 30, 22, 17, 15, 15], ..Gpu::card((9, 0), 132, 228, 50) };
    pub const B200: Gpu = Gpu::card((10, 0), 148, 228, 126);
    pub const RTX_5090: Gpu = Gpu::card((12, 0), 170, 100, 96);

    const fn card((major, minor): (u32, u32), multiprocessors: u32, shared_kib: u32, l2_mib: u32) -> Gpu {
        Gpu {
            architecture: Architecture { major, minor },
            kernels: Kernels::Auto,
            multiprocessors,
            shared_bytes: shared_kib << 10,
            l2_bytes: l2_mib << 20,
            clusters: [0; Gpu::MAX_CLUSTER],
        }
    }
}

impl Gpu {
    pub const MAX_CLUSTER: usize = 8;
    /// Shared memory that the driver keeps for each block.
    pub(crate) const RESERVED_BYTES: u32 = 1024;

    /// The same GPU with its choice of kernels narrowed, if it can run them.
    pub fn with_kernels(self, kernels: Kernels) -> Option<Gpu> {
        (kernels != Kernels::Hopper || self.architecture.has_wgmma()).then_some(Gpu { kernels, ..self })
    }

    /// The most that one block can have.
    pub(crate) fn block_shared_bytes(&self) -> u32 {
        self.shared_bytes - Gpu::RESERVED_BYTES
    }

    /// What stays in L2 while every multiprocessor reads it: a third, since on large chips each half keeps its own copy.
    pub(crate) fn staying_bytes(&self) -> u32 {
        self.l2_bytes / 3
    }

    pub(crate) fn runs_hopper_kernels(&self) -> bool {
        self.architecture.has_wgmma() && matches!(self.kernels, Kernels::Auto | Kernels::Hopper)
    }
}
