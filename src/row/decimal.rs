//! Exact arithmetic on the unscaled values of decimals. Results are rounded half up, and `None` is an overflow.

use std::io::Write;
use std::str::FromStr;

use super::DataType;

const POWERS_OF_TEN: [i128; DataType::MAX_PRECISION as usize + 1] = {
    let mut powers = [1; _];
    let mut exponent = 1;
    while exponent < powers.len() {
        powers[exponent] = 10 * powers[exponent - 1];
        exponent += 1;
    }
    powers
};

/// Returns 10 to the power of `exponent`, which is at most 38.
#[inline]
pub fn power_of_ten(exponent: u8) -> i128 {
    POWERS_OF_TEN[usize::from(exponent)]
}

/// Whether `unscaled` has at most `precision` digits.
#[inline]
pub fn fits_precision(unscaled: i128, precision: u8) -> bool {
    unscaled.unsigned_abs() < power_of_ten(precision).cast_unsigned()
}

/// An unsigned 256-bit integer: the intermediate results of 38-digit operands have up to 77 digits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Magnitude {
    high: u128,
    low: u128,
}

impl Magnitude {
    #[inline]
    fn new(number: i128) -> Self {
        Self { high: 0, low: number.unsigned_abs() }
    }

    #[inline]
    fn multiply(self, factor: u128) -> Option<Self> {
        let (low, carry) = self.low.carrying_mul(factor, 0);
        Some(Self { high: self.high.checked_mul(factor)?.checked_add(carry)?, low })
    }

    /// Returns the quotient and the remainder. `divisor` is at most 2^127.
    #[inline]
    fn divide(self, divisor: u128) -> (Self, u128) {
        if self.high == 0 {
            let low = self.low / divisor;
            return (Self { high: 0, low }, self.low - low * divisor);
        }
        let mut quotient = Self { high: self.high / divisor, low: 0 };
        let mut remainder = self.high % divisor;
        for bit in (0..u128::BITS).rev() {
            remainder = remainder << 1 | self.low >> bit & 1;
            if remainder >= divisor {
                remainder -= divisor;
                quotient.low |= 1 << bit;
            }
        }
        (quotient, remainder)
    }

    #[inline]
    fn add(self, other: Self) -> Self {
        let (low, has_carry) = self.low.overflowing_add(other.low);
        Self { high: self.high + other.high + u128::from(has_carry), low }
    }

    /// `other` must not exceed `self`.
    fn subtract(self, other: Self) -> Self {
        let (low, has_borrow) = self.low.overflowing_sub(other.low);
        Self { high: self.high - other.high - u128::from(has_borrow), low }
    }

    #[inline]
    fn divide_rounded(self, divisor: u128) -> Self {
        let (quotient, remainder) = self.divide(divisor);
        quotient.add(Self::new((remainder >= divisor - remainder).into()))
    }

    /// The scales must differ by at most 76.
    #[inline]
    fn rescale(self, from_scale: u8, to_scale: u8) -> Option<Self> {
        let digit_count = from_scale.abs_diff(to_scale);
        if digit_count == 0 {
            return Some(self);
        }
        let excess_count = digit_count.saturating_sub(DataType::MAX_PRECISION);
        let [excess_factor, factor] =
            [excess_count, digit_count - excess_count].map(|exponent| power_of_ten(exponent).cast_unsigned());
        Some(match (from_scale < to_scale, excess_count) {
            (true, 0) => self.multiply(factor)?,
            (true, _) => self.multiply(excess_factor)?.multiply(factor)?,
            (false, 0) => self.divide_rounded(factor),
            (false, _) => self.divide(excess_factor).0.divide_rounded(factor),
        })
    }

    #[inline]
    fn to_signed(self, is_negative: bool) -> Option<i128> {
        let number = i128::try_from(self.low).ok().filter(|_| self.high == 0)?;
        Some(if is_negative { -number } else { number })
    }
}

/// Converts `unscaled` from `from_scale` to `to_scale`.
#[inline]
pub fn rescale(unscaled: i128, from_scale: u8, to_scale: u8) -> Option<i128> {
    Magnitude::new(unscaled).rescale(from_scale, to_scale)?.to_signed(unscaled < 0)
}

/// Returns the magnitudes of both operands at the larger of their scales, and that scale.
#[inline]
fn align_scales(
    left: i128,
    left_scale: u8,
    right: i128,
    right_scale: u8,
) -> Option<(Magnitude, Magnitude, u8)> {
    let scale = left_scale.max(right_scale);
    let left = Magnitude::new(left).rescale(left_scale, scale)?;
    Some((left, Magnitude::new(right).rescale(right_scale, scale)?, scale))
}

/// Returns `left + right` at `result_scale`.
#[inline]
pub fn add(left: i128, left_scale: u8, right: i128, right_scale: u8, result_scale: u8) -> Option<i128> {
    if left_scale == result_scale && right_scale == result_scale {
        return left.checked_add(right);
    }
    let (left_magnitude, right_magnitude, scale) = align_scales(left, left_scale, right, right_scale)?;
    let magnitude = if (left < 0) == (right < 0) {
        left_magnitude.add(right_magnitude)
    } else {
        left_magnitude.max(right_magnitude).subtract(left_magnitude.min(right_magnitude))
    };
    let is_negative = if left_magnitude >= right_magnitude { left < 0 } else { right < 0 };
    magnitude.rescale(scale, result_scale)?.to_signed(is_negative)
}

/// Returns `left * right` at `result_scale`.
#[inline]
pub fn multiply(left: i128, left_scale: u8, right: i128, right_scale: u8, result_scale: u8) -> Option<i128> {
    let product = Magnitude::new(left).multiply(right.unsigned_abs())?;
    product.rescale(left_scale + right_scale, result_scale)?.to_signed((left < 0) != (right < 0))
}

/// Returns `left / right` at `result_scale`. `right` must not be 0.
pub fn divide(left: i128, left_scale: u8, right: i128, right_scale: u8, result_scale: u8) -> Option<i128> {
    let dividend_scale = left_scale.max(result_scale + right_scale);
    let dividend = Magnitude::new(left).rescale(left_scale, dividend_scale)?;
    let quotient = if dividend_scale == result_scale + right_scale {
        dividend.divide_rounded(right.unsigned_abs())
    } else {
        dividend.divide(right.unsigned_abs()).0.rescale(dividend_scale - right_scale, result_scale)?
    };
    quotient.to_signed((left < 0) != (right < 0))
}

/// Returns `left / right` rounded toward zero, and the remainder at the larger scale. `right` must not be 0.
pub(super) fn divide_integral(left: i128, left_scale: u8, right: i128, right_scale: u8) -> [Option<i128>; 2] {
    let Some((dividend, divisor, _)) = align_scales(left, left_scale, right, right_scale) else {
        return [None; 2];
    };
    if dividend < divisor {
        return [Some(0), dividend.to_signed(left < 0)];
    }
    // Only one operand was scaled up, so the smaller one has at most 38 digits.
    let (quotient, remainder) = dividend.divide(divisor.low);
    [quotient.to_signed((left < 0) != (right < 0)), Magnitude { high: 0, low: remainder }.to_signed(left < 0)]
}

/// Calls `parse_text` with `arguments`, formatted without allocation in at most 64 bytes.
pub(super) fn parse_formatted<T>(
    arguments: std::fmt::Arguments<'_>,
    parse_text: impl FnOnce(&str) -> T,
) -> T {
    let mut cursor = std::io::Cursor::new([0; 64]);
    cursor.write_fmt(arguments).expect("a number has at most 64 characters");
    parse_text(str::from_utf8(&cursor.get_ref()[..cursor.position() as usize]).expect("the text is ASCII"))
}

/// Returns the `f32` or `f64` that is nearest to the decimal.
pub(super) fn to_floating<Float: FromStr + Default>(unscaled: i128, scale: u8) -> Float {
    parse_formatted(format_args!("{unscaled}e-{scale}"), |text| text.parse().unwrap_or_default())
}

/// Returns the double that is nearest to the decimal.
#[inline]
pub fn to_double(unscaled: i128, scale: u8) -> f64 {
    if unscaled.unsigned_abs() < 1 << f64::MANTISSA_DIGITS && scale <= DataType::MAX_LONG_DIGITS {
        // Both operands are exact, so the quotient is rounded once.
        unscaled as i64 as f64 / power_of_ten(scale) as i64 as f64
    } else {
        to_floating(unscaled, scale)
    }
}

/// Rounds the shortest digits that identify `number` to `scale`. Also `None` for NaN and infinities.
pub fn from_double(number: f64, scale: u8) -> Option<i128> {
    parse_formatted(format_args!("{number:e}"), |text| parse(text, scale))
}

/// Parses a number with an optional sign, fraction and exponent, at `scale`. Also `None` for any other `text`.
pub fn parse(text: &str, scale: u8) -> Option<i128> {
    let (mantissa, exponent) = match text.split_once(['e', 'E']) {
        Some((mantissa, exponent)) => (mantissa, exponent.parse::<i32>().ok()?),
        None => (text, 0),
    };
    let unsigned_mantissa = mantissa.strip_prefix(['+', '-']).unwrap_or(mantissa);
    let (integer_part, fraction) = unsigned_mantissa.split_once('.').unwrap_or((unsigned_mantissa, ""));
    if integer_part.is_empty() && fraction.is_empty() {
        return None;
    }
    // The number of digits, from the current one, that are not rounded off.
    let mut remaining_count = integer_part.len() as i64 + i64::from(exponent) + i64::from(scale);
    let mut unscaled = 0i128;
    for character in integer_part.chars().chain(fraction.chars()) {
        let digit = character.to_digit(10)?;
        if remaining_count > 0 {
            unscaled = unscaled.checked_mul(10)?.checked_add(digit.into())?;
        } else if remaining_count == 0 && digit >= 5 {
            unscaled = unscaled.checked_add(1)?;
        }
        remaining_count -= 1;
    }
    if remaining_count > 0 && unscaled != 0 {
        unscaled = unscaled.checked_mul(*POWERS_OF_TEN.get(remaining_count as usize)?)?;
    }
    Some(if mantissa.starts_with('-') { -unscaled } else { unscaled })
}
