//! The first few values of long segments, at the speed of memory.
//!
//! The first `k` values lie in the `k` *chunks* of neighbours whose own first values come first. So a block goes
//! through its segment with one comparison for each value, and one of its planes picks those chunks and reads them again.

use super::Call;
use super::operands::{Access, Ahead, Form, Input, Operands, Output};
use super::runs::{ENTRY_BYTES, Entry, MOST_PICKED, Runs, first_across, key_of, read_keys, remove};
use super::share::{Deal, PLANE, Pattern, Share, Walk};
use super::sort::{filter, put_ranked};
use crate::ptx::U32x2;
use crate::target::math::max_or_nan;
use crate::target::memory::take_turn;
use crate::target::shuffle_xor;
use crate::{Launch, Target};
use cubecl::prelude::*;

const CHUNK: u32 = 32;
/// The columns that give each lane of a plane one chunk.
const ROUND: u32 = CHUNK * PLANE;
const MOST_ROUNDS: u32 = 4;
/// Those that a plane takes.
const PLANE_ROUNDS: u32 = 2;
/// The values of the chunks that are read again.
const CHOSEN: u32 = MOST_PICKED as u32 * CHUNK;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    x: Form,
    pub(super) pattern: Pattern,
    descends: bool,
    is_last: bool,
}

pub type Arguments = (Runs, Ahead);

impl Kernel {
    /// The lanes that load a chunk, which is also the turns of a round.
    fn chunk_lanes(self) -> u32 {
        CHUNK / self.pattern.len
    }

    /// A lane's part of all the chunks, as values at their first columns.
    fn chunks(self) -> Pattern {
        Pattern { walk: Walk::Values, len: 1, turns: self.pattern.span() / ROUND, lanes: ROUND }
    }

    /// A lane's part of the chosen chunks.
    fn chosen(self) -> Pattern {
        Pattern { turns: CHOSEN / PLANE / self.pattern.len, lanes: 1, ..self.pattern }
    }
}

/// None if the rows are short, or cannot be read in pieces.
pub fn pattern(call: &Call) -> Option<Pattern> {
    let (columns, len) = (call.op.columns as u32, call.piece_len(&[0]));
    let rounds = columns.div_ceil(ROUND).min(MOST_ROUNDS);
    let (turns, lanes) = (rounds.min(PLANE_ROUNDS) * CHUNK / len, rounds.div_ceil(PLANE_ROUNDS) * PLANE);
    let pattern = Pattern { walk: Walk::Pieces, len, turns, lanes };
    let suits = columns >= ROUND && columns.is_multiple_of(len) && call.own_form(0, pattern).access == Access::Wide;
    suits.then_some(pattern)
}

pub fn launch(call: &Call, pattern: Pattern, runs: Runs) -> Launch {
    let kernel =
        Kernel { x: call.own_form(0, pattern), pattern, descends: runs.direction == 1, is_last: runs.count == 1 };
    let deal = Deal::new(call.op.lens, call.op.columns, pattern);
    let shared_bytes = CHOSEN * ENTRY_BYTES + (pattern.span() / CHUNK + 1) * size_of::<u32>() as u32;
    call.launch(super::Kernel::Sift(kernel), deal, deal.groups, shared_bytes, (runs, call.ahead(0)))
}

#[cube]
pub fn sift(
    operands: &Operands,
    y: &mut Output,
    arguments: &(Runs, Ahead),
    #[comptime] kernel: Kernel,
    #[comptime] target: Target,
) {
    let (runs, x, pattern) = (&arguments.0, &operands.inputs[0usize], comptime![kernel.pattern]);
    let mut entries = Shared::<[U32x2]>::new_aligned_slice(CHOSEN as usize, 16usize);
    let mut chunk_keys = Shared::<[u32]>::new_slice(comptime![(pattern.span() / CHUNK) as usize]);
    let share = operands.deal.own(pattern, comptime![pattern.lanes], target);
    x.prefetch_ahead(&share, &arguments.1, comptime![kernel.x]);
    take_turn(target);
    list_chunks(&mut chunk_keys, x, &share, runs.direction, kernel);
    sync_cube();

    // Planes at the same place in their blocks may share a scheduler, so blocks differ in which goes on.
    if UNIT_POS / PLANE == CUBE_POS_X % comptime![pattern.lanes / PLANE] {
        let (lane, columns) = (UNIT_POS % PLANE, operands.deal.columns.low);
        let chunks = from_column(
            &share,
            share.segment * comptime![pattern.span()] + lane * CHUNK,
            columns,
            comptime![kernel.chunks()],
        );
        let mut keys = Array::<u32>::new(comptime![kernel.chunks().values()]);
        #[unroll]
        for round in 0..comptime![kernel.chunks().values()] {
            keys[round] =
                select(chunks.has(round), chunk_keys[comptime![round * PLANE as usize] + lane as usize], 0u32);
        }
        let place = lane * comptime![CHOSEN / PLANE];
        let mut bar = 0u32;
        let mut column = u32::MAX.runtime();
        for rank in 0..runs.len {
            let first = first_across(&keys, &chunks, PLANE);
            column = select(place / CHUNK == rank && first.key != 0, first.column + place % CHUNK, column);
            bar = first.key;
            remove(&mut keys, first.column, &chunks);
        }

        let chosen = from_column(&share, column, columns, comptime![kernel.chosen()]);
        let chosen_keys = read_keys(x, &chosen, runs.direction, comptime![kernel.x]);
        let count = filter(&mut entries, &chosen_keys, &chosen, Entry { key: bar, column: u32::MAX.runtime() }, PLANE);
        put_ranked(&entries, count, &share, runs, y, PLANE, comptime![kernel.is_last]);
    }
}

/// Other values of a share's row, if it is that long.
#[cube]
fn from_column(share: &Share, first: u32, columns: u32, #[comptime] pattern: Pattern) -> Share {
    share.moved(share.at_0, first as usize, max(columns, first) - first, pattern)
}

/// Finds the key of the first value in each chunk.
#[cube]
fn list_chunks(keys: &mut Shared<[u32]>, x: &Input, share: &Share, direction: u32, #[comptime] kernel: Kernel) {
    let (pattern, turns, target) = comptime![(kernel.pattern, kernel.chunk_lanes(), share.target)];
    let last =
        f32::reinterpret(comptime![(if kernel.descends { f32::NEG_INFINITY } else { f32::NAN }).to_bits()].runtime());
    let values = x.read(share, comptime![kernel.x]);
    #[unroll]
    for round in 0..comptime![pattern.turns / turns] {
        let mut firsts = Array::<f32>::new(turns as usize);
        #[unroll]
        for turn in 0..turns {
            let index = comptime![((round * turns + turn) * pattern.len) as usize];
            let mut first = values[index];
            #[unroll]
            for next in comptime![index + 1]..comptime![index + pattern.len as usize] {
                first = earlier(first, values[next], kernel, target);
            }
            firsts[turn as usize] = select(share.has(index), first, last);
        }
        let chunk = (comptime![round * turns] + UNIT_POS % turns) * comptime![pattern.lanes / turns] + UNIT_POS / turns;
        keys[chunk as usize] = key_of(own_turns_first(&mut firsts, kernel, target), direction);
    }
}

/// The lanes that load a chunk in each turn of a round join their values, and each ends with a different turn's.
#[cube]
fn own_turns_first(firsts: &mut Array<f32>, #[comptime] kernel: Kernel, #[comptime] target: Target) -> f32 {
    #[unroll]
    for level in 0..comptime![kernel.chunk_lanes().ilog2()] {
        let is_upper = UNIT_POS & comptime![1u32 << level] != 0;
        #[unroll]
        for pair in 0..comptime![kernel.chunk_lanes() as usize >> (level + 1)] {
            let (lower, upper) = (firsts[comptime![2 * pair]], firsts[comptime![2 * pair + 1]]);
            let given = u32::reinterpret(select(is_upper, lower, upper));
            let taken = f32::reinterpret(shuffle_xor(given, comptime![1u32 << level], target));
            firsts[pair] = earlier(select(is_upper, upper, lower), taken, kernel, target);
        }
    }
    firsts[0usize]
}

/// NaN counts as above infinity, and `min` passes over it.
#[cube]
fn earlier(a: f32, b: f32, #[comptime] kernel: Kernel, #[comptime] target: Target) -> f32 {
    if comptime![kernel.descends] { max_or_nan(a, b, target) } else { min(a, b) }
}
