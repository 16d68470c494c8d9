//! What holds for every operation: empty operands, graphs, chains of dependent launches, and offsets past 2³¹.

use super::Layout::Plain;
use crate::case::{assert_same_bits, nan_tensor};
use crate::{Outcome, Suite, on_cuda};
use kukri::DType::{Bf16, F32};
use kukri::layer::*;
use kukri::{Device, Indices, Tensor};

const HIDDEN: usize = 512;
const VOCABULARY: usize = 20_000;
const KEPT: usize = 40;

pub fn register(suite: &mut Suite) {
    suite.add("layers::no_tokens", no_tokens);
    suite.add_where(on_cuda, "layers::graphs", graphs);
    suite.add_where(on_cuda, "layers::chains", chains);
    // The CPU's instruction sets share all addressing.
    suite.add_where(|target| ["cpu", "cuda"].contains(&target), "layers::large::strides", large_strides);
    suite.add_where(on_cuda, "layers::large::count", large_count);
}

/// Each kind of kernel, on what the one before it wrote. It changes `x`, which is `[tokens, HIDDEN]`.
fn every_kind(x: &Tensor, positions: &Indices) -> kukri::Result<Indices> {
    let ([a, b], tokens) = (Expression::inputs(), x.shape()[0]);
    Norm::layer(1e-6).apply_into(x, x)?;
    let heads = x.as_strided(&[tokens, HIDDEN / 128, 128], &[x.strides()[0], 128, 1], 0)?;
    Rope::new(positions, RopeOptions { pairing: Pairing::Neox, ..RopeOptions::default() })
        .apply_into(&heads, &heads)?;
    let moved = gather(x, positions)?;
    map_into(a.silu() * b + a, &[&moved, x], &moved)?;
    scatter(&moved, positions, x)?;
    let spread = x.as_strided(&[tokens, 40, VOCABULARY / 40], &[x.strides()[0], 0, 1], 0)?;
    let logits = cast(&spread, F32)?.as_strided(&[tokens, VOCABULARY], &[VOCABULARY, 1], 0)?;
    Softmax::new().apply_into(&logits, &logits)?;
    top_k(&logits, KEPT)
}

fn no_tokens(device: &Device) -> Outcome {
    let x = Tensor::zeros(device, &[0, HIDDEN], F32)?;
    assert_eq!(every_kind(&x, &Indices::new(device, &[], &[0])?)?.shape(), [0, KEPT]);
    Ok(())
}

fn graphs(gpu: &Device) -> Outcome {
    let (x, positions) = (nan_tensor(gpu, &[3, HIDDEN], F32)?, Indices::new(gpu, &[0; 3], &[3])?);
    let mut best = None;
    let recording = gpu.record(|| every_kind(&x, &positions).map(|ids| best = Some(ids)))?;
    for (seed, ids) in [[2, 0, 1], [1, 7, 0]].into_iter().enumerate() {
        let eager = Plain.gaussian(gpu, x.shape(), F32, seed as u64)?;
        copy(&eager, &x)?;
        positions.write(&ids)?;
        recording.replay()?;
        assert_eq!(every_kind(&eager, &positions)?.to_vec()?, best.as_ref().ok_or("nothing was recorded")?.to_vec()?);
        assert_same_bits(&x.to_f32()?, &eager.to_f32()?, "the replay");
    }
    Ok(())
}

/// In a graph no launch waits for the host, so one that began too soon would show.
fn chains(gpu: &Device) -> Outcome {
    let result = |handle: &Device| -> Outcome<_> {
        let (x, positions) = (Plain.gaussian(handle, &[3, HIDDEN], F32, 2)?, Indices::new(handle, &[2, 0, 1], &[3])?);
        let mut all = Vec::new();
        handle.record(|| (0..10).try_for_each(|_| every_kind(&x, &positions).map(|best| all.push(best))))?.replay()?;
        Ok((x.to_f32()?, all.iter().map(Indices::to_vec).collect::<Result<Vec<_>, _>>()?))
    };
    let (dependent, plain) = (result(gpu)?, result(&gpu.with_plain_launches())?);
    assert_same_bits(&dependent.0, &plain.0, "the chain");
    assert_eq!(dependent.1, plain.1);
    Ok(())
}

/// The last token lies more than 2³² bytes into its buffer.
fn large_strides(device: &Device) -> Outcome {
    const STRIDE: usize = (1 << 29) + 64;
    let (close, positions) = (Plain.gaussian(device, &[3, HIDDEN], F32, 3)?, Indices::new(device, &[2, 0, 1], &[3])?);
    let apart = Tensor::zeros(device, &[2 * STRIDE + HIDDEN], F32)?.as_strided(close.shape(), &[STRIDE, 1], 0)?;
    copy(&close, &apart)?;
    assert_eq!(every_kind(&apart, &positions)?.to_vec()?, every_kind(&close, &positions)?.to_vec()?);
    assert_same_bits(&apart.narrow(0, 2..3)?.to_f32()?, &close.narrow(0, 2..3)?.to_f32()?, "the last token");
    Ok(())
}

/// More than 2³² values, which are one row to the elementwise kernel.
fn large_count(gpu: &Device) -> Outcome {
    let (shape @ [rows, columns], [a]) = ([(1 << 20) + 3, 4096], Expression::inputs());
    let (row, x) = (Plain.gaussian(gpu, &[1, columns], Bf16, 4)?, Tensor::zeros(gpu, &shape, Bf16)?);
    copy(&row, &x)?;
    for x in [&x, &row] {
        map_into(a.gelu(), &[x], x)?;
        Norm::rms(1e-6).apply_into(x, x)?;
    }
    for index in (0..rows).step_by(99_991).chain([rows - 1]) {
        assert_same_bits(&x.narrow(0, index..index + 1)?.to_f32()?, &row.to_f32()?, index);
    }
    Ok(())
}
