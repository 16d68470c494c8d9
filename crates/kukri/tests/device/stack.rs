//! Products in which tokens meet different matrices, checked one matrix at a time.

use crate::Outcome;
use crate::case::{Case, all, assert_same_bits};
use kukri::ops::reference::Product;
use kukri::{DType, Device, Format, Matrix, Tensor};

/// A format of each kind of decoder, for the features that do not depend on the rest.
pub const KINDS: [Format; 4] = [Format::Q4_K, Format::MXFP4, Format::IQ2_XXS, Format::Dense(DType::F16)];

/// Matrices of a case's shape, one after another.
pub struct Stack {
    pub case: Case,
    pub matrix: Matrix<'static>,
}

/// The values of a product's operands, with a row of `x` for each row of the output.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub x: &'a [f32],
    /// A row for each matrix.
    pub bias: Option<&'a [f32]>,
    pub residual: Option<&'a [f32]>,
}

impl Stack {
    pub fn new(case: Case, count: usize) -> Outcome<Stack> {
        Ok(Stack { case, matrix: Case { n: count * case.n, ..case }.matrix()? })
    }

    fn get(&self, index: usize) -> Outcome<Matrix<'_>> {
        let Case { format, n, k, .. } = self.case;
        let len = n * self.matrix.row_bytes();
        let matrix = Matrix::new(format, n, k, &self.matrix.bytes()[index * len..][..len])?;
        Ok(self.matrix.order().into_iter().try_fold(matrix, Matrix::with_order)?)
    }

    /// Fails unless each row of `y` is its product with the matrix that `route` names, or zeros where there is none.
    pub fn judge(&self, device: &Device, rows: Rows, y: &Tensor, route: impl Fn(usize) -> Option<usize>) -> Outcome {
        let (Case { n, k, activation, .. }, y) = (self.case, y.to_f32()?);
        assert_eq!(y.len() / n, rows.x.len() / k, "rows of the output");
        let gather = |values: &[f32], len: usize, matrix: Option<usize>| -> Vec<f32> {
            let chosen = values.chunks(len).enumerate().filter(|&(row, _)| route(row) == matrix);
            chosen.flat_map(|(_, values)| values).copied().collect()
        };
        let unrouted = gather(&y, n, None);
        assert_same_bits(&unrouted, &vec![0.0; unrouted.len()], "the rows with no matrix");
        all((0..self.matrix.rows() / n).map(|index| {
            let (x, residual) = (gather(rows.x, k, Some(index)), rows.residual.map(|all| gather(all, n, Some(index))));
            let bias = rows.bias.map(|bias| &bias[index * n..][..n]);
            let product = Product { weight: &self.get(index)?, x: &x, bias, activation, residual: residual.as_deref() };
            let outcome = self.case.judge(device, &product.reference(), &gather(&y, n, Some(index)));
            outcome.map_err(|error| format!("matrix {index}: {error}").into())
        }))
    }
}
