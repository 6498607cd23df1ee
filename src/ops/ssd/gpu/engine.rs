//! The kernel instances, by the arithmetic that they use: `kernels-common/ssd/engine.h`.

use super::params::{SsdBackwardParams, SsdForwardParams, SsdStatesParams};
use crate::gpu::{Device, Kernel, Matrix, Unit};
use crate::ops::ssd::Inputs;
use crate::tensor::{DType, Tensor};

/// The bytes of a `Step` or of a `Findings`.
pub const RECORD: usize = 16;
/// A tile of 64 by 64 values of 16 bits.
const PLANE_BYTES: usize = 64 * 64 * 2;
/// With fewer heads, a gradient that has one value a head is too often near zero by chance for 16
/// bits' worth of digits to give it a small relative error.
const LEAST_SPLIT_HEADS: usize = 8;

pub struct Engine {
    /// The tokens of a chunk, and the side of a tile.
    pub size: usize,
    pub tile_bytes: usize,
    pub wide_bytes: usize,
    /// The dtype that can be copied into a tile, unless copies of any are split there.
    copied: Option<DType>,
    pub states: Kernel,
    /// The forward kernels that hold one tile of the state, and two.
    forwards: [Option<Kernel>; 2],
    /// The forward kernels of several teams: for one strip and for two, and then as `forwards`.
    pub relays: Option<[[Kernel; 2]; 2]>,
    /// For waves of 32 and of 64. Two teams of the latter are a larger block, which on NVIDIA would
    /// cap the registers.
    backwards: [Option<Kernel>; 2],
}

const fn has_matrix_units(_: u32, matrix: Matrix) -> bool {
    !matches!(matrix, Matrix::None)
}

/// RDNA's fragments are large, and two tiles of the state would not fit its registers.
const fn holds_two_tiles(_: u32, matrix: Matrix) -> bool {
    matrix.has_mma() || matches!(matrix, Matrix::Mfma)
}

const fn has_mma(_: u32, matrix: Matrix) -> bool {
    matrix.has_mma()
}

const fn trades_registers(_: u32, matrix: Matrix) -> bool {
    matches!(matrix, Matrix::Wgmma)
}

/// An instance, from its kind, the parts of its name and its template's arguments.
macro_rules! kernel {
    (states $($rest:tt)+) => { kernel!(SsdStatesParams, "states", 256 $($rest)+) };
    (forward $($rest:tt)+) => { kernel!(SsdForwardParams, "forward", 256 $($rest)+) };
    (relay $($rest:tt)+) => { kernel!(SsdForwardParams, "relay", 256 $($rest)+, 1) };
    (pair_relay $($rest:tt)+) => { kernel!(SsdForwardParams, "relay", 384 $($rest)+, 2) };
    (backward $($rest:tt)+) => { kernel!(SsdBackwardParams, "backward", 256 $($rest)+) };
    (wave64_backward $($rest:tt)+) => { kernel!(SsdBackwardParams, "backward", 512 $($rest)+) };
    ($params:ty, $kind:literal, $threads:literal, [$($name:literal),+], $engine:literal
     $(, $more:literal)*) => {
        Kernel::new::<$params>(
            concat!("ssd_", $kind $(, "_", $name)+),
            concat!("ssd::", $kind, "<ssd::", $engine, $(", ", $more,)* ">"),
            $threads,
            1,
        )
    };
}

macro_rules! matrix_engine {
    ($suffix:literal, $engine:literal, $dtype:expr) => {
        Engine {
            size: 64,
            tile_bytes: PLANE_BYTES,
            wide_bytes: 2 * PLANE_BYTES,
            copied: Some($dtype),
            states: kernel!(states, [$suffix], $engine).only(has_matrix_units),
            forwards: [
                Some(kernel!(forward, [$suffix, "64"], $engine, 1).only(has_matrix_units)),
                Some(kernel!(forward, [$suffix, "128"], $engine, 2).only(holds_two_tiles)),
            ],
            relays: Some([
                [
                    kernel!(relay, [$suffix, "64"], $engine, 1).only(has_mma),
                    kernel!(relay, [$suffix, "128"], $engine, 2).only(has_mma),
                ],
                [
                    kernel!(pair_relay, [$suffix, "2x64"], $engine, 1).only(trades_registers),
                    kernel!(pair_relay, [$suffix, "2x128"], $engine, 2).only(trades_registers),
                ],
            ]),
            backwards: [
                Some(
                    kernel!(backward, [$suffix], $engine)
                        .only(|wave, matrix| wave == 32 && has_matrix_units(wave, matrix)),
                ),
                Some(
                    kernel!(wave64_backward, [$suffix, "wave64"], $engine)
                        .only(|wave, matrix| wave == 64 && has_matrix_units(wave, matrix)),
                ),
            ],
        }
    };
}

/// An engine whose inputs have `parts` parts of bfloat16, with no forward or backward kernel yet.
const fn split_engine(parts: usize, states: Kernel) -> Engine {
    Engine {
        size: 64,
        tile_bytes: parts * PLANE_BYTES,
        wide_bytes: parts * PLANE_BYTES,
        copied: None,
        states: states.only(has_mma),
        forwards: [None, None],
        relays: None,
        backwards: [None, None],
    }
}

static BF16: Engine = matrix_engine!("bf16", "Bf16", DType::BF16);
static F16: Engine = matrix_engine!("f16", "F16", DType::F16);
static FMA: Engine = Engine {
    size: 32,
    tile_bytes: 32 * 32 * 4,
    wide_bytes: 32 * 32 * 4,
    copied: Some(DType::F32),
    states: kernel!(states, ["fma"], "Fma"),
    forwards: [None, Some(kernel!(forward, ["fma"], "Fma", 2))],
    relays: None,
    backwards: [Some(kernel!(backward, ["fma"], "Fma")), None],
};

/// For float32 outputs. With one tile of the state, two blocks fit a unit of an H100.
static THIRDS: Engine = Engine {
    forwards: [Some(kernel!(forward, ["thirds"], "Thirds", 1).only(has_mma)), None],
    ..split_engine(3, kernel!(states, ["thirds"], "Thirds"))
};

/// For float32 gradients.
static HALVES: Engine = Engine {
    backwards: [Some(kernel!(backward, ["halves"], "Halves").only(has_mma)), None],
    ..split_engine(2, kernel!(states, ["halves"], "Halves"))
};

const fn of(kernel: &Option<Kernel>) -> &Kernel {
    kernel.as_ref().unwrap()
}

pub static FORWARD_UNIT: Unit = Unit {
    name: "ssd_forward",
    header: "ssd/forward.h",
    kernels: &[
        &BF16.states,
        of(&BF16.forwards[0]),
        of(&BF16.forwards[1]),
        &F16.states,
        of(&F16.forwards[0]),
        of(&F16.forwards[1]),
        &HALVES.states,
        &THIRDS.states,
        of(&THIRDS.forwards[0]),
        &FMA.states,
        of(&FMA.forwards[1]),
    ],
};

pub static RELAY_UNIT: Unit = Unit {
    name: "ssd_relay",
    header: "ssd/relay.h",
    kernels: &{
        let [[a, b], [c, d]] = BF16.relays.as_ref().unwrap();
        let [[e, f], [g, h]] = F16.relays.as_ref().unwrap();
        [a, b, c, d, e, f, g, h]
    },
};

pub static BACKWARD_UNIT: Unit = Unit {
    name: "ssd_backward",
    header: "ssd/backward.h",
    kernels: &[
        of(&BF16.backwards[0]),
        of(&BF16.backwards[1]),
        of(&F16.backwards[0]),
        of(&F16.backwards[1]),
        of(&HALVES.backwards[0]),
        of(&FMA.backwards[0]),
    ],
};

impl Engine {
    /// The engine whose operands hold values of `dtype` exactly.
    pub fn forward(dtype: DType, device: &Device) -> &'static Self {
        match dtype {
            DType::BF16 if device.matrix != Matrix::None => &BF16,
            DType::F16 if device.matrix != Matrix::None => &F16,
            _ if splits_inputs(device) => &THIRDS,
            _ => &FMA,
        }
    }

    pub fn backward(inputs: &Inputs, device: &Device) -> &'static Self {
        // A gated gradient is a computed value, which 16 bits would round.
        match inputs.z.map_or(inputs.x.dtype(), |_| DType::F32) {
            DType::F32 if splits_inputs(device) && inputs.nheads >= LEAST_SPLIT_HEADS => &HALVES,
            DType::F32 => &FMA,
            dtype => Self::forward(dtype, device),
        }
    }

    /// Whether a tile holds more than 16 bits of a value.
    pub fn is_fine(&self) -> bool {
        self.copied.is_none_or(|dtype| dtype == DType::F32)
    }

    /// A wave takes 16 rows of a tile.
    pub fn threads(&self, device: &Device) -> usize {
        self.size / 16 * device.wave as usize
    }

    /// The tiles that cover `count` values. There is always one, which carries the skip connection.
    pub fn tiles(&self, count: usize) -> usize {
        count.div_ceil(self.size).max(1)
    }

    pub fn can_copy(&self, tensor: &Tensor) -> bool {
        self.copied.is_none_or(|dtype| dtype == tensor.dtype()) && is_near_and_in_runs(tensor)
    }

    /// The forward kernel for a state of `n_tiles`, and how many of them it takes.
    pub fn forward_for(&'static self, n_tiles: usize, device: &Device) -> (&'static Kernel, usize) {
        match &self.forwards {
            [Some(narrow), Some(wide)] if n_tiles == 1 || !wide.is_on(device) => (narrow, 1),
            [_, Some(wide)] => (wide, 2),
            [narrow, None] => (of(narrow), 1),
        }
    }

    pub fn backward_for(&'static self, device: &Device) -> &'static Kernel {
        match &self.backwards {
            [_, Some(wave64)] if device.wave == 64 => wave64,
            [any, _] => of(any),
        }
    }

    /// The shared memory of `States` in states.h.
    pub fn states_bytes(&self, device: &Device) -> usize {
        let most = if self.tile_bytes > 8 << 10 { 2 } else { 5 };
        let depth = if copies_in_background(device) { most } else { 1 };
        depth * (2 * self.tile_bytes + self.size * RECORD) + self.tile_bytes
    }
}

/// Whether a tensor's features are whole, aligned runs of 16 bytes.
pub fn is_in_runs(tensor: &Tensor) -> bool {
    let bytes = tensor.shape()[3] * tensor.dtype().size();
    !tensor.is_empty() && tensor.is_aligned_along(3, 16) && bytes.is_multiple_of(16)
}

/// Whether its strides also fit 32 bits, in bytes.
pub fn is_near_and_in_runs(tensor: &Tensor) -> bool {
    is_in_runs(tensor) && tensor.strides().iter().all(|stride| stride.unsigned_abs() < 1 << 29)
}

/// Whether the card has the matrix units and the shared memory for inputs in several parts.
fn splits_inputs(device: &Device) -> bool {
    device.matrix.has_mma() && device.shared_per_block >= THIRDS.states_bytes(device)
}

/// `kAsyncCopies` in device code.
pub fn copies_in_background(device: &Device) -> bool {
    device.matrix.has_mma()
}
