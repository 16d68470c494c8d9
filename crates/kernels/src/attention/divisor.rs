//! Division by a number that the host knows. A real one takes some 25 instructions, which a short kernel notices.

use crate::arguments::arguments;
use cubecl::prelude::*;

arguments! {
    /// It divides numbers under 2³¹.
    pub struct Divisor {
        pub value: u32,
        pub multiplier: u32,
        pub shift: u32,
    }
}

impl From<u32> for Divisor {
    fn from(value: u32) -> Divisor {
        let shift = 31 + u64::from(value).next_power_of_two().ilog2();
        Divisor { value, multiplier: (1u64 << shift).div_ceil(value.into()) as u32, shift }
    }
}

#[cube]
impl Divisor {
    pub fn quotient(&self, number: u32) -> u32 {
        u32::cast_from((u64::cast_from(number) * u64::cast_from(self.multiplier)) >> u64::cast_from(self.shift))
    }

    pub fn remainder(&self, number: u32) -> u32 {
        number - self.quotient(number) * self.value
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_exact_on_both_sides_of_the_highest_multiple() {
        for value in (1..3000).chain([65_535, 65_537, (1 << 30) - 1, 1 << 30, (1 << 30) + 1, (1 << 31) - 1]) {
            let (Divisor { multiplier, shift, .. }, top) = (value.into(), i32::MAX as u32);
            for number in [0, value - 1, value, top / value * value - 1, top / value * value, top] {
                assert_eq!(((u64::from(number) * u64::from(multiplier)) >> shift) as u32, number / value);
            }
        }
    }
}
