//! One opened GPU: it loads each kernel on first use, and launches plans.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::sync::{Mutex, PoisonError, RwLock};

use super::driver::{Card, Driver, Grid, Handle};
use super::{Device, Launch, Target, packs};
use crate::error::{Error, Result};
use crate::tensor::Location;

pub struct Gpu {
    pub(super) driver: &'static dyn Driver,
    pub(super) location: Location,
    context: Handle,
    target: &'static Target,
    device: Device,
    may_start_early: bool,
    /// By unit name. Held while a unit loads, which launches of loaded kernels never wait for.
    modules: Mutex<BTreeMap<&'static str, Handle>>,
    /// Each kernel's name and function, by the address of its `Kernel`.
    functions: RwLock<BTreeMap<usize, (&'static str, Handle)>>,
}

/// Keeps a GPU current on this thread, and then gives the thread back the one it had.
pub(super) struct Bound {
    driver: &'static dyn Driver,
    previous: Option<Handle>,
}

impl Drop for Bound {
    fn drop(&mut self) {
        if let Some(previous) = self.previous {
            // It was current a moment ago; if the driver has failed since, its next call says so.
            let _ = self.driver.set_context(previous);
        }
    }
}

impl Gpu {
    pub(super) fn new(
        driver: &'static dyn Driver,
        ordinal: usize,
        card: &Card,
        target: &'static Target,
    ) -> Result<Self> {
        let device = Device {
            vendor: target.vendor,
            wave: target.wave,
            matrix: target.matrix,
            compute_units: card.compute_units.max(1),
            shared_per_block: card.shared_per_block.min(target.shared_limit()),
            shared_per_unit: card.shared_per_unit,
        };
        Ok(Self {
            driver,
            location: Location::Gpu(target.vendor, ordinal as u16),
            context: driver.context(ordinal)?,
            target,
            device,
            may_start_early: target.waits_for_predecessor(),
            modules: Mutex::default(),
            functions: RwLock::default(),
        })
    }

    /// What plans may know of this GPU.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The names of the kernels that have been loaded, and so launched, on this GPU.
    pub fn loaded_kernels(&self) -> Vec<&'static str> {
        let functions = self.functions.read().unwrap_or_else(PoisonError::into_inner);
        functions.values().map(|&(name, _)| name).collect()
    }

    /// Queues a plan that was made for this GPU on `stream`, the driver's own handle.
    pub fn launch(&self, launches: &[Launch], stream: usize) -> Result<()> {
        let _bound = self.bind()?;
        let launches = || launches.iter().filter(|launch| launch.blocks > 0);
        // A kernel that cannot load must not leave a state half updated by the ones before it.
        for launch in launches().skip(1) {
            self.function(launch)?;
        }
        launches().try_for_each(|launch| self.launch_one(launch, stream))
    }

    /// Backward passes run on autograd's threads, so no call may assume the current GPU.
    pub(super) fn bind(&self) -> Result<Bound> {
        let previous = Some(self.driver.current_context()?).filter(|&now| now != self.context);
        if previous.is_some() {
            self.driver.set_context(self.context)?;
        }
        // A thread with no context counts as being on GPU 0, so it may keep that one. torch's own
        // calls there would otherwise warn that they found none.
        let is_first = matches!(self.location, Location::Gpu(_, 0));
        let previous = previous.filter(|&handle| !(is_first && handle == Handle(0)));
        Ok(Bound { driver: self.driver, previous })
    }

    fn launch_one(&self, launch: &Launch, stream: usize) -> Result<()> {
        let function = self.function(launch)?;
        let max_blocks = self.driver.max_blocks(launch.threads);
        let (threads, shared) = (launch.threads, launch.shared as u32);
        split_grid(launch, max_blocks, |blocks, argument| {
            let may_start_early = self.may_start_early && launch.may_start_early;
            let grid = Grid { blocks, threads, shared, may_start_early };
            // SAFETY: `Launch::new` wrote the argument from the kernel's own parameter struct, whose
            // views are of tensors that stay allocated until the stream has run it.
            unsafe { self.driver.launch(function, grid, argument, stream) }
        })
        .map_err(|error| self.about(launch.kernel.name, error))
    }

    fn function(&self, launch: &Launch) -> Result<Handle> {
        let key = std::ptr::from_ref(launch.kernel) as usize;
        let known =
            self.functions.read().unwrap_or_else(PoisonError::into_inner).get(&key).copied();
        if let Some((_, function)) = known {
            return Ok(function);
        }
        let function = self.driver.outside_capture(&mut || self.load(launch))?;
        let mut functions = self.functions.write().unwrap_or_else(PoisonError::into_inner);
        functions.insert(key, (launch.kernel.name, function));
        Ok(function)
    }

    #[cold]
    fn load(&self, launch: &Launch) -> Result<Handle> {
        let (unit, kernel) = (launch.unit.name, launch.kernel.name);
        let mut modules = self.modules.lock().unwrap_or_else(PoisonError::into_inner);
        if !modules.contains_key(unit) {
            let image = packs::code_object(unit, self.target)?;
            let module = self.driver.load_module(image).map_err(|error| self.about(unit, error))?;
            modules.insert(unit, module);
        }
        let symbol = CString::new(kernel).expect("a kernel's name is an identifier");
        let function = self.driver.function(modules[unit], &symbol, self.device.shared_per_block);
        function.map_err(|error| self.about(kernel, error))
    }

    #[cold]
    fn about(&self, code: &str, error: Error) -> Error {
        let message = format!("{error}, in {code} for {}", self.target.name);
        if let Error::Memory(_) = error { Error::Memory(message) } else { Error::Runtime(message) }
    }
}

/// Calls `queue` for each run of at most `max_blocks` blocks, with its length and its argument.
fn split_grid(
    launch: &Launch,
    max_blocks: u32,
    mut queue: impl FnMut(u32, &[u8]) -> Result<()>,
) -> Result<()> {
    let blocks = |first: u32| max_blocks.min(launch.blocks - first);
    queue(blocks(0), &launch.argument)?;
    for first in (max_blocks..launch.blocks).step_by(max_blocks as usize) {
        let mut argument = launch.argument.clone();
        argument[launch.first_block_offset..][..4].copy_from_slice(&first.to_le_bytes());
        queue(blocks(first), &argument)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::{Kernel, Unit};

    static KERNEL: Kernel = Kernel::new::<u64>("kernel", "kernel", 64, 1);
    static UNIT: Unit = Unit { name: "unit", header: "unit.h", kernels: &[&KERNEL] };

    fn runs(blocks: usize, max_blocks: u32) -> Vec<(u32, u32)> {
        let launch = Launch::new(&UNIT, &KERNEL, blocks, 64, 0, &u64::MAX).unwrap();
        let mut runs = Vec::new();
        let record = |blocks: u32, argument: &[u8]| {
            assert_eq!(argument[..8], [0xFF; 8]);
            runs.push((u32::from_le_bytes(argument[8..12].try_into().unwrap()), blocks));
            Ok(())
        };
        split_grid(&launch, max_blocks, record).unwrap();
        runs
    }

    #[test]
    fn a_grid_past_the_limit_is_covered_exactly_once() {
        assert_eq!(runs(4, 4), [(0, 4)]);
        assert_eq!(runs(8, 4), [(0, 4), (4, 4)]);
        assert_eq!(runs(9, 4), [(0, 4), (4, 4), (8, 1)]);
    }
}
