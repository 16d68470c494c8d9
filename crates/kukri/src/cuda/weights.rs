//! Packing weights on the GPU, and getting them back.

use super::memory::{Buffer, Stream};
use crate::cpu::zeroed;
use crate::{Matrix, Result};
use kukri_kernels::linear::Gain;
use kukri_kernels::packed::{Layout, STRIP};
use kukri_ops::WeightView;
use std::sync::Arc;

/// Rows cross the bus in batches of about this size, so that a matrix is never on the GPU twice.
const BATCH_BYTES: usize = 64 << 20;

pub(super) struct Packed {
    pub tiles: Buffer,
    pub codebook: Buffer,
    /// See [`Matrix::order`].
    pub order: Option<Buffer>,
    pub layout: Layout,
    pub gain: Gain,
    pub rows: usize,
    pub columns: usize,
    row_bytes: usize,
}

impl Packed {
    /// Returns once the tiles are complete, so that a product may read them ahead of the kernel before it.
    pub fn new(stream: &Arc<Stream>, matrix: &Matrix, _: &WeightView) -> Result<Packed> {
        let (layout, rows, columns) = (Layout::new(matrix.format()), matrix.rows(), matrix.columns());
        let tiles = Buffer::allocate(stream, layout.packed_bytes(rows, columns))?;
        let (codebook, order) =
            (upload(stream, &layout.codebook())?, matrix.order().map(|order| upload(stream, order)).transpose()?);
        let packed = Packed {
            tiles,
            codebook,
            order,
            layout,
            gain: Gain::of(matrix),
            rows,
            columns,
            row_bytes: matrix.row_bytes(),
        };
        let (table, staging) = packed.table_and_staging(stream, &layout.pack_table())?;
        for (batch, bytes) in matrix.bytes().chunks(packed.batch_bytes()).enumerate() {
            staging.write(0, bytes, stream)?;
            let launch = layout.pack(rows, columns, bytes.len() / packed.row_bytes);
            let buffers = [staging.address, table.address, packed.batch_address(batch)];
            // SAFETY: each buffer holds the batch, and is released in this stream's order.
            unsafe { stream.context.launch(&launch, &buffers, stream.raw.0, false)? };
        }
        stream.synchronize()?;
        Ok(packed)
    }

    pub fn from_blocks(_: &Arc<Stream>, _: &Buffer, _: &WeightView) -> Result<Packed> {
        todo!()
    }

    pub fn unpack(&self, stream: &Arc<Stream>) -> Result<Vec<u8>> {
        let mut file = zeroed(self.rows * self.row_bytes)?;
        let (table, staging) = self.table_and_staging(stream, &self.layout.unpack_table())?;
        for (batch, bytes) in file.chunks_mut(self.batch_bytes()).enumerate() {
            let launch = self.layout.unpack(self.rows, self.columns, bytes.len() / self.row_bytes);
            let buffers = [self.batch_address(batch), table.address, staging.address];
            // SAFETY: each buffer holds the batch, and the read waits for the kernel.
            unsafe { stream.context.launch(&launch, &buffers, stream.raw.0, false)? };
            staging.read(0, bytes, stream)?;
        }
        Ok(file)
    }

    fn batch_rows(&self) -> usize {
        (BATCH_BYTES / self.row_bytes).max(1).next_multiple_of(STRIP as usize)
    }

    fn batch_bytes(&self) -> usize {
        self.batch_rows() * self.row_bytes
    }

    fn batch_address(&self, batch: usize) -> u64 {
        self.tiles.address + (batch * self.batch_rows() / STRIP as usize) as u64 * u64::from(self.layout.tile_bytes())
    }

    fn table_and_staging(&self, stream: &Arc<Stream>, entries: &[u32]) -> Result<(Buffer, Buffer)> {
        let table = upload(stream, entries)?;
        let staging_bytes = self.batch_bytes().min(self.rows * self.row_bytes).next_multiple_of(4);
        Ok((table, Buffer::allocate(stream, staging_bytes)?))
    }
}

fn upload(stream: &Arc<Stream>, words: &[u32]) -> Result<Buffer> {
    let buffer = Buffer::allocate(stream, size_of_val(words))?;
    buffer.write(0, bytemuck::cast_slice(words), stream)?;
    Ok(buffer)
}
