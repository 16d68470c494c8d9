//! The arithmetic of one elementwise kernel.

use super::INPUTS;
use crate::{Activation, Error, Result};
use std::{fmt, ops};

/// `tanh(x) / x` in powers of x². Below [`TANH_SERIES_END`] kernels use it, since an exponential would cancel there.
pub const TANH_SERIES: [f32; 4] = [1.0, -1.0 / 3.0, 2.0 / 15.0, -17.0 / 315.0];
/// The magnitude up to which [`TANH_SERIES`] serves.
pub const TANH_SERIES_END: f32 = 0.25;
/// `ln(1 + e) / s` in powers of s², where `s = e / (2 + e)` and `e` is at most one.
pub const LOG_SERIES: [f32; 6] = [2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0, 2.0 / 11.0];

/// A function of one value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Unary {
    Activate(Activation),
    Sigmoid,
    Tanh,
    Softplus,
    Exp,
    Negate,
}

/// `Min` and `Max` give their left side unless the right is beyond it, and so keep a NaN on the left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Min,
    Max,
}

/// One value, in f32. The numbers of `Unary` and `Binary` name earlier steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Step {
    Input(u8),
    Constant(u8),
    Unary(Unary, u8),
    Binary(Binary, u8, u8),
}

/// An expression less the values of its constants: all that a kernel depends on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Program {
    steps: [Step; Expression::MAX_STEPS],
    len: u8,
}

impl Program {
    /// The last is the result.
    pub fn steps(&self) -> &[Step] {
        &self.steps[..self.len.into()]
    }

    fn count(&self, number: impl Fn(Step) -> Option<u8>) -> usize {
        self.steps().iter().filter_map(|&step| number(step)).max().map_or(0, |last| usize::from(last) + 1)
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.steps().fmt(f)
    }
}

/// A function of up to four inputs, built with `+ - * /` and the methods below. An `f32` is a constant.
///
/// A part that is used twice is computed once. Expressions that differ only in their constants share a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Expression {
    program: Program,
    constant_bits: [u32; Expression::MAX_CONSTANTS],
    /// Operators cannot fail, so the error waits for the expression's use.
    overflowed: bool,
}

macro_rules! functions {
    ($(#[$doc:meta] $name:ident: $function:expr,)*) => {$(
        #[$doc]
        pub fn $name(self) -> Expression {
            self.unary($function)
        }
    )*};
}

impl Expression {
    /// The most inputs, constants and operations in one.
    pub const MAX_STEPS: usize = 24;
    /// The most constants in one.
    pub const MAX_CONSTANTS: usize = 8;

    /// The value of that input.
    pub fn input(index: u8) -> Expression {
        let program = Program { steps: [Step::Input(index); Expression::MAX_STEPS], len: 1 };
        Expression { program, constant_bits: Default::default(), overflowed: false }
    }

    /// The first `N` inputs: `let [gate, up] = Expression::inputs()`.
    pub fn inputs<const N: usize>() -> [Expression; N] {
        std::array::from_fn(|index| Expression::input(index.try_into().unwrap_or(u8::MAX)))
    }

    functions! {
        /// `max(x, 0)`.
        relu: Unary::Activate(Activation::Relu),
        /// `x · sigmoid(x)`.
        silu: Unary::Activate(Activation::Silu),
        /// In its tanh form.
        gelu: Unary::Activate(Activation::Gelu),
        /// `1 / (1 + exp(-x))`.
        sigmoid: Unary::Sigmoid,
        /// The hyperbolic tangent.
        tanh: Unary::Tanh,
        /// `ln(1 + exp(x))`.
        softplus: Unary::Softplus,
        /// `e` to the power of the value.
        exp: Unary::Exp,
    }

    /// The lesser of the two.
    pub fn min(self, other: impl Into<Expression>) -> Expression {
        self.binary(Binary::Min, other.into())
    }

    /// The greater of the two.
    pub fn max(self, other: impl Into<Expression>) -> Expression {
        self.binary(Binary::Max, other.into())
    }

    /// Keeps the value within those limits.
    pub fn clamp(self, least: f32, most: f32) -> Expression {
        self.min(most).max(least)
    }

    /// The gated unit of gpt-oss, with `self` as the gate. Its `alpha` is 1.702 and its `limit` 7.
    pub fn clamped_swiglu(self, up: Expression, alpha: f32, limit: f32) -> Expression {
        let gate = self.min(limit);
        gate * (gate * alpha).sigmoid() * (up.clamp(-limit, limit) + 1.0)
    }

    /// Applies any function of one value.
    pub fn unary(mut self, function: Unary) -> Expression {
        self.push(Step::Unary(function, self.program.len - 1));
        self
    }

    /// Applies any operation, with `self` on its left.
    pub fn binary(mut self, operation: Binary, right: Expression) -> Expression {
        let left = self.program.len - 1;
        let mut moved = Vec::new();
        for &step in right.program.steps() {
            let step = match step {
                Step::Input(_) => step,
                Step::Constant(index) => Step::Constant(self.constant(right.constant_bits[usize::from(index)])),
                Step::Unary(function, a) => Step::Unary(function, moved[usize::from(a)]),
                Step::Binary(operation, a, b) => Step::Binary(operation, moved[usize::from(a)], moved[usize::from(b)]),
            };
            let known = self.program.steps().iter().position(|&known| known == step);
            moved.push(known.map_or_else(|| self.push(step), |known| known as u8));
        }
        self.push(Step::Binary(operation, left, moved[moved.len() - 1]));
        Expression { overflowed: self.overflowed || right.overflowed, ..self }
    }

    /// The steps without their constants' values, which is what a kernel is compiled for.
    pub fn program(&self) -> Program {
        self.program
    }

    /// The values that [`Step::Constant`] names.
    pub fn constants(&self) -> [f32; Expression::MAX_CONSTANTS] {
        self.constant_bits.map(f32::from_bits)
    }

    pub(super) fn check(&self, inputs: usize) -> Result<()> {
        let needed = self.program.count(|step| if let Step::Input(index) = step { Some(index) } else { None });
        Err(Error::Setting(if self.overflowed {
            let (steps, constants) = (Expression::MAX_STEPS, Expression::MAX_CONSTANTS);
            format!("an expression holds at most {steps} steps and {constants} constants: split it in two")
        } else if inputs > INPUTS {
            format!("an expression takes at most {INPUTS} inputs, not {inputs}: split it in two")
        } else if needed > inputs {
            format!("the expression reads {needed} inputs but has {inputs}: give a tensor for each")
        } else {
            return Ok(());
        }))
    }

    fn push(&mut self, step: Step) -> u8 {
        match self.program.steps.get_mut(usize::from(self.program.len)) {
            Some(free) => (*free, self.program.len) = (step, self.program.len + 1),
            None => self.overflowed = true,
        }
        self.program.len - 1
    }

    /// The number of a constant, which is added if it is new.
    fn constant(&mut self, bits: u32) -> u8 {
        let count = self.program.count(|step| if let Step::Constant(index) = step { Some(index) } else { None });
        let index = self.constant_bits[..count].iter().position(|&known| known == bits).unwrap_or(count);
        self.overflowed |= index == Expression::MAX_CONSTANTS;
        let index = index.min(Expression::MAX_CONSTANTS - 1);
        self.constant_bits[index] = bits;
        index as u8
    }
}

impl From<f32> for Expression {
    fn from(value: f32) -> Expression {
        let mut constant = Expression::input(0);
        (constant.program.steps[0], constant.constant_bits[0]) = (Step::Constant(0), value.to_bits());
        constant
    }
}

impl ops::Neg for Expression {
    type Output = Expression;

    fn neg(self) -> Expression {
        self.unary(Unary::Negate)
    }
}

macro_rules! operators {
    ($($operator:ident: $method:ident),*) => {$(
        impl<T: Into<Expression>> ops::$operator<T> for Expression {
            type Output = Expression;

            fn $method(self, right: T) -> Expression {
                self.binary(Binary::$operator, right.into())
            }
        }

        impl ops::$operator<Expression> for f32 {
            type Output = Expression;

            fn $method(self, right: Expression) -> Expression {
                Expression::from(self).binary(Binary::$operator, right)
            }
        }
    )*};
}

operators!(Add: add, Sub: sub, Mul: mul, Div: div);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_part_is_computed_once() {
        let [x, y] = Expression::inputs();
        let part = (x * 2.0 + y).tanh();
        assert_eq!((part * part).program().steps().len(), part.program().steps().len() + 1);
    }

    #[test]
    fn constants_are_no_part_of_the_program() {
        let [x] = Expression::inputs();
        assert_eq!(x.clamp(0.0, 1.0).program(), x.clamp(-3.0, 7.0).program());
        assert_ne!(x.clamp(0.0, 1.0), x.clamp(-3.0, 7.0));
    }
}
