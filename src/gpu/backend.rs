//! A vendor's driver and its cards, opened on first use and kept for the life of the process.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use super::cuda::Cuda;
use super::driver::{Card, Driver, Runtime};
use super::hip::Hip;
use super::{Gpu, TARGETS, Target};
use crate::error::{Error, Result};
use crate::tensor::Vendor;

/// Set in a child that was forked after a driver started. Neither vendor's survives that.
static FORKED: AtomicBool = AtomicBool::new(false);

pub struct Backend {
    vendor: Vendor,
    driver: Box<dyn Driver>,
    gpus: Box<[OnceLock<Gpu>]>,
}

/// The GPU that `vendor`'s driver numbers `ordinal`.
pub fn open(vendor: Vendor, ordinal: usize) -> Result<&'static Gpu> {
    Backend::of(vendor)?.gpu(ordinal)
}

impl Backend {
    /// A failure is not remembered, as importing torch may yet bring a runtime.
    pub fn of(vendor: Vendor) -> Result<&'static Self> {
        static BACKENDS: [OnceLock<Backend>; 2] = [const { OnceLock::new() }; 2];
        if FORKED.load(Ordering::Relaxed) {
            let advice = "start it with multiprocessing's \"spawn\" or \"forkserver\" method";
            let problem = "this process was forked after the GPU was first used, and cannot use it";
            return Err(Error::Runtime(format!("{problem}; {advice}")));
        }
        get_or_try_init(&BACKENDS[vendor as usize], || {
            let driver: Box<dyn Driver> = match vendor {
                Vendor::Amd => Box::new(Hip::load()?),
                Vendor::Nvidia => Box::new(Cuda::load()?),
            };
            watch_for_forks();
            let gpus = (0..driver.card_count()?).map(|_| OnceLock::new()).collect();
            Ok(Self { vendor, driver, gpus })
        })
    }

    pub fn runtime(&self) -> Runtime {
        self.driver.runtime()
    }

    /// Describes every card, without creating a context on any.
    pub fn cards(&self) -> Result<Vec<Card>> {
        (0..self.gpus.len()).map(|ordinal| self.driver.card(ordinal)).collect()
    }

    /// The shipped target whose code `card` gets.
    pub fn target(&self, card: &Card) -> Result<&'static Target> {
        let ours = || TARGETS.iter().filter(|target| target.vendor == self.vendor);
        let shipped = || ours().map(|target| target.name).collect::<Vec<_>>().join(", ");
        const FORCED: &str = "ANYMAMBA_CUDA_TARGET";
        let forced = std::env::var(FORCED).unwrap_or_default();
        if self.vendor == Vendor::Nvidia && !forced.is_empty() {
            let unknown = || Error::value(FORCED, format!("be one of {}", shipped()), &forced);
            return ours().find(|target| target.name == forced).ok_or_else(unknown);
        }
        Target::for_architecture(&card.architecture).ok_or_else(|| {
            let Card { name, architecture, .. } = card;
            let shipped = shipped();
            let advice = Target::override_for(architecture)
                .map(|version| format!("; try HSA_OVERRIDE_GFX_VERSION={version}"))
                .unwrap_or_default();
            Error::Runtime(format!(
                "no kernels are shipped for {architecture} ({name}), only for {shipped}{advice}"
            ))
        })
    }

    fn gpu(&'static self, ordinal: usize) -> Result<&'static Gpu> {
        let count = self.gpus.len();
        let absent =
            || Error::Runtime(format!("there is no GPU {ordinal}: the driver lists {count}"));
        get_or_try_init(self.gpus.get(ordinal).ok_or_else(absent)?, || {
            let card = self.driver.card(ordinal)?;
            Gpu::new(&*self.driver, ordinal, &card, self.target(&card)?)
        })
    }
}

/// Threads that race may each run `make`; one value is kept.
fn get_or_try_init<T>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => make().map(|value| cell.get_or_init(|| value)),
    }
}

/// A handler, because asking for the process id would cost every launch a system call.
fn watch_for_forks() {
    #[cfg(unix)]
    {
        extern "C" fn in_child() {
            FORKED.store(true, Ordering::Relaxed);
        }
        // SAFETY: the handler only stores to an atomic, which is allowed after a fork.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    }
}
