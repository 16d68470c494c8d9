//! Dense masks.

use kukri::DType;
use kukri::ops::attention_reference::Row;

const HIDDEN: f32 = f32::NEG_INFINITY;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// As llama.cpp says that attention is causal.
    Causal,
    /// The same with this many unused slots after the last key, as in a cache that grows in steps.
    CausalWithSpare(usize),
    /// Negated distances, and nothing after a query's place, for `Alibi::Mask`.
    Distances,
    /// Finite everywhere.
    Biases,
    /// Biases that grow with the key, so that every tile raises the largest score.
    Ramp,
    /// Biases, less single scores here and there and every seventh key.
    Holes,
    /// Whole tiles are hidden: the first, some in the middle and the last, and others for some queries only.
    Tiles,
    /// Each query sees one key.
    Single,
    /// Causal, with the type's lowest number in place of negative infinity.
    Lowest,
    /// This many queries see nothing, and the rest are causal.
    BlindRows(usize),
    Everything,
}

#[derive(Clone, Copy, Debug)]
pub struct Mask {
    pub pattern: Pattern,
    pub dtype: DType,
    /// Whether it varies along the batch, the heads and the queries. It is broadcast along the others.
    pub varies: [bool; 3],
}

impl Mask {
    /// One f16 mask for all entries and heads.
    pub fn new(pattern: Pattern) -> Mask {
        Mask { pattern, dtype: DType::F16, varies: [false, false, true] }
    }

    pub fn lens(&self, query_rows: [usize; 3]) -> [usize; 3] {
        std::array::from_fn(|axis| if self.varies[axis] { query_rows[axis] } else { 1 })
    }

    /// For a row within [`Mask::lens`], before rounding.
    pub fn value(&self, [entry, head, query]: Row, key: usize, [queries, keys]: [usize; 2]) -> f32 {
        let hash = [entry, head, query, key].into_iter().fold(1u64, |hash, part| {
            let mixed = (hash ^ part as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            mixed ^ mixed >> 29
        });
        let bias = (hash >> 32 & 0xffff) as f32 / 16384.0 - 2.0;
        let distance = (keys + query) as i64 - (queries + key) as i64;
        let unless = |hidden: bool, value: f32| if hidden { HIDDEN } else { value };
        match self.pattern {
            Pattern::Causal => unless(distance < 0, 0.0),
            Pattern::CausalWithSpare(spare) => unless(distance < spare as i64, 0.0),
            Pattern::Distances => unless(distance < 0, -distance as f32),
            Pattern::Biases => bias,
            Pattern::Ramp => key as f32 / 8.0,
            Pattern::Holes => unless(key % 7 == 3 || (hash >> 48).is_multiple_of(4), bias),
            Pattern::Tiles => {
                unless((key / 128).is_multiple_of(2) || key >= 384 && (query / 64 + head + entry) % 2 == 1, 0.0)
            }
            Pattern::Single => unless(key != (query * 37 + head * 101 + entry * 53 + 11) % keys, bias),
            Pattern::Lowest if distance >= 0 => 0.0,
            Pattern::Lowest if self.dtype == DType::F16 => half::f16::MIN.into(),
            Pattern::Lowest => half::bf16::MIN.into(),
            Pattern::BlindRows(rows) => unless(query < rows || distance < 0, 0.0),
            Pattern::Everything => HIDDEN,
        }
    }
}
