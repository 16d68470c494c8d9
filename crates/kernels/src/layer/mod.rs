//! The kernels of the layer operations. They are all portable.
//!
//! `share` deals a row's values among threads, `operands` moves them, and `combine` joins them. Each other file is
//! one kernel, with the function that plans it.

mod bytes;
pub(crate) mod combine;
pub mod delta;
mod inner;
mod map;
mod merge;
mod mix;
mod network;
pub(crate) mod operands;
mod pick;
mod reduce;
mod rope;
pub mod rotary;
mod route;
mod runs;
mod share;
mod sift;
mod sort;

pub use bytes::pad_bytes;

use crate::arguments::Argument;
use crate::portable::BINDING_ALIGNMENT;
use crate::{Launch, Shape, Target};
use cubecl::prelude::*;
use kukri_ops::layer::{INPUTS, Kind, LayerOp, Mixture, Operand};
use operands::{Access, Ahead, EARLY_BYTES, Form};
use share::{Deal, Pattern};

/// A launch's buffers: the op's inputs, what the launch before it wrote, and what it writes itself.
const BUFFERS: usize = INPUTS + 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    Map(map::Kernel),
    Reduce(reduce::Kernel),
    Rope(rope::Kernel),
    Pick(pick::Kernel),
    Sort(sort::Kernel),
    Sift(sift::Kernel),
    Network(network::Kernel),
    Merge(merge::Kernel),
    Inner(inner::Kernel),
    Route(route::Kernel),
    Mix(mix::Kernel),
    Rotary(rotary::Kernel),
    Delta(delta::Kernel),
    Bytes,
}

impl Kernel {
    pub(crate) fn shape(self) -> Shape {
        let (name, threads, registers) = match self {
            Kernel::Map(kernel) => ("kukri_map", map::THREADS, kernel.registers()),
            Kernel::Reduce(kernel) => ("kukri_reduce", kernel.pattern.threads(), kernel.registers()),
            Kernel::Rope(kernel) => ("kukri_rope", kernel.units.threads(), 128),
            Kernel::Pick(kernel) => ("kukri_pick", kernel.pattern.threads(), 128),
            Kernel::Sort(kernel) => ("kukri_sort", kernel.pattern.lanes, 128),
            Kernel::Sift(kernel) => ("kukri_sift", kernel.pattern.lanes, 128),
            Kernel::Network(_) => ("kukri_network", network::THREADS, 128),
            Kernel::Merge(kernel) => ("kukri_merge", kernel.pattern.threads(), 64),
            Kernel::Inner(kernel) => ("kukri_inner", kernel.pattern.threads(), kernel.registers()),
            Kernel::Route(kernel) => ("kukri_choose", kernel.pattern.threads(), 128),
            Kernel::Mix(kernel) => ("kukri_mix", kernel.pattern.threads(), 128),
            Kernel::Rotary(_) => ("kukri_rotary", rotary::THREADS, 168),
            Kernel::Delta(_) => ("kukri_delta", delta::THREADS, 255),
            Kernel::Bytes => ("kukri_bytes", bytes::THREADS, 128),
        };
        let alone = Shape::new(name, threads, 1);
        let buffers = match self {
            Kernel::Rotary(_) => rotary::CHAINS * BUFFERS,
            Kernel::Delta(_) => 2 * BUFFERS,
            _ => BUFFERS,
        };
        Shape { buffers, registers: alone.registers.min(registers), ..alone }
    }

    pub(crate) fn define(self, builder: &mut KernelBuilder, target: Target) {
        macro_rules! define {
            ($module:ident $(, $kernel:ident)?) => {{
                let (operands, mut y) = operands::declare(builder);
                let arguments = <$module::Arguments as Argument>::declare(builder);
                $module::$module::expand(&builder.scope, &operands, &mut y, &arguments, $($kernel,)? target)
            }};
        }
        match self {
            Kernel::Map(kernel) => define!(map, kernel),
            Kernel::Reduce(kernel) => define!(reduce, kernel),
            Kernel::Rope(kernel) => define!(rope, kernel),
            Kernel::Pick(kernel) => define!(pick, kernel),
            Kernel::Sort(kernel) => define!(sort, kernel),
            Kernel::Sift(kernel) => define!(sift, kernel),
            Kernel::Network(kernel) => define!(network, kernel),
            Kernel::Merge(kernel) => define!(merge, kernel),
            Kernel::Inner(kernel) => define!(inner, kernel),
            Kernel::Route(kernel) => define!(route, kernel),
            Kernel::Mix(kernel) => define!(mix, kernel),
            Kernel::Rotary(kernel) => kernel.define(builder, target),
            Kernel::Delta(kernel) => kernel.define(builder, target),
            Kernel::Bytes => define!(bytes),
        }
    }
}

/// An operation with at least one output, and where its buffers start. Only their alignment changes the plan.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub op: LayerOp,
    pub addresses: [u64; INPUTS + 1],
}

/// Launches that run in order. The last writes the output, and the others take turns with two areas of scratch.
#[derive(Clone, Debug)]
pub struct Plan {
    pub launches: Vec<Launch>,
    area_bytes: usize,
}

impl Plan {
    fn single(launch: Launch) -> Plan {
        Plan { launches: vec![launch], area_bytes: 0 }
    }

    pub fn scratch_bytes(&self) -> usize {
        self.area(self.launches.len().min(3) - 1)
    }

    fn area(&self, index: usize) -> usize {
        index * self.area_bytes.next_multiple_of(BINDING_ALIGNMENT)
    }
}

impl Call {
    pub fn plan(&self) -> Plan {
        self.plan_for(Target::Cuda)
    }

    pub fn plan_for(&self, target: Target) -> Plan {
        match self.op.kind {
            Kind::Map(_) | Kind::Gather(_) | Kind::Scatter(_) => Plan::single(map::launch(self)),
            Kind::Reduce(reduction, number) => reduce::plan(self, reduction, number),
            Kind::Inner(inner) => inner::plan(self, inner),
            Kind::Rope(rotation) => Plan::single(rope::launch(self, &rotation)),
            Kind::Sort { order, keep } => runs::plan(self, order, keep, target),
            Kind::Route(router) => Plan::single(route::launch(self, router)),
            Kind::Mix(mixture) => Plan::single(mix::launch(self, mixture)),
        }
    }

    /// The addresses of the buffers of one of the plan's launches. The scratch starts on a multiple of 16 bytes.
    pub fn buffers(&self, plan: &Plan, launch: usize, scratch: u64) -> [u64; BUFFERS] {
        let area = |launch: usize| scratch + plan.area(launch % 2) as u64;
        let [a, b, c, d, y] = self.addresses;
        [
            if launch > 0 && matches!(self.op.kind, Kind::Inner(_)) { area(0) } else { a },
            b,
            c,
            d,
            launch.checked_sub(1).map_or(y, area),
            if launch + 1 < plan.launches.len() { area(launch) } else { y },
        ]
    }

    /// An input, or after them the output.
    fn operand(&self, slot: usize) -> Option<Operand> {
        self.op.inputs.get(slot).copied().unwrap_or(Some(self.op.y))
    }

    /// The values that fill 16 bytes in the widest of some operands.
    fn piece_len(&self, slots: &[usize]) -> u32 {
        let sizes = slots.iter().filter_map(|&slot| Some(self.operand(slot)?.dtype.size()));
        16 / sizes.max().unwrap_or(4) as u32
    }

    /// The stride along which an operand's rows are chosen, where there is one.
    fn indexed_stride(&self, slot: usize) -> usize {
        match (self.op.kind, slot) {
            (Kind::Gather(table), 0) | (Kind::Scatter(table), INPUTS) => table.row_stride,
            (Kind::Mix(mixture), 0) => mixture.output_stride,
            (Kind::Mix(mixture), Mixture::WEIGHTS) => mixture.weight_stride,
            _ => 0,
        }
    }

    fn is_aligned(&self, slot: usize, operand: &Operand, len: u32) -> bool {
        is_aligned(operand, self.addresses[slot], self.indexed_stride(slot), len)
    }

    fn form(&self, slot: usize, pattern: Pattern) -> Option<Form> {
        Some(form_of(self.operand(slot)?, self.addresses[slot], self.indexed_stride(slot), slot < INPUTS, pattern))
    }

    /// The form of the first input or of the output, which every such op has.
    fn own_form(&self, slot: usize, pattern: Pattern) -> Form {
        self.form(slot, pattern).expect("the op has this operand")
    }

    /// For the first input.
    fn ahead(&self, distance_bytes: usize) -> Ahead {
        let row_bytes = self.op.inputs[0].map_or(0, |x| self.op.columns * x.dtype.size());
        Ahead::new(self.op.lens[0], row_bytes, EARLY_BYTES, distance_bytes)
    }

    fn launch(&self, kernel: Kernel, deal: Deal, blocks: u32, shared_bytes: u32, arguments: impl Argument) -> Launch {
        Launch::new(crate::Kernel::Layer(kernel), blocks, shared_bytes, &(self.frame(deal), arguments))
    }

    fn frame(&self, deal: Deal) -> operands::Frame {
        operands::frame(std::array::from_fn(|slot| self.operand(slot)), deal)
    }
}

/// Whether each row of an operand, also along one more stride, starts where a piece of `len` values can be moved whole.
fn is_aligned(operand: &Operand, address: u64, stride: usize, len: u32) -> bool {
    let size = operand.dtype.size();
    let steps = operand.strides.into_iter().chain([stride]).map(|stride| stride * size);
    steps
        .chain([address as usize + operand.offset * size])
        .all(|step| step.is_multiple_of((len as usize * size).min(16)))
}

/// The widest way to move an operand's pieces.
fn form_of(operand: Operand, address: u64, stride: usize, is_input: bool, pattern: Pattern) -> Form {
    let access = match operand.column_stride {
        0 if is_input => Access::Repeated,
        1 if pattern.has_pieces() && is_aligned(&operand, address, stride, pattern.len) => Access::Wide,
        _ => Access::Narrow,
    };
    Form { dtype: operand.dtype, access }
}
