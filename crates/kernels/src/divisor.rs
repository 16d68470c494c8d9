//! Division by a number that the host knows. A real one takes some 25 instructions, which a short kernel notices.

use crate::arguments::arguments;
use cubecl::prelude::*;

arguments! {
    /// It divides numbers under 2³¹.
    pub struct Divisor {
        pub value: u32,
        pub magic: u32,
        pub shift: u32,
    }
}

impl Divisor {
    pub fn new(value: usize) -> Divisor {
        let (value, power) = (value as u64, value.next_power_of_two() as u64);
        Divisor { value: value as u32, magic: (((power - value) << 32) / value + 1) as u32, shift: power.ilog2() }
    }
}

impl From<u32> for Divisor {
    fn from(value: u32) -> Divisor {
        Divisor::new(value as usize)
    }
}

#[cube]
impl Divisor {
    pub fn quotient(&self, number: u32) -> u32 {
        (u32::mul_hi(number, self.magic) + number) >> self.shift
    }

    /// The same in 64 bits, which only CUDA has. There it can stay in a warp's uniform registers.
    pub fn wide_quotient(&self, number: u32) -> u32 {
        let product = u64::cast_from(number) * u64::cast_from(self.magic) + (u64::cast_from(number) << 32);
        u32::cast_from(product >> u64::cast_from(32 + self.shift))
    }

    pub fn wide_remainder(&self, number: u32) -> u32 {
        number - self.wide_quotient(number) * self.value
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_exact_on_both_sides_of_the_highest_multiple() {
        for value in (1..3000).chain([65_535, 65_537, (1 << 30) - 1, 1 << 30, (1 << 30) + 1, (1 << 31) - 1]) {
            let (Divisor { magic, shift, .. }, top) = (value.into(), i32::MAX as u32);
            for number in [0, value - 1, value, top / value * value - 1, top / value * value, top] {
                assert_eq!((((u64::from(number) * u64::from(magic)) >> 32) as u32 + number) >> shift, number / value);
            }
        }
    }
}
