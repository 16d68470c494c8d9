//! The launch of Hopper's kernels, for one product or for a bundle whose members each take some of the blocks.

use super::streaming::streaming;
use super::tiled::tiled;
use super::{Product, StreamingKernel, TiledKernel};
use crate::arguments::Argument;
use crate::ptx::*;
use crate::{Kernel, Launch, Shape, TensorMap};
use cubecl::prelude::*;

/// The most products in a launch: a layer's Q, K and V.
pub const MAX_MEMBERS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Member {
    Streaming(StreamingKernel),
    Tiled(TiledKernel),
}

/// The members have one tile, and each has a copy of the main loop for its own format and epilogue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PipelinedKernel([Option<Member>; MAX_MEMBERS]);

/// A member with its arguments.
pub(super) struct Part {
    pub member: Member,
    /// All but [`Product::first_block`] is set.
    pub product: Product,
    pub shared_bytes: u32,
    pub map: Option<TensorMap>,
}

impl Part {
    /// The parts read the same activations.
    pub fn launch(parts: &[Part]) -> Launch {
        let (mut products, mut blocks) = (Vec::new(), 0);
        for part in parts {
            products.push(Product { first_block: blocks, ..part.product });
            blocks += part.product.blocks;
        }
        let kernel = PipelinedKernel(std::array::from_fn(|index| parts.get(index).map(|part| part.member)));
        let shared_bytes = parts.iter().map(|part| part.shared_bytes).max().unwrap_or(0);
        let launch = Launch::of_several(Kernel::Pipelined(kernel), blocks, shared_bytes, &products);
        Launch { tensor_maps: Vec::from_iter(parts[0].map.clone()), ..launch }
    }
}

impl PipelinedKernel {
    pub fn members(&self) -> impl Iterator<Item = Member> {
        self.0.into_iter().flatten()
    }

    fn member(&self, index: usize) -> Member {
        self.0[index].expect("the kernel has this member")
    }

    pub(crate) fn shape(&self) -> Shape {
        match self.member(0) {
            Member::Streaming(kernel) => kernel.tile.shape(),
            Member::Tiled(kernel) => kernel.tile.shape(),
        }
    }

    pub(crate) fn define(&self, builder: &mut KernelBuilder) {
        if !matches!(self.member(0), Member::Streaming(StreamingKernel { inline: Some(_), .. })) {
            builder.tensor_map();
        }
        let mut products = Sequence::<Product>::__expand_new(&builder.scope);
        for _ in self.members() {
            let product = Product::declare(builder);
            products.__expand_push_method(&builder.scope, product);
        }
        pipelined::expand(&builder.scope, &products, *self);
    }
}

#[cube]
fn pipelined(products: &Sequence<Product>, #[comptime] kernel: PipelinedKernel) {
    let first = comptime![kernel.member(0)];
    match first {
        Member::Tiled(member) => declare_accumulators(comptime![member.tile.accumulators()]),
        Member::Streaming(_) => {}
    }
    if comptime![!matches!(first, Member::Streaming(StreamingKernel { direct: true, .. }))] {
        launch_dependents();
    }
    from_member(products, declare_shared(), 0usize, kernel);
}

/// The block belongs to member `index` or to a later one.
#[allow(clippy::if_same_then_else, reason = "the first condition is known at compile time, and ends the recursion")]
#[cube]
fn from_member(
    products: &Sequence<Product>,
    shared: u32,
    #[comptime] index: usize,
    #[comptime] kernel: PipelinedKernel,
) {
    let (product, member) = (&products[index], comptime![kernel.member(index)]);
    if comptime![index + 1 == kernel.members().count()] {
        multiply(product, shared, member);
    } else if CUBE_POS_X < product.first_block + product.blocks {
        multiply(product, shared, member);
    } else {
        from_member(products, shared, comptime![index + 1], kernel);
    }
}

#[cube]
fn multiply(product: &Product, shared: u32, #[comptime] member: Member) {
    match member {
        Member::Streaming(kernel) => streaming(product, shared, kernel),
        Member::Tiled(kernel) => tiled(product, shared, kernel),
    }
}
