//! Whatever happens to a layer's tensors and settings, it is refused in one line or reads as it is listed.

use super::{Model, READABLE};
use crate::{assert_refused, seeded};
use kukri_formats::Checkpoint;
use proptest::{collection::vec, prelude::*, sample::Index, sample::select};
use safetensors::Dtype;
use serde_json::{Value, json};
use std::sync::LazyLock;

static MODELS: LazyLock<[Model; READABLE.len()]> = LazyLock::new(|| READABLE.map(Model::load));

#[derive(Clone, Debug)]
enum Damage {
    Remove,
    Retype(Dtype),
    /// Sets an axis's length, and adds axes of one.
    Resize(Index, usize, usize),
    Reshape(Vec<usize>),
    /// Among a tensor's first bytes, where its shape or its first groups are.
    Overwrite(usize, u8),
    Set(Value),
}

fn damage() -> impl Strategy<Value = Damage> {
    let len = || prop_oneof![0usize..10, select(vec![16, 32, 33, 64, 96])];
    let numbers = [-1, 0, 1, 2, 3, 4, 6, 7, 8, 32, 33, 64, 128, 1 << 32, i64::MAX, i64::MIN].map(Value::from);
    let others = [json!(null), json!(true), json!("x\n"), json!([]), json!({}), json!(0.5), json!(1e300)];
    prop_oneof![
        Just(Damage::Remove),
        select(vec![Dtype::U8, Dtype::F16, Dtype::F32, Dtype::I32, Dtype::U32, Dtype::I64]).prop_map(Damage::Retype),
        (any::<Index>(), len(), 0usize..2).prop_map(|(axis, len, axes)| Damage::Resize(axis, len, axes)),
        prop_oneof![vec(len(), 0..3), Just(vec![0, 1 << 40]), Just(vec![0, 1 << 20, 1 << 20])]
            .prop_map(Damage::Reshape),
        (0usize..24, any::<u8>()).prop_map(|(at, byte)| Damage::Overwrite(at, byte)),
        select([&numbers[..], &others].concat()).prop_map(Damage::Set),
    ]
}

/// The JSON pointer of every value.
fn pointers(value: &Value, pointer: String) -> Vec<String> {
    let members = value.as_object().into_iter().flatten();
    let mut all: Vec<_> = members.flat_map(|(key, value)| pointers(value, format!("{pointer}/{key}"))).collect();
    all.push(pointer);
    all
}

fn apply(model: &mut Model, target: Index, damage: Damage) {
    let name = model.tensors.keys().nth(target.index(model.tensors.len())).unwrap().clone();
    let part = model.tensors.get_mut(&name).unwrap();
    match damage {
        Damage::Remove => return drop(model.tensors.remove(&name)),
        Damage::Retype(dtype) => part.dtype = dtype,
        Damage::Resize(axis, len, axes) => {
            part.shape.splice(0..0, vec![1; axes + usize::from(part.shape.is_empty())]);
            *axis.get_mut(&mut part.shape) = len;
            part.shape.iter_mut().for_each(|len| *len = (*len).min(512));
        }
        Damage::Reshape(shape) => part.shape = shape,
        Damage::Overwrite(at, byte) => part.bytes.iter_mut().skip(at).take(1).for_each(|old| *old = byte),
        Damage::Set(value) => {
            let pointer = target.get(&pointers(&model.config, String::new())).clone();
            *model.config.pointer_mut(&pointer).unwrap() = value;
        }
    }
    part.bytes.resize(part.shape.iter().product::<usize>() * part.dtype.bitsize() / 8, 0);
}

proptest! {
    #![proptest_config(seeded(1500))]

    #[test]
    fn a_damaged_layer_never_panics(model: Index, changes in vec((any::<Index>(), damage()), 1..4)) {
        let mut model = model.get(&*MODELS).clone();
        for (target, damage) in changes {
            apply(&mut model, target, damage);
        }
        let checkpoint = Checkpoint::open(model.save()).unwrap();
        for tensor in checkpoint.tensors() {
            match tensor.to_f32() {
                Ok(values) => prop_assert_eq!(values.len(), tensor.shape().iter().product::<usize>()),
                refused => {
                    prop_assert!(tensor.format().is_err(), "{:?} is listed as readable", tensor);
                    assert_refused(refused, &[]);
                }
            }
        }
    }
}
