//! Running a call on host tensors on a GPU.
//!
//! The copies keep their strides, their aliasing and their alignment, so the plan and the kernels
//! are the ones that device tensors of the same layout would get.

mod pieces;

use std::ops::Range;

use pieces::Pieces;

use super::{Device, Gpu, Launch, Scratch, host_device, open};
use crate::error::{Error, Result};
use crate::operator::Value;
use crate::tensor::{Location, Tensor, Vendor};

const ALIGNMENT: usize = 256;
/// All ones is a NaN in every floating-point dtype.
const POISON: u8 = 0xFF;

/// Copies `values` to the GPU, runs what `plan` makes of the copies, and copies the outputs back.
pub fn run_staged(
    vendor: Vendor,
    values: &[Value],
    plan: impl Fn(&[Value], &Device, &mut dyn Scratch) -> Result<Vec<Launch>>,
) -> Result<()> {
    let gpu = open(vendor, host_device())?;
    let _bound = gpu.bind()?;
    let mut stage = Stage { gpu, allocations: Vec::new(), regions: Vec::new() };
    for span in merged_spans(values) {
        stage.add_region(span)?;
    }
    // Outputs go up too: a kernel may read them first, or leave some of their elements alone.
    let stage_value = |value: &Value| match value {
        Value::In(tensor) => stage.upload(tensor).map(Value::In),
        Value::Out(tensor) => stage.upload(tensor).map(Value::Out),
        other => Ok(*other),
    };
    let staged: Vec<_> = values.iter().map(stage_value).collect::<Result<_>>()?;
    gpu.launch(&plan(&staged, gpu.device(), &mut stage)?, 0)?;
    gpu.driver.synchronize()?;
    values.iter().try_for_each(|value| match value {
        Value::Out(tensor) if !tensor.is_empty() => stage.download(tensor),
        _ => Ok(()),
    })
}

/// The spans of the tensors, with those that overlap joined.
fn merged_spans(values: &[Value]) -> Vec<Range<usize>> {
    let mut spans: Vec<_> = values.iter().filter_map(Value::tensor).map(Tensor::span).collect();
    spans.retain(|span| !span.is_empty());
    spans.sort_by_key(|span| span.start);
    spans.dedup_by(|next, kept| {
        let overlaps = next.start < kept.end;
        if overlaps {
            kept.end = kept.end.max(next.end);
        }
        overlaps
    });
    spans
}

/// The device memory of one call.
struct Stage {
    gpu: &'static Gpu,
    allocations: Vec<usize>,
    /// Host addresses, and where the first of them is on the device.
    regions: Vec<(Range<usize>, usize)>,
}

impl Stage {
    fn reserve(&mut self, bytes: usize) -> Result<usize> {
        let address = self.gpu.driver.allocate(bytes)?;
        self.allocations.push(address);
        Ok(address)
    }

    fn add_region(&mut self, span: Range<usize>) -> Result<()> {
        let lead = span.start % ALIGNMENT;
        let address = self.reserve(lead + span.len())?;
        self.regions.push((span, address + lead));
        Ok(())
    }

    fn on_device(&self, host: usize) -> usize {
        let region = self.regions.iter().find(|(span, _)| span.contains(&host));
        let (span, device) = region.expect("every tensor lies in a region");
        device + (host - span.start)
    }

    fn upload(&self, tensor: &Tensor) -> Result<Tensor> {
        let mut address = tensor.address();
        if !tensor.is_empty() {
            address = self.on_device(address);
            let pieces = Pieces::of(tensor);
            // SAFETY: a piece lies within the tensor's span, which its region mirrors.
            pieces.for_each(|host| unsafe {
                self.gpu.driver.upload(self.on_device(host), host as *const u8, pieces.length)
            })?;
        }
        // SAFETY: the region mirrors the span at the same alignment; an empty view reaches nothing.
        Ok(unsafe { tensor.relocated(address, self.gpu.location) })
    }

    /// Writes the tensor's own elements and no others: its gaps may be in use.
    fn download(&self, tensor: &Tensor) -> Result<()> {
        let pieces = Pieces::of(tensor);
        // SAFETY: a piece lies within its region, and `to` below has room for one.
        let fetch = |to: *mut u8, piece: usize| unsafe {
            self.gpu.driver.download(to, self.on_device(piece), pieces.length)
        };
        if pieces.are_dense() {
            return pieces.for_each(|host| fetch(host as *mut u8, host));
        }
        let mut buffer = Vec::new();
        let no_room = |_| Error::Memory(format!("no host memory to copy {} back", tensor.name));
        buffer.try_reserve_exact(pieces.length).map_err(no_room)?;
        buffer.resize(pieces.length, 0);
        pieces.for_each(|host| {
            fetch(buffer.as_mut_ptr(), host)?;
            for run in pieces.runs() {
                let to = (host + run.start) as *mut u8;
                // SAFETY: a run is made of the elements of an output, which is writable.
                unsafe { to.copy_from_nonoverlapping(buffer[run.clone()].as_ptr(), run.len()) };
            }
            Ok(())
        })
    }
}

impl Scratch for Stage {
    /// Poisoned, so that a kernel which reads what nothing wrote shows it on every run.
    fn allocate(&mut self, bytes: usize) -> Result<(usize, Location)> {
        let address = self.reserve(bytes)?;
        // By copies, since a memset would run one of the runtime's own kernels.
        let poison = vec![POISON; bytes.min(1 << 24)];
        for start in (0..bytes).step_by(poison.len().max(1)) {
            let length = poison.len().min(bytes - start);
            // SAFETY: the range was just allocated, and `poison` is at least as long.
            unsafe { self.gpu.driver.upload(address + start, poison.as_ptr(), length) }?;
        }
        Ok((address, self.gpu.location))
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        for &address in &self.allocations {
            // SAFETY: each came from `allocate`, and freeing waits for the kernels that use it.
            // It fails only after an error that the call has reported already.
            let _ = unsafe { self.gpu.driver.free(address) };
        }
    }
}
