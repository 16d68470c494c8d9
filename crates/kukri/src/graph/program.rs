//! A graph's steps, and the questions that rearranging them raises.

use super::tape::Tape;
use crate::backend::Storage;
use crate::foreign::is_foreign;
use crate::step::Step;
use crate::{Device, Result};
use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

pub(super) struct Program {
    /// Change their operands through [`Program::replace`] and [`Program::remove`].
    #[allow(clippy::vec_box, reason = "a step is large, and each removal moves all those after it")]
    pub steps: Vec<Box<Step>>,
    /// How many of the steps' operands each buffer is, by [`Storage::id`]. A search ends once it has met them all.
    mentions: HashMap<usize, usize>,
    /// The outputs that are not temporaries.
    results: Vec<Storage>,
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
        let outputs = steps.iter().flat_map(|step| &step.outputs);
        Ok(Program {
            results: outputs.filter(|output| !temporaries.contains_key(&output.id())).cloned().collect(),
            steps: steps.into_iter().map(Box::new).collect(),
            mentions,
            temporaries,
            has_foreign,
            _buffers: buffers.into_values().map(|(buffer, _)| buffer).collect(),
        })
    }

    /// `None` unless nobody outside the graph can see the buffer.
    pub fn temporary_bytes(&self, buffer: &Storage) -> Option<usize> {
        self.temporaries.get(&buffer.id()).copied()
    }

    /// The steps that have that very buffer as an operand, in order. The search spreads from step `near`.
    pub fn users(&self, buffer: &Storage, near: usize) -> Vec<usize> {
        let (mut unseen, mut users, len) = (self.mentions[&buffer.id()], Vec::new(), self.steps.len());
        let spreading = (0..len).flat_map(|gap| [near + gap, near.wrapping_sub(gap + 1)]).filter(|&at| at < len);
        for at in spreading {
            let count = self.steps[at].operands().filter(|operand| operand.is(buffer)).count();
            users.extend((count > 0).then_some(at));
            unseen -= count;
            if unseen == 0 {
                break;
            }
        }
        users.sort_unstable();
        users
    }

    /// The steps that read a temporary, if step `writer` alone writes it, and does so before them all.
    pub fn readers(&self, buffer: &Storage, writer: usize) -> Option<Vec<usize>> {
        self.temporary_bytes(buffer)?;
        let readers = Vec::from_iter(self.users(buffer, writer).into_iter().filter(|&at| at != writer));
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

    /// Whether no step writes it.
    pub fn is_constant(&self, buffer: &Storage) -> bool {
        self.temporary_bytes(buffer).is_none() && !self.results.iter().any(|result| self.may_alias(result, buffer))
    }

    pub fn is_used(&self, buffer: &Storage, among: Range<usize>) -> bool {
        self.steps[among].iter().flat_map(|step| step.operands()).any(|operand| self.may_alias(operand, buffer))
    }

    /// Whether a step would do the same on the other side of those in `past`.
    pub fn can_move(&self, at: usize, past: Range<usize>) -> bool {
        let step = &self.steps[at];
        !step.inputs.iter().flatten().any(|input| self.is_written(input, past.clone()))
            && !step.outputs.iter().any(|output| self.is_used(output, past.clone()))
    }

    /// Puts `step` in the place of step `at`, and drops the `others`.
    pub fn replace(&mut self, at: usize, step: Step, others: &[usize]) {
        step.operands().for_each(|operand| *self.mentions.entry(operand.id()).or_default() += 1);
        let old = std::mem::replace(&mut *self.steps[at], step);
        self.forget(&old);
        let dropped: BTreeSet<usize> = others.iter().copied().filter(|&place| place != at).collect();
        dropped.into_iter().rev().for_each(|place| self.remove(place));
    }

    pub fn remove(&mut self, at: usize) {
        let step = self.steps.remove(at);
        self.forget(&step);
    }

    fn forget(&mut self, step: &Step) {
        for operand in step.operands() {
            self.mentions.entry(operand.id()).and_modify(|count| *count -= 1);
        }
    }

    /// The caller's own memory may have been wrapped twice.
    pub fn may_alias(&self, a: &Storage, b: &Storage) -> bool {
        a.meets(b) || (self.has_foreign && is_foreign(b) && is_foreign(a))
    }
}
