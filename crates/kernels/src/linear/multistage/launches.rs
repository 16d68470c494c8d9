//! From a plan to launches. Its scratch holds the quantized activations, and then the shares' sums.

use super::quantize::{BLOCK_TOKENS, quantized_chunk_bytes};
use super::{Combining, Kernel, Plan, ProductKernel, Quantizing, combine, product, quantize};
use crate::Launch;
use crate::linear::epilogue::{Epilogue, Output, PIECE_TOKENS, Strided};
use crate::linear::fragment::Decoder;
use crate::linear::{Problem, Product, Staging};
use crate::packed::STRIP;
use kukri_formats::DType;

/// How a block stores its sums for [`combine`].
const PARTIAL: Epilogue =
    Epilogue { y: DType::F32, bias: None, residual: None, activation: None, gate: None, paired: true, listed: false };

/// What a call's kernels depend on, beside the plan.
pub(in crate::linear) struct Operands {
    pub problem: Problem,
    pub decoder: Decoder,
    pub epilogue: Epilogue,
    /// What the stage kernel did first, if it ran.
    pub staging: Option<Staging>,
    /// How the caller's activations would be staged.
    pub own_staging: Staging,
}

impl Plan {
    pub(in crate::linear) fn quantizes(&self) -> bool {
        self.tile.int8
    }

    pub(in crate::linear) fn scratch_bytes(&self, problem: &Problem) -> usize {
        problem.m as usize * (self.quantized_pitch(problem) + self.partial_pitch(problem)) as usize
    }

    pub(in crate::linear) fn launches(&self, operands: &Operands, mut product: Product, scratch: u64) -> Vec<Launch> {
        let problem = &operands.problem;
        let (tokens, jobs) = match product.most_jobs {
            0 => (product.output.m, product.output.m.div_ceil(self.tile.tokens())),
            most => (problem.m, most),
        };
        let output = Output { m: tokens, ..product.output };
        // A token takes as many bytes in a plane as its line or its sums do, so these strides count tokens.
        let quantized = Strided { address: scratch, token_stride: 1, value_stride: tokens.into() };
        let partials = Strided {
            address: scratch + self.quantized_pitch(problem) * u64::from(tokens),
            token_stride: self.partial_pitch(problem),
            value_stride: size_of::<f32>() as u64,
        };
        let before = self.quantizer(operands).map(|kernel| {
            let arguments = quantize::Arguments { input: product.input, chunks: product.chunks, tokens, to: scratch };
            (product.input.x, product.gain, product.sum_scale) = (quantized, 1.0, 1.0);
            Launch::new(
                crate::Kernel::Multistage(kernel),
                tokens.div_ceil(BLOCK_TOKENS) * product.chunks,
                0,
                &arguments,
            )
        });
        let after = self.combiner(operands).map(|kernel| {
            let arguments = combine::Arguments { partials, strips: product.strips, output };
            product.output = Output { n: self.split * product.strips * STRIP, y: partials, ..output };
            let pieces = product.strips * output.m.div_ceil(PIECE_TOKENS);
            Launch::new(crate::Kernel::Multistage(kernel), pieces.div_ceil(combine::WARPS), 0, &arguments)
        });

        let kernel = self.multiplier(operands, &product);
        let product = Product { row_parts: self.row_parts, band_tiles: self.band_tiles, ..product };
        let multiply = Launch::new(
            crate::Kernel::Multistage(Kernel::Product(kernel)),
            self.blocks(jobs) as u32,
            self.shared_bytes,
            &product::Arguments { product, shares: self.split, jobs },
        );
        [before, Some(multiply), after].into_iter().flatten().collect()
    }

    /// Of [`Plan::shared_bytes`], what a block uses.
    pub fn used_shared_bytes(&self, problem: &Problem) -> u32 {
        self.tile.memory(problem.layout).bytes(problem.chunks())
    }

    pub(super) fn blocks(&self, jobs: u32) -> u64 {
        u64::from(self.row_parts * self.split) * u64::from(jobs)
    }

    pub(super) fn quantized_pitch(&self, problem: &Problem) -> u64 {
        if self.tile.int8 { u64::from(problem.chunks()) * u64::from(quantized_chunk_bytes(problem.layout)) } else { 0 }
    }

    pub(super) fn partial_pitch(&self, problem: &Problem) -> u64 {
        if self.split > 1 { u64::from(self.split * problem.strips() * STRIP) * size_of::<f32>() as u64 } else { 0 }
    }

    fn quantizer(&self, operands: &Operands) -> Option<Kernel> {
        let from = operands.staging.map_or(operands.problem.x, |staging| staging.to);
        self.tile.int8.then(|| Kernel::Quantize(Quantizing::new(from, operands.problem.layout)))
    }

    fn multiplier(&self, operands: &Operands, product: &Product) -> ProductKernel {
        let Operands { problem, decoder, .. } = *operands;
        let (tile, registers) = (self.tile, self.tile.shape(decoder).registers);
        let inline = tile.inline.then(|| operands.own_staging.inline(problem.k, tile.warps(), registers));
        ProductKernel {
            tile,
            // Integer products are the same for either kind of half.
            decoder: if tile.int8 { Decoder::new(decoder.layout, DType::F16, false) } else { decoder },
            epilogue: if self.split > 1 { PARTIAL } else { operands.epilogue },
            staged: operands.staging.is_some_and(Staging::scales_tokens),
            inline,
            listed: operands.epilogue.listed,
            direct: tile.inline && product.most_jobs > 0,
        }
    }

    fn combiner(&self, operands: &Operands) -> Option<Kernel> {
        (self.split > 1).then_some(Kernel::Combine(Combining { shares: self.split, epilogue: operands.epilogue }))
    }
}
