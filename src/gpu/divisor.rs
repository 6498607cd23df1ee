//! A divisor that a kernel applies with one multiplication; see `kernels-common/divisor.h`.

use super::to_i32;
use crate::error::Result;
use crate::kernel_params;

kernel_params! {
    pub struct Divisor {
        value: u32,
        /// `2^(32 + shift) / value`, rounded up, less its 33rd bit.
        multiplier: u32,
        shift: u32,
    }
}

impl Divisor {
    /// `value` must not be zero; `what` names it if it is too large.
    pub fn new(what: &str, value: usize) -> Result<Self> {
        let value = to_i32(what, value)? as u32;
        let shift = value.next_power_of_two().trailing_zeros();
        let multiplier = (1u64 << (32 + shift)).div_ceil(value.into()) as u32;
        Ok(Self { value, multiplier, shift })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn divides_exactly_below_two_to_the_31() {
        let top = i32::MAX as u32;
        for value in (1..300).chain([4095, 4096, 4097, (1 << 30) + 1, top - (1 << 16)]) {
            let by = Divisor::new("value", value as usize).unwrap();
            let last = top / value * value;
            for number in [0, 1, value - 1, value, last - 1, last, top] {
                let high = ((u64::from(number) * u64::from(by.multiplier)) >> 32) as u32;
                assert_eq!((high + number) >> by.shift, number / value, "{number} / {value}");
            }
        }
    }
}
