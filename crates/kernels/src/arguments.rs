//! Structs of scalars that the host fills and a kernel reads, from one declaration.

use cubecl::prelude::*;

/// `declare` and `push` must visit the same scalars in the same order.
pub trait Argument: CubeType {
    fn declare(builder: &mut KernelBuilder) -> Self::ExpandType;
    fn push(&self, scalars: &mut Scalars);
}

/// Arguments by type. CubeCL's own builder looks each one's type up, which took a third of the time to make a launch.
pub struct Scalars {
    floats: Vec<f32>,
    words: Vec<u32>,
    addresses: Vec<u64>,
}

impl Default for Scalars {
    fn default() -> Scalars {
        Scalars { floats: Vec::with_capacity(16), words: Vec::with_capacity(128), addresses: Vec::with_capacity(64) }
    }
}

impl Scalars {
    pub fn of(arguments: &[impl Argument], spare: usize) -> Vec<u64> {
        let mut scalars = Scalars::default();
        arguments.iter().for_each(|argument| argument.push(&mut scalars));
        scalars.laid_out(spare)
    }

    /// As CubeCL lays them out: type after type in its order of types, each padded to eight bytes, and `spare` zeros.
    pub fn laid_out(&self, spare: usize) -> Vec<u64> {
        let lists = [f32::as_bytes(&self.floats), u32::as_bytes(&self.words), u64::as_bytes(&self.addresses)];
        let mut laid_out = vec![0; lists.iter().map(|list| list.len().div_ceil(8)).sum::<usize>() + spare];
        let (bytes, mut start) = (bytemuck::cast_slice_mut::<u64, u8>(&mut laid_out), 0);
        for list in lists {
            bytes[start..][..list.len()].copy_from_slice(list);
            start += list.len().next_multiple_of(8);
        }
        laid_out
    }
}

macro_rules! scalar_arguments {
    ($($scalar:ty: $list:ident),*) => {$(
        impl Argument for $scalar {
            fn declare(builder: &mut KernelBuilder) -> Self::ExpandType {
                <$scalar as LaunchArg>::expand(&(), builder)
            }

            fn push(&self, scalars: &mut Scalars) {
                scalars.$list.push(*self);
            }
        }
    )*};
}

scalar_arguments!(u32: words, u64: addresses, f32: floats);

impl<A: Argument, B: Argument> Argument for (A, B) {
    fn declare(builder: &mut KernelBuilder) -> Self::ExpandType {
        (A::declare(builder), B::declare(builder))
    }

    fn push(&self, scalars: &mut Scalars) {
        self.0.push(scalars);
        self.1.push(scalars);
    }
}

/// An array, which a kernel sees as a [`Sequence`].
#[derive(Clone, Copy)]
pub struct List<T, const N: usize>(pub [T; N]);

impl<T: CubeType, const N: usize> CubeType for List<T, N> {
    type ExpandType = <Sequence<T> as CubeType>::ExpandType;
}

impl<T: Argument, const N: usize> Argument for List<T, N> {
    fn declare(builder: &mut KernelBuilder) -> Self::ExpandType {
        let mut items = Sequence::<T>::__expand_new(&builder.scope);
        for _ in 0..N {
            let item = T::declare(builder);
            items.__expand_push_method(&builder.scope, item);
        }
        items
    }

    fn push(&self, scalars: &mut Scalars) {
        self.0.iter().for_each(|item| item.push(scalars));
    }
}

/// Declares a struct whose fields are [`Argument`]s, as an [`Argument`].
macro_rules! arguments {
    ($(#[$doc:meta])* pub struct $name:ident { $($(#[$field_doc:meta])* pub $field:ident: $type:ident,)* }) => {
        $(#[$doc])*
        #[derive(CubeType, Clone, Copy, Debug, Default)]
        #[expand(derive(Clone, Copy))]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $type,)*
        }

        impl $crate::arguments::Argument for $name {
            fn declare(builder: &mut KernelBuilder) -> Self::ExpandType {
                type Expand = <$name as CubeType>::ExpandType;
                Expand { $($field: <$type as $crate::arguments::Argument>::declare(builder),)* }
            }

            fn push(&self, scalars: &mut $crate::arguments::Scalars) {
                $($crate::arguments::Argument::push(&self.$field, scalars);)*
            }
        }
    };
}

pub(crate) use arguments;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scalars_lie_as_cubecl_lays_them_out() {
        let mut builder = cubecl::ScalarBuilder::default();
        builder.push(1u64);
        builder.push(2u32);
        builder.push(3f32);
        builder.push(4u64);
        let mut expected = vec![0; builder.len_aligned() + 1];
        builder.finish(&mut expected);
        assert_eq!(Scalars::of(&[((1u64, 2u32), (3f32, 4u64))], 1), expected);
    }
}
