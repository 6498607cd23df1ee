//! The kernel instances that ship, grouped into translation units.

use super::{Device, Field, Matrix};

/// One compiled instance of a kernel.
#[derive(Debug)]
pub struct Kernel {
    /// The symbol in the code object. Unique across all units.
    pub name: &'static str,
    /// The C++ function it runs, within namespace `am`, such as `scan::forward<Real, 4>`.
    pub function: &'static str,
    /// The largest block it is launched with.
    pub max_threads: u32,
    /// How many such blocks should fit one NVIDIA multiprocessor; this caps the registers.
    pub min_blocks: u32,
    /// Whether a target with this wave width and these matrix units has the instance.
    pub built_for: fn(u32, Matrix) -> bool,
    pub(super) params_type: fn() -> String,
    define_params: fn(&mut Vec<String>),
}

impl Kernel {
    /// An instance that takes `Params` and is built for every target.
    pub const fn new<Params: Field>(
        name: &'static str,
        function: &'static str,
        max_threads: u32,
        min_blocks: u32,
    ) -> Self {
        Self {
            name,
            function,
            max_threads,
            min_blocks,
            built_for: |_, _| true,
            params_type: Params::cpp_type,
            define_params: Params::define,
        }
    }

    /// Builds the instance only where `built_for(wave, matrix)` holds.
    pub const fn only(self, built_for: fn(u32, Matrix) -> bool) -> Self {
        Self { built_for, ..self }
    }

    pub fn is_on(&self, device: &Device) -> bool {
        (self.built_for)(device.wave, device.matrix)
    }
}

/// One translation unit: a code object for each target, and a pack for each family of targets.
#[derive(Debug)]
pub struct Unit {
    pub name: &'static str,
    /// The algorithm's header, relative to `kernels-common`.
    pub header: &'static str,
    pub kernels: &'static [&'static Kernel],
}

impl Unit {
    /// The instances that a target has.
    pub fn kernels_for(&self, wave: u32, matrix: Matrix) -> impl Iterator<Item = &'static Kernel> {
        self.kernels.iter().copied().filter(move |kernel| (kernel.built_for)(wave, matrix))
    }

    /// The unit's C++ source for a target: parameter structs, the algorithm, the entry points.
    pub fn source(&self, wave: u32, matrix: Matrix) -> String {
        let mut definitions = Vec::new();
        for kernel in self.kernels {
            (kernel.define_params)(&mut definitions);
        }
        let mut text = format!(
            "#include \"primitives.h\"\n#include \"view.h\"\n\n\
             namespace am {{\n{}}}\n\n#include \"{}\"\n\nnamespace am {{\n",
            definitions.concat(),
            self.header
        );
        for kernel in self.kernels_for(wave, matrix) {
            let Kernel { name, function, max_threads, min_blocks, .. } = kernel;
            let params = (kernel.params_type)();
            text +=
                &format!("AM_KERNEL({name}, {params}, {max_threads}, {min_blocks}, {function})\n");
        }
        text + "}\n"
    }
}
