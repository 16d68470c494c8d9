//! Structs of scalars that the host fills and a kernel reads, from one declaration.

use cubecl::ScalarBuilder;
use cubecl::prelude::*;

/// `declare` and `push` must visit the same scalars in the same order.
pub trait Argument: CubeType {
    fn declare(builder: &mut KernelBuilder) -> Self::ExpandType;
    fn push(&self, scalars: &mut ScalarBuilder);
}

macro_rules! scalar_arguments {
    ($($scalar:ty),*) => {$(
        impl Argument for $scalar {
            fn declare(builder: &mut KernelBuilder) -> Self::ExpandType {
                <$scalar as LaunchArg>::expand(&(), builder)
            }

            fn push(&self, scalars: &mut ScalarBuilder) {
                scalars.push(*self);
            }
        }
    )*};
}

scalar_arguments!(u32, u64, f32);

impl<A: Argument, B: Argument> Argument for (A, B) {
    fn declare(builder: &mut KernelBuilder) -> Self::ExpandType {
        (A::declare(builder), B::declare(builder))
    }

    fn push(&self, scalars: &mut ScalarBuilder) {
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

    fn push(&self, scalars: &mut ScalarBuilder) {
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

            fn push(&self, scalars: &mut cubecl::ScalarBuilder) {
                $($crate::arguments::Argument::push(&self.$field, scalars);)*
            }
        }
    };
}

pub(crate) use arguments;
