//! A bitonic sorting network on segments of up to 4,096 values, one or several to a block.
//!
//! A thread holds 32 words, whose *places* in the block differ in five neighbouring bits, and so compares across those
//! bits in its registers. Shared memory then deals the words out by other bits. A word is part of a key above a place,
//! so that one `min` and one `max` order two values stably. Halves need one such sort, and f32 needs two: by the low
//! bits of its keys, and then by the rest.

use super::Call;
use super::operands::{Form, Operands, Output};
use super::runs::{Entry, Runs, read_keys};
use super::share::{Deal, Pattern};
use crate::target::memory::take_turn;
use crate::{Launch, Target};
use cubecl::prelude::*;
use kukri_formats::DType;

pub const THREADS: u32 = 128;
const WORD_BITS: u32 = 5;
const WORDS: u32 = 1 << WORD_BITS;
const PLACES: u32 = THREADS * WORDS;
const PLACE_BITS: u32 = PLACES.ilog2();
const PLACE_MASK: u32 = PLACES - 1;

/// One after every 32 places, so that no deal has a bank conflict; none where two sorts' slots would then not fit.
fn gap(target: Target) -> u32 {
    u32::from(!matches!(target, Target::Portable(gpu) if gpu.shared_bytes <= 2 * PLACES * size_of::<u32>() as u32))
}

/// Of one sort.
fn slot_count(gap: u32) -> u32 {
    PLACES + PLACES / 32 * gap
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    x: Form,
    pattern: Pattern,
    is_last: bool,
}

pub type Arguments = Runs;

impl Kernel {
    fn sorts(self) -> u32 {
        if self.x.dtype == DType::F32 { 2 } else { 1 }
    }
}

pub fn pattern(row: Pattern, columns: usize) -> Pattern {
    let span = (columns.next_power_of_two() as u32).clamp(WORDS, PLACES);
    Pattern { turns: WORDS / row.len, lanes: span / WORDS, ..row }
}

pub fn launch(call: &Call, pattern: Pattern, runs: Runs) -> Launch {
    let kernel = Kernel { x: call.own_form(0, pattern), pattern, is_last: runs.count == 1 };
    let deal = Deal::new(call.op.lens, call.op.columns, pattern);
    let shared_bytes = kernel.sorts() * slot_count(1) * size_of::<u32>() as u32;
    call.launch(super::Kernel::Network(kernel), deal, deal.blocks(pattern, THREADS), shared_bytes, runs)
}

#[cube]
pub fn network(
    operands: &Operands,
    y: &mut Output,
    runs: &Runs,
    #[comptime] kernel: Kernel,
    #[comptime] target: Target,
) {
    let (pattern, span, is_twice) = comptime![(kernel.pattern, kernel.pattern.span(), kernel.sorts() == 2)];
    // After the slots for dealing come those for what the words of f32 have no room for.
    let gap = comptime![gap(target)];
    let mut slots = Shared::<[u32]>::new_slice(comptime![(kernel.sorts() * slot_count(gap)) as usize]);
    let share = operands.deal.own(pattern, THREADS, target);
    take_turn(target);
    let keys = read_keys(&operands.inputs[0usize], &share, runs.direction, comptime![kernel.x]);

    let mut words = Array::<u32>::new(WORDS as usize);
    #[unroll]
    for index in 0..WORDS as usize {
        let place =
            UNIT_POS / comptime![pattern.lanes] * span + share.first as u32 % span + comptime![pattern.column(index)];
        let lateness = keys[index] ^ u32::MAX;
        if is_twice {
            slots[aside(gap, place)] = lateness;
            words[index] = (lateness << comptime![32 - PLACE_BITS]) | place;
        } else {
            words[index] = (lateness & comptime![!PLACE_MASK]) | place;
        }
    }
    // In a loop the network's code stands once.
    let mut sorts = comptime![kernel.sorts()].runtime();
    loop {
        sort(&mut words, &mut slots, gap, comptime![span.ilog2()]);
        sorts -= 1;
        if sorts == 0 {
            break;
        }
        if is_twice {
            take_high_bits(&mut words, &mut slots, gap);
        }
    }

    deal(&mut words, &mut slots, gap, 0u32, comptime![pattern.lanes.ilog2()]);
    #[unroll]
    for index in 0..WORDS {
        let word = words[index as usize];
        let low = if is_twice { slots[aside(gap, word & PLACE_MASK)] } else { word | comptime![!PLACE_MASK] };
        let key = ((word & comptime![!PLACE_MASK]) | (low >> comptime![32 - PLACE_BITS])) ^ u32::MAX;
        let (rank, column) = (share.lane + comptime![index * pattern.lanes], share.segment * span + low % span);
        runs.put(y, &share, share.segment, rank, Entry { key, column }, comptime![kernel.is_last]);
    }
}

/// Sets the sorted words aside, and makes new ones of their keys' high bits and their present places.
#[cube]
fn take_high_bits(words: &mut Array<u32>, slots: &mut Shared<[u32]>, #[comptime] gap: u32) {
    let mut whole = Sequence::<u32>::new();
    #[unroll]
    for index in 0..WORDS as usize {
        whole.push(slots[aside(gap, words[index] & PLACE_MASK)]);
    }
    sync_cube();
    #[unroll]
    for index in 0..WORDS as usize {
        slots[comptime![slot_count(gap) as usize] + own_slot(gap, index, 0u32)] = words[index];
        words[index] = (whole[index] & comptime![!PLACE_MASK]) | (UNIT_POS * WORDS + comptime![index as u32]);
    }
}

/// Sorts each run of `2^levels` places. A thread starts and ends with neighbours.
#[cube]
fn sort(words: &mut Array<u32>, slots: &mut Shared<[u32]>, #[comptime] gap: u32, #[comptime] levels: u32) {
    let mut inverted = inversion(WORD_BITS, levels);
    invert(words, inverted);
    #[unroll]
    for level in 1..comptime![WORD_BITS + 1] {
        #[unroll]
        for step in 0..level {
            compare(words, comptime![level - 1 - step], level);
        }
    }
    for level in comptime![WORD_BITS + 1]..comptime![levels + 1] {
        let wanted = inversion(level, levels);
        invert(words, inverted ^ wanted);
        inverted = wanted;
        if comptime![levels > 2 * WORD_BITS] && level > comptime![2 * WORD_BITS] {
            let highest = comptime![PLACE_BITS - WORD_BITS];
            deal(words, slots, gap, 0u32, highest);
            compare_within(words, level, highest, comptime![2 * WORD_BITS], levels);
            deal(words, slots, gap, highest, WORD_BITS);
        } else {
            deal(words, slots, gap, 0u32, WORD_BITS);
        }
        compare_within(words, level, WORD_BITS, WORD_BITS, levels);
        deal(words, slots, gap, WORD_BITS, 0u32);
        #[unroll]
        for step in 0..WORD_BITS {
            compare(words, comptime![WORD_BITS - 1 - step], WORD_BITS);
        }
    }
}

/// Every other run of a level must descend, and does so by ascending with its bits inverted.
#[cube]
fn inversion(level: u32, #[comptime] levels: u32) -> u32 {
    select(level < levels, 0u32 - ((UNIT_POS >> (level - WORD_BITS)) & 1), 0u32)
}

#[cube]
fn invert(words: &mut Array<u32>, mask: u32) {
    #[unroll]
    for index in 0..WORDS as usize {
        words[index] ^= mask;
    }
}

/// Compares across the bits of a place from below `level` down to `lowest`, where a thread's words differ from `shift` on.
#[cube]
fn compare_within(
    words: &mut Array<u32>,
    level: u32,
    #[comptime] shift: u32,
    #[comptime] lowest: u32,
    #[comptime] levels: u32,
) {
    let end = comptime![levels.min(shift + WORD_BITS)];
    #[unroll]
    for step in 0..comptime![end.saturating_sub(lowest)] {
        let bit = comptime![end - 1 - step];
        if comptime![bit == lowest] || level > bit {
            compare(words, comptime![bit - shift], WORD_BITS);
        }
    }
}

/// Orders the words whose indices differ in `bit`: downwards if they have the bit `down`, and otherwise upwards.
#[cube]
fn compare(words: &mut Array<u32>, #[comptime] bit: u32, #[comptime] down: u32) {
    #[unroll]
    for index in 0..WORDS as usize {
        if comptime![(index >> bit) & 1 == (index >> down) & 1] {
            let other = comptime![index ^ (1 << bit)];
            let (least, greatest) = (min(words[index], words[other]), max(words[index], words[other]));
            words[index] = least;
            words[other] = greatest;
        }
    }
}

/// From words whose places differ in the bits from `from` on, to those from `to` on.
///
/// A thread writes only where it last read, so one barrier is enough.
#[cube]
fn deal(
    words: &mut Array<u32>,
    slots: &mut Shared<[u32]>,
    #[comptime] gap: u32,
    #[comptime] from: u32,
    #[comptime] to: u32,
) {
    #[unroll]
    for index in 0..WORDS as usize {
        slots[own_slot(gap, index, from)] = words[index];
    }
    sync_cube();
    #[unroll]
    for index in 0..WORDS as usize {
        words[index] = slots[own_slot(gap, index, to)];
    }
}

#[cube]
fn own_slot(#[comptime] gap: u32, #[comptime] index: usize, #[comptime] shift: u32) -> usize {
    let first = ((UNIT_POS >> shift) << comptime![shift + WORD_BITS]) | (UNIT_POS & comptime![(1u32 << shift) - 1]);
    slot(gap, first) + comptime![(index << shift) + (index << shift) / 32 * gap as usize]
}

#[cube]
fn slot(#[comptime] gap: u32, place: u32) -> usize {
    (place + place / 32 * gap) as usize
}

#[cube]
fn aside(#[comptime] gap: u32, place: u32) -> usize {
    comptime![slot_count(gap) as usize] + slot(gap, place)
}
