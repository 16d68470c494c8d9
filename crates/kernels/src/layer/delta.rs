//! The gated delta rule. Eight lanes keep a row of the state in their registers, and walk through the tokens.
//!
//! Rows do not depend on each other, so no block waits for another, and a token's sums never change their order.

use super::operands::{self, Access, Form, Input, Operands, Output};
use super::share::{Deal, Pattern, Share, Walk};
use super::{BUFFERS, form_of};
use crate::arguments::{Argument, arguments};
use crate::target::math::exp;
use crate::target::memory::{Count, store_if, take_turn};
use crate::target::{narrow, shuffle_xor};
use crate::{Launch, Target};
use cubecl::prelude::*;
use kukri_formats::DType;
use kukri_ops::layer::{DeltaOp, Operand, Series};

const LANES: u32 = 8;
pub(super) const THREADS: u32 = 128;
/// With more tokens the loads of keys and queries are the limit, so a thread shares them between two rows.
const FEW_TOKENS: usize = 16;
/// The registers for tokens that are on their way, which cover the latency of L2.
const AHEAD_VALUES: usize = 96;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    pattern: Pattern,
    /// Whether some lanes have columns past a row's end.
    is_ragged: bool,
    /// Of the state, for each thread.
    rows: usize,
    /// The tokens that are loaded at a time.
    depth: usize,
    q: Form,
    k: Form,
    v: DType,
    gate: Form,
    rate: DType,
    state: Form,
    y: DType,
    snapshots: Form,
}

arguments! {
    /// Steps are in bytes.
    pub struct Arguments {
        pub tokens: u32,
        pub snapshots: u32,
        pub scale: f32,
        pub q_step: Count,
        pub k_step: Count,
        pub v_step: Count,
        pub gate_step: Count,
        pub rate_step: Count,
        pub y_step: Count,
        pub snapshot_step: Count,
    }
}

impl Kernel {
    /// It takes the buffers of two layer kernels: q, k, v and the rate into y, and the gate and the state into snapshots.
    pub(super) fn define(self, builder: &mut KernelBuilder, target: Target) {
        let [(tokens, mut y), (held, mut snapshots)] = [(); 2].map(|()| operands::declare(builder));
        let arguments = Arguments::declare(builder);
        delta::expand(&builder.scope, &tokens, &held, &mut y, &mut snapshots, &arguments, self, target);
    }

    /// For each token.
    fn gates(self) -> usize {
        if self.gate.access == Access::Repeated { 1 } else { self.pattern.values() }
    }
}

/// A launch and its buffers, from the addresses of the op's own.
pub fn launch(op: &DeltaOp, addresses: [u64; 8]) -> (Launch, Vec<u64>) {
    let walk = if op.columns.is_multiple_of(4) { Walk::Pieces } else { Walk::Values };
    let pattern = Pattern { walk, len: 4, turns: (op.columns as u32).div_ceil(4 * LANES), lanes: LANES };
    let ([q, k, v, gate, rate, state], [y, snapshots]) = (op.inputs, op.outputs);
    let form = |series: Series, slot: usize| {
        form_of(series.first, addresses[slot], series.step, slot < op.inputs.len(), pattern)
    };
    let is_long = op.tokens > FEW_TOKENS;
    let mut kernel = Kernel {
        pattern,
        is_ragged: pattern.span() as usize != op.columns,
        rows: if is_long && op.lens[0].is_multiple_of(2) && op.columns <= 128 { 2 } else { 1 },
        depth: 1,
        q: form(q, 0),
        k: form(k, 1),
        v: v.first.dtype,
        gate: form(gate, 3),
        rate: rate.first.dtype,
        state: form(state, 5),
        y: y.first.dtype,
        snapshots: form(snapshots, 7),
    };
    if op.tokens > 1 {
        kernel.depth = (AHEAD_VALUES / (2 * pattern.values() + kernel.gates() - 1)).clamp(1, 3);
    }
    let [q_step, k_step, v_step, gate_step, rate_step, y_step, snapshot_step] =
        [q, k, v, gate, rate, y, snapshots].map(|series| Count::from(series.step * series.first.dtype.size()));
    let (tokens, count, scale) = (op.tokens as u32, op.snapshots as u32, op.scale());
    let arguments = Arguments {
        tokens,
        snapshots: count,
        scale,
        q_step,
        k_step,
        v_step,
        gate_step,
        rate_step,
        y_step,
        snapshot_step,
    };
    let mut lens = op.lens;
    lens[0] /= kernel.rows;
    let deal = Deal::new(lens, op.columns, pattern);
    let frame = |all: [Series; 5]| operands::frame(all.map(|series| -> Option<Operand> { Some(series.first) }), deal);
    let frames = (frame([q, k, v, rate, y]), frame([gate, state, state, state, snapshots]));
    let kernel = crate::Kernel::Layer(super::Kernel::Delta(kernel));
    let slots: [usize; 2 * BUFFERS] = [0, 1, 2, 4, 0, 6, 3, 5, 5, 5, 5, 7];
    (
        Launch::new(kernel, deal.blocks(pattern, THREADS), 0, &(frames, arguments)),
        slots.map(|slot| addresses[slot]).into(),
    )
}

/// The tokens that have been loaded, each in its own slot.
#[derive(CubeType)]
struct Loaded {
    q: Array<f32>,
    k: Array<f32>,
    v: Array<f32>,
    gate: Array<f32>,
    rate: Array<f32>,
}

#[cube]
impl Loaded {
    fn new(#[comptime] kernel: Kernel) -> Loaded {
        let (depth, count) = comptime![(kernel.depth, kernel.pattern.values())];
        Loaded {
            q: Array::new(comptime![depth * count]),
            k: Array::new(comptime![depth * count]),
            v: Array::new(comptime![depth * kernel.rows]),
            gate: Array::new(comptime![depth * kernel.gates()]),
            rate: Array::new(depth),
        }
    }

    /// Past the last token it loads that one again.
    #[allow(clippy::too_many_arguments)]
    fn load(
        &mut self,
        tokens: &Operands,
        gate: &Input,
        share: &Share,
        arguments: &Arguments,
        token: u32,
        #[comptime] slot: usize,
        #[comptime] kernel: Kernel,
    ) {
        let (count, target) = comptime![(kernel.pattern.values(), share.target)];
        let at = min(token, arguments.tokens - 1) as usize;
        let (q, k, v, rate) =
            (&tokens.inputs[0usize], &tokens.inputs[1usize], &tokens.inputs[2usize], &tokens.inputs[3usize]);
        let keys = k.read_at(k.row(share) + at * arguments.k_step.get(target), share, comptime![kernel.k]);
        let queries = q.read_at(q.row(share) + at * arguments.q_step.get(target), share, comptime![kernel.q]);
        let gates = gate.read_at(gate.row(share) + at * arguments.gate_step.get(target), share, comptime![kernel.gate]);
        #[unroll]
        for index in 0..count {
            self.k[comptime![slot * count + index]] = within(keys[index], share, index, kernel);
            self.q[comptime![slot * count + index]] = within(queries[index], share, index, kernel);
        }
        #[unroll]
        for index in 0..comptime![kernel.gates()] {
            self.gate[comptime![slot * kernel.gates() + index]] = within(gates[index], share, index, kernel);
        }
        let byte = rate.row(share) + at * arguments.rate_step.get(target);
        self.rate[slot] = rate.read_one_at(share.has_row, byte, comptime![kernel.rate], target);
        #[unroll]
        for row in 0..comptime![kernel.rows] {
            let byte = v.row(share) + row * v.place.stride_0.get(target) + at * arguments.v_step.get(target);
            self.v[comptime![slot * kernel.rows + row]] =
                v.read_one_at(share.has_row, byte, comptime![kernel.v], target);
        }
    }
}

/// Zero for a column that the row does not have.
#[cube]
fn within(value: f32, share: &Share, #[comptime] index: usize, #[comptime] kernel: Kernel) -> f32 {
    if comptime![kernel.is_ragged] { select(share.has(index), value, 0f32) } else { value }
}

/// Of each row of the state with one of the loaded ones. The rows' shuffles take turns, so that they wait together.
#[cube]
fn dots(
    state: &Array<f32>,
    loaded: &Array<f32>,
    #[comptime] slot: usize,
    #[comptime] kernel: Kernel,
    #[comptime] target: Target,
) -> Array<f32> {
    let (rows, count) = comptime![(kernel.rows, kernel.pattern.values())];
    let mut totals = Array::<f32>::new(rows);
    #[unroll]
    for row in 0..rows {
        let mut sums = Array::<f32>::new(4usize);
        #[unroll]
        for index in 0..count {
            let (held, other) = (state[comptime![row * count + index]], loaded[comptime![slot * count + index]]);
            let chain = comptime![index % 4];
            sums[chain] = if comptime![index < 4] { held * other } else { fma(held, other, sums[chain]) };
        }
        totals[row] = (sums[0usize] + sums[1usize]) + (sums[2usize] + sums[3usize]);
    }
    #[unroll]
    for level in 0..comptime![LANES.ilog2()] {
        #[unroll]
        for row in 0..rows {
            let other = shuffle_xor(u32::reinterpret(totals[row]), comptime![1u32 << level], target);
            totals[row] += f32::reinterpret(other);
        }
    }
    totals
}

#[cube]
fn delta(
    tokens: &Operands,
    held: &Operands,
    y: &mut Output,
    snapshots: &mut Output,
    arguments: &Arguments,
    #[comptime] kernel: Kernel,
    #[comptime] target: Target,
) {
    let (pattern, count, rows, depth) = comptime![(kernel.pattern, kernel.pattern.values(), kernel.rows, kernel.depth)];
    let own = tokens.deal.own(pattern, THREADS, target);
    let share = own.moved(own.at_0 * comptime![rows as u32], own.first, own.left, pattern);
    let (gate, start) = (&held.inputs[0usize], &held.inputs[1usize]);
    let (y_row, snapshot_row) = (y.place.row(&share), snapshots.place.row(&share));
    take_turn(target);

    let mut state = Array::<f32>::new(comptime![rows * count]);
    #[unroll]
    for row in 0..rows {
        let byte = start.row(&share) + row * start.place.stride_0.get(target);
        let values = start.read_at(byte, &share, comptime![kernel.state]);
        #[unroll]
        for index in 0..count {
            state[comptime![row * count + index]] = within(values[index], &share, index, kernel);
        }
    }
    let mut loaded = Loaded::new(kernel);
    #[unroll]
    for slot in 0..depth {
        loaded.load(tokens, gate, &share, arguments, comptime![slot as u32].runtime(), slot, kernel);
    }

    for first in range_stepped(0u32, arguments.tokens, comptime![depth as u32]) {
        #[unroll]
        for slot in 0..depth {
            // The last round's spare tokens change the state, but by then it has been written.
            let token = first + comptime![slot as u32];
            let mut decays = Sequence::<f32>::new();
            #[unroll]
            for index in 0..comptime![kernel.gates()] {
                decays.push(exp(loaded.gate[comptime![slot * kernel.gates() + index]], target));
            }
            #[unroll]
            for at in 0..comptime![rows * count] {
                state[at] *= decays[comptime![at % kernel.gates()]];
            }
            let recalled = dots(&state, &loaded.k, slot, kernel, target);
            #[unroll]
            for row in 0..rows {
                let change = (loaded.v[comptime![slot * rows + row]] - recalled[row]) * loaded.rate[slot];
                #[unroll]
                for index in 0..count {
                    let at = comptime![row * count + index];
                    state[at] = fma(change, loaded.k[comptime![slot * count + index]], state[at]);
                }
            }
            let answers = dots(&state, &loaded.q, slot, kernel, target);
            #[unroll]
            for row in 0..rows {
                let mut word = Sequence::<u32>::new();
                word.push(narrow(answers[row] * arguments.scale, comptime![kernel.y], target));
                let byte = y_row + row * y.place.stride_0.get(target) + token as usize * arguments.y_step.get(target);
                let wanted = share.has_row && share.lane == 0 && token < arguments.tokens;
                store_if(wanted, &mut y.halves, byte, &word, comptime![kernel.y.size() as u32], target);
            }
            loaded.load(tokens, gate, &share, arguments, token + comptime![depth as u32], slot, kernel);

            if token < arguments.tokens && arguments.tokens - token <= arguments.snapshots {
                let age = (arguments.tokens - 1 - token) as usize;
                #[unroll]
                for row in 0..rows {
                    let mut values = Sequence::<f32>::new();
                    #[unroll]
                    for index in 0..count {
                        values.push(state[comptime![row * count + index]]);
                    }
                    let byte = snapshot_row + row * snapshots.place.stride_0.get(target);
                    let byte = byte + age * arguments.snapshot_step.get(target);
                    snapshots.write_at(byte, &share, &values, comptime![kernel.snapshots]);
                }
            }
        }
    }
}
