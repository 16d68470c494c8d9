//! Dense products through cuBLASLt. What it cannot take as it is goes through copies that it can.

mod calls;
mod library;

pub(super) use library::Library;

use super::{Error, backend::Cuda, memory::Buffer};
use crate::backend::{Backend, GemmOperands, Storage};
use crate::{DType, Result};
use calls::{PIECE_BYTES, Role, calls};
use kukri_kernels::layer::pad_bytes;
use kukri_ops::blas::{BATCH_AXES, GemmOp, GemmOptions};
use kukri_ops::layer::{Expression, LayerOp};
use kukri_ops::{View, View2};

const ROWS: usize = BATCH_AXES;
const COLUMNS: usize = BATCH_AXES + 1;

#[derive(Clone)]
struct Product {
    op: GemmOp,
    /// Of A, B, C and the bias.
    buffers: [Storage; 4],
}

impl Product {
    fn address(&self, role: Role) -> u64 {
        self.buffers[role as usize].get::<Buffer>().address
    }

    fn whole(&self, role: Role) -> Result<View> {
        Ok(self.op.whole(role.view(&self.op), role.step())?)
    }

    fn suits_the_library(&self, role: Role) -> bool {
        role.layout(&self.op, self.address(role)).is_some()
    }

    /// `whole` has the axes of the batch in front.
    fn replace(&mut self, role: Role, buffer: Storage, whole: &View) {
        let (shape, strides, op) = (whole.shape(), whole.strides(), &mut self.op);
        let (rows, columns, row_stride, column_stride) = (shape[ROWS], shape[COLUMNS], strides[ROWS], strides[COLUMNS]);
        *[&mut op.a, &mut op.b, &mut op.c][role as usize] =
            View2 { dtype: whole.dtype(), rows, columns, row_stride, column_stride, offset: 0 };
        for (index, axis) in op.batch.iter_mut().enumerate() {
            let step = if shape[index] == 1 { 0 } else { strides[index] };
            *[&mut axis.x, &mut axis.weight, &mut axis.y][role as usize] = step;
        }
        self.buffers[role as usize] = buffer;
    }
}

impl Cuda {
    pub fn multiply_dense(&self, op: &GemmOp, operands: &GemmOperands) -> Result<()> {
        let GemmOperands { a, b, c, bias } = *operands;
        let mut product = Product { op: *op, buffers: [a, b, c, bias].map(Storage::clone) };
        for role in [Role::A, Role::B] {
            if !product.suits_the_library(role) {
                self.stage(&mut product, role)?;
            }
        }
        if self.offer(&product)? {
            return Ok(());
        }

        // The sums go to a matrix of their own, in 32 bits, and the elementwise kernel does the rest.
        let mut shape = product.whole(Role::C)?.shape().to_vec();
        shape[COLUMNS] = product.op.b.columns;
        let padded = View::contiguous(DType::F32, &shape)?;
        let (sums, buffer) = (padded.narrow(COLUMNS, 0..op.c.columns)?, self.allocate(padded.byte_span().end)?);
        // That kernel adds no integers, so the library does.
        let (early_beta, late_beta) = if op.options.int8 { (op.options.beta, 0.0) } else { (0.0, op.options.beta) };
        if early_beta != 0.0 {
            self.copy((c, &product.whole(Role::C)?), (&buffer, &sums))?;
        }
        product.op.bias = None;
        product.op.options = GemmOptions { beta: early_beta, activation: None, ..op.options };
        product.replace(Role::C, buffer.clone(), &padded);
        if !self.offer(&product)? {
            [Role::A, Role::B].into_iter().try_for_each(|role| self.stage(&mut product, role))?;
            if !self.offer(&product)? {
                return Err(Error::NoAlgorithm(op.sizes()).into());
            }
        }
        let rest = GemmOp { options: GemmOptions { beta: late_beta, ..op.options }, ..*op };
        self.run_layer(&rest.epilogue(Some(&sums))?, &[&buffer, c, bias, c, c])
    }

    /// Queues a product, or returns false if the library has no way to compute it as it is.
    fn offer(&self, Product { op, buffers }: &Product) -> Result<bool> {
        let Some(calls) = calls(op, buffers.each_ref().map(|buffer| buffer.get::<Buffer>().address)) else {
            return Ok(false);
        };
        let (library, _bound) = (&self.context().cublas, self.context().bind()?);
        let algorithms = calls.iter().map(|call| library.algorithm(call)).collect::<Result<Option<Vec<_>>, _>>()?;
        let Some(algorithms) = algorithms else { return Ok(false) };
        let workspace_bytes = algorithms.iter().map(|algorithm| algorithm.workspaceSize).max().unwrap_or(0);
        self.queue.submit(buffers, workspace_bytes, |stream, workspace| {
            // SAFETY: the views lie within their buffers, which are released in the stream's order.
            let run = |(call, algorithm)| unsafe { library.run(call, algorithm, workspace, stream) };
            calls.iter().zip(&algorithms).try_for_each(run)
        })?;
        Ok(true)
    }

    /// Replaces an input by a copy that is contiguous along K. Bytes are padded with zeros along K and N.
    fn stage(&self, product: &mut Product, role: Role) -> Result<()> {
        let turn = |view: View| if role == Role::B { view.transpose(ROWS, COLUMNS) } else { Ok(view) };
        let (mut from, source) = (turn(product.whole(role)?)?, &product.buffers[role as usize]);
        // A matrix that several products share is copied once.
        for axis in 0..BATCH_AXES {
            from = if from.strides()[axis] == 0 { from.narrow(axis, 0..1)? } else { from };
        }
        let mut shape = from.shape().to_vec();
        let (buffer, to) = if product.op.options.int8 {
            let padded = if role == Role::B { ROWS.. } else { COLUMNS.. };
            shape[padded].iter_mut().for_each(|len| *len = len.next_multiple_of(PIECE_BYTES));
            let to = View::contiguous(from.dtype(), &shape)?;
            let buffer = self.allocate(to.element_count())?;
            let (launch, addresses) = pad_bytes(&from, &to, [source, &buffer].map(|it| it.get::<Buffer>().address));
            // SAFETY: both views lie within their buffers.
            unsafe { self.launch(&launch, &addresses, [source, &buffer]) }?;
            (buffer, to)
        } else {
            let to = View::contiguous(from.dtype(), &shape)?;
            let buffer = self.allocate(to.byte_span().end)?;
            self.copy((source, &from), (&buffer, &to))?;
            (buffer, to)
        };
        product.replace(role, buffer, &turn(to)?);
        Ok(())
    }

    fn copy(&self, (source, from): (&Storage, &View), (target, to): (&Storage, &View)) -> Result<()> {
        self.run_layer(&LayerOp::map(Expression::input(0), &[from], to)?, &[source, source, source, source, target])
    }
}
