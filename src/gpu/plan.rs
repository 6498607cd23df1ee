//! What a plan knows and what it produces. Planning is pure, so it is tested without a GPU.

use super::{Field, Kernel, Unit};
use crate::error::{Error, Result};
use crate::tensor::{DType, Location, Tensor, Vendor};

/// The matrix instructions that a target's code was compiled with.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Matrix {
    None,
    /// NVIDIA `mma`, from sm_80.
    Mma,
    /// Those, and Hopper's `wgmma`, whose teams of waves can trade registers.
    Wgmma,
    /// CDNA.
    Mfma,
    /// RDNA 3.
    Wmma11,
    /// RDNA 4.
    Wmma12,
}

impl Matrix {
    /// Whether there is `mma`, and with it asynchronous copies.
    pub const fn has_mma(self) -> bool {
        matches!(self, Self::Mma | Self::Wgmma)
    }
}

/// All that a plan may know of a GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Device {
    pub vendor: Vendor,
    /// Lanes in a wave: `kWave` in device code.
    pub wave: u32,
    pub matrix: Matrix,
    /// Multiprocessors or compute units.
    pub compute_units: u32,
    /// The most bytes of dynamic shared memory that one block may ask for.
    pub shared_per_block: usize,
    /// The bytes of shared memory that the blocks on one compute unit divide.
    pub shared_per_unit: usize,
}

/// Uninitialised device memory that lasts until the call's launches have run.
pub trait Scratch {
    /// The address of `bytes` bytes, aligned to 256, and where they live.
    fn allocate(&mut self, bytes: usize) -> Result<(usize, Location)>;
}

impl dyn Scratch + '_ {
    /// A row-major working tensor.
    pub fn tensor(&mut self, name: &'static str, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let bytes = shape.iter().try_fold(dtype.size(), |bytes, &size| bytes.checked_mul(size));
        let bytes =
            bytes.ok_or_else(|| Error::Memory(format!("{name} of {shape:?} is too large")))?;
        let (address, location) = self.allocate(bytes.max(1))?;
        // SAFETY: `allocate` returned room for exactly this shape, which outlives the launches.
        unsafe { Tensor::contiguous(name, address, dtype, location, shape) }
    }
}

/// One kernel launch, on a one-dimensional grid.
#[derive(Debug, Clone)]
pub struct Launch {
    pub unit: &'static Unit,
    pub kernel: &'static Kernel,
    /// May be zero, and then nothing is launched.
    pub blocks: u32,
    pub threads: u32,
    /// Bytes of dynamic shared memory.
    pub shared: usize,
    /// The bytes of the kernel's one argument, `struct { Params params; u32 first_block; }`.
    pub argument: Vec<u8>,
    /// Where `first_block` is in `argument`. It is zero until a driver splits the grid.
    pub first_block_offset: usize,
    /// Whether its blocks may take their places while the kernel before it still runs.
    pub may_start_early: bool,
}

impl Launch {
    pub fn new<Params: Field>(
        unit: &'static Unit,
        kernel: &'static Kernel,
        blocks: usize,
        threads: usize,
        shared: usize,
        params: &Params,
    ) -> Result<Self> {
        debug_assert_eq!((kernel.params_type)(), Params::cpp_type());
        debug_assert!(threads <= kernel.max_threads as usize);
        let first_block_offset = size_of::<Params>().next_multiple_of(4);
        let mut argument = vec![0; (first_block_offset + 4).next_multiple_of(align_of::<Params>())];
        params.write(&mut argument);
        let blocks = to_i32("the number of thread blocks", blocks)? as u32;
        let threads = threads as u32;
        Ok(Self {
            unit,
            kernel,
            blocks,
            threads,
            shared,
            argument,
            first_block_offset,
            may_start_early: true,
        })
    }

    /// For a few long blocks, several to a compute unit. Placed early, they would crowd onto the
    /// units that fall free first, and stay there.
    pub fn spread_evenly(self) -> Self {
        Self { may_start_early: false, ..self }
    }
}

/// A size as a kernel's 32-bit index, with headroom for rounding it up to a whole tile.
pub fn to_i32(what: &str, size: usize) -> Result<i32> {
    const LIMIT: usize = (1 << 31) - (1 << 16);
    if size > LIMIT {
        return Err(Error::value(what, format!("be at most {LIMIT} on a GPU"), size));
    }
    Ok(size as i32)
}
