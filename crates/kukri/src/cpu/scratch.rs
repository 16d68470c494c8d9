//! Memory that tasks work in.

use super::memory::{LINE, zeroed};
use super::simd::Strip;
use crate::Result;
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::sync::{Mutex, PoisonError};

/// Words that hold anything, and go to a later product once dropped: new ones would be cleared and faulted in.
pub struct Spare {
    words: Vec<u32>,
    /// They start on a line of the cache.
    used: Range<usize>,
}

static SPARES: Mutex<Vec<Vec<u32>>> = Mutex::new(Vec::new());

impl Spare {
    /// What is kept between products: a long prompt's tiles.
    const MOST_WORDS: usize = 8 << 20;
    const MOST_KEPT: usize = 64;

    pub fn take(len: usize) -> Result<Spare> {
        let kept = SPARES.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let words = kept.filter(|words| words.len() >= len + LINE).map_or_else(|| zeroed(len + LINE), Ok)?;
        let start = words.as_ptr().addr().wrapping_neg() / size_of::<u32>() % LINE;
        Ok(Spare { words, used: start..start + len })
    }

    pub fn truncate(&mut self, len: usize) {
        self.used.end = self.used.end.min(self.used.start + len);
    }
}

impl Drop for Spare {
    fn drop(&mut self) {
        let mut kept = SPARES.lock().unwrap_or_else(PoisonError::into_inner);
        if kept.len() < Spare::MOST_KEPT
            && kept.iter().chain([&self.words]).map(Vec::len).sum::<usize>() <= Spare::MOST_WORDS
        {
            kept.push(std::mem::take(&mut self.words));
        }
    }
}

impl Deref for Spare {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        &self.words[self.used.clone()]
    }
}

impl DerefMut for Spare {
    fn deref_mut(&mut self) -> &mut [u32] {
        &mut self.words[self.used.clone()]
    }
}

/// Items that start where a vector may, since one that straddles two lines of the cache costs twice.
#[derive(Default)]
pub struct Vectors<T> {
    strips: Vec<Strip>,
    len: usize,
    item: PhantomData<T>,
}

impl<T: Pod> Vectors<T> {
    pub fn zeroed(len: usize) -> Self {
        let mut vectors = Vectors { strips: Vec::new(), len, item: PhantomData };
        vectors.reset(len);
        vectors
    }

    /// Makes it `len` zeros, in the memory that it has if that will do.
    pub fn reset(&mut self, len: usize) {
        self.strips.clear();
        self.strips.resize((len * size_of::<T>()).div_ceil(size_of::<Strip>()), Strip::default());
        self.len = len;
    }
}

impl<T: Pod> Deref for Vectors<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &cast_slice(&self.strips)[..self.len]
    }
}

impl<T: Pod> DerefMut for Vectors<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut cast_slice_mut(&mut self.strips)[..self.len]
    }
}
