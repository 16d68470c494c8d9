//! Decodes a few tokens: each adds its key and value to a Q8_0 cache, and attends to all that are there.

use kukri::layer::scatter_blocks;
use kukri::{Attention, Blocks, DType, Device, Format, Indices, Tensor};

const HEADS: usize = 8;
const KV_HEADS: usize = 2;
const SIZE: usize = 128;
const CONTEXT: usize = 256;

fn main() -> kukri::Result<()> {
    let device = Device::best()?;
    let cache = || Blocks::zeros(&device, Format::Q8_0, &[KV_HEADS, CONTEXT, SIZE]);
    let (keys, values) = (cache()?, cache()?);
    let filled = |heads, value| Tensor::from_f32(&device, &vec![value; heads * SIZE], &[heads, 1, SIZE], DType::F32);

    for position in 0..4 {
        let slot = Indices::new(&device, &[position], &[1])?;
        scatter_blocks(&filled(KV_HEADS, 1.0)?, &slot, &keys)?;
        scatter_blocks(&filled(KV_HEADS, position as f32)?, &slot, &values)?;

        // The length is on the device, so one recorded graph could serve every position.
        let length = Indices::new(&device, &[position + 1], &[1])?;
        let y = Attention::new(&keys, &values).key_lengths(&length).apply(&filled(HEADS, 1.0)?)?;
        println!("The keys are equal, so token {position} gets the mean of the values: {:.2}", y.to_f32()?[0]);
    }
    Ok(())
}
