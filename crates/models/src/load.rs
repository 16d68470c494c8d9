//! From a model's files to its device.

use crate::source::Entry;
use crate::{Error, Result, Source};
use kukri::{DType, Device, DeviceId, Matrix, Tensor, Weight};
use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock};
use std::thread;

/// While one tensor is on the bus, the next is read, or waits for the kernel that packs its format to compile.
const TENSORS_AT_ONCE: usize = 3;

/// Every tensor, by its name.
#[derive(Default)]
pub struct Loaded {
    pub vectors: HashMap<String, Tensor>,
    pub weights: HashMap<String, Weight>,
    pub host_embeddings: Option<Matrix<'static>>,
}

/// `progress` gets the bytes that are loaded, and those of the whole model.
pub fn load(
    source: &Source,
    entries: &[Entry],
    device: &Device,
    progress: &(dyn Fn(u64, u64) + Sync),
) -> Result<Loaded> {
    let total = entries.iter().map(Entry::bytes).sum::<Result<u64>>()?;
    let (loaded, done) = (Mutex::new(Loaded::default()), Mutex::new(0));
    let load_one = |entry: &Entry| -> Result<()> {
        let (name, shape) = (entry.slot.name.clone(), &entry.slot.shape);
        if shape.len() == 1 {
            let vector = Tensor::from_f32(device, &entry.parts[0].to_f32()?, shape, DType::F32)?;
            loaded.lock().unwrap().vectors.insert(name, vector);
        } else if entry.stays_on_host(source.config()) {
            let table = entry.matrix()?.into_owned();
            loaded.lock().unwrap().host_embeddings = Some(table);
        } else {
            let weight = Weight::stacked(device, &entry.matrix()?, &shape[..shape.len() - 2])?;
            loaded.lock().unwrap().weights.insert(name, weight);
        }
        if device.id() == DeviceId::Cpu {
            entry.parts.iter().for_each(|part| source.checkpoint.release(part));
        }
        let mut done = done.lock().unwrap();
        *done += entry.bytes()?;
        progress(*done, total);
        Ok(())
    };

    // Threads of their own, since each calls on rayon's and waits for the device.
    let (next, failure) = (AtomicUsize::new(0), OnceLock::new());
    let work = || {
        while let Some(entry) = entries.get(next.fetch_add(1, Ordering::Relaxed)).filter(|_| failure.get().is_none()) {
            drop(load_one(entry).map_err(|error| failure.set(error)));
        }
    };
    thread::scope(|scope| (0..TENSORS_AT_ONCE).for_each(|_| drop(scope.spawn(work))));
    failure.into_inner().map_or_else(|| Ok(loaded.into_inner().unwrap()), Err)
}

impl<'a> Entry<'a> {
    /// All its rows, in its format.
    fn matrix(&self) -> Result<Matrix<'a>> {
        let convert = |index: usize| -> Result<Matrix<'a>> {
            let (stored, _) = self.parts[index].stacked()?;
            Ok(if stored.format() == self.format { stored } else { self.parts[index].quantize_stacked(self.format)? })
        };
        let first = convert(0)?;
        if self.parts.len() == 1 {
            return Ok(first);
        }
        let mut bytes = Vec::with_capacity(self.parts.len() * first.bytes().len());
        bytes.extend(first.bytes());
        for index in 1..self.parts.len() {
            let expert = convert(index)?;
            if expert.order() != first.order() {
                return Err(Error::UnevenExperts(self.parts[index].name().to_owned()));
            }
            bytes.extend(expert.bytes());
        }
        let stack = Matrix::new(self.format, self.parts.len() * first.rows(), first.columns(), bytes)?;
        Ok(first.order().into_iter().try_fold(stack, Matrix::with_order)?)
    }
}
