//! The tensors of one layer, each checked for its type and shape as it is taken.

use super::super::file::{Files, Place, Record};
use super::packed::Array;
use super::{Encoding, Result, mismatch};
use crate::{DType, LayerProblem};

pub struct Parts<'a> {
    files: &'a Files,
    pub stem: &'a str,
    /// The axes in front of each array's last two.
    stack: &'a [usize],
    used: Vec<Place>,
}

/// The shape of an array's last two axes, and which of them runs along a line.
#[derive(Clone, Copy)]
pub enum Lines {
    /// `[lines, len]`.
    Across([usize; 2]),
    /// `[len, lines]`.
    Down([usize; 2]),
}

impl<'a> Parts<'a> {
    pub fn new(files: &'a Files, stem: &'a str) -> Parts<'a> {
        Parts { files, stem, stack: &[], used: Vec::new() }
    }

    pub fn into_used(self) -> Vec<Place> {
        self.used
    }

    pub fn has(&self, part: &'static str) -> bool {
        self.place(part).is_ok()
    }

    pub fn has_scales(&self) -> bool {
        self.has("scales") || self.has("weight.absmax")
    }

    pub fn is_of_type(&self, part: &'static str, name: &str) -> bool {
        self.record(part).is_ok_and(|record| record.encoding.to_string() == name)
    }

    /// Lets every array have the leading axes of `part`, such as one of experts.
    pub fn stack_like(&mut self, part: &'static str) -> Result<()> {
        let shape = &self.record(part)?.shape;
        self.stack = &shape[..shape.len().saturating_sub(2)];
        Ok(())
    }

    pub fn stacked(&self, last: [usize; 2]) -> Vec<usize> {
        [self.stack, &last].concat()
    }

    /// The last two axes of a part that is not empty, so that none of its lengths exceeds the file's.
    pub fn sides(&self, part: &'static str) -> Result<[usize; 2]> {
        let shape = &self.record(part)?.shape;
        let sides = shape.last_chunk().filter(|_| !shape.contains(&0));
        sides.copied().ok_or_else(|| mismatch(format!("`{part}` has shape {shape:?}, which holds no matrix")))
    }

    pub fn words(&mut self, part: &'static str, lines: Lines) -> Result<Array> {
        if !self.is_of_type(part, "i32") && !self.is_of_type(part, "u32") {
            return Err(self.wrong_type(part, "32-bit words"));
        }
        self.array(part, lines, 4)
    }

    pub fn floats(&mut self, part: &'static str, lines: Lines) -> Result<(Array, DType)> {
        let Encoding::Dense(dtype) = self.record(part)?.encoding else {
            return Err(self.wrong_type(part, "f16, bf16 or f32"));
        };
        Ok((self.array(part, lines, dtype.size())?, dtype))
    }

    /// A short list, such as a shape or a group for each column.
    pub fn integers(&mut self, part: &'static str) -> Result<Vec<i64>> {
        let (place, shape) = (self.place(part)?, &self.record(part)?.shape);
        if shape.len() != 1 {
            return Err(mismatch(format!("`{part}` has shape {shape:?}, not one axis")));
        }
        self.used.push(place);
        let bytes = self.files.tensor(place).bytes();
        if self.is_of_type(part, "i32") {
            Ok(bytes.as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes).into()).collect())
        } else if self.is_of_type(part, "i64") {
            Ok(bytes.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes)).collect())
        } else {
            Err(self.wrong_type(part, "i32 or i64"))
        }
    }

    /// Takes a part that holds nothing but zero bytes, and so has no effect.
    pub fn take_if_zero(&mut self, part: &'static str) -> bool {
        let place =
            self.place(part).ok().filter(|&place| self.files.tensor(place).bytes().iter().all(|&byte| byte == 0));
        self.used.extend(place);
        place.is_some()
    }

    fn array(&mut self, part: &'static str, lines: Lines, size: usize) -> Result<Array> {
        let (Lines::Across(sides) | Lines::Down(sides)) = lines;
        let (place, shape, expected) = (self.place(part)?, &self.record(part)?.shape, self.stacked(sides));
        if *shape != expected {
            return Err(mismatch(format!("`{part}` has shape {shape:?}, not {expected:?}")));
        }
        self.used.push(place);
        Ok(Array::new(self.files.share(place), lines, size))
    }

    fn place(&self, part: &'static str) -> Result<Place> {
        self.files.find(&format!("{}.{part}", self.stem)).ok_or(LayerProblem::MissingPart(part))
    }

    fn record(&self, part: &'static str) -> Result<&'a Record> {
        Ok(self.files.record(self.place(part)?))
    }

    fn wrong_type(&self, part: &'static str, wanted: &str) -> LayerProblem {
        let wrong = |record: &Record| mismatch(format!("`{part}` holds {}, not {wanted}", record.encoding));
        self.record(part).map_or_else(|missing| missing, wrong)
    }
}
