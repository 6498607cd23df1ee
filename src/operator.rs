//! What an operator is: a list of arguments, a check that makes them a problem, and two ways to
//! solve that problem. Everything that all operators share is done here once.
//!
//! ```ignore
//! arguments! {
//!     /// `out = x * scale`.
//!     pub struct Scale { x: In, out: Out, scale: f64 }
//! }
//!
//! impl Operator for Scale {
//!     const NAME: &str = "scale";
//!     fn check(self) -> Result<impl Problem> { ... }
//! }
//! ```

use crate::error::{Error, Result};
use crate::gpu::{Device, Launch, Scratch};
use crate::overlap::{overlap, overlaps_itself, same_view};
use crate::tensor::{Location, Tensor};

/// A tensor argument that the operator only reads.
pub type In = Tensor;
/// A tensor argument that the operator writes, and may read first.
pub type Out = Tensor;

/// One argument as it arrived.
#[derive(Debug, Clone, Copy)]
pub enum Value {
    None,
    In(Tensor),
    Out(Tensor),
    Bool(bool),
    Int(i64),
    Float(f64),
}

impl Value {
    pub fn tensor(&self) -> Option<&Tensor> {
        match self {
            Self::In(tensor) | Self::Out(tensor) => Some(tensor),
            _ => None,
        }
    }
}

/// What one parameter accepts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    In,
    Out,
    Bool,
    Int,
    Float,
}

#[derive(Debug, Clone, Copy)]
pub struct Parameter {
    pub name: &'static str,
    pub kind: Kind,
    pub optional: bool,
}

/// A field type of an [`arguments!`] struct.
pub trait FromValue: Sized {
    fn from_value(value: &Value) -> Option<Self>;
}

impl FromValue for Tensor {
    fn from_value(value: &Value) -> Option<Self> {
        value.tensor().copied()
    }
}

impl<T: FromValue> FromValue for Option<T> {
    fn from_value(value: &Value) -> Option<Self> {
        match value {
            Value::None => Some(None),
            other => T::from_value(other).map(Some),
        }
    }
}

macro_rules! scalar_from_value {
    ($($scalar:ty => $variant:ident),*) => {$(
        impl FromValue for $scalar {
            fn from_value(value: &Value) -> Option<Self> {
                if let Value::$variant(scalar) = value { Some(*scalar) } else { None }
            }
        }
    )*};
}
scalar_from_value!(bool => Bool, i64 => Int, f64 => Float);

/// An operator's positional arguments. Implemented by [`arguments!`].
pub trait Arguments: Sized {
    const PARAMETERS: &[Parameter];
    /// `None` if `values` do not match the parameters.
    fn from_values(values: &[Value]) -> Option<Self>;
}

/// Declares an operator's arguments, in the order in which Python passes them. A field is `In`,
/// `Out`, `bool`, `i64`, `f64` or an `Option` of one. Its name is the one that error messages use,
/// so it is the public function's, capitals included.
#[macro_export]
macro_rules! arguments {
    (
        $(#[$meta:meta])*
        $vis:vis struct $name:ident {
            $($(#[$field_meta:meta])* $field:ident: $type:ident $(<$inner:ident>)?),* $(,)?
        }
    ) => {
        $(#[$meta])*
        #[allow(non_snake_case)]
        #[derive(Debug, Clone, Copy)]
        $vis struct $name {
            $($(#[$field_meta])* pub $field: $type $(<$inner>)?),*
        }

        impl $crate::operator::Arguments for $name {
            const PARAMETERS: &[$crate::operator::Parameter] = &[$($crate::operator::Parameter {
                name: stringify!($field),
                kind: $crate::arguments!(@kind $type $($inner)?),
                optional: $crate::arguments!(@optional $type),
            }),*];

            fn from_values(values: &[$crate::operator::Value]) -> Option<Self> {
                let mut values = values.iter();
                Some(Self { $($field: $crate::operator::FromValue::from_value(values.next()?)?),* })
            }
        }
    };
    (@kind Option $inner:ident) => { $crate::arguments!(@kind $inner) };
    (@kind In) => { $crate::operator::Kind::In };
    (@kind Out) => { $crate::operator::Kind::Out };
    (@kind bool) => { $crate::operator::Kind::Bool };
    (@kind i64) => { $crate::operator::Kind::Int };
    (@kind f64) => { $crate::operator::Kind::Float };
    (@optional Option) => { true };
    (@optional $other:ident) => { false };
}

/// A call whose shapes and dtypes are known to fit together.
///
/// Its tensors are on one device, and no output overlaps itself or another argument, apart from
/// the pairs of [`Operator::IN_PLACE`]. Any of them may be empty.
pub trait Problem: Send + Sync {
    /// Solves a problem whose tensors are on the host, on at most `threads` threads.
    fn cpu(&self, threads: usize) -> Result<()>;

    /// The launches that solve it on `device`, in stream order. Touches no tensor's memory.
    fn plan(&self, device: &Device, scratch: &mut dyn Scratch) -> Result<Vec<Launch>>;
}

pub trait Operator: Arguments + 'static {
    /// The name that Python launches, and that torch registers as `anymamba::NAME`.
    const NAME: &str;
    /// (output, other argument) pairs that may be the very same view.
    const IN_PLACE: &[(&str, &str)] = &[];

    fn check(self) -> Result<impl Problem + 'static>;
}

/// An [`Operator`] with its type erased.
pub struct Entry {
    pub name: &'static str,
    pub parameters: &'static [Parameter],
    in_place: &'static [(&'static str, &'static str)],
    check: fn(&[Value]) -> Result<Box<dyn Problem>>,
}

impl Entry {
    pub const fn of<O: Operator>() -> Self {
        Self {
            name: O::NAME,
            parameters: O::PARAMETERS,
            in_place: O::IN_PLACE,
            check: |values| {
                let mismatch = || Error::Type(format!("wrong arguments for {}", O::NAME));
                Ok(Box::new(O::from_values(values).ok_or_else(mismatch)?.check()?))
            },
        }
    }

    /// Checks a call, and says where its tensors live.
    pub fn check(&self, values: &[Value]) -> Result<(Box<dyn Problem>, Location)> {
        let location = common_location(values)?;
        let problem = (self.check)(values)?;
        self.check_outputs(values)?;
        Ok((problem, location))
    }

    fn check_outputs(&self, values: &[Value]) -> Result<()> {
        for value in values {
            let Value::Out(out) = value else { continue };
            if overlaps_itself(out) {
                let got = format!("strides {:?} for shape {:?}", out.strides(), out.shape());
                return Err(Error::value(out.name, "not overlap itself, as it is written", got));
            }
            for other in values.iter().filter_map(Value::tensor) {
                if other.name != out.name && overlap(out, other) && !self.is_in_place(out, other) {
                    let got = format!("memory that {} uses too", other.name);
                    return Err(Error::value(
                        out.name,
                        "have its own memory, as it is written",
                        got,
                    ));
                }
            }
        }
        Ok(())
    }

    fn is_in_place(&self, a: &Tensor, b: &Tensor) -> bool {
        let listed = |pair| self.in_place.contains(&pair);
        (listed((a.name, b.name)) || listed((b.name, a.name))) && same_view(a, b)
    }
}

fn common_location(values: &[Value]) -> Result<Location> {
    let mut tensors = values.iter().filter_map(Value::tensor);
    let Some(first) = tensors.next() else { return Ok(Location::Host) };
    match tensors.find(|tensor| tensor.location() != first.location()) {
        None => Ok(first.location()),
        Some(stray) => {
            let expected = format!("be on {}, as {} is", first.location(), first.name);
            Err(Error::value(stray.name, expected, stray.location()))
        }
    }
}
