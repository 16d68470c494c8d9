//! The gated delta rule: linear attention whose state forgets, and learns the difference from what it recalls.

use super::op::{check_output, mismatch};
use super::{AXES, Operand};
use crate::{Error, MAX_EXTENT, Result, View};

/// The tensors of the rule, with the shapes that `kukri::layer::DeltaRule` documents.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct DeltaViews<'a> {
    pub q: &'a View,
    pub k: &'a View,
    pub v: &'a View,
    pub gate: &'a View,
    pub rate: &'a View,
    pub state: &'a View,
    pub y: &'a View,
    pub snapshots: &'a View,
}

/// An operand whose rows lie along the axes of [`DeltaOp::lens`], and along one more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Series {
    /// Where the rows start, and how they lie along the others.
    pub first: Operand,
    /// The elements from one token to the next, or from one snapshot to the one before.
    pub step: usize,
}

/// A validated rule. A row of the state belongs to one of a head's values, and depends on no other row.
///
/// Its buffers are those of `inputs`, and then those of `outputs`. The first snapshot may be the state itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct DeltaOp {
    /// A head's values, the heads of keys, the heads that share each of those, and the sequences.
    pub lens: [usize; AXES],
    /// The values of a key, which are the state's columns.
    pub columns: usize,
    pub tokens: usize,
    /// No more than the tokens.
    pub snapshots: usize,
    pub inputs: [Series; 6],
    pub outputs: [Series; 2],
}

impl DeltaOp {
    /// A thread holds an eighth of a row in its registers.
    pub const MAX_SIZE: usize = 256;

    /// Checks that the views agree.
    pub fn new(DeltaViews { q, k, v, gate, rate, state, y, snapshots }: DeltaViews) -> Result<DeltaOp> {
        let &[batch, tokens @ 1..=MAX_EXTENT, heads, values] = v.shape() else {
            return Err(mismatch("v", v, "[sequences, tokens, heads, size], with at least one token"));
        };
        let (key_heads, columns) = match *k.shape() {
            [b, t, key_heads, size]
                if [b, t] == [batch, tokens] && key_heads > 0 && heads.is_multiple_of(key_heads) =>
            {
                (key_heads, size)
            }
            _ => return Err(mismatch("k", k, format!("[{batch}, {tokens}, a divisor of {heads}, size]"))),
        };
        if !(1..=DeltaOp::MAX_SIZE).contains(&columns) {
            return Err(mismatch("k", k, format!("heads of 1 to {} values", DeltaOp::MAX_SIZE)));
        }
        let (held, rates) = ([batch, heads, values, columns], [batch, tokens, heads, 1]);
        for (operand, view, shape) in [("q", q, k.shape()), ("the state", state, &held)] {
            if view.shape() != shape {
                return Err(mismatch(operand, view, format!("{shape:?}")));
            }
        }
        let (gate, rate) =
            (gate.broadcast("the gate", &[batch, tokens, heads, columns])?, rate.broadcast("the rate", &rates)?);
        let count = snapshots.shape().first().copied().unwrap_or(1);
        check_output(y, v.shape())?;
        check_output(snapshots, &[&[count], &held[..]].concat())?;
        let extent = batch * heads * values;
        if extent > MAX_EXTENT {
            return Err(Error::TooLarge { what: "the number of rows in the state", extent, limit: MAX_EXTENT });
        }

        // Each takes the strides of sequences, of tokens or snapshots, of heads, of the state's rows and of its columns.
        let series = |view: &View, [sequence, step, head, row, column_stride]: [usize; 5], sharers: usize| Series {
            first: Operand {
                dtype: view.dtype(),
                offset: view.offset(),
                strides: [row, head, head * sharers, sequence],
                column_stride,
            },
            step,
        };
        let strides = |view: &View| -> [usize; 4] { std::array::from_fn(|axis| view.strides()[axis]) };
        let by_column = |view: &View, sharers| {
            let [sequence, token, head, column] = strides(view);
            series(view, [sequence, token, head, 0, column], sharers)
        };
        let by_row = |view: &View| {
            let [sequence, token, head, value] = strides(view);
            series(view, [sequence, token, head, value, 0], key_heads)
        };
        let whole = |view: &View, step| {
            let [sequence, head, row, column] = *view.strides().last_chunk().expect("the shape was checked");
            series(view, [sequence, step, head, row, column], key_heads)
        };
        Ok(DeltaOp {
            lens: [values, key_heads, heads / key_heads, batch],
            columns,
            tokens,
            snapshots: count.min(tokens),
            inputs: [
                by_column(q, 0),
                by_column(k, 0),
                by_row(v),
                by_column(&gate, key_heads),
                by_column(&rate, key_heads),
                whole(state, 0),
            ],
            outputs: [by_row(y), whole(snapshots, snapshots.strides()[0])],
        })
    }

    /// Of the state.
    pub fn rows(&self) -> usize {
        self.lens.iter().product()
    }

    /// What multiplies each output.
    pub fn scale(&self) -> f32 {
        (self.columns as f32).sqrt().recip()
    }
}
