//! The last step of a backward pass on a GPU: sums float32 partial results into gradients.
//!
//! The order of every sum is fixed by the shapes, so gradients repeat bit for bit.

use crate::error::Result;
use crate::gpu::{Array, Device, Kernel, Launch, Scratch, Unit, View};
use crate::kernel_params;
use crate::tensor::{DType, Tensor};

const THREADS: usize = 256;
const AXES: usize = 5;
/// The most sums that one launch takes.
const SUMS: usize = 7;

kernel_params! {
    struct ReduceSum {
        partials: View<2>,
        out: View<AXES>,
        sizes: Array<i64, AXES>,
        count: i64,
        parts: i32,
        /// The threads that share one column's parts: a power of two.
        lanes: i32,
        /// Whether a thread takes four neighbouring columns, all in one run of the last axis.
        wide: bool,
        /// This sum has the blocks from its predecessor's end to here.
        end_block: u32,
    }
}

kernel_params! {
    struct ReduceParams {
        sums: Array<ReduceSum, SUMS>,
    }
}

static KERNEL: Kernel =
    Kernel::new::<ReduceParams>("reduce_partials", "reduce::sum", THREADS as u32, 4);
pub static UNIT: Unit = Unit { name: "reduce", header: "reduce.h", kernels: &[&KERNEL] };

/// Allocates partial sums, and remembers which gradient each belongs to.
pub struct Partials<'a> {
    scratch: &'a mut dyn Scratch,
    pub pairs: Vec<(Tensor, Tensor)>,
}

impl<'a> Partials<'a> {
    pub fn new(scratch: &'a mut dyn Scratch) -> Self {
        Self { scratch, pairs: Vec::new() }
    }

    /// Row-major float32 of `shape`, which is a whole number of `gradient`s.
    pub fn of(&mut self, gradient: Option<Tensor>, shape: &[usize]) -> Result<Option<Tensor>> {
        let Some(gradient) = gradient else { return Ok(None) };
        let partials = self.scratch.tensor("partial sums", DType::F32, shape)?;
        self.pairs.push((partials, gradient));
        Ok(Some(partials))
    }
}

/// One launch that does `out = partials.sum(0)` for up to seven `(partials, out)` pairs.
///
/// `partials` is row-major float32 and holds a whole number of `out`s. `out` has any float dtype,
/// any strides and up to five axes. With no parts it becomes zero.
pub fn reduce(device: &Device, pairs: &[(Tensor, Tensor)]) -> Result<Launch> {
    assert!(pairs.len() <= SUMS);
    let mut blocks = 0;
    let sums = Array(std::array::from_fn(|index| {
        let (mut sum, own_blocks) = describe(device, pairs.get(index));
        blocks += own_blocks;
        sum.end_block = blocks as u32;
        sum
    }));
    let shared = THREADS * 4 * size_of::<f32>();
    Launch::new(&UNIT, &KERNEL, blocks, THREADS, shared, &ReduceParams { sums })
}

fn describe(device: &Device, pair: Option<&(Tensor, Tensor)>) -> (ReduceSum, usize) {
    let mut sum = ReduceSum {
        partials: None.into(),
        out: None.into(),
        sizes: Array([1; AXES]),
        count: 0,
        parts: 0,
        lanes: 1,
        wide: false,
        end_block: 0,
    };
    let Some(&(partials, out)) = pair.filter(|(_, out)| !out.is_empty()) else { return (sum, 0) };
    let count: usize = out.shape().iter().product();
    let parts = partials.shape().iter().product::<usize>() / count;
    assert!(partials.dtype() == DType::F32);
    let partials = partials.merged(1).unflatten(0, parts, count);
    let out = out.merged(AXES);

    sum.wide = out.shape()[AXES - 1].is_multiple_of(4) && partials.is_aligned_along(1, 16);
    let columns = if sum.wide { count / 4 } else { count };
    // Split the parts while the device has room, but leave a thread a few and a wave whole lines.
    let room = device.compute_units as usize * 1024 / columns;
    let lanes = 1 << room.min(parts / 4).clamp(1, 32).ilog2();
    sum.partials = partials.into();
    sum.out = out.into();
    sum.sizes = Array(std::array::from_fn(|axis| out.shape()[axis] as i64));
    (sum.count, sum.parts, sum.lanes) = (count as i64, parts as i32, lanes as i32);
    (sum, columns.div_ceil(THREADS / lanes))
}
