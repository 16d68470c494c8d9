//! Packing weights, getting them back, and looking their rows up.

use super::backend::Portable;
use super::memory::Buffer;
use crate::backend::Storage;
use crate::cpu::zeroed;
use crate::{Format, Matrix, Result};
use kukri_kernels::packed::{self, Layout};
use kukri_kernels::portable::Program;
use kukri_kernels::portable::product::Weights;
use kukri_ops::{LookupOp, WeightView};
use std::collections::hash_map::Entry;

pub(super) struct Packed {
    /// It may hold other things too.
    tiles: Buffer,
    first_tile: u64,
    reach: Buffer,
    /// See [`Matrix::order`].
    order: Option<Buffer>,
    view: WeightView,
}

pub(super) fn packed_bytes(view: &WeightView) -> usize {
    Layout::new(view.format()).packed_bytes(view.rows(), view.columns()).saturating_mul(view.matrices())
}

impl Portable {
    pub(super) fn pack_matrix(&self, matrix: &Matrix, view: &WeightView) -> Result<Packed> {
        let order = matrix.order().map(|order| self.uploaded(bytemuck::cast_slice(order))).transpose()?;
        let file = self.buffer(matrix.bytes().len(), true)?;
        self.write_words(&file, 0, matrix.bytes())?;
        Ok(Packed { order, ..self.pack_rows(&file, &WeightView::contiguous(view.format(), &view.shape())?)? })
    }

    /// It waits, so that the memory of one matrix's rows is free before the next arrives.
    pub(super) fn pack_rows(&self, blocks: &Buffer, view: &WeightView) -> Result<Packed> {
        let (tiles, reach) = (self.buffer(packed_bytes(view), true)?, self.uploaded(&[0; 4])?);
        let program = Program::single(packed::pack(view, view.rows()), [blocks.address, tiles.address, reach.address]);
        // SAFETY: the view lies within the blocks, and the tiles have its packed size.
        unsafe { self.submit(program, &[blocks, &tiles, &reach])? };
        self.queue.synchronize()?;
        Ok(Packed { first_tile: tiles.address, tiles, reach, order: None, view: *view })
    }

    /// The same, into the place of the blocks.
    pub(super) fn pack_in_place(&self, blocks: &Buffer, view: &WeightView) -> Result<Packed> {
        let (packed, start) = (self.pack_rows(blocks, view)?, view.byte_span().start);
        self.copy(&packed.tiles, blocks, start..start + packed.tiles.bytes)?;
        Ok(Packed { tiles: blocks.clone(), first_tile: blocks.address + start as u64, ..packed })
    }

    pub(super) fn unpack_rows(&self, packed: &Packed) -> Result<Vec<u8>> {
        let rows = WeightView::contiguous(packed.view.format(), &packed.view.shape())?;
        let mut bytes = zeroed(rows.byte_span().len())?;
        let table = self.uploaded(bytemuck::cast_slice(&Layout::new(rows.format()).unpack_table()))?;
        let file = self.buffer(bytes.len(), true)?;
        let program =
            Program::single(packed::unpack(&rows, rows.rows()), [packed.first_tile, table.address, file.address]);
        // SAFETY: the file has the rows' size, in whole words.
        unsafe { self.submit(program, &[&packed.tiles, &table, &file])? };
        self.read(&file, 0, &mut bytes).map(|()| bytes)
    }

    /// The addresses of a packed weight or of raw blocks. Their buffers join `used`.
    pub(super) fn weights(&self, weight: &Storage, format: Format, used: &mut Vec<Buffer>) -> Result<Weights> {
        let codebook = self.codebook(format)?;
        let weights = match weight.try_get::<Packed>() {
            Some(Packed { tiles, first_tile, reach, order, .. }) => {
                used.extend([tiles, reach].into_iter().chain(order).cloned());
                let columns = order.as_ref().map(|order| order.address);
                Weights { tiles: *first_tile, codebook: codebook.address, reach: reach.address, columns }
            }
            None => {
                let blocks = weight.get::<Buffer>();
                used.push(blocks.clone());
                Weights { tiles: blocks.address, codebook: codebook.address, reach: blocks.address, columns: None }
            }
        };
        used.push(codebook);
        Ok(weights)
    }

    fn codebook(&self, format: Format) -> Result<Buffer> {
        let layout = Layout::new(format);
        // The formats that have none share one empty buffer.
        Ok(match self.shared.codebooks.lock().unwrap().entry((layout.codebook_bytes() > 0).then_some(format)) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => new.insert(self.queue.constant(bytemuck::cast_slice(&layout.codebook()))?).clone(),
        })
    }

    pub(super) fn look_up(&self, op: &LookupOp, weight: &Storage, ids: Option<&Storage>, y: &Storage) -> Result<()> {
        let (ids, y) = (ids.unwrap_or(y).get::<Buffer>(), y.get::<Buffer>());
        let mut used = vec![ids.clone(), y.clone()];
        let Weights { tiles, codebook, columns, .. } = self.weights(weight, op.weight.format(), &mut used)?;
        let launch = packed::lookup_within(op, columns.is_some());
        let program = Program::single(launch, [tiles, codebook, ids.address, columns.unwrap_or(codebook), y.address]);
        // SAFETY: the views lie within their buffers, and the kernel checks each id.
        unsafe { self.submit(program, &Vec::from_iter(&used)) }
    }
}
