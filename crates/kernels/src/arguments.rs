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
