//! A graph's steps, and the questions that rearranging them raises.

use super::tape::Tape;
use crate::backend::Storage;
use crate::foreign::is_foreign;
use crate::step::Step;
use crate::{Device, Result};
use std::collections::HashMap;
use std::ops::Range;

pub(super) struct Program {
    pub steps: Vec<Step>,
    /// The bytes of each buffer that only the steps can reach, by [`Storage::id`].
    temporaries: HashMap<usize, usize>,
    /// Whether any operand is the caller's own memory. Passes compare operands a million times, and asking each is slow.
    has_foreign: bool,
    /// Keeps those ids from being used again.
    _buffers: Vec<Storage>,
}

impl Program {
    /// Gives each new buffer that the caller still holds memory of its own, which starts as zeros.
    pub fn new(device: &Device, Tape { steps, buffers, .. }: Tape) -> Result<Program> {
        let mut mentions = HashMap::new();
        steps.iter().flat_map(Step::operands).for_each(|operand| *mentions.entry(operand.id()).or_insert(0) += 1);
        let mut temporaries = HashMap::new();
        for (&id, (buffer, bytes)) in &buffers {
            if buffer.clones() > 1 + mentions.get(&id).unwrap_or(&0) {
                buffer.settle(&device.0.allocate(*bytes)?);
                device.0.clear(buffer)?;
            } else {
                temporaries.insert(id, *bytes);
            }
        }
        let has_foreign = steps.iter().flat_map(Step::operands).any(is_foreign);
        Ok(Program {
            steps,
            temporaries,
            has_foreign,
            _buffers: buffers.into_values().map(|(buffer, _)| buffer).collect(),
        })
    }

    /// `None` unless nobody outside the graph can see the buffer.
    pub fn temporary_bytes(&self, buffer: &Storage) -> Option<usize> {
        self.temporaries.get(&buffer.id()).copied()
    }

    /// The steps that read a temporary, if step `writer` alone writes it, and does so before them all.
    pub fn readers(&self, buffer: &Storage, writer: usize) -> Option<Vec<usize>> {
        self.temporary_bytes(buffer)?;
        // All clones but the program's own may be mentions. Once that many are found, the other steps have none.
        let (mut unseen, mut readers) = (buffer.clones() - 1, Vec::new());
        for at in (writer..self.steps.len()).chain(0..writer) {
            readers.extend((at != writer && self.is_used(buffer, at..at + 1)).then_some(at));
            unseen -= self.steps[at].operands().filter(|operand| operand.is(buffer)).count();
            if unseen == 0 {
                break;
            }
        }
        readers.iter().all(|&at| at > writer && !self.is_written(buffer, at..at + 1)).then_some(readers)
    }

    /// The step that writes a temporary, if step `reader` is the only other one to use it.
    pub fn sole_source(&self, buffer: &Storage, reader: usize) -> Option<usize> {
        self.temporary_bytes(buffer)?;
        let writer = (0..reader).rfind(|&at| self.is_written(buffer, at..at + 1))?;
        (self.readers(buffer, writer)? == [reader]).then_some(writer)
    }

    pub fn is_written(&self, buffer: &Storage, among: Range<usize>) -> bool {
        self.steps[among].iter().flat_map(|step| &step.outputs).any(|output| self.may_alias(output, buffer))
    }

    pub fn is_used(&self, buffer: &Storage, among: Range<usize>) -> bool {
        self.steps[among].iter().flat_map(Step::operands).any(|operand| self.may_alias(operand, buffer))
    }

    /// Whether a step would do the same on the other side of those in `past`.
    pub fn can_move(&self, at: usize, past: Range<usize>) -> bool {
        let step = &self.steps[at];
        !step.inputs.iter().flatten().any(|input| self.is_written(input, past.clone()))
            && !step.outputs.iter().any(|output| self.is_used(output, past.clone()))
    }

    /// Puts `step` in the place of step `at`, and drops the `others`.
    pub fn replace(&mut self, at: usize, step: Step, others: &[usize]) {
        self.steps[at] = step;
        let mut dropped: Vec<usize> = others.iter().copied().filter(|&place| place != at).collect();
        dropped.sort_unstable();
        dropped.dedup();
        dropped.into_iter().rev().for_each(|place| drop(self.steps.remove(place)));
    }

    /// The caller's own memory may have been wrapped twice.
    pub fn may_alias(&self, a: &Storage, b: &Storage) -> bool {
        a.meets(b) || (self.has_foreign && is_foreign(b) && is_foreign(a))
    }
}
