//! A product as calls of cuBLASLt, where it can be one.
//!
//! A row-major matrix is its own transpose in column-major order, so the library computes `Cᵀ = Bᵀ Aᵀ`.

use super::library::{Call, Compute, Epilogue, Layout, Problem, Type};
use crate::{Activation, DType};
use kukri_ops::blas::GemmOp;
use kukri_ops::{Axis, View2};

/// Some of the library's kernels give the batch an axis of their grid.
const MOST_IN_A_CALL: usize = 65_535;
/// No kernel needs more.
const FULL_ALIGNMENT: usize = 256;
/// The library takes a bias to have this, whatever it is told. Its fast int8 kernels need it of all rows and sizes.
pub const PIECE_BYTES: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    A,
    B,
    C,
}

impl Role {
    pub fn view(self, op: &GemmOp) -> View2 {
        [op.a, op.b, op.c][self as usize]
    }

    pub fn step(self) -> fn(Axis) -> usize {
        match self {
            Role::A => |axis| axis.x,
            Role::B => |axis| axis.weight,
            Role::C => |axis| axis.y,
        }
    }

    fn element(self, op: &GemmOp) -> (Type, usize) {
        match self.view(op).dtype {
            _ if op.options.int8 && self == Role::C => (Type::CUDA_R_32I, 4),
            _ if op.options.int8 => (Type::CUDA_R_8I, 1),
            DType::F16 => (Type::CUDA_R_16F, 2),
            DType::Bf16 => (Type::CUDA_R_16BF, 2),
            DType::F32 => (Type::CUDA_R_32F, 4),
        }
    }

    /// How the library reads the transpose of this operand, if it can. Its buffer starts at `buffer`.
    pub fn layout(self, op: &GemmOp, buffer: u64) -> Option<Layout> {
        let (view, (element, size)) = (self.view(op), self.element(op));
        let stored = |is_transposed: bool| {
            let mut axes = [(view.columns, view.column_stride), (view.rows, view.row_stride)];
            axes.rotate_left(is_transposed.into());
            let [(rows, row_stride), (columns, column_stride)] = axes;
            let column_stride = if columns == 1 { rows } else { column_stride };
            let steps = op.batch.map(self.step()).into_iter().chain([view.offset, column_stride]);
            let alignment = alignment(steps.map(|step| step * size).chain([buffer as usize]));
            let fits = (rows == 1 || row_stride == 1) && (rows..=i32::MAX as usize / size).contains(&column_stride);
            fits.then_some(Layout { element, rows, columns, column_stride, batch_stride: 0, is_transposed, alignment })
        };
        if op.options.int8 {
            // Both inputs must be contiguous along K.
            let is_whole = |side: usize| side.is_multiple_of(PIECE_BYTES);
            stored(self == Role::B).filter(|layout| {
                is_whole(layout.alignment as usize)
                    && is_whole(layout.rows)
                    && (self != Role::B || is_whole(layout.columns))
            })
        } else if self == Role::C {
            stored(false)
        } else {
            // A single column is best taken as one.
            stored(view.columns == 1).or_else(|| stored(view.columns != 1))
        }
    }
}

fn alignment(bytes: impl IntoIterator<Item = usize>) -> u32 {
    1 << bytes.into_iter().fold(FULL_ALIGNMENT, |all, bytes| all | bytes).trailing_zeros()
}

/// The calls for a product whose A, B, C and bias lie in these buffers, unless the library lacks a part of it.
pub fn calls(op: &GemmOp, [a, b, c, bias]: [u64; 4]) -> Option<Vec<Call>> {
    let (options, operands) = (op.options, [(Role::B, b), (Role::A, a), (Role::C, c)]);
    let [Some(first), Some(second), Some(mut output)] = operands.map(|(role, buffer)| role.layout(op, buffer)) else {
        return None;
    };
    let bias = op.bias.map(|view| bias + view.byte(0, 0) as u64);
    output.alignment = alignment([output.alignment as usize, bias.unwrap_or(0) as usize]);
    let (epilogue, compute) = match op.a.dtype {
        _ if options.int8 => (Epilogue::CUBLASLT_EPILOGUE_DEFAULT, Compute::CUBLAS_COMPUTE_32I),
        DType::F32 if options.tf32 => (epilogue(op, bias)?, Compute::CUBLAS_COMPUTE_32F_FAST_TF32),
        _ => (epilogue(op, bias)?, Compute::CUBLAS_COMPUTE_32F),
    };
    let scales = [options.alpha, options.beta].map(|scale| if options.int8 { scale as u32 } else { scale.to_bits() });

    // The library takes the longest axis of the batch.
    let mut axes = op.batch;
    axes.sort_by_key(|axis| axis.len);
    let [looped @ .., strided] = axes;
    let call = |at: Axis, start: usize| {
        let (batch, mut layouts) = (MOST_IN_A_CALL.min(strided.len - start), [first, second, output]);
        let addresses = std::array::from_fn(|index| {
            let (role, buffer) = operands[index];
            layouts[index].batch_stride = role.step()(strided);
            let offset = role.view(op).offset + role.step()(at) + start * role.step()(strided);
            buffer + (offset * role.element(op).1) as u64
        });
        Call { problem: Problem { layouts, batch, compute, epilogue }, addresses, bias, scales }
    };
    let places = (0..op.products() / strided.len).map(|index| Axis::place(&looped, index));
    Some(places.flat_map(|at| (0..strided.len).step_by(MOST_IN_A_CALL).map(move |start| call(at, start))).collect())
}

/// The library's name for all that follows the sums, rounding included, if it has one.
fn epilogue(op: &GemmOp, bias_address: Option<u64>) -> Option<Epilogue> {
    let (inputs, output) = (op.a.dtype, op.c.dtype);
    let is_one_row = |bias: View2| {
        let stays = bias.row_stride == 0 && op.batch.iter().all(|axis| axis.residual == 0);
        stays && bias.column_stride == 1 && bias.dtype == output && inputs == output
    };
    let is_aligned = bias_address.unwrap_or(0).is_multiple_of(PIECE_BYTES as u64);
    if ![inputs, DType::F32].contains(&output) || !op.bias.is_none_or(is_one_row) || !is_aligned {
        return None;
    }
    let [alone, with_bias] = match op.options.activation {
        None => [Epilogue::CUBLASLT_EPILOGUE_DEFAULT, Epilogue::CUBLASLT_EPILOGUE_BIAS],
        Some(Activation::Relu) => [Epilogue::CUBLASLT_EPILOGUE_RELU, Epilogue::CUBLASLT_EPILOGUE_RELU_BIAS],
        // Its tanh may be the hardware's, which has 11 bits.
        Some(Activation::Gelu) if output != DType::F32 => {
            [Epilogue::CUBLASLT_EPILOGUE_GELU, Epilogue::CUBLASLT_EPILOGUE_GELU_BIAS]
        }
        Some(_) => return None,
    };
    Some(if op.bias.is_some() { with_bias } else { alone })
}

#[cfg(test)]
mod tests {
    use super::*;
    use kukri_ops::View;
    use kukri_ops::blas::{GemmOptions, GemmViews};

    fn view(shape: &[usize]) -> View {
        View::contiguous(DType::Bf16, shape).unwrap()
    }

    fn calls_for(a: &View, b: &View, bias: Option<&View>, c: &View) -> Option<Vec<Call>> {
        calls(&GemmOp::new(GemmViews { a, b, bias, c }, GemmOptions::default()).unwrap(), [1, 2, 3, 4].map(|n| n << 32))
    }

    #[test]
    fn a_linear_layer_is_one_call_with_its_weight_first_and_transposed() {
        let weight = view(&[24, 64]).transpose(0, 1).unwrap();
        let calls = calls_for(&view(&[5, 64]), &weight, Some(&view(&[24])), &view(&[5, 24])).unwrap();
        let [Call { problem, addresses, .. }] = calls[..] else { panic!("{} calls", calls.len()) };
        let seen = problem.layouts.map(|it| (it.rows, it.columns, it.column_stride, it.is_transposed, it.alignment));
        assert_eq!(seen, [(64, 24, 64, true, 128), (64, 5, 64, false, 128), (24, 5, 24, false, 16)]);
        assert_eq!((addresses, problem.epilogue), ([2 << 32, 1 << 32, 3 << 32], Epilogue::CUBLASLT_EPILOGUE_BIAS));
    }

    #[test]
    fn rows_that_repeat_and_a_misaligned_bias_are_not_offered() {
        let (a, b, c) = (view(&[5, 64]), view(&[64, 24]), view(&[5, 24]));
        assert!(calls_for(&view(&[64]).broadcast("a", &[5, 64]).unwrap(), &b, None, &c).is_none());
        assert!(calls_for(&a, &b, Some(&view(&[25]).narrow(0, 1..25).unwrap()), &c).is_none());
    }
}
