//! AMX's products of bf16 tiles: Intel since Sapphire Rapids, on Linux.

use super::{CACHE_LINE, Strip};
use crate::cpu::bf16::{self, Pairs, Sums, Unit};
use crate::cpu::layout::CHUNK;
use bytemuck::{cast, cast_slice};
use std::arch::{asm, x86_64::*};
use std::sync::LazyLock;

/// A value proves that this process may use the tiles.
pub struct Amx(());

/// What `ldtilecfg` reads.
#[repr(C, align(64))]
struct Configuration {
    palette: [u8; 16],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

/// Eight tiles of the largest size.
static WHOLE_TILES: Configuration = Configuration {
    palette: [1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0],
    row_bytes: [64, 64, 64, 64, 64, 64, 64, 64, 0, 0, 0, 0, 0, 0, 0, 0],
    rows: [16, 16, 16, 16, 16, 16, 16, 16, 0, 0, 0, 0, 0, 0, 0, 0],
};

impl Amx {
    /// For a processor that has AVX-512.
    pub(super) fn detect() -> Option<&'static Amx> {
        const BF16_AND_TILES: u32 = 1 << 22 | 1 << 24;
        const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
        const XFEATURE_XTILEDATA: libc::c_long = 18;
        static AMX: LazyLock<Option<Amx>> = LazyLock::new(|| {
            let has =
                is_x86_feature_detected!("avx512bf16") && __cpuid_count(7, 0).edx & BF16_AND_TILES == BF16_AND_TILES;
            // SAFETY: the call touches no memory. It lets every thread of the process have the tiles' state.
            let ask = || unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) };
            (has && super::is_allowed("KUKRI_AMX") && ask() == 0).then_some(Amx(()))
        });
        AMX.as_ref()
    }
}

#[target_feature(enable = "avx512bf16")]
fn to_bf16([first, second]: [__m512; 2]) -> __m512i {
    // SAFETY: both types are 64 plain bytes.
    unsafe { std::mem::transmute(_mm512_cvtne2ps_pbh(second, first)) }
}

#[target_feature(enable = "avx512bf16")]
fn round_tokens(chunks: &[&[f32; CHUNK]], out: &mut [Pairs]) {
    for (chunk, out) in chunks.iter().zip(out) {
        *out = cast(to_bf16(cast(**chunk)));
    }
}

#[target_feature(enable = "avx512bw,avx512bf16")]
fn round_weights(columns: &[f32], out: &mut [Strip]) {
    let alternately = cast(std::array::from_fn::<u16, 32, _>(|place| (place / 2 + place % 2 * 16) as u16));
    for (&[[a, b], [next_a, next_b]], out) in cast_slice::<_, [[__m512; 2]; 2]>(columns).iter().zip(out) {
        let (a, b) = (to_bf16([a, next_a]), to_bf16([b, next_b]));
        *out = cast([_mm512_permutexvar_epi16(alternately, a), _mm512_permutexvar_epi16(alternately, b)]);
    }
}

impl Unit for Amx {
    fn name(&self) -> &'static str {
        "amx-bf16"
    }

    fn round_tokens(&self, chunks: &[&[f32; CHUNK]], out: &mut [Pairs]) {
        // SAFETY: `self` exists, so `detect` found these instructions.
        unsafe { round_tokens(chunks, out) }
    }

    fn round_weights(&self, columns: &[f32], out: &mut [Strip]) {
        // SAFETY: as above.
        unsafe { round_weights(columns, out) }
    }

    fn multiply(&self, weights: &[Strip], x: &[Pairs], sums: &mut [Sums], mut ahead: *const u8) {
        let steps = weights.len() / (CHUNK / 2);
        let tokens = x.len() / steps;
        assert!(tokens >= bf16::TOKENS);
        // SAFETY: the process may use the tiles. They are set up anew, since other libraries share the calling thread.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &WHOLE_TILES, options(readonly, nostack, preserves_flags)) }
        for (group, sums) in sums.iter_mut().enumerate() {
            // SAFETY: each step reads a chunk of the weights and of 32 tokens, which exist, and only `sums` is written.
            unsafe {
                // Tiles 0 to 3 are the sums of 16 tokens by 16 rows, 4 and 5 the tokens, and 6 and 7 the rows.
                asm!(
                    "tileloadd tmm0, [{sums} + {line} * 2]",
                    "tileloadd tmm1, [{sums} + {line} * 2 + 64]",
                    "tileloadd tmm2, [{sums} + {line} * 2 + 2048]",
                    "tileloadd tmm3, [{sums} + {line} * 2 + 2048 + 64]",
                    "2:",
                    // Tokens pass through the first-level cache, and the weights stay.
                    "tileloaddt1 tmm4, [{x} + {line}]",
                    "tileloadd tmm6, [{weights} + {line} * 2]",
                    "tdpbf16ps tmm0, tmm4, tmm6",
                    "tileloadd tmm7, [{weights} + {line} * 2 + 64]",
                    "tdpbf16ps tmm1, tmm4, tmm7",
                    "tileloaddt1 tmm5, [{x} + {line} + 1024]",
                    "tdpbf16ps tmm2, tmm5, tmm6",
                    "tdpbf16ps tmm3, tmm5, tmm7",
                    ".rept {ahead_lines}",
                    "prefetcht1 [{ahead}]",
                    "add {ahead}, {line}",
                    ".endr",
                    "add {x}, {x_step}",
                    "add {weights}, 2048",
                    "dec {steps}",
                    "jnz 2b",
                    "tilestored [{sums} + {line} * 2], tmm0",
                    "tilestored [{sums} + {line} * 2 + 64], tmm1",
                    "tilestored [{sums} + {line} * 2 + 2048], tmm2",
                    "tilestored [{sums} + {line} * 2 + 2048 + 64], tmm3",
                    sums = in(reg) sums,
                    line = in(reg) CACHE_LINE,
                    x = inout(reg) x[bf16::first_token(group, tokens)..].as_ptr() => _,
                    x_step = in(reg) tokens * size_of::<Pairs>(),
                    weights = inout(reg) weights.as_ptr() => _,
                    ahead = inout(reg) ahead,
                    ahead_lines = const bf16::AHEAD_BYTES / CACHE_LINE,
                    steps = inout(reg) steps => _,
                    out("tmm0") _, out("tmm1") _, out("tmm2") _, out("tmm3") _,
                    out("tmm4") _, out("tmm5") _, out("tmm6") _, out("tmm7") _,
                    options(nostack),
                )
            }
        }
        // SAFETY: nothing is left in the tiles. Until they are released the system saves them at every switch.
        unsafe { asm!("tilerelease", options(nomem, nostack, preserves_flags)) }
    }
}
