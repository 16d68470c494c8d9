//! Packing weights on the GPU, and getting them back.

use super::memory::{Buffer, Stream};
use crate::backend::Storage;
use crate::cpu::zeroed;
use crate::{DeviceId, Format, Matrix, Result};
use kukri_kernels::linear::{Gain, raw};
use kukri_kernels::packed::{self, CHUNK, Layout, STRIP};
use kukri_ops::WeightView;
use std::collections::{HashMap, hash_map::Entry};
use std::ops::Range;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

/// Rows cross the bus in batches of about this size, so that a matrix is never on the GPU twice.
const BATCH_BYTES: usize = 64 << 20;

pub(super) struct Packed {
    /// The matrices of a stack follow one another.
    pub tiles: Buffer,
    pub codebook: &'static Buffer,
    /// See [`Matrix::order`].
    pub order: Option<Buffer>,
    pub gain: Gain,
    /// Set while it is loaded, or never; see [`super::backend::Cuda::judged`].
    pub has_low_rank: OnceLock<bool>,
    view: WeightView,
    /// The buffer that the tiles are part of, if they have none of their own.
    _home: Option<Storage>,
}

/// Whole matrices, or a run of one's rows, that cross the bus together.
struct Batch {
    rows: WeightView,
    /// Among the bytes of all the rows.
    bytes: Range<usize>,
    /// The address of its first tile.
    tiles: u64,
}

/// Both constructors return once the tiles are complete, so that a product may read them ahead of the kernel before it.
impl Packed {
    pub fn new(stream: &Arc<Stream>, matrix: &Matrix, view: &WeightView) -> Result<Packed> {
        let order = matrix.order().map(|order| upload(stream, order)).transpose()?;
        let packed = Packed::filled(stream, view, |packed, reach| {
            let (batches, staging) = packed.batches(stream)?;
            batches.into_iter().try_for_each(|batch| {
                staging.write(0, &matrix.bytes()[batch.bytes], stream)?;
                let launch = raw::pack(&batch.rows, staging.address, view.rows(), true);
                let buffers = [staging.address, batch.tiles, reach];
                // SAFETY: each buffer holds the batch, and is released in this stream's order.
                unsafe { stream.context.launch(&launch, &buffers, stream.raw.0, false) }.map_err(Into::into)
            })
        })?;
        Ok(Packed { order, ..packed })
    }

    pub fn from_blocks(stream: &Arc<Stream>, blocks: &Buffer, view: &WeightView) -> Result<Packed> {
        Packed::filled(stream, view, |packed, reach| {
            let (words, rows) = blocks.words(view)?;
            let (launch, buffers) = (raw::pack(&rows, words, rows.rows(), true), [words, packed.tiles.address, reach]);
            // SAFETY: the view lies within the blocks, and the kernel ends before this constructor returns.
            unsafe { stream.context.launch(&launch, &buffers, stream.raw.0, false) }.map_err(Into::into)
        })
    }

    /// `fill` queues the kernels that write the tiles and raise the reach at the address that it is given.
    fn filled(
        stream: &Arc<Stream>,
        view: &WeightView,
        fill: impl FnOnce(&Packed, u64) -> Result<()>,
    ) -> Result<Packed> {
        let tiles = Buffer::allocate(stream, Packed::bytes(view))?;
        let codebook = codebook(stream, view.format())?;
        let packed = Packed {
            tiles,
            codebook,
            order: None,
            gain: Gain::unit(false),
            has_low_rank: OnceLock::new(),
            view: *view,
            _home: None,
        };
        let (reach, mut words) = (Buffer::allocate(stream, size_of::<[u32; 2]>())?, [0; 2]);
        // SAFETY: the words are the whole buffer.
        unsafe { stream.context.clear_reach(reach.address, stream.raw.0)? };
        fill(&packed, reach.address)?;
        reach.read(0, bytemuck::cast_slice_mut(&mut words), stream)?;
        Ok(Packed { gain: Gain::packed(words), ..packed })
    }

    pub fn bytes(view: &WeightView) -> usize {
        matrix_bytes(view).saturating_mul(view.matrices())
    }

    /// A copy, with no order, whose tiles lie in `home` from `offset` on. It is complete on return.
    pub fn moved(&self, stream: &Arc<Stream>, home: &Storage, offset: usize) -> Result<Packed> {
        let Buffer { address, bytes, .. } = *home.get();
        assert!(offset + self.tiles.bytes <= bytes);
        // SAFETY: the result keeps `home` alive.
        let tiles = unsafe { Buffer::borrowed(stream, address + offset as u64, self.tiles.bytes) };
        tiles.copy(0, &self.tiles, 0..self.tiles.bytes, stream)?;
        stream.synchronize()?;
        Ok(Packed { tiles, order: None, has_low_rank: self.has_low_rank.clone(), _home: Some(home.clone()), ..*self })
    }

    pub fn chunks(&self) -> u64 {
        self.view.columns().div_ceil(CHUNK as usize) as u64
    }

    pub fn unpack(&self, stream: &Arc<Stream>) -> Result<Vec<u8>> {
        let mut file = zeroed(self.view.row_count() * self.view.row_bytes())?;
        let table = upload(stream, &Layout::new(self.view.format()).unpack_table())?;
        let (batches, staging) = self.batches(stream)?;
        for batch in batches {
            let launch = packed::unpack(&batch.rows, self.view.rows());
            let buffers = [batch.tiles, table.address, staging.address];
            // SAFETY: each buffer holds the batch, and the read waits for the kernel.
            unsafe { stream.context.launch(&launch, &buffers, stream.raw.0, false)? };
            staging.read(0, &mut file[batch.bytes], stream)?;
        }
        Ok(file)
    }

    /// The batches, and a buffer that holds any of them.
    fn batches(&self, stream: &Arc<Stream>) -> Result<(Vec<Batch>, Buffer)> {
        let (view, strip) = (&self.view, STRIP as usize);
        let (all_rows, row_bytes) = (view.rows(), view.row_bytes());
        let most_rows = (BATCH_BYTES / row_bytes).max(1).next_multiple_of(strip);
        let most_matrices = (most_rows / all_rows.max(1)).max(1);
        let tile_bytes = Layout::new(view.format()).tile_bytes() as usize;
        let mut batches = Vec::new();
        for matrix in (0..view.matrices()).step_by(most_matrices) {
            for row in (0..all_rows).step_by(most_rows) {
                let shape =
                    [most_matrices.min(view.matrices() - matrix), most_rows.min(all_rows - row), view.columns()];
                let (rows, start) =
                    (WeightView::contiguous(view.format(), &shape)?, (matrix * all_rows + row) * row_bytes);
                let tiles = self.tiles.address + (matrix * matrix_bytes(view) + row / strip * tile_bytes) as u64;
                batches.push(Batch { rows, bytes: start..start + rows.byte_span().len(), tiles });
            }
        }
        let largest = batches.first().map_or(0, |batch| batch.bytes.len());
        Ok((batches, Buffer::allocate(stream, largest.next_multiple_of(4))?))
    }
}

/// One of the view's matrices, once packed.
fn matrix_bytes(view: &WeightView) -> usize {
    Layout::new(view.format()).packed_bytes(view.rows(), view.columns())
}

impl Buffer {
    /// The aligned word in which this buffer starts, and a raw view of the buffer as seen from there.
    pub fn words(&self, view: &WeightView) -> Result<(u64, WeightView)> {
        let (skipped, strides) = (self.address % 4, &view.strides()[2 - view.stack().len()..]);
        let offset = view.raw_offset().expect("the view is raw") + skipped as usize;
        Ok((self.address - skipped, WeightView::raw(view.format(), &view.shape(), strides, offset)?))
    }
}

/// A format's [`Layout::codebook`] on the stream's GPU, where it stays as long as the process.
///
/// The first call copies it on a stream of its own, so it may come during a recording.
pub(super) fn codebook(stream: &Stream, format: Format) -> Result<&'static Buffer> {
    type Codebooks = HashMap<(DeviceId, Option<Format>), &'static Buffer>;
    static KNOWN: LazyLock<Mutex<Codebooks>> = LazyLock::new(Mutex::default);
    let layout = Layout::new(format);
    // The formats that have none share one empty buffer.
    let key = (stream.context.info.id, (layout.codebook_bytes() > 0).then_some(format));
    Ok(match KNOWN.lock().unwrap().entry(key) {
        Entry::Occupied(known) => known.get(),
        Entry::Vacant(new) => {
            let buffer = upload(&Arc::new(Stream::new(stream.context)?), &layout.codebook())?;
            new.insert(Box::leak(Box::new(buffer)))
        }
    })
}

fn upload(stream: &Arc<Stream>, words: &[u32]) -> Result<Buffer> {
    let buffer = Buffer::allocate(stream, size_of_val(words))?;
    buffer.write(0, bytemuck::cast_slice(words), stream)?;
    Ok(buffer)
}
