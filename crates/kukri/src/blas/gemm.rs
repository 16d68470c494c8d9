//! The second and third levels, which are one operation.

use crate::step::Op;
use crate::{Activation, DType, Error, Result, Tensor};
use kukri_ops::blas::{GemmOp, GemmOptions, GemmViews};

/// `a · b` for `[..., M, K]` and `[..., K, N]`, in their type. The leading axes repeat to each other's, as in NumPy.
pub fn matmul(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    Gemm::new().apply(a, b)
}

/// `c = alpha · a · b + beta · c`, with or without a batch in front.
pub fn gemm(alpha: f32, a: &Tensor, b: &Tensor, beta: f32, c: &Tensor) -> Result<()> {
    Gemm::new().alpha(alpha).beta(beta).apply_into(a, b, c)
}

/// `y = alpha · a · x + beta · y` for `a` of `[..., M, N]`, `x` of `[..., N]` and `y` of `[..., M]`.
pub fn gemv(alpha: f32, a: &Tensor, x: &Tensor, beta: f32, y: &Tensor) -> Result<()> {
    let sides = a.shape().last_chunk::<2>().into_iter().flatten();
    for ((operand, vector), len) in [("y", y), ("x", x)].into_iter().zip(sides) {
        if vector.shape().last() != Some(len) {
            let needs = format!("{len} values, since a is {:?}", a.shape());
            return Err(kukri_ops::Error::Mismatch { operand, actual: vector.shape().to_vec(), needs }.into());
        }
    }
    let column = |vector: &Tensor| vector.with_view(vector.view.with_last_axis());
    gemm(alpha, a, &column(x), beta, &column(y))
}

/// `c = activation(alpha · a · b + beta · c + bias)`, summed in f32. `a` and `b` have one type.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Gemm<'a> {
    bias: Option<&'a Tensor>,
    output_dtype: Option<DType>,
    options: GemmOptions,
}

impl<'a> Gemm<'a> {
    /// A plain product, which does not read C.
    pub fn new() -> Self {
        Gemm::default()
    }

    pub(super) fn int8(accumulate: bool) -> Self {
        let options = GemmOptions { int8: true, beta: accumulate.into(), ..GemmOptions::default() };
        Gemm { options, ..Gemm::new() }
    }

    /// One by default. With zero, `a` and `b` are not read.
    pub fn alpha(mut self, alpha: f32) -> Self {
        self.options.alpha = alpha;
        self
    }

    /// Zero by default, and then `c` is not read.
    pub fn beta(mut self, beta: f32) -> Self {
        self.options.beta = beta;
        self
    }

    /// Of any type, and of any shape that repeats to that of `c`, such as `[N]`.
    pub fn bias(self, bias: &'a Tensor) -> Self {
        Gemm { bias: Some(bias), ..self }
    }

    /// Applied last.
    pub fn activation(mut self, activation: Activation) -> Self {
        self.options.activation = Some(activation);
        self
    }

    /// Whether a GPU may round f32 inputs to 11 bits, for its tensor cores. By default it may not.
    pub fn tf32(mut self, allowed: bool) -> Self {
        self.options.tf32 = allowed;
        self
    }

    /// The type of the tensor that [`Gemm::apply`] returns, in place of the type of `a`.
    pub fn output_dtype(self, dtype: DType) -> Self {
        Gemm { output_dtype: Some(dtype), ..self }
    }

    /// Queues the product on the device of `a`, into a new tensor, which counts as zeros.
    pub fn apply(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let shape = GemmOp::output_shape(&a.view, &b.view)?;
        let c = Tensor::unwritten(&a.device, &shape, self.output_dtype.unwrap_or(a.dtype()))?;
        self.beta(0.0).apply_into(a, b, &c).map(|()| c)
    }

    /// Queues the product into `c`, in its type. `c` overlaps no other operand.
    pub fn apply_into(&self, a: &Tensor, b: &Tensor, c: &Tensor) -> Result<()> {
        a.device.check_holds("the output", &c.device)?;
        for (operand, tensor) in [("a", a), ("b", b)].into_iter().chain(self.bias.map(|bias| ("the bias", bias))) {
            a.device.check_holds(operand, &tensor.device)?;
            if tensor.overlaps(c) {
                return Err(Error::Aliased(operand));
            }
        }
        let views = GemmViews { a: &a.view, b: &b.view, bias: self.bias.map(|bias| &bias.view), c: &c.view };
        let (op, device) = (GemmOp::new(views, self.options)?, &a.device);
        if c.view.element_count() == 0 {
            return Ok(());
        }
        let (a, b) = if op.is_transposed { (&b.storage, &a.storage) } else { (&a.storage, &b.storage) };
        let (bias, c) = (&self.bias.unwrap_or(c).storage, &c.storage);
        match op.as_inner() {
            _ if !op.has_terms() => device.submit(Op::Layer(op.epilogue(None)?), &[c, c, bias, c].map(Some), c),
            Some(inner) => device.submit(Op::Layer(inner), &[b, a, c, bias].map(Some), c),
            None => device.submit(Op::Gemm(op), &[a, b, bias].map(Some), c),
        }
    }
}
