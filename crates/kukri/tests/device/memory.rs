//! Bytes that the caller lays out, and graphs that share a workspace.

use crate::case::{assert_refused, assert_same_bits, gaussian, gaussian_tensor};
use crate::{Outcome, Suite};
use kukri::layer::{Expression, Norm, copy, map, map_into};
use kukri::{Attention, DType, Device, Format, Graph, Matrix, Memory, Tensor, Weight, Workspace, linear};

pub fn register(suite: &mut Suite) {
    suite.add("memory::parts_are_written_apart", parts);
    for format in [Format::Q5_0, Format::IQ4_XS, Format::Dense(DType::F16)] {
        suite.add(format!("memory::{format}_packs_where_it_lies"), move |device| packing(device, format));
    }
    suite.add("memory::a_graph_keeps_the_order_of_parts_that_meet", order);
    suite.add("memory::graphs_share_a_workspace", workspace);
    suite.add("memory::long_writes_follow_running_graphs", writes_between_runs);
    suite.add("memory::a_graph_sees_each_change_of_a_mask", masks);
    suite.add("memory::refusals", refusals);
}

fn bytes(memory: &Memory) -> Outcome<Vec<u8>> {
    let mut all = vec![0; memory.len()];
    Ok(memory.read(&mut all).map(|()| all)?)
}

fn parts(device: &Device) -> Outcome {
    let (memory, other) = (Memory::unwritten(device, 10)?, Memory::unwritten(&Device::cpu(), 2)?);
    memory.fill(7)?;
    memory.part(1..8)?.part(2..5)?.write(&[1, 2, 3])?;
    memory.part(8..10)?.copy_from(&memory.part(3..5)?)?;
    other.copy_from(&memory.part(5..7)?)?;
    memory.part(0..2)?.copy_from(&other)?;
    device.event()?.synchronize()?;
    assert_eq!(bytes(&memory)?, [3, 7, 7, 1, 2, 3, 7, 7, 1, 2]);
    Ok(())
}

/// Each run adds what was written before it, though the host never waits, and overwrites its own copy at once.
fn writes_between_runs(device: &Device) -> Outcome {
    const LEN: usize = 40_000;
    let memory = Memory::unwritten(device, LEN * size_of::<f32>())?;
    let (x, total) = (memory.tensor(DType::F32, &[LEN], &[1])?, Tensor::zeros(device, &[LEN], DType::F32)?);
    let [a, b] = Expression::inputs();
    let (graph, ()) = Graph::record(device, || map_into(a * 2.0 + b, &[&total, &x], &total))?;
    let (mut values, mut expected) = (vec![0f32; LEN], vec![0f32; LEN]);
    for run in 0..11 {
        // Later writes start earlier, so that they outgrow what served the first ones.
        let start = if run % 5 == 0 { 0 } else { LEN / 2 - 1000 * run };
        values[start..].iter_mut().zip(run..).for_each(|(value, at)| *value = (at % 7) as f32);
        memory.part(start * size_of::<f32>()..memory.len())?.write(bytemuck::cast_slice(&values[start..]))?;
        graph.run()?;
        expected.iter_mut().zip(&values).for_each(|(total, value)| *total = *total * 2.0 + value);
    }
    assert_same_bits(&total.to_f32()?, &expected, "the total");
    Ok(())
}

/// A GPU sums a mask up once for several layers. Here it changes between them, and between runs.
fn masks(device: &Device) -> Outcome {
    const KEYS: usize = 200;
    let (q, cache) =
        (gaussian_tensor(device, &[2, 3, 64], DType::F32, 0)?, gaussian_tensor(device, &[1, KEYS, 64], DType::F16, 1)?);
    let showing = |keys: std::ops::Range<usize>| {
        let values = Vec::from_iter((0..KEYS).map(|key| if keys.contains(&key) { 0.0 } else { f32::NEG_INFINITY }));
        Tensor::from_f32(device, &values, &[1, KEYS], DType::F16)
    };
    let (first, second, mask) = (showing(0..40)?, showing(130..200)?, showing(0..0)?);
    let attend = |mask: &Tensor| Attention::new(&cache, &cache).mask(mask).apply(&q);
    let work = || {
        copy(&first, &mask)?;
        let mut outputs = vec![attend(&mask)?, attend(&second)?, attend(&mask)?];
        copy(&second, &mask)?;
        outputs.push(attend(&mask)?);
        // These two take turns in one buffer.
        for source in [&first, &second] {
            outputs.push(attend(&kukri::layer::cast(source, DType::F16)?)?);
        }
        Ok(outputs)
    };
    let (graph, outputs) = Graph::record(device, work)?;
    for keys in [0..40, 70..100] {
        copy(&showing(keys)?, &first)?;
        graph.run()?;
        for (actual, expected) in outputs.iter().zip(work()?) {
            assert_same_bits(&actual.to_f32()?, &expected.to_f32()?, "attention");
        }
    }
    Ok(())
}

fn packing(device: &Device, format: Format) -> Outcome {
    let columns = if format == Format::IQ4_XS { 512 } else { 288 };
    let (matrix, shape, start) = (Matrix::random(format, 2 * 21, columns, 0)?, [2, 21, columns], Memory::ALIGNMENT);
    let end = start + device.packing_room(format, &shape)?;
    let memory = Memory::unwritten(device, end + 64)?;
    memory.fill(0xff)?;
    memory.part(start..start + matrix.bytes().len())?.write(matrix.bytes())?;
    // SAFETY: these bytes are not used again.
    let weight = unsafe { memory.part(start..end)?.pack(format, &shape)? };
    assert!(
        [bytes(&memory.part(0..start)?)?, bytes(&memory.part(end..end + 64)?)?]
            .concat()
            .iter()
            .all(|&byte| byte == 0xff)
    );
    drop(memory);

    assert_eq!(weight.to_matrix()?.bytes(), matrix.bytes());
    let x = Tensor::from_f32(device, &gaussian(2 * columns, 1), &[2, 1, columns], DType::F32)?;
    let expected = linear(&x, &Weight::stacked(device, &matrix, &[2])?)?;
    assert_same_bits(&linear(&x, &weight)?.to_f32()?, &expected.to_f32()?, format);
    Ok(())
}

/// The norm could join the product with its weight, but only where nothing overwrites its input in between.
fn order(device: &Device) -> Outcome {
    for (start, steps) in [(32, 2), (28, 3)] {
        let (memory, [a, b]) = (Memory::unwritten(device, 64)?, Expression::inputs());
        memory.write(&[2f32.to_le_bytes(); 16].concat())?;
        let row = |start: usize| memory.part(start..start + 32)?.tensor(DType::F32, &[8], &[1]);
        let weight = Tensor::from_f32(device, &[3.0; 8], &[8], DType::F32)?;
        let (graph, y) = Graph::record(device, || {
            let normed = Norm::rms(0.0).apply(&row(0)?)?;
            map_into(100.0.into(), &[], &row(start)?)?;
            map(a * b, &[&normed, &weight])
        })?;
        graph.run()?;
        assert_eq!(graph.step_count(), steps);
        assert!(y.to_f32()?.iter().all(|value| (value - 3.0).abs() < 1e-5));
    }
    Ok(())
}

fn workspace(device: &Device) -> Outcome {
    let (workspace, [a]) = (Workspace::new(device), Expression::inputs());
    let record = |len: usize| {
        let x = Tensor::from_f32(device, &vec![len as f32; len], &[len], DType::F32)?;
        Graph::record_in(&workspace, || map(a * 2.0, &[&map(a + 1.0, &[&x])?]))
    };
    let graphs = [record(8)?, record(64)?, record(4)?];
    graphs.iter().try_for_each(|(graph, _)| graph.run())?;
    for (_, y) in graphs {
        assert_eq!(y.to_f32()?, vec![2.0 * (y.shape()[0] + 1) as f32; y.shape()[0]]);
    }
    Ok(())
}

fn refusals(device: &Device) -> Outcome {
    let memory = Memory::unwritten(device, 4096)?;
    assert_refused(memory.part(8..4097), "lie outside memory of 4096");
    assert_refused(memory.write(&[0; 3]), "takes 4096 bytes, not 3");
    assert_refused(memory.part(2..66)?.tensor(DType::F32, &[4], &[1]), "not aligned to f32");
    assert_refused(memory.part(0..16)?.tensor(DType::F32, &[3], &[2]), "20 bytes do not fit");
    assert_refused(memory.part(0..8)?.copy_from(&memory.part(4..12)?), "overlaps the source");
    // SAFETY: nothing is packed.
    assert_refused(unsafe { memory.part(16..4096)?.pack(Format::Q4_0, &[16, 256]) }, "a multiple of 256");
    let mismatch = || {
        Norm::rms(1e-6).apply_into(
            &Tensor::unwritten(device, &[1 << 29, 64], DType::F32)?,
            &Tensor::unwritten(device, &[8], DType::F32)?,
        )
    };
    assert_refused(Graph::check(device, mismatch), "the output is [8]");
    Ok(())
}
