//! The convolution's plans. `kernels-common/conv/conv.h` says how its kernels share a pass.

mod bulk;
mod edges;
mod params;
mod update;

use bulk::Bulk;
pub(super) use update::update;

use super::{Backward, Forward};
use crate::error::Result;
use crate::gpu::{Device, Kernel, Launch, Scratch, Unit};
use crate::ops::reduce::reduce;
use crate::tensor::{DType, Tensor};

pub static UNIT: Unit = Unit {
    name: "conv",
    header: "conv/conv.h",
    kernels: &{
        let mut all = [&bulk::MARKS; 2 * bulk::INSTANCES.len() + OTHERS.len()];
        let mut index = 0;
        while index < all.len() {
            all[index] = match index.checked_sub(2 * bulk::INSTANCES.len()) {
                Some(other) => OTHERS[other],
                None if index % 2 == 0 => &bulk::INSTANCES[index / 2].forward,
                None => &bulk::INSTANCES[index / 2].backward,
            };
            index += 1;
        }
        all
    },
};

static OTHERS: [&Kernel; 9] = [
    &bulk::MARKS,
    &edges::FORWARD,
    &edges::FORWARD_IN_PIECES,
    &edges::BACKWARD,
    &update::CHANNEL_LAST[0],
    &update::CHANNEL_LAST[1],
    &update::TIME_LAST[0],
    &update::TIME_LAST[1],
    &update::ANY,
];

pub(super) fn forward(
    p: &Forward,
    device: &Device,
    scratch: &mut dyn Scratch,
) -> Result<Vec<Launch>> {
    let mut launches = Vec::new();
    let tokens = &p.stream.tokens;
    let output = p.output.filter(|(_, out)| !out.is_empty());
    if let Some((filter, out)) = &output {
        let bulk = Bulk::forward(tokens, filter, *out, device);
        bulk.launch_forward(scratch, &mut launches)?;
    }
    // The bulk runs over the boundaries of `cu_seqlens`, which saves it the marks.
    let has_heads = p.stream.initial.is_some() || tokens.cu_seqlens.is_some();
    let heads = output.filter(|_| has_heads).map(|(_, out)| out);
    if tokens.dim > 0 && (heads.is_some() || p.tails.is_some()) {
        launches.push(edges::forward(p, heads, device)?);
    }
    Ok(launches)
}

/// Where kernels put their shares of the filter's gradients.
#[derive(Clone, Copy)]
struct Partials {
    /// (parts, dim, width).
    dweight: Tensor,
    /// (parts, dim).
    dbias: Option<Tensor>,
}

impl Partials {
    fn narrow(self, parts: std::ops::Range<usize>) -> Self {
        let dbias = self.dbias.map(|dbias| dbias.narrow(0, parts.clone()));
        Self { dweight: self.dweight.narrow(0, parts), dbias }
    }
}

pub(super) fn backward(
    p: &Backward,
    device: &Device,
    scratch: &mut dyn Scratch,
) -> Result<Vec<Launch>> {
    let tokens = &p.stream.tokens;
    if tokens.dim == 0 {
        return Ok(Vec::new());
    }
    let has_heads = p.stream.initial.is_some() && p.filter.history() > 0;
    let bulk = (!p.dx.is_empty()).then(|| Bulk::backward(p, has_heads, device));
    let bulk_parts = bulk.as_ref().map_or(0, Bulk::parts);
    let parts = bulk_parts + if has_heads { tokens.sequences } else { 0 };
    let partials = if parts == 1 {
        Partials { dweight: p.dweight.unsqueeze(0), dbias: p.dbias.map(|dbias| dbias.unsqueeze(0)) }
    } else {
        let shape = [parts, tokens.dim, p.filter.width];
        let dbias = p.dbias.map(|_| scratch.tensor("partial dbias", DType::F32, &shape[..2]));
        let dweight = scratch.tensor("partial dweight", DType::F32, &shape)?;
        Partials { dweight, dbias: dbias.transpose()? }
    };

    let mut launches = Vec::new();
    if let Some(bulk) = bulk {
        bulk.launch_backward(partials.narrow(0..bulk_parts), scratch, &mut launches)?;
    }
    if has_heads || p.dtails.is_some_and(|dtails| !dtails.is_empty()) {
        launches.push(edges::backward(p, has_heads, partials.narrow(bulk_parts..parts), device)?);
    }
    if parts != 1 {
        let pairs = [Some((partials.dweight, p.dweight)), partials.dbias.zip(p.dbias)];
        launches.push(reduce(device, &pairs.into_iter().flatten().collect::<Vec<_>>())?);
    }
    Ok(launches)
}
