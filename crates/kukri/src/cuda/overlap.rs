//! Sends a graph's last product to the host while it is being made.
//!
//! A small one is stored there by its own kernel. A large one is made in two parts, and the first is copied meanwhile:
//! on an H100 the copy engine crosses the bus at 53 GB/s, and a kernel's stores at about 40.

use super::address;
use super::backend::Cuda;
use super::error::During;
use super::memory::Stream;
use super::queue::{Mark, Recording};
use crate::Result;
use crate::backend::Storage;
use crate::step::{Op, Step};
use cudarc::driver::sys;
use kukri_kernels::linear::REPRODUCIBLE_TOKENS;
use kukri_ops::View2;

/// A smaller output has crossed before a second launch would pay.
const COPIED_BYTES: usize = 4 << 20;
/// From 32 tokens on, this part of the rows takes about as long to copy as the rest takes to multiply.
const FIRST_PART: usize = 4;
/// The rows of the widest tile.
const TILE_ROWS: usize = 256;

impl Cuda {
    /// As [`Cuda::capture`], for steps that end in one plain product. Its dense f32 goes to `host`, which is as large.
    pub fn capture_into(&self, steps: &[Step], host: &Storage) -> Result<Recording> {
        let (last, before) = steps.split_last().expect("there is a product");
        let Op::Products(products) = &last.op else { unreachable!("the last step is a product") };
        let (op, y) = (products.members[0], products.members[0].y);
        let first_rows = op.n() / FIRST_PART / TILE_ROWS * TILE_ROWS;
        // Parts would slice K otherwise than the whole, which changes the bits of a few tokens.
        let is_few = op.m() <= REPRODUCIBLE_TOKENS as usize || op.m() * op.n() * size_of::<f32>() < COPIED_BYTES;
        if is_few || first_rows == 0 || op.bias.is_some() || op.residual.is_some() || products.gate.is_some() {
            return self.capture(&[before, &[Step { outputs: vec![host.clone()], ..last.clone() }]].concat());
        }

        let views = [(0, first_rows), (first_rows, op.n() - first_rows)].map(|(offset, columns)| View2 {
            offset,
            columns,
            ..y
        });
        let parts = views.map(|y| {
            let mut part = products.clone();
            (part.members[0].y, part.first_row) = (y, y.offset);
            Step { op: Op::Products(part), ..last.clone() }
        });
        self.rehearse(&parts)?;
        let (aside, _bound) = (Stream::new(self.context())?, self.context().bind()?);
        let mark = Mark::new()?;
        self.queue.record(&mut || {
            self.run_in_order(before)?;
            for (part, view) in parts.iter().zip(views) {
                self.run_on(&self.queue, part)?;
                let copy = rows_copy(address(&part.outputs[0]), address(host), view);
                self.queue.submit([], 0, |stream, _| {
                    // SAFETY: both streams are alive, and the view lies within both buffers.
                    unsafe {
                        mark.order(stream, aside.raw.0)?;
                        sys::cuMemcpy2DAsync_v2(&copy, aside.raw.0).during("copying from the GPU")
                    }
                })?;
            }
            // SAFETY: both streams are alive.
            self.queue.submit([], 0, |stream, _| unsafe { mark.order(aside.raw.0, stream) })
        })
    }
}

/// Of the same view of two buffers.
fn rows_copy(from: u64, to: u64, view: View2) -> sys::CUDA_MEMCPY2D {
    let (start, pitch) = (view.byte(0, 0) as u64, view.row_stride * view.dtype.size());
    sys::CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        srcHost: std::ptr::null(),
        srcDevice: from + start,
        srcArray: std::ptr::null_mut(),
        srcPitch: pitch,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        dstHost: std::ptr::null_mut(),
        dstDevice: to + start,
        dstArray: std::ptr::null_mut(),
        dstPitch: pitch,
        WidthInBytes: view.columns * view.dtype.size(),
        Height: view.rows,
    }
}
