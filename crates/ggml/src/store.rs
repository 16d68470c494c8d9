//! The memory behind a buffer, in which weights are packed when a product first reads them.
//!
//! To ggml it always holds the bytes that were written: whatever else touches a packed weight unpacks it first.

use crate::abi;
use crate::card::Card;
use crate::host::lock;
use crate::node::{Node, declined, overlap};
use kukri::{Error, Memory, Result, Weight};
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

/// The addresses that ggml sees name bytes and point to none. No two buffers ever have the same.
static NEXT_BASE: AtomicUsize = AtomicUsize::new(1 << 56);

pub struct Store {
    pub card: &'static Card,
    pub addresses: Range<usize>,
    memory: Memory,
    weights: Mutex<Weights>,
}

#[derive(Default)]
struct Weights {
    packed: Vec<Packed>,
    /// By address, the bytes of each tensor that was given room for padding.
    rooms: HashMap<usize, usize>,
    /// The addresses of those that had to be unpacked, and would be so again.
    restless: HashSet<usize>,
}

struct Packed {
    /// With the padding.
    addresses: Range<usize>,
    weight: Weight,
}

impl Store {
    pub fn new(card: &'static Card, len: usize) -> Result<Store> {
        // Kernels read rows in whole words, and a last one must not end outside.
        let padded = len.checked_next_multiple_of(Memory::ALIGNMENT).unwrap_or(len);
        let memory = Memory::unwritten(&card.device, padded)?;
        let base = NEXT_BASE.fetch_add(padded + Memory::ALIGNMENT, Ordering::Relaxed);
        Ok(Store { card, addresses: base..base + len, memory, weights: Mutex::default() })
    }

    /// `None` for a buffer of another backend's.
    pub fn behind(buffer: &abi::Buffer) -> Option<&Store> {
        // SAFETY: a buffer's type outlives it, and gives each of its buffers a store, or else null.
        unsafe { crate::buffer::is_own(&*buffer.buffer_type).then(|| buffer.context.cast::<Store>().as_ref())? }
    }

    pub fn of(node: Node<'_>) -> Result<&Store> {
        node.buffer().and_then(Store::behind).ok_or_else(|| declined("the memory of another backend"))
    }

    /// The bytes to set aside for a tensor: for what may be a weight, enough to pack it where it lies.
    pub fn room(card: &Card, node: Node) -> usize {
        let is_weight = if node.is_quantized() { !node.is_cache() } else { node.name().ends_with(".weight") };
        let packed = || card.device.packing_room(node.format().ok()?, &node.shape()).ok();
        // Padding a vector, or a convolution's short rows, would multiply its size.
        let is_modest = |&room: &usize| node.0.lens[1] > 1 && room <= 2 * node.bytes() + (64 << 10);
        (is_weight && node.is_leaf()).then(packed).flatten().filter(is_modest).unwrap_or(node.bytes())
    }

    /// Notes that ggml has given a tensor its [`Store::room`].
    pub fn place(&self, node: Node) {
        let room = Store::room(self.card, node);
        if room > node.bytes() {
            lock(&self.weights).rooms.insert(node.0.address, room);
        }
    }

    /// The tensors are about to be placed anew.
    pub fn reset(&self) -> Result<()> {
        lock(&self.weights).rooms.clear();
        self.plain(self.addresses.clone()).map(drop)
    }

    /// Memory that holds no packed weight.
    pub fn part(&self, addresses: Range<usize>) -> Result<Memory> {
        let [start, end] = [addresses.start, addresses.end].map(|address| address.wrapping_sub(self.addresses.start));
        self.memory.part(start..end)
    }

    /// Memory, once any weight in it has been unpacked.
    pub fn plain(&self, addresses: Range<usize>) -> Result<Memory> {
        let mut weights = lock(&self.weights);
        while let Some(at) = weights.packed.iter().position(|packed| overlap(&packed.addresses, &addresses)) {
            let (start, matrix) = (weights.packed[at].addresses.start, weights.packed[at].weight.to_matrix()?);
            self.card.plans.forget(&weights.packed.swap_remove(at).addresses);
            weights.restless.insert(start);
            self.part(start..start + matrix.bytes().len())?.write(matrix.bytes())?;
        }
        self.part(addresses)
    }

    /// Leaves the weights packed.
    pub fn read(&self, addresses: Range<usize>, into: &mut [u8]) -> Result<()> {
        let weights = lock(&self.weights);
        let packed: Vec<_> = weights.packed.iter().filter(|packed| overlap(&packed.addresses, &addresses)).collect();
        let copies: Vec<_> = packed.iter().map(|packed| (packed.addresses.start, packed.weight.clone())).collect();
        drop(weights);
        self.part(addresses.clone())?.read(into)?;
        for (base, weight) in copies {
            let matrix = weight.to_matrix()?;
            let (start, end) = (base.max(addresses.start), addresses.end.min(base + matrix.bytes().len()));
            let bytes = matrix.bytes().get(start - base..end - base).unwrap_or_default();
            into[start - addresses.start..][..bytes.len()].copy_from_slice(bytes);
        }
        Ok(())
    }

    pub fn is_packed(&self, addresses: &Range<usize>) -> bool {
        lock(&self.weights).packed.iter().any(|packed| overlap(&packed.addresses, addresses))
    }

    /// A contiguous leaf as a packed weight of that shape. `None` leaves it as it is, for products to read so.
    pub fn weight(&self, node: Node, shape: &[usize]) -> Result<Option<Weight>> {
        let (format, start, mut weights) = (node.format()?, node.0.address, lock(&self.weights));
        let addresses = start..start + self.card.device.packing_room(format, shape)?;
        if let Some(Packed { addresses: known, weight }) =
            weights.packed.iter().find(|it| overlap(&it.addresses, &addresses))
        {
            let is_same =
                *known == addresses && weight.format() == format && [weight.stack(), &weight.shape()].concat() == shape;
            return Ok(is_same.then(|| weight.clone()));
        }
        let fits = addresses.len() <= weights.rooms.get(&start).copied().unwrap_or(node.bytes());
        if !fits
            || weights.restless.contains(&start)
            || !(start - self.addresses.start).is_multiple_of(Memory::ALIGNMENT)
        {
            return Ok(None);
        }
        self.card.plans.forget(&addresses);
        // SAFETY: all other use of these bytes goes through `plain` or `read`, or is in a plan that is now forgotten.
        match unsafe { self.part(addresses.clone())?.pack(format, shape) } {
            Err(Error::OutOfMemory { .. }) => Ok(None),
            weight => Ok(Some(weights.packed.push_mut(Packed { addresses, weight: weight? }).weight.clone())),
        }
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        // They would keep the memory.
        self.card.plans.forget(&self.addresses);
    }
}
