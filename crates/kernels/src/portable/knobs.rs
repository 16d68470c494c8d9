//! The planners' thresholds and tile sizes. Any of their choices gives a valid plan on any GPU.

use super::Gpu;

macro_rules! knobs {
    ($($(#[$doc:meta])* $knob:ident $name:literal $choices:expr,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Knob {
            $($(#[$doc])* $knob,)*
        }

        impl Knob {
            pub const ALL: [Knob; [$($name),*].len()] = [$(Knob::$knob),*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Knob::$knob => $name,)*
                }
            }

            /// The first is the default, unless [`Knobs::new`] has another.
            pub fn choices(self) -> &'static [u32] {
                match self {
                    $(Knob::$knob => &$choices,)*
                }
            }
        }
    };
}

knobs! {
    /// The most that a product stages in its own launch.
    InlineTokens "tokens staged inline" [2, 0, 1, 4],
    /// The most that are multiplied without matrices, where there are any.
    LaneTokens "tokens without matrices" [2, 1, 4, 8, 16],
    /// A crew's, without matrices.
    LaneRows "rows without matrices" [16, 32],
    /// A crew's, with matrices and up to 32 tokens.
    ShortRows "rows of a short tile" [32, 16, 64],
    LongRows "rows of a long tile" [32, 16, 64],
    LongTokens "tokens of a long tile" [64, 128, 32],
    /// Those that share a long tile's tokens.
    LongCrews "planes of a long tile" [4, 2, 8],
    /// K is sliced until a product of 16 tokens has this many crews.
    BusyCrews "planes that fill the GPU" [2048, 256, 1024, 4096, 8192, 16384],
    /// The most rows of a KV head, which are its heads times the queries, that attend without matrices.
    VectorRows "queries without matrices" [8, 4, 16],
    /// Those that share each key that a lane loads.
    TeamRows "queries of a lane" [4, 2, 8],
    TeamKeys "keys of a lane" [4, 2, 8],
    /// The most that a few rows take in one launch.
    ShortCacheKeys "keys of a short cache" [1024, 256, 2048],
    ShortCachePlanes "planes of a group on a short cache" [16, 8, 4],
    TileCrews "planes of a tile of queries" [4, 2, 8],
    TileKeys "keys of a tile" [64, 32],
    /// The keys are split until attention has this many.
    AttendingPlanes "planes that attention fills the GPU with" [2048, 512, 1024, 4096],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Knobs([u32; Knob::ALL.len()]);

impl Knobs {
    /// The defaults are an H100's. Matrices of 8 x 8 are Apple's, which run on its ordinary multipliers.
    pub fn new(gpu: Gpu) -> Knobs {
        let knobs = Knobs(Knob::ALL.map(|knob| knob.choices()[0]));
        match gpu.matrices {
            Some(matrices) if matrices.side == 8 => knobs.with(Knob::LaneTokens, 8).with(Knob::LongTokens, 32),
            _ => knobs,
        }
    }

    pub fn get(&self, knob: Knob) -> u32 {
        self.0[knob as usize]
    }

    /// A value that is not among the knob's choices changes nothing.
    pub fn with(mut self, knob: Knob, value: u32) -> Knobs {
        if knob.choices().contains(&value) {
            self.0[knob as usize] = value;
        }
        self
    }
}
