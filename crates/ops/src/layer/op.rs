//! Each layer operation's operands, checked against each other.

use super::rope::check_range;
use super::space::{AXES, Freedom, Operand, Space};
use super::{Expression, Mixture, RopeOptions, Rotation, Router};
use crate::{Activation, Error, MAX_EXTENT, Result, View, View2};

/// The most inputs of one operation.
pub const INPUTS: usize = 4;

/// What a row is divided by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum NormKind {
    /// `x / sqrt(mean(x²) + epsilon)`.
    Rms,
    /// The same, after the mean is taken from `x`.
    Layer,
    /// `x / max(‖x‖, epsilon)`.
    L2,
}

/// An operation that needs sums over a whole row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    /// Of `x`, a weight and a bias. Its number is epsilon.
    Norm(NormKind),
    /// Of `x`, a mask, and for each row a sink and the mask's slope. Its number is the scale of `x`.
    Softmax,
    /// Of `x`, into one column.
    Sum,
}

/// What an [`Inner`] sums along a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Terms {
    /// Of the first two inputs.
    Products,
    /// Of the first input. The total is the root of their sum.
    Squares,
}

/// `activation(alpha · total + beta · y + bias)`, with one total for each row.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Inner {
    pub terms: Terms,
    pub alpha: f32,
    pub beta: f32,
    pub activation: Option<Activation>,
}

impl Inner {
    /// The total itself.
    pub fn plain(terms: Terms) -> Inner {
        Inner { terms, alpha: 1.0, beta: 0.0, activation: None }
    }
}

/// Equal values keep their order either way, and NaN counts as above infinity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Order {
    /// The least first.
    Ascending,
    /// The greatest first.
    Descending,
}

/// The axis that ids count along. Its operand has no other stride for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Table {
    pub rows: usize,
    pub row_stride: usize,
}

/// What an operation computes, from which inputs.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Kind {
    /// Of each column's values.
    Map(Expression),
    /// From a table, by ids. One out of range gives zeros.
    Gather(Table),
    /// From `x`, by ids, into a table. One out of range writes nothing.
    Scatter(Table),
    /// With the number that the reduction describes.
    Reduce(Reduction, f32),
    /// Of two rows, and for each the old output and a bias, into one column.
    Inner(Inner),
    /// Of `x`, the positions and the factors. The first axis is the heads'.
    Rope(Rotation),
    /// The columns of the first `keep` values of `x`, as i32.
    Sort { order: Order, keep: usize },
    /// Of the logits. A row of the output has the chosen experts as i32, and then their weights.
    Route(Router),
    /// Of the first expert's output, its weight and the residual.
    Mix(Mixture),
}

/// A validated operation on rows. Its buffers are one for each of `inputs`, any where absent, and then that of `y`.
///
/// `y` overlaps an input only if the two coincide, and each row can then be written once it has been read.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct LayerOp {
    pub kind: Kind,
    /// The rows along each axis, with the innermost first.
    pub lens: [usize; AXES],
    pub columns: usize,
    pub inputs: [Option<Operand>; INPUTS],
    pub y: Operand,
}

impl LayerOp {
    /// The inputs repeat to the shape of `y`.
    pub fn map(expression: Expression, inputs: &[&View], y: &View) -> Result<LayerOp> {
        expression.check(inputs.len())?;
        let inputs = inputs.iter().map(|input| input.broadcast("an input", y.shape()).map(Some));
        LayerOp::new(Kind::Map(expression), y.shape(), &inputs.collect::<Result<Vec<_>>>()?, y)
    }

    /// `affine` is the weight and the bias, which repeat to the shape of `x`.
    pub fn norm(kind: NormKind, epsilon: f32, x: &View, affine: [Option<&View>; 2], y: &View) -> Result<LayerOp> {
        check_range("the norm", "epsilon", epsilon, 0.0, 1e9)?;
        check_output(y, x.shape())?;
        let [weight, bias] = affine;
        let inputs = [Some(x.clone()), repeat("the weight", weight, x.shape())?, repeat("the bias", bias, x.shape())?];
        LayerOp::new(Kind::Reduce(Reduction::Norm(kind), epsilon), x.shape(), &inputs, y)
    }

    /// `y` has the shape of `x`.
    pub fn softmax(scale: f32, x: &View, [mask, sinks, slopes]: [Option<&View>; 3], y: &View) -> Result<LayerOp> {
        check_range("softmax", "scale", scale, -1e9, 1e9)?;
        check_output(y, x.shape())?;
        if slopes.is_some() && mask.is_none() {
            return Err(Error::Setting("slopes scale a mask: give one, or leave them out".into()));
        }
        let rows = LayerOp::shape_with(x, 1)?;
        let inputs = [
            Some(x.clone()),
            repeat("the mask", mask, x.shape())?,
            repeat("the tensor of sinks", sinks, &rows)?,
            repeat("the tensor of slopes", slopes, &rows)?,
        ];
        LayerOp::new(Kind::Reduce(Reduction::Softmax, scale), x.shape(), &inputs, y)
    }

    /// `y` has one column.
    pub fn sum(x: &View, y: &View) -> Result<LayerOp> {
        check_output(y, &LayerOp::shape_with(x, 1)?)?;
        LayerOp::new(Kind::Reduce(Reduction::Sum, 0.0), x.shape(), &[Some(x.clone())], y)
    }

    /// The inner product of each row with that of `other`, or else its length. `y` lacks their last axis.
    pub fn inner(x: &View, other: Option<&View>, y: &View) -> Result<LayerOp> {
        check_output(y, &LayerOp::shape_with(x, 0)?[..x.shape().len() - 1])?;
        if let Some(other) = other.filter(|other| other.shape() != x.shape()) {
            return Err(mismatch("y", other, format!("the shape of x, {:?}", x.shape())));
        }
        let inner = Inner::plain(if other.is_some() { Terms::Products } else { Terms::Squares });
        LayerOp::new(Kind::Inner(inner), x.shape(), &[Some(x.clone()), other.cloned()], &y.with_last_axis())
    }

    /// `y` is `[..., keep]`.
    pub fn sort(order: Order, x: &View, y: &View) -> Result<LayerOp> {
        let keep = y.shape().last().copied().unwrap_or(1);
        check_output(y, &LayerOp::shape_with(x, keep)?)?;
        if x.shape().last() < Some(&keep) {
            return Err(mismatch("x", x, format!("rows of at least the {keep} values that are asked for")));
        }
        let extent = x.element_count();
        if keep > 1 && extent > MAX_EXTENT {
            return Err(Error::TooLarge { what: "the number of values to sort", extent, limit: MAX_EXTENT });
        }
        LayerOp::new(Kind::Sort { order, keep }, x.shape(), &[Some(x.clone())], y)
    }

    /// `x` is `[..., tokens, heads, size]`, and `positions` is `[..., tokens]`, behind an axis of 4 with sections.
    pub fn rope(options: RopeOptions, x: &View, positions: &View, factors: Option<&View>, y: &View) -> Result<LayerOp> {
        let Some((tokens @ [_, ..], &[heads, size])) = x.shape().split_last_chunk() else {
            return Err(mismatch("x", x, "[tokens, heads, size], with or without more axes in front"));
        };
        check_output(y, x.shape())?;
        let (positions, coordinate_stride) = match (options.sections, positions.shape()) {
            (None, _) => (positions.clone(), 0),
            (Some(_), [4, _, ..]) => (positions.without_axis(0), positions.strides()[0]),
            _ => return Err(mismatch(POSITIONS, positions, "[4, tokens], since there are sections")),
        };
        let rotation = Rotation::new(options, size, coordinate_stride)?;
        let factors = factors.map(|factors| match *factors.shape() {
            [len] if len >= rotation.pairs => factors.broadcast(FACTORS, &[tokens, &[heads, len]].concat()),
            _ => Err(mismatch(FACTORS, factors, format!("[{}], with one for each pair", rotation.pairs))),
        });
        let positions = positions.broadcast(POSITIONS, tokens)?.with_last_axis().with_last_axis();
        LayerOp::new(Kind::Rope(rotation), x.shape(), &[Some(x.clone()), Some(positions), factors.transpose()?], y)
    }

    /// The shape of `ids`, and then the table's columns.
    pub fn gathered_shape(table: &View, ids: &View) -> Vec<usize> {
        ids.shape().iter().chain(table.shape().last()).copied().collect()
    }

    /// The table is `[..., N, K]`, and its leading axes repeat to those of `ids`, which is `[..., n]`.
    pub fn gather(table: &View, ids: &View, y: &View) -> Result<LayerOp> {
        check_output(y, &LayerOp::gathered_shape(table, ids))?;
        let (axis, first_rows) = Table::split(table, y.shape())?;
        LayerOp::new(Kind::Gather(axis), y.shape(), &[Some(first_rows), Some(ids.with_last_axis())], y)
    }

    /// `x` is `[..., n, K]`, and both `ids` and the table's leading axes repeat to its own.
    pub fn scatter(x: &View, ids: &View, table: &View) -> Result<LayerOp> {
        if x.shape().last() != table.shape().last() {
            return Err(mismatch("x", x, format!("rows as long as those of the table, {:?}", table.shape())));
        }
        check_output(table, table.shape())?;
        let (axis, first_rows) = Table::split(table, x.shape())?;
        let ids = ids.broadcast("the tensor of ids", &x.shape()[..x.shape().len() - 1])?.with_last_axis();
        LayerOp::new(Kind::Scatter(axis), x.shape(), &[Some(x.clone()), Some(ids)], &first_rows)
    }

    /// The shape of `x`, with another length of row.
    pub fn shape_with(x: &View, columns: usize) -> Result<Vec<usize>> {
        let (_, leading) = x.shape().split_last().ok_or_else(|| mismatch("x", x, "an axis for its rows"))?;
        Ok([leading, &[columns]].concat())
    }

    /// Along all the axes.
    pub fn rows(&self) -> usize {
        self.lens.iter().product()
    }

    /// One of the operands as that many rows and columns, if the operation's values are those, in that order.
    pub fn as_rows(&self, operand: Operand, rows: usize, columns: usize) -> Option<View2> {
        let Operand { dtype, offset, strides, column_stride } = operand;
        let row_stride = match self.lens {
            [1, 1, 1, 1] if self.columns == rows * columns => columns * column_stride,
            [len, 1, 1, 1] if (len, self.columns) == (rows, columns) => strides[0],
            _ => return None,
        };
        Some(View2 { dtype, rows, columns, row_stride, column_stride, offset })
    }

    /// Where the `row`-th row lies along each axis.
    pub fn place(&self, mut row: usize) -> [usize; AXES] {
        self.lens.map(|len| {
            // Most rows lie along one axis, and a short row would notice four divisions.
            let at;
            (at, row) = if row < len { (row, 0) } else { (row % len, row / len) };
            at
        })
    }

    /// The same operation, with `axis` in the place of the first.
    pub fn with_first_axis(mut self, axis: usize) -> LayerOp {
        self.lens.swap(0, axis);
        self.inputs.iter_mut().flatten().chain([&mut self.y]).for_each(|operand| operand.strides.swap(0, axis));
        self
    }

    /// The values in a row of `y`.
    pub fn output_columns(&self) -> usize {
        match self.kind {
            Kind::Reduce(Reduction::Sum, _) | Kind::Inner(_) => 1,
            Kind::Sort { keep, .. } => keep,
            Kind::Route(router) => 2 * router.used,
            _ => self.columns,
        }
    }

    /// Whether the output is one of the inputs, each value of which is read by the thread that writes in its place.
    pub fn replaces(&self, slot: usize) -> bool {
        let may = match self.kind {
            Kind::Map(_) => true,
            Kind::Reduce(..) | Kind::Rope(_) => slot == 0,
            Kind::Mix(_) => slot == Mixture::RESIDUAL,
            Kind::Gather(_) | Kind::Scatter(_) | Kind::Inner(_) | Kind::Sort { .. } | Kind::Route(_) => false,
        };
        may && self.inputs[slot] == Some(self.y) && self.columns == self.output_columns()
    }

    pub(super) fn new(kind: Kind, shape: &[usize], inputs: &[Option<View>], y: &View) -> Result<LayerOp> {
        let freedom = match kind {
            Kind::Map(_) => check_output(y, shape).map(|()| Freedom::Elementwise)?,
            Kind::Rope(_) => Freedom::Heads,
            _ => LayerOp::shape_with(y, 0).map(|_| Freedom::Rows)?,
        };
        let views: Vec<&View> = inputs.iter().flatten().chain([y]).collect();
        let Space { lens, columns, operands } = Space::new(shape, &views, freedom)?;
        let mut present = operands.iter().copied();
        let inputs = std::array::from_fn(|index| inputs.get(index)?.as_ref().and_then(|_| present.next()));
        Ok(LayerOp { kind, lens, columns, inputs, y: operands[operands.len() - 1] })
    }
}

const POSITIONS: &str = "the tensor of positions";
const FACTORS: &str = "the tensor of factors";

impl Table {
    /// The axis of the rows, and each matrix's first row, repeated to `shape`.
    fn split(table: &View, shape: &[usize]) -> Result<(Table, View)> {
        let Some(axis) = table.shape().len().checked_sub(2) else {
            return Err(mismatch("the table", table, "[rows, columns], with or without more axes in front"));
        };
        // An id is an i32.
        let rows = Table { rows: table.shape()[axis].min(1 << 31), row_stride: table.strides()[axis] };
        let mut first = table.shape().to_vec();
        first[axis] = 1;
        let first = View::new(table.dtype(), &first, table.strides(), table.offset())?;
        let repeated = if axis == 0 { first.without_axis(0) } else { first }.broadcast("the table", shape);
        let unsuited = |_| mismatch("the table", table, format!("leading axes that repeat to those of {shape:?}"));
        Ok((rows, repeated.map_err(unsuited)?))
    }
}

pub(super) fn repeat(operand: &'static str, view: Option<&View>, shape: &[usize]) -> Result<Option<View>> {
    view.map(|view| view.broadcast(operand, shape)).transpose()
}

pub(super) fn check_output(y: &View, shape: &[usize]) -> Result<()> {
    if y.shape() != shape {
        return Err(mismatch("the output", y, format!("{shape:?}")));
    }
    if y.is_disjoint() { Ok(()) } else { Err(Error::OverlappingOutput(y.strides().to_vec())) }
}

pub(super) fn mismatch(operand: &'static str, view: &View, needs: impl Into<String>) -> Error {
    Error::Mismatch { operand, actual: view.shape().to_vec(), needs: needs.into() }
}
