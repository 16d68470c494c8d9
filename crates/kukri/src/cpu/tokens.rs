//! A product's tokens, through the prologue that a graph gave it, on their way into a [`Form`].

use super::form::Form;
use super::kernels::Common;
use super::layer::functions::join;
use super::layer::reduce::norm_scale;
use super::layout::SPAN;
use super::memory::{Buffer, Grid};
use super::pool::{Crew, Turn, items_per_task};
use super::scratch::Spare;
use super::weights::Weights;
use crate::fused::Products;
use crate::step::Step;
use crate::{Activation, Result};
use kukri_kernels::linear;
use kukri_ops::layer::NormKind;
use kukri_ops::{Axis, View2};

pub struct Tokens<'a> {
    pub x: Grid<'a>,
    pub prologue: Option<Prologue<'a>>,
}

/// It gives the bits that the operation would have alone.
pub enum Prologue<'a> {
    Norm { weight: Grid<'a>, epsilon: f32 },
    Gate { activation: Activation, up: Grid<'a> },
}

impl<'a> Prologue<'a> {
    pub fn of(products: &Products, step: &'a Step, turn: &'a Turn) -> Option<Self> {
        let (other, x) = (step.inputs[Products::OTHER].as_ref()?.get::<Buffer>(), products.members[0].x);
        match products.prologue {
            linear::Prologue::None => None,
            linear::Prologue::Norm(dtype) => {
                let view = View2 { dtype, offset: products.other_byte / dtype.size(), ..x };
                Some(Prologue::Norm { weight: other.grid(view, turn), epsilon: products.epsilon })
            }
            linear::Prologue::Gate(activation) => Some(Prologue::Gate { activation, up: other.grid(x, turn) }),
        }
    }
}

/// Some tokens, with what their prologue must know of the whole of each.
pub struct Batch<'a> {
    source: &'a Tokens<'a>,
    places: &'a [Axis],
    norm_scales: Vec<f32>,
}

impl<'a> Batch<'a> {
    pub fn new(source: &'a Tokens<'a>, places: &'a [Axis], columns: usize, crew: Crew) -> Self {
        let mut norm_scales = Vec::new();
        if let Some(Prologue::Norm { epsilon, .. }) = source.prologue {
            norm_scales.resize(places.len(), 0.0);
            let run = items_per_task(places.len(), columns);
            crew.for_each_of(norm_scales.chunks_mut(run).zip(places.chunks(run)), |(scales, places)| {
                for (scale, place) in scales.iter_mut().zip(places) {
                    let row = source.x.borrow(place.x, 0, columns).expect("only a norm of contiguous f32 is fused");
                    *scale = norm_scale(NormKind::Rms, epsilon, row);
                }
            });
        }
        Batch { source, places, norm_scales }
    }

    /// With the columns in the order that `weights` have them.
    pub fn prepare(&self, form: Form, weights: &Weights, crew: Crew) -> Result<Spare> {
        let (operands, tokens) = (weights.view.columns().div_ceil(form.columns()), self.places.len());
        let words = tokens * form.limbs() * form.words();
        let mut x = Spare::take(operands * words)?;
        let run = items_per_task(operands, tokens * form.columns()).next_multiple_of(SPAN / form.columns());
        crew.for_each_of(x.chunks_mut(run * words).enumerate(), |(task, out)| {
            let (first_column, len, mut copies) =
                (task * run * form.columns(), out.len() / words * form.columns(), Vec::new());
            form.prepare(weights.kernels, &self.rows(weights, first_column, len, &mut copies), out);
        });
        Ok(x)
    }

    /// `len` columns of each token, where they lie or else in `copies`.
    fn rows<'s>(&'s self, weights: &Weights, first: usize, len: usize, copies: &'s mut Vec<f32>) -> Vec<&'s [f32]> {
        // Dense weights may end sooner, and the rest stays zero.
        let (Tokens { x, prologue }, present) = (self.source, len.min(weights.view.columns() - first));
        if prologue.is_none()
            && weights.order().is_none()
            && present == len
            && let Some(rows) = self.places.iter().map(|place| x.borrow(place.x, first, len)).collect()
        {
            return rows;
        }
        let read = |grid: &Grid, row: usize, values: &mut [f32]| match weights.order() {
            Some(order) => grid.gather(row, &order[first..], values),
            None => grid.read(row, first, values),
        };
        copies.resize(self.places.len() * len + present, 0.0);
        let (rows, other) = copies.split_at_mut(self.places.len() * len);
        if let Some(Prologue::Norm { weight, .. }) = prologue {
            read(weight, 0, other);
        }
        for (token, (place, row)) in self.places.iter().zip(rows.chunks_mut(len)).enumerate() {
            let row = &mut row[..present];
            read(x, place.x, row);
            match prologue {
                None => {}
                Some(Prologue::Norm { .. }) => {
                    let scale = self.norm_scales[token];
                    join(row, other, |x, weight| x * scale * weight)
                }
                Some(Prologue::Gate { activation, up }) => {
                    read(up, place.x, other);
                    gate(&*weights.kernels.common, *activation, row, other);
                }
            }
        }
        rows.chunks(len).collect()
    }
}

pub fn gate(common: &dyn Common, activation: Activation, values: &mut [f32], up: &[f32]) {
    common.activate(activation, values);
    join(values, up, |gate, up| gate * up);
}
