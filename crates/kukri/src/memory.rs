//! Bytes on a device, for a program that lays out its own tensors.

use crate::backend::Storage;
use crate::{Blocks, DType, Device, Error, Format, Indices, Result, Tensor, Weight};
use kukri_ops::{View, WeightView};
use std::{fmt, ops::Range};

/// A run of bytes on a device, to be viewed as tensors, ids and blocks. Clones, parts and views share its memory.
///
/// A graph knows that parts which share no byte are independent.
#[derive(Clone)]
pub struct Memory {
    device: Device,
    storage: Storage,
}

impl Memory {
    /// What [`Memory::pack`] needs of a part's place in the whole.
    pub const ALIGNMENT: usize = 256;

    /// Until they are written, the bytes may be anything.
    pub fn unwritten(device: &Device, len: usize) -> Result<Memory> {
        Ok(Memory { device: device.clone(), storage: device.allocate(len)?.part(0..len) })
    }

    /// Where it is.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// In bytes.
    pub fn len(&self) -> usize {
        self.storage.reach().len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Some of the bytes.
    pub fn part(&self, bytes: Range<usize>) -> Result<Memory> {
        if bytes.start > bytes.end || bytes.end > self.len() {
            return Err(misfit(format!("bytes {bytes:?} lie outside memory of {}; check the range", self.len())));
        }
        let storage = self.storage.part(self.start() + bytes.start..self.start() + bytes.end);
        Ok(Memory { device: self.device.clone(), storage })
    }

    /// Replaces all the bytes, after the work that is already queued.
    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        self.check_len(bytes.len())?;
        self.device.immediate("writing memory")?.overwrite(self.storage.settled()?, self.start(), bytes)
    }

    /// Sets all the bytes, after the work that is already queued.
    pub fn fill(&self, value: u8) -> Result<()> {
        self.device.immediate("writing memory")?.fill(self.storage.settled()?, self.storage.reach(), value)
    }

    /// Waits for the device, and copies all the bytes to the host.
    pub fn read(&self, into: &mut [u8]) -> Result<()> {
        self.check_len(into.len())?;
        self.device.immediate("reading memory")?.download(self.storage.settled()?, self.start(), into)
    }

    /// Copies as many other bytes from any device, in the order of both queues. Between GPUs the host does not wait.
    pub fn copy_from(&self, source: &Memory) -> Result<()> {
        self.check_len(source.len())?;
        if self.storage.meets(&source.storage) {
            return Err(Error::Aliased("the source"));
        }
        let (Ok(cuda), Ok(_)) = (self.device.as_cuda(), source.device.as_cuda()) else {
            return self.write(&source.device.download(&source.storage, source.storage.reach())?);
        };
        self.device.wait_for(&source.device.event()?)?;
        cuda.copy_bytes(source.storage.settled()?, self.storage.settled()?)?;
        source.device.wait_for(&self.device.event()?)
    }

    /// A view that starts at the first byte, with strides in elements.
    pub fn tensor(&self, dtype: DType, shape: &[usize], strides: &[usize]) -> Result<Tensor> {
        if !self.start().is_multiple_of(dtype.size()) {
            return Err(misfit(format!("byte {} is not aligned to {dtype}; check the offset", self.start())));
        }
        let view = View::new(dtype, shape, strides, self.start() / dtype.size())?;
        self.check_holds(view.byte_span().len())?;
        Ok(Tensor { device: self.device.clone(), storage: self.storage.clone(), view })
    }

    /// The same, of i32.
    pub fn indices(&self, shape: &[usize], strides: &[usize]) -> Result<Indices> {
        self.tensor(Indices::CARRIER, shape, strides).map(Indices)
    }

    /// Rows of blocks that start at the first byte, with a stride in bytes for each axis but the last.
    ///
    /// # Safety
    /// No call is given both these blocks and a tensor that overlaps them, if it writes to either.
    pub unsafe fn blocks(&self, format: Format, shape: &[usize], strides: &[usize]) -> Result<Blocks> {
        let view = WeightView::raw(format, shape, strides, self.start())?;
        self.check_holds(view.byte_span().len())?;
        Ok(Blocks(Weight { device: self.device.clone(), storage: self.storage.clone(), view, order: None }))
    }

    /// Packs the contiguous blocks that this memory starts with. On a GPU the weight takes their place.
    ///
    /// The memory has [`Device::packing_room`] bytes or more. [`Weight::to_matrix`] gives the blocks back.
    ///
    /// # Safety
    /// Nothing writes to those bytes until the weight's last use, and nothing reads them until it has written them.
    pub unsafe fn pack(&self, format: Format, shape: &[usize]) -> Result<Weight> {
        let (backend, rows) = (self.device.immediate("packing weights")?, WeightView::contiguous(format, shape)?);
        self.check_holds(backend.packing_room(&rows))?;
        if !self.start().is_multiple_of(Memory::ALIGNMENT) {
            return Err(misfit(format!("weights cannot be packed at byte {}; use a multiple of 256", self.start())));
        }
        let rows = WeightView::raw(format, shape, &rows.strides()[4 - shape.len()..], self.start())?;
        let (storage, view) = (backend.pack_over(self.storage.settled()?, &rows)?, WeightView::packed(format, shape)?);
        Ok(Weight { device: self.device.clone(), storage, view, order: None })
    }

    fn start(&self) -> usize {
        self.storage.reach().start
    }

    fn check_len(&self, actual: usize) -> Result<()> {
        let expected = self.len();
        if actual == expected { Ok(()) } else { Err(Error::DataLength { shape: vec![expected], expected, actual }) }
    }

    fn check_holds(&self, len: usize) -> Result<()> {
        if len > self.len() {
            return Err(misfit(format!("{len} bytes do not fit memory of {}; check the shape", self.len())));
        }
        Ok(())
    }
}

impl Device {
    /// The bytes that [`Memory::pack`] needs for blocks of this shape: their own, or more for padding.
    pub fn packing_room(&self, format: Format, shape: &[usize]) -> Result<usize> {
        Ok(self.0.packing_room(&WeightView::contiguous(format, shape)?))
    }
}

impl Tensor {
    /// A copy on any device, at the same strides.
    pub fn to_device(&self, device: &Device) -> Result<Tensor> {
        let (own, bytes) = (self.memory(), self.view.byte_span().len());
        let copy = Memory::unwritten(device, bytes)?;
        copy.copy_from(&own)?;
        copy.tensor(self.dtype(), self.shape(), self.strides())
    }

    /// The bytes from the first element to the last.
    pub fn memory(&self) -> Memory {
        Memory { device: self.device.clone(), storage: self.storage.part(self.view.byte_span()) }
    }
}

fn misfit(cause: String) -> Error {
    kukri_ops::Error::View(cause).into()
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Memory({} bytes, {})", self.len(), self.device.id())
    }
}
