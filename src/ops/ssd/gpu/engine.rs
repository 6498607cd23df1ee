//! The kernel instances, by the arithmetic that they use: `kernels-common/ssd/engine.h`.

use super::params::{SsdBackwardParams, SsdForwardParams, SsdStatesParams};
use crate::gpu::{Device, Kernel, Matrix, Unit};
use crate::tensor::{DType, Tensor};

/// The bytes of a `Step` or of a `Findings`.
pub const RECORD: usize = 16;

pub struct Engine {
    /// The tokens of a chunk, and the side of a tile.
    pub size: usize,
    pub tile_bytes: usize,
    pub wide_bytes: usize,
    /// The dtype that can be copied into a tile as it is.
    copied: DType,
    pub states: Kernel,
    /// The forward kernel that holds `most_n_tiles` tiles of the state, and that which holds one.
    pub forward: Kernel,
    pub narrow_forward: Option<Kernel>,
    pub most_n_tiles: usize,
    /// The forward kernels of two teams, for a state of one tile and of two.
    pub relays: Option<[Kernel; 2]>,
    backward: Kernel,
    /// Two teams of four waves of 64 are a larger block, which on NVIDIA would cap the registers.
    wave64_backward: Option<Kernel>,
}

const fn has_matrix_units(_: u32, matrix: Matrix) -> bool {
    !matches!(matrix, Matrix::None)
}

/// RDNA's fragments are large, and two tiles of the state would not fit its registers.
const fn holds_two_tiles(_: u32, matrix: Matrix) -> bool {
    matches!(matrix, Matrix::Mma | Matrix::Mfma)
}

const fn has_background_copies(_: u32, matrix: Matrix) -> bool {
    matches!(matrix, Matrix::Mma)
}

const fn has_tf32(_: u32, matrix: Matrix) -> bool {
    matches!(matrix, Matrix::Mma)
}

macro_rules! kernel {
    ($params:ty, $kind:literal, $suffix:expr, $engine:literal $(, $tiles:literal)?) => {
        Kernel::new::<$params>(
            concat!("ssd_", $kind, "_", $suffix),
            concat!("ssd::", $kind, "<ssd::", $engine, $(", ", $tiles,)? ">"),
            256,
            1,
        )
    };
}

macro_rules! matrix_engine {
    ($suffix:literal, $engine:literal, $dtype:expr) => {
        Engine {
            size: 64,
            tile_bytes: 64 * 64 * 2,
            wide_bytes: 64 * 64 * 4,
            copied: $dtype,
            states: kernel!(SsdStatesParams, "states", $suffix, $engine).only(has_matrix_units),
            forward: kernel!(SsdForwardParams, "forward", concat!($suffix, "_128"), $engine, 2)
                .only(holds_two_tiles),
            narrow_forward: Some(
                kernel!(SsdForwardParams, "forward", concat!($suffix, "_64"), $engine, 1)
                    .only(has_matrix_units),
            ),
            most_n_tiles: 2,
            relays: Some([
                kernel!(SsdForwardParams, "relay", concat!($suffix, "_64"), $engine, 1)
                    .only(has_background_copies),
                kernel!(SsdForwardParams, "relay", concat!($suffix, "_128"), $engine, 2)
                    .only(has_background_copies),
            ]),
            backward: kernel!(SsdBackwardParams, "backward", $suffix, $engine)
                .only(|wave, matrix| wave == 32 && has_matrix_units(wave, matrix)),
            wave64_backward: Some(
                Kernel::new::<SsdBackwardParams>(
                    concat!("ssd_backward_", $suffix, "_wave64"),
                    concat!("ssd::backward<ssd::", $engine, ">"),
                    512,
                    1,
                )
                .only(|wave, matrix| wave == 64 && has_matrix_units(wave, matrix)),
            ),
        }
    };
}

static BF16: Engine = matrix_engine!("bf16", "Bf16", DType::BF16);
static F16: Engine = matrix_engine!("f16", "F16", DType::F16);
static FMA: Engine = Engine {
    size: 32,
    tile_bytes: 32 * 32 * 4,
    wide_bytes: 32 * 32 * 4,
    copied: DType::F32,
    states: kernel!(SsdStatesParams, "states", "fma", "Fma"),
    forward: kernel!(SsdForwardParams, "forward", "fma", "Fma", 2),
    narrow_forward: None,
    most_n_tiles: 2,
    relays: None,
    backward: kernel!(SsdBackwardParams, "backward", "fma", "Fma"),
    wave64_backward: None,
};

static TF32: Engine = Engine {
    size: 64,
    tile_bytes: 64 * 64 * 4,
    wide_bytes: 64 * 64 * 4,
    copied: DType::F32,
    states: kernel!(SsdStatesParams, "states", "tf32", "Tf32").only(has_tf32),
    forward: kernel!(SsdForwardParams, "forward", "tf32_128", "Tf32", 2).only(has_tf32),
    narrow_forward: Some(kernel!(SsdForwardParams, "forward", "tf32_64", "Tf32", 1).only(has_tf32)),
    most_n_tiles: 2,
    relays: None,
    backward: kernel!(SsdBackwardParams, "backward", "tf32", "Tf32").only(has_tf32),
    wave64_backward: None,
};

pub static FORWARD_UNIT: Unit = Unit {
    name: "ssd_forward",
    header: "ssd/forward.h",
    kernels: &[
        &BF16.states,
        &BF16.forward,
        BF16.narrow_forward.as_ref().unwrap(),
        &F16.states,
        &F16.forward,
        F16.narrow_forward.as_ref().unwrap(),
        &TF32.states,
        &TF32.forward,
        TF32.narrow_forward.as_ref().unwrap(),
        &FMA.states,
        &FMA.forward,
    ],
};

pub static RELAY_UNIT: Unit = Unit {
    name: "ssd_relay",
    header: "ssd/relay.h",
    kernels: &[
        &BF16.relays.as_ref().unwrap()[0],
        &BF16.relays.as_ref().unwrap()[1],
        &F16.relays.as_ref().unwrap()[0],
        &F16.relays.as_ref().unwrap()[1],
    ],
};

pub static BACKWARD_UNIT: Unit = Unit {
    name: "ssd_backward",
    header: "ssd/backward.h",
    kernels: &[
        &BF16.backward,
        BF16.wave64_backward.as_ref().unwrap(),
        &F16.backward,
        F16.wave64_backward.as_ref().unwrap(),
        &TF32.backward,
        &FMA.backward,
    ],
};

impl Engine {
    /// The engine whose operands hold values of `dtype` exactly.
    pub fn for_dtype(dtype: DType, device: &Device) -> &'static Self {
        match dtype {
            DType::BF16 if device.matrix != Matrix::None => &BF16,
            DType::F16 if device.matrix != Matrix::None => &F16,
            // Cards with less shared memory than its backward kernel needs also have slow TF32.
            _ if has_tf32(device.wave, device.matrix)
                && device.shared_per_block >= 8 * TF32.tile_bytes =>
            {
                &TF32
            }
            _ => &FMA,
        }
    }

    /// Whether a tile holds float32 values.
    pub fn is_fine(&self) -> bool {
        self.copied == DType::F32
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
        let fits = |stride: &isize| stride.unsigned_abs() < 1 << 29;
        tensor.dtype() == self.copied && is_in_runs(tensor) && tensor.strides().iter().all(fits)
    }

    /// The forward kernel for a state of `n_tiles`, and how many of them it takes.
    pub fn forward_for(&'static self, n_tiles: usize, device: &Device) -> (&'static Kernel, usize) {
        match &self.narrow_forward {
            Some(narrow) if n_tiles == 1 || !holds_two_tiles(device.wave, device.matrix) => {
                (narrow, 1)
            }
            _ => (&self.forward, self.most_n_tiles),
        }
    }

    pub fn backward_for(&'static self, device: &Device) -> &'static Kernel {
        self.wave64_backward.as_ref().filter(|_| device.wave == 64).unwrap_or(&self.backward)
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

/// `kAsyncCopies` in device code.
pub fn copies_in_background(device: &Device) -> bool {
    has_background_copies(device.wave, device.matrix)
}
