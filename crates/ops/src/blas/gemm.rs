//! The dense product `C = activation(alpha · A B + beta · C + bias)`.

use crate::layer::{Expression, Inner, Kind, LayerOp, Operand, Terms, Unary, broadcast_shape};
use crate::{Activation, Axis, Error, MAX_EXTENT, Result, View, View2};

/// The axes of a batch, once those that can be are merged.
pub const BATCH_AXES: usize = 3;

/// The settings of a dense product that are not tensors.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GemmOptions {
    /// With zero, A and B are not read.
    pub alpha: f32,
    /// With zero, C is not read.
    pub beta: f32,
    /// Applied last.
    pub activation: Option<Activation>,
    /// Whether f32 inputs may be rounded to 11 bits, for tensor cores.
    pub tf32: bool,
    /// A and B are i8 and C is i32, whatever their views' types. Then alpha is one, beta is zero or one, and there is
    /// no bias or activation.
    pub int8: bool,
}

impl Default for GemmOptions {
    fn default() -> Self {
        GemmOptions { alpha: 1.0, beta: 0.0, activation: None, tf32: false, int8: false }
    }
}

/// The tensors of a dense product.
#[derive(Clone, Copy, Debug)]
pub struct GemmViews<'a> {
    /// `[..., M, K]`. Its leading axes repeat to those of `c`, as those of `b` do.
    pub a: &'a View,
    /// `[..., K, N]`.
    pub b: &'a View,
    /// It repeats to the shape of `c`.
    pub bias: Option<&'a View>,
    /// `[..., M, N]`.
    pub c: &'a View,
}

/// A validated product, or a batch of them. An axis of length one has a stride of zero.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct GemmOp {
    pub a: View2,
    pub b: View2,
    pub bias: Option<View2>,
    pub c: View2,
    /// A moves as `x`, B as `weight`, the bias as `residual` and C as `y`.
    pub batch: [Axis; BATCH_AXES],
    /// Whether this is the caller's product transposed, `Cᵀ = Bᵀ Aᵀ`, so that `a` lies in the buffer of B.
    ///
    /// It is where that makes a vector a row, or brings the values of C's rows closer.
    pub is_transposed: bool,
    pub options: GemmOptions,
}

impl GemmOp {
    /// Fails if the operands cannot be multiplied.
    pub fn output_shape(a: &View, b: &View) -> Result<Vec<usize>> {
        let Some((a_batch, &[m, k])) = a.shape().split_last_chunk() else {
            return Err(mismatch("a", a, "[M, K], with or without a batch in front".into()));
        };
        match b.shape().split_last_chunk() {
            Some((b_batch, &[rows, n])) if rows == k => Ok([broadcast_shape([a_batch, b_batch]), vec![m, n]].concat()),
            _ => Err(mismatch("b", b, format!("[{k}, N], with a row for each column of a, {:?}", a.shape()))),
        }
    }

    /// Checks that the views agree.
    pub fn new(GemmViews { a, b, bias, c }: GemmViews, options: GemmOptions) -> Result<GemmOp> {
        let (shape, k) = (GemmOp::output_shape(a, b)?, a.shape()[a.shape().len() - 1]);
        let Some((batch, &[m, n])) = c.shape().split_last_chunk().filter(|(_, sides)| shape.ends_with(*sides)) else {
            return Err(mismatch("the output", c, format!("{shape:?}")));
        };
        if a.dtype() != b.dtype() {
            let (a, b) = (a.dtype(), b.dtype());
            return Err(Error::Setting(format!("a product takes one type, not {a} and {b}: convert with layer::cast")));
        }
        if !c.is_disjoint() {
            return Err(Error::OverlappingOutput(c.strides().to_vec()));
        }
        let lines = batch.iter().product::<usize>() * m.max(n);
        let limits = [("K", k), ("the number of rows or columns in the batch", lines)];
        if let Some((what, extent)) = limits.into_iter().find(|&(_, extent)| extent > MAX_EXTENT) {
            return Err(Error::TooLarge { what, extent, limit: MAX_EXTENT });
        }
        let a = a.broadcast("a", &[batch, &[m, k]].concat())?;
        let b = b.broadcast("b", &[batch, &[k, n]].concat())?;
        let bias = bias.map(|bias| bias.broadcast("the bias", c.shape())).transpose()?;
        let c = c.broadcast("the output", c.shape())?;

        let (rows, columns) = (batch.len(), batch.len() + 1);
        let is_transposed = m > 1 && (n == 1 || c.strides()[rows] < c.strides()[columns]);
        if !is_transposed {
            return GemmOp::merged(GemmViews { a: &a, b: &b, bias: bias.as_ref(), c: &c }, false, options);
        }
        let turn = |view: &View| view.transpose(rows, columns);
        let bias = bias.as_ref().map(turn).transpose()?;
        GemmOp::merged(GemmViews { a: &turn(&b)?, b: &turn(&a)?, bias: bias.as_ref(), c: &turn(&c)? }, true, options)
    }

    /// The views have the same leading axes. Those along which B stays become more rows, if the strides allow.
    fn merged(GemmViews { a, b, bias, c }: GemmViews, is_transposed: bool, options: GemmOptions) -> Result<GemmOp> {
        let (mut axes, depth) = (Axis::leading(a, bias, c), b.shape().len() - 2);
        axes.iter_mut().zip(&b.strides()[..depth]).for_each(|(axis, &stride)| axis.weight = stride);
        let mut axes = Axis::merge(axes);
        let rows = axes.pop_if(|axis| axis.weight == 0).unwrap_or(Axis::SINGLE);
        let Some(unused) = BATCH_AXES.checked_sub(axes.len()) else {
            let (shape, strides) = (c.shape().to_vec(), c.strides().to_vec());
            return Err(Error::Unmergeable { operand: "the batch", shape, strides });
        };
        let mut batch = [Axis::SINGLE; BATCH_AXES];
        batch[unused..].copy_from_slice(&axes);
        let matrix = |view: &View, rows, row_stride| View2 { row_stride, ..view.rows(rows, row_stride) };
        Ok(GemmOp {
            a: matrix(a, rows.len, rows.x),
            b: matrix(b, b.shape()[depth], b.strides()[depth]),
            bias: bias.map(|bias| matrix(bias, rows.len, rows.residual)),
            c: matrix(c, rows.len, rows.y),
            batch,
            is_transposed,
            options,
        })
    }

    /// M, N and K.
    pub fn sizes(&self) -> [usize; 3] {
        [self.c.rows, self.c.columns, self.a.columns]
    }

    /// The products in the batch.
    pub fn products(&self) -> usize {
        self.batch.iter().map(|axis| axis.len).product()
    }

    /// Whether A and B matter.
    pub fn has_terms(&self) -> bool {
        self.a.columns > 0 && self.options.alpha != 0.0
    }

    /// The same product as an inner product for each output, if A is a vector and B does not lie across its columns.
    ///
    /// Its inputs are B, A, C and the bias.
    pub fn as_inner(&self) -> Option<LayerOp> {
        let GemmOptions { alpha, beta, activation, int8, .. } = self.options;
        let ([m, n, k], [outer, middle, inner]) = (self.sizes(), self.batch);
        let operand = |view: View2, along_n, along_k, step: fn(Axis) -> usize| Operand {
            dtype: view.dtype,
            offset: view.offset,
            strides: [along_n, step(inner), step(middle), step(outer)],
            column_stride: along_k,
        };
        let y = operand(self.c, self.c.column_stride, 0, |axis| axis.y);
        (m == 1 && !int8 && self.b.column_stride != 1).then(|| LayerOp {
            kind: Kind::Inner(Inner { terms: Terms::Products, alpha, beta, activation }),
            lens: [n, inner.len, middle.len, outer.len],
            columns: k,
            inputs: [
                Some(operand(self.b, self.b.column_stride, self.b.row_stride, |axis| axis.weight)),
                Some(operand(self.a, 0, self.a.column_stride, |axis| axis.x)),
                (beta != 0.0).then_some(y),
                self.bias.map(|bias| operand(bias, bias.column_stride, 0, |axis| axis.residual)),
            ],
            y,
        })
    }

    /// What is left to do once `alpha · A B` is in `sums`, or is zero. Its inputs are those sums, C and the bias.
    pub fn epilogue(&self, sums: Option<&View>) -> Result<LayerOp> {
        let (GemmOptions { beta, activation, .. }, [product, old, bias]) = (self.options, Expression::inputs());
        // Integers survive a copy, but not a multiplication by one.
        let old = if beta == 1.0 { old } else { old * beta };
        let terms = [sums.map(|_| product), (beta != 0.0).then_some(old), self.bias.map(|_| bias)];
        let total = terms.into_iter().flatten().reduce(|sum, term| sum + term).unwrap_or(0.0.into());
        let result = activation.map_or(total, |activation| total.unary(Unary::Activate(activation)));
        let c = self.whole(self.c, |axis| axis.y)?;
        let bias = self.bias.map(|bias| self.whole(bias, |axis| axis.residual)).transpose()?;
        LayerOp::map(result, &[sums.unwrap_or(&c), &c, bias.as_ref().unwrap_or(&c)], &c)
    }

    /// A matrix, behind the axes of the batch, along which it moves by `step`.
    pub fn whole(&self, matrix: View2, step: fn(Axis) -> usize) -> Result<View> {
        let shape = [&self.batch.map(|axis| axis.len)[..], &[matrix.rows, matrix.columns]].concat();
        let strides = [&self.batch.map(step)[..], &[matrix.row_stride, matrix.column_stride]].concat();
        View::new(matrix.dtype, &shape, &strides, matrix.offset)
    }
}

fn mismatch(operand: &'static str, view: &View, needs: String) -> Error {
    Error::Mismatch { operand, actual: view.shape().to_vec(), needs }
}

#[cfg(test)]
mod tests {
    use super::*;
    use kukri_formats::DType;

    fn view(shape: &[usize]) -> View {
        View::contiguous(DType::F16, shape).unwrap()
    }

    fn op(a: &View, b: &View, c: &View) -> GemmOp {
        GemmOp::new(GemmViews { a, b, bias: None, c }, GemmOptions::default()).unwrap()
    }

    #[test]
    fn a_batch_that_shares_b_is_one_product() {
        let op = op(&view(&[2, 3, 4, 5]), &view(&[5, 7]), &view(&[2, 3, 4, 7]));
        assert_eq!((op.sizes(), op.products()), ([24, 7, 5], 1));
    }

    #[test]
    fn a_matrix_times_a_vector_is_inner_products_unless_it_is_column_major() {
        let (x, y) = (view(&[5, 1]), view(&[4, 1]));
        assert_eq!(op(&view(&[4, 5]), &x, &y).as_inner().map(|op| (op.rows(), op.columns)), Some((4, 5)));
        assert_eq!(op(&view(&[5, 4]).transpose(0, 1).unwrap(), &x, &y).as_inner(), None);
    }
}
