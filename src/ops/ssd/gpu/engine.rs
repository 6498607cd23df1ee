//! The arithmetic that a problem gets, and what follows from it: `kernels-common/ssd/engine.h`.

use super::instances::{BF16, F16, FMA, HALVES, THIRDS};
use crate::gpu::{Device, Kernel, Matrix};
use crate::ops::ssd::Inputs;
use crate::tensor::{DType, Tensor};

/// The bytes of a `Step` or of a `Findings`.
pub const RECORD: usize = 16;
/// With fewer heads, a gradient that has one value a head is too often near zero by chance for 16
/// bits' worth of digits to give it a small relative error.
const LEAST_SPLIT_HEADS: usize = 8;
/// From this many, a gated backward pass rounds its states to 16 bits, as an ungated one does.
const LEAST_GATED_HEADS: usize = 32;
/// Strides below this fit 32 bits, in bytes.
const NEAR: usize = 1 << 29;

pub struct Engine {
    /// The tokens of a chunk, and the side of a tile.
    pub size: usize,
    pub tile_bytes: usize,
    pub wide_bytes: usize,
    /// The dtype that can be copied into a tile, unless copies of any are split there.
    pub copied: Option<DType>,
    pub states: Kernel,
    /// The forward kernels that hold one tile of the state, and two.
    pub forwards: [Option<Kernel>; 2],
    /// The forward kernels of several teams: for one strip and for two, and then as `forwards`.
    pub relays: Option<[[Kernel; 2]; 2]>,
    /// In the order of the tiles that they hold.
    pub duets: &'static [DuetKernels],
    /// For waves of 32 and of 64. Two teams of the latter are a larger block, which on NVIDIA would
    /// cap the registers.
    pub backwards: [Option<Kernel>; 2],
    /// The kernels of the states and of backward, for an output's gradient with a remainder.
    pub gated: Option<[Kernel; 2]>,
}

/// A kernel of `duet.h` for `held` tiles of the state, and that of `common.h` which goes before it.
pub struct DuetKernels {
    pub held: usize,
    pub common: Kernel,
    pub walk: Kernel,
}

/// A kernel that its engine is known to have.
pub const fn of(kernel: &Option<Kernel>) -> &Kernel {
    kernel.as_ref().unwrap()
}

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
        let forward = Self::forward(inputs.x.dtype(), device);
        // A gated gradient is a computed value, which one part would round. Both of its parts are
        // copied, at strides of 32 bits.
        let takes_gate = inputs.nheads >= LEAST_GATED_HEADS
            && forward.gated.as_ref().is_some_and(|[states, _]| states.is_on(device))
            && forward.states_bytes(true, device) <= device.shared_per_block
            && inputs.seqlen * inputs.nheads * inputs.headdim.next_multiple_of(8) < NEAR;
        if !forward.is_fine() && (inputs.z.is_none() || takes_gate) {
            forward
        } else if inputs.nheads >= LEAST_SPLIT_HEADS && splits_inputs(device) {
            &HALVES
        } else {
            &FMA
        }
    }

    /// Whether the two cut rows alike, and read the same `Step`.
    pub fn shares_steps(&self, other: &Self) -> bool {
        (self.size, self.is_fine()) == (other.size, other.is_fine())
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

    /// The strips that share `B` and `C`.
    pub fn group_strips(&self, inputs: &Inputs) -> usize {
        inputs.nheads / inputs.ngroups * self.tiles(inputs.headdim)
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

    pub const fn gated(&self, index: usize) -> &Kernel {
        &self.gated.as_ref().unwrap()[index]
    }

    /// The kernels of a backward pass: that of the states, and that of the chunks.
    pub fn backward_for(&self, has_remainder: bool, device: &Device) -> [&Kernel; 2] {
        match &self.backwards {
            _ if has_remainder => [self.gated(0), self.gated(1)],
            [_, Some(wave64)] if device.wave == 64 => [&self.states, wave64],
            [any, _] => [&self.states, of(any)],
        }
    }

    /// The shared memory of `States` in states.h.
    pub fn states_bytes(&self, has_remainder: bool, device: &Device) -> usize {
        let more = usize::from(has_remainder);
        let most = if self.tile_bytes > 8 << 10 { 2 } else { 5 - more };
        let depth = if copies_in_background(device) { most } else { 1 };
        depth * ((2 + more) * self.tile_bytes + self.size * RECORD) + self.tile_bytes
    }
}

/// Whether a tensor's features are whole, aligned runs of 16 bytes.
pub fn is_in_runs(tensor: &Tensor) -> bool {
    let bytes = tensor.shape()[3] * tensor.dtype().size();
    !tensor.is_empty() && tensor.is_aligned_along(3, 16) && bytes.is_multiple_of(16)
}

/// Whether its strides also fit 32 bits, in bytes.
pub fn is_near_and_in_runs(tensor: &Tensor) -> bool {
    is_in_runs(tensor) && tensor.strides().iter().all(|stride| stride.unsigned_abs() < NEAR)
}

/// Whether the card has the matrix units and the shared memory for inputs in several parts.
fn splits_inputs(device: &Device) -> bool {
    device.matrix.has_mma() && device.shared_per_block >= THIRDS.states_bytes(false, device)
}

/// `kAsyncCopies` in device code.
pub fn copies_in_background(device: &Device) -> bool {
    device.matrix.has_mma()
}
